"""The inbox's pages, in both skins."""

import re
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
from django.contrib.auth.models import Permission, User
from django.core.files.base import ContentFile
from django.db import connection
from django.template import RequestContext, Template
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from sagas import claim
from sagas.inbox import lists
from sagas.models import Delegation
from tests.admin.client import StaffClient
from tests.apps import approvals
from tests.apps.approvals.admin import ClaimAdmin
from tests.apps.approvals.flows import ClaimFlow
from tests.apps.approvals.models import Claim
from tests.support.pseudo_locale import activate_pseudo_locale, crawl_pages, find_untranslated
from tests.support.queries import count_reads

pytestmark = pytest.mark.urls("tests.apps.approvals.urls")


@pytest.fixture(params=["/inbox/", "/admin/sagas/inbox/"])
def inbox(request, users):
    """The URL of one skin's list."""
    if request.param.startswith("/admin/"):
        User.objects.update(is_staff=True)
    return request.param


def create_client(user):
    client = Client()
    client.force_login(user)
    return client


def get_titles(response):
    return [item.title for item, *_ in response.context["rows"]]


def test_tabs_filters_and_order(inbox, users, start_claim, add_delegation, monkeypatch):
    add_delegation(users.director, users.fay)
    past = timezone.now() - timedelta(days=1)
    start_claim(title="Late taxi", manager=users.fay, due_at=past)
    start_claim(title="Hotel", manager=users.fay, amount=900)
    claim(start_claim(title="Claimed", status="finance")[1], users.fay)
    start_claim(title="Pooled", status="finance")
    start_claim(title="Covered", manager=users.director)
    start_claim(title="Foreign")
    client = create_client(users.fay)
    assert [tab.count_text for tab in client.get(inbox).context["tabs"]] == ["3", "1", "1"]
    for query, expected in {
        "": ["Hotel", "Claimed", "Late taxi"],
        "sort=due": ["Late taxi", "Hotel", "Claimed"],
        "tab=available": ["Pooled"],
        "tab=delegated": ["Covered"],
        "q=TAXI late": ["Late taxi"],
        "overdue=on": ["Late taxi"],
        "tab=mine&show=approvals.ClaimFlow/finance": ["Claimed"],
        "tab=other&show=missing&q=%00": ["Hotel", "Claimed", "Late taxi"],
        "after=invalid": ["Hotel", "Claimed", "Late taxi"],
    }.items():
        assert get_titles(client.get(f"{inbox}?{query}", follow=True)) == expected, query
    monkeypatch.setattr(lists, "PAGE_SIZE", 2)
    assert get_titles(client.get(client.get(inbox).context["next_url"])) == ["Late taxi"]


def test_list_has_a_constant_query_count(inbox, users, start_claim, add_delegation):
    client, counts = create_client(users.fay), []
    for delegators in ([users.director], [users.manager, users.fred]):
        for user in delegators:
            add_delegation(user, users.fay)
            for values in ({"manager": user}, {"manager": users.fay}, {"status": "finance"}):
                start_claim(**values)
        with CaptureQueriesContext(connection) as queries:
            assert all(get_titles(client.get(inbox, {"tab": tab})) for tab in lists.Tab)
        counts.append(count_reads(queries))
    assert counts[0] == counts[1] <= 42


