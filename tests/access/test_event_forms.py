"""Event forms through Python, the admin and REST: their context, their choices and their uploads."""

import re

import pytest
from django import forms
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import reverse

from sagas import Event, WorkflowError
from sagas.definition.forms import build_form
from sagas.errors import EventInvalid, UsageError
from tests.apps.tenants.helpers import API_URL, build_client, create_user, get_run_url
from tests.apps.tenants.models import Attachment, Claim, Expense, Memo
from tests.apps.tenants.workflows import ExpenseFlow, OwnLinkForm

STAFF_INTERFACES = ["admin", "bulk", "rest"]
INTERFACES = ["python", *STAFF_INTERFACES, "viewset"]


@pytest.fixture
def user():
    return create_user("change_expense", "view_claim", username="ann")


@pytest.fixture
def run():
    return ExpenseFlow.start(Expense.objects.create())


@pytest.fixture(autouse=True)
def media_root(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    return tmp_path


def read_stored_files(media_root):
    return sorted(path.read_bytes() for path in media_root.rglob("*") if path.is_file())


def get_form_page(client, interface, event, *runs):
    """Return the URL to which the admin's form posts, its hidden fields and its HTML."""
    if interface == "admin":
        url = f"{reverse('admin:sagas_run_send', args=[runs[0].id, event])}?_visit={runs[0].visit}"
        html = client.get(url).text
    else:
        data = {"action": f"sagas:tenants.ExpenseFlow:{event}", "_selected_action": [run.object_id for run in runs]}
        url = client.post(reverse("admin:tenants_expense_changelist"), data, format="multipart").url
        html = client.get(url).text
    return url, dict(re.findall(r'<input type="hidden" name="(_\w+)" value="([^"]*)"', html)), html


def send(interface, user, run, event, **data):
    """Return whether the event was accepted, and the text of the response."""
    entry_count, client = run.history.count(), build_client(user)
    if interface == "python":
        try:
            text = str(getattr(ExpenseFlow, event).send(run.item, user, data))
        except (EventInvalid, WorkflowError) as error:
            text = str(error)
    else:
        if interface in ("admin", "bulk"):
            url, hidden_fields, html = get_form_page(client, interface, event, run)
            assert ('enctype="multipart/form-data"' in html) == (event in ("attach", "submit"))
            data |= hidden_fields
        else:
            row_url = get_run_url(run) if interface == "rest" else f"/api/expenses/{run.object_id}/"
            url = f"{row_url}events/{event}/"
        text = client.post(url, data, format="multipart", follow=True).text
    return run.history.count() > entry_count, text


@pytest.mark.parametrize("interface", INTERFACES)
def test_form_limits_its_choices_with_the_row(interface, user, run):
    is_accepted, text = send(interface, user, run, "link_own", memo=Memo.objects.create(tenant="b").pk)
    assert (is_accepted, "Select a valid choice" in text) == (False, True)
    assert send(interface, user, run, "link_own", memo=Memo.objects.create().pk)[0]


def test_rest_describes_the_form_of_each_row(superuser):
    admin = create_user(is_superuser=True, username="admin")
    for tenant in "ab":
        ExpenseFlow.start(Expense.objects.create(tenant=tenant))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExpenseFlow.link_own, "permission", None)
        runs = build_client(admin).get(f"{API_URL}runs/").json()["results"]
    assert [run["events"][-1]["fields"][0]["help_text"] for run in runs] == ["For admin in b", "For admin in a"]
    workflows = {workflow["name"]: workflow for workflow in superuser.get(f"{API_URL}workflows/").json()["results"]}
    types = [event["fields"][0]["type"] for event in workflows["tenants.ExpenseFlow"]["events"]]
    assert types == ["file", "file", "choice", "choice"]