def test_item_page_shows_only_what_is_declared(inbox, users, start_claim, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    _, run = start_claim(title="<b>Taxi</b>\nride", amount=77, receipt=ContentFile(b"<script>", "receipt.html"))
    url, client = f"{inbox}{run.work_item.id}/", create_client(users.manager)
    for text in (client.get(inbox).text, (page := client.get(url).text)):
        assert "&lt;b&gt;Taxi" in text and "<b>" not in text and "undeclared-value" not in text
    assert ">77<" in page and f'href="{url}files/receipt/">receipt.html' in page
    download = client.get(f"{url}files/receipt/")
    assert (b"".join(download), download["Content-Disposition"]) == (b"<script>", 'attachment; filename="receipt.html"')
    assert client.get(f"{url}files/secret/").status_code == 404
    other = create_client(users.fay)
    assert [other.get(url).status_code, other.get(f"{url}files/receipt/").status_code] == [404, 404]
    assert {other.post(url + path).status_code for path in ("claim/", "release/", "assign/", "events/approve/")} == {
        404
    }
    assert Client().get(url).status_code == 302
    assigner = create_client(users.lead)
    assert ">77<" not in assigner.get(url).text and assigner.get(f"{url}files/receipt/").status_code == 404
    assert assigner.post(f"{url}events/approve/").status_code == 404


def test_data_of_decisions_is_shown_to_its_sender_and_with_view_values(inbox, users, start_claim, add_delegation):
    add_delegation(users.manager, users.deputy)
    row, run = start_claim()
    ClaimFlow.send_back.send(row, actor=users.deputy, data={"comment": "Private remark"})
    ClaimFlow.resubmit.send(row)
    url = f"{inbox}{run.work_item.id}/"
    page = create_client(users.manager).get(url).text
    assert "deputy on behalf of manager" in page and "Private remark" not in page
    assert "Private remark" in create_client(users.deputy).get(url).text
    users.manager.user_permissions.add(Permission.objects.get(codename="view_values"))
    assert "Private remark" in create_client(users.manager).get(url).text


def test_acting_leads_to_the_next_item_and_counts_once(inbox, users, start_claim):
    first, second = (start_claim()[1].work_item for _ in range(2))
    client, url = create_client(users.manager), f"{inbox}{first.id}/events/send_back/"
    assert "at most 100 characters" in client.post(url, {"comment": "x" * 101, "_key": "a"}).text
    for _ in range(2):
        assert client.post(url, {"comment": "No", "_key": "a"}).url == f"{inbox}{second.id}/?tab=mine"
    ClaimFlow.resubmit.send(first.run.item)
    stale = client.post(url, {"comment": "Typed text", "_key": "b"})
    assert (stale.status_code, "Typed text" in stale.text, first.run.item.status) == (409, True, "review")
    assert "was closed" in client.get(f"{inbox}{first.id}/").text


def test_pages_are_translated(inbox, users, start_claim, add_delegation):
    staff = StaffClient("assigner", is_superuser=True)
    add_delegation(staff.user, users.deputy)
    row, run = start_claim(title="Taxi", manager=staff.user, due_at=timezone.now() - timedelta(days=1))
    paths = ["", "?tab=available", f"{run.work_item.id}/", "delegation/", "workload/"]

    with activate_pseudo_locale():
        pages = list(crawl_pages(staff, [inbox + path for path in paths]))

    assert find_untranslated(pages, approvals, [row, *User.objects.all()]) == set()


def test_claim_and_release(inbox, users, start_claim):
    _, run = start_claim(status="finance")
    url, client = f"{inbox}{run.work_item.id}/", create_client(users.fay)
    for action, expected in (("claim", users.fay), ("claim", users.fay), ("release", None), ("release", None)):
        assert f"You have {action}" in client.post(f"{url}{action}/", follow=True).text
        assert run.work_item.assignee == expected
    assert run.history.count() == 3


def test_outdated_exclusion_is_corrected_when_the_item_is_opened(inbox, users, start_claim):
    _, run = start_claim(status="finance")
    Claim.objects.update(employee=users.fay)
    client = create_client(users.fay)
    assert client.get(f"{inbox}{run.work_item.id}/").status_code == 404
    assert get_titles(client.get(inbox)) == []


def test_bulk_approval(inbox, users, start_claim):
    runs = [start_claim()[1], start_claim()[1], start_claim(manager=users.director, title="Foreign")[1]]
    client, ids = create_client(users.manager), [run.work_item.id for run in runs]
    assert [event.name for event in client.get(inbox).context["bulk_events"]] == ["approve"]
    for _ in range(2):
        page = client.post(f"{inbox}bulk/", {"item": [*ids, uuid4()], "event": "approve", "_key": "a"}, follow=True)
        assert "Done for 2 items" in page.text and "Foreign" not in page.text
    assert [run.item.status for run in runs] == ["finance", "finance", "review"]
    assert client.post(f"{inbox}bulk/", {"item": "1"}).status_code == 400


def test_users_set_and_end_their_own_delegations(inbox, users):
    client, url = create_client(users.manager), f"{inbox}delegation/"
    values = {"delegate": "deputy", "starts_at": "2020-01-01T09:00", "ends_at": "2100-01-01T09:00"}
    for changes in ({"delegate": "Deputy"}, {"delegate": "manager"}, {"ends_at": "2019-01-01T09:00"}):
        assert list(client.post(url, values | changes).context["form"].errors) == list(changes)
    assert "director" not in client.get(url).text
    for _ in range(2):
        client.post(url, values)
    delegation = Delegation.objects.get(user=users.manager, delegate=users.deputy)
    for user, expected_count in ((users.deputy, 1), (users.manager, 0)):
        create_client(user).post(f"{url}{delegation.id}/end/")
        assert Delegation.objects.count() == expected_count


def test_workload_and_reassignment(inbox, users, start_claim):
    runs = [start_claim(due_at=timezone.now())[1], start_claim()[1], start_claim(employee=users.deputy)[1]]
    client, url = create_client(users.lead), f"{inbox}workload/items/?user={users.manager.pk}"
    assert [create_client(users.manager).get(each).status_code for each in (f"{inbox}workload/", url)] == [403, 403]
    assert client.get(f"{inbox}workload/").context["rows"] == [(users.manager, url, 3, 1)]
    assert "Not reassigned: 1" in client.post(url, {"assignee": "deputy"}, follow=True).text
    assign_url = f"{inbox}{runs[2].work_item.id}/assign/"
    assert create_client(users.manager).post(assign_url, {"assignee": "director"}).status_code == 403
    assert "is excluded" in client.post(assign_url, {"assignee": "deputy"}).text
    client.post(assign_url, {"assignee": "director", "reason": "Holiday"})
    assert [run.work_item.assignee for run in runs] == [users.deputy, users.deputy, users.director]


def test_assigner_sees_only_the_rows_of_the_admins_queryset(inbox, users, start_claim, monkeypatch):
    monkeypatch.setattr(ClaimAdmin, "get_queryset", lambda self, request: Claim.objects.filter(title="Ours"))
    items, client = [start_claim(title=title)[1].work_item for title in ("Ours", "Theirs")], create_client(users.lead)
    assert [client.get(f"{inbox}{item.id}/").status_code for item in items] == [200, 404]
    assert client.get(f"{inbox}workload/").context["rows"][0][2] == 1


def test_admin_lists_unassigned_states_and_unactionable_items(users, start_claim):
    start_claim(title="Sent back", status="returned")
    row, run = start_claim(title="Orphaned", manager=None)
    client = create_client(users.root)
    for url in ("/admin/sagas/inbox/", "/admin/sagas/inbox/?tab=unassigned"):
        assert "Resubmit" in client.get(url).text and "Approve" not in client.get(url).text
    for url in ("/admin/sagas/overview/", f"/admin/approvals/claim/{row.pk}/change/"):
        assert f'href="/admin/sagas/inbox/{run.work_item.id}/"' in client.get(url).text
    assert get_titles(client.get("/inbox/workload/items/?unactionable=1")) == ["Orphaned"]


def test_template_tag(users, start_claim, rf):
    def render_panel(user):
        request = rf.get("/claims/?page=2")
        request.user = user
        return Template("{% load sagas_inbox %}{% workflow_panel row %}").render(RequestContext(request, {"row": row}))

    row, run = start_claim()
    assert "Review" in render_panel(users.fay) and "Approve" not in render_panel(users.fay)
    url, client = re.search(r'"([^"]+/send_back/)"', render_panel(users.manager))[1], create_client(users.manager)
    assert create_client(users.root).get(url).status_code == 404
    assert 'name="comment"' in client.get(url).text
    for _ in range(2):
        assert client.post(url, {"comment": "No", "_key": "a"}).url == "/claims/?page=2"
    assert (run.item.status, client.post(url, {"comment": "No", "_key": "b"}).status_code) == ("returned", 409)


def test_site_overrides_the_base_template_in_one_file(users, settings, tmp_path):
    (tmp_path / "sagas/inbox").mkdir(parents=True)
    (tmp_path / "sagas/inbox/base.html").write_text("Our brand {% block content %}{% endblock %}")
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    page = create_client(users.manager).get("/inbox/").text
    assert page.startswith("Our brand") and "inbox.css" in page and "Delegated to me" in page


def test_template_name_extends_the_item_page(inbox, users, start_claim, settings, tmp_path, monkeypatch):
    block = "{% block details %}Twice: {{ row.amount|add:row.amount }}{% endblock %}"
    (tmp_path / "claim.html").write_text('{% extends "sagas/inbox/item.html" %}' + block)
    settings.TEMPLATES = [settings.TEMPLATES[0] | {"DIRS": [tmp_path]}]
    monkeypatch.setattr(
        ClaimFlow.review, "assignment", replace(ClaimFlow.review.assignment, template_name="claim.html")
    )
    page = create_client(users.manager).get(f"{inbox}{start_claim()[1].work_item.id}/").text
    assert "Twice: 20" in page and "Approve" in page


def test_event_that_stays_in_the_state_returns_to_its_item(inbox, users, start_claim, monkeypatch):
    monkeypatch.setattr(ClaimFlow.approve, "target", None)
    url = f"{inbox}{start_claim()[1].work_item.id}/"
    response = create_client(users.manager).post(f"{url}events/approve/", follow=True)
    assert (response.redirect_chain, "“Approve” was sent" in response.text) == ([(url, 302)], True)