def test_form_receives_only_the_parameters_that_it_declares(user, run):
    class InheritingForm(OwnLinkForm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class ActorForm(forms.Form):
        def __init__(self, actor: UndefinedName, **kwargs):  # noqa: F821
            super().__init__(**kwargs)
            self.actor = actor

    inheriting = build_form(Event([], form=InheritingForm), row=run.item, actor=user)
    assert (inheriting.fields["memo"].help_text, inheriting.is_bound) == ("For ann in a", False)
    assert build_form(Event([], form=ActorForm), row=run.item, actor=user, data={}).actor == user


@pytest.mark.parametrize("interface", STAFF_INTERFACES)
@pytest.mark.parametrize("hidden_fields", [{"tenant": "b"}, {"secret": True}])
def test_staff_can_choose_only_rows_that_their_admin_shows(interface, user, run, hidden_fields):
    visible, hidden = Claim.objects.create(), Claim.objects.create(**hidden_fields)
    for data in ({"claim": hidden.pk}, {"claims": [visible.pk, hidden.pk]}):
        is_accepted, text = send(interface, user, run, "link", **data)
        assert (is_accepted, "Select a valid choice" in text, str(hidden) in text) == (False, True, False)
    if interface != "rest":
        html = get_form_page(build_client(user), interface, "link", run)[2]
        assert (html.count(str(visible)), html.count(str(hidden))) == (2, 0)
    unregistered = Memo.objects.create(tenant="b")
    assert send(interface, user, run, "link", claim=visible.pk, claims=[visible.pk], memo=unregistered.pk)[0]


@pytest.mark.parametrize("interface", STAFF_INTERFACES)
def test_staff_without_the_view_permission_can_choose_no_row(interface, run):
    assert not send(interface, create_user("change_expense"), run, "link", claim=Claim.objects.create().pk)[0]


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("method", ["assign", "row_save", "field_save", "related"])
def test_accepted_upload_is_stored_once_and_a_rejected_one_is_deleted(interface, method, user, run, media_root):
    def attach(content, **data):
        return send(interface, user, run, "attach", receipt=SimpleUploadedFile("r.txt", content), method=method, **data)

    def read_latest_file():
        with (Attachment.objects.latest("pk").file if method == "related" else run.item.receipt).open() as file:
            return file.read()

    assert attach(b"first")[0]
    is_accepted, text = attach(b"rejected", rejection="The scan is blurred")
    assert (is_accepted, "The scan is blurred" in text) == (False, True)
    assert (read_stored_files(media_root), read_latest_file()) == ([b"first"], b"first")
    assert attach(b"second")[0]
    assert (read_stored_files(media_root), read_latest_file()) == ([b"first", b"second"], b"second")


@pytest.mark.parametrize("interface", INTERFACES)
def test_model_form_upload_is_stored_once(interface, user, run, media_root):
    assert send(interface, user, run, "submit", receipt=SimpleUploadedFile("r.txt", b"scan"))[0]
    assert (read_stored_files(media_root), run.item.receipt.name, run.item.status) == ([b"scan"], "r.txt", "filed")


@pytest.mark.parametrize("interface", INTERFACES)
def test_upload_size_is_limited(interface, user, run, settings, media_root):
    settings.SAGAS = {"MAX_UPLOAD_BYTES": 4}
    is_accepted, text = send(interface, user, run, "attach", receipt=SimpleUploadedFile("r.txt", b"12345"))
    assert (is_accepted, "The file is too large (5" in text, read_stored_files(media_root)) == (False, True, [])
    assert send(interface, user, run, "attach", receipt=SimpleUploadedFile("r.txt", b"1234"))[0]


@pytest.mark.parametrize("memory_limit", [0, 1000])
def test_bulk_action_gives_each_row_the_whole_upload(user, settings, memory_limit, media_root):
    settings.FILE_UPLOAD_MAX_MEMORY_SIZE = memory_limit
    runs, client = [ExpenseFlow.start(Expense.objects.create()) for _ in range(3)], build_client(user)
    url, data, _html = get_form_page(client, "bulk", "attach", *runs)
    client.post(url, data | {"receipt": SimpleUploadedFile("r.txt", b"scan")}, format="multipart")
    assert (read_stored_files(media_root), len({run.item.receipt.name for run in runs})) == ([b"scan"] * 3, 3)


def test_repeated_upload_is_stored_once_and_other_content_is_rejected(user, run, media_root):
    client, url = build_client(user), get_run_url(run, "events/attach/")
    bodies = [{"receipt": SimpleUploadedFile("r.txt", content)} for content in (b"scan", b"scan", b"other")]
    responses = [client.post(url, body, format="multipart", headers={"Idempotency-Key": "k"}) for body in bodies]
    assert ([each.status_code for each in responses], read_stored_files(media_root)) == ([200, 200, 422], [b"scan"])


def test_rejection_does_not_delete_a_file_that_existed_in_an_overwriting_storage(user, run, settings, media_root):
    backend = {"BACKEND": "django.core.files.storage.FileSystemStorage", "OPTIONS": {"allow_overwrite": True}}
    settings.STORAGES = {**settings.STORAGES, "default": backend}
    for rejection in ("", "no"):
        upload = SimpleUploadedFile("r.txt", b"scan")
        send("python", user, run, "attach", receipt=upload, method="field_save", rejection=rejection)
    assert read_stored_files(media_root) == [b"scan"]


def test_upload_that_no_handler_can_store_is_an_error(user, run, monkeypatch):
    monkeypatch.setattr(ExpenseFlow.link, "form", ExpenseFlow.attach.form)
    with pytest.raises(UsageError, match="receipt"):
        ExpenseFlow.link.send(run.item, user, {"receipt": SimpleUploadedFile("r.txt", b"scan")})


def test_json_string_is_not_accepted_as_a_file(user, run):
    response = build_client(user).post(get_run_url(run, "events/attach/"), {"receipt": "r.txt"})
    assert response.json()["errors"] == {"receipt": ["Expected a file. Send the request as multipart/form-data."]}


@pytest.mark.browser
@pytest.mark.django_db(transaction=True)
def test_clerk_uploads_a_file_in_a_browser(live_server, page, user, run, settings, media_root):
    settings.SAGAS = {"MAX_UPLOAD_BYTES": 4}
    session_id = build_client(user).cookies["sessionid"].value
    page.context.add_cookies([{"name": "sessionid", "value": session_id, "url": live_server.url}])
    page.goto(live_server.url + reverse("admin:tenants_expense_change", args=[run.object_id]))
    page.get_by_role("button", name="Attach").click()
    for content, expected_text in ((b"too long", "The file is too large"), (b"scan", "was sent")):
        page.set_input_files("[name=receipt]", {"name": "r.txt", "mimeType": "text/plain", "buffer": content})
        page.get_by_role("button", name="Attach").click()
        page.get_by_text(expected_text).wait_for()
    assert (read_stored_files(media_root), run.item.receipt.name) == ([b"scan"], "r.txt")
