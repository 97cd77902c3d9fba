from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from django import forms
from django.db import connection
from django.urls import reverse
from django.utils import translation
from rest_framework.test import APIClient

from sagas.api import views
from sagas.api.forms import bind_body
from sagas.errors import EventForbidden, EventNotAllowed
from sagas.models import HistoryEntry, Run
from sagas.testing import settle
from tests.apps.tenants.helpers import (
    API_URL,
    EDIT_PERMISSIONS,
    build_client,
    create_user,
    get_error,
    get_run_url,
    start_claim_run,
)
from tests.apps.tenants.models import Claim, Voucher
from tests.apps.tenants.workflows import ClaimFlow


def get_accepted_events(run):
    return list(run.history.filter(kind="event").values_list("name", flat=True))


def test_event_changes_the_status_and_returns_the_run(clerk):
    run = start_claim_run()
    response = clerk.post(get_run_url(run, "events/Approve /"))
    assert (response.status_code, response.json()["state"], run.item.status) == (200, "paying", "paying")
    assert [event["name"] for event in response.json()["events"]] == ["confirm"]


def test_early_event_is_held_and_then_applied(clerk):
    run = start_claim_run()
    response = clerk.post(get_run_url(run, "events/confirm/"))
    assert (response.status_code, response.json()["state"]) == (202, "review")
    clerk.post(get_run_url(run, "events/approve/"))
    settle()
    assert run.item.status == "paid"


def test_each_rejection_has_its_own_code_and_writes_nothing(clerk):
    run, paying, ended = start_claim_run(), start_claim_run(status="paying"), start_claim_run()
    ClaimFlow.bounce.send(ended.item)
    before = HistoryEntry.objects.count()
    assert get_error(clerk.post(get_run_url(run, "events/aprove/"))) == (404, "unknown_event")
    assert get_error(clerk.post(get_run_url(run, "events/bounce/"))) == (403, "event_forbidden")
    invalid = clerk.post(get_run_url(run, "events/reject/"), {"reason": " "})
    assert get_error(invalid) == (400, "event_invalid")
    assert invalid.json()["errors"] == {"reason": ["This field is required."]}
    wrong_state, finished = (
        clerk.post(get_run_url(paying, "events/approve/")),
        clerk.post(get_run_url(ended, "events/approve/")),
    )
    assert get_error(wrong_state) == get_error(finished) == (409, "event_not_allowed")
    assert "paying" in wrong_state.json()["detail"]
    assert "has ended" in finished.json()["detail"]
    assert HistoryEntry.objects.count() == before
    assert not Run.objects.exclude(held_event_count=0).exists()


def test_handler_can_reject_the_event(clerk):
    response = clerk.post(get_run_url(start_claim_run(), "events/annotate/"), {"text": "reject"})
    assert (response.status_code, response.json()) == (
        409,
        {"detail": "No notes today \ud800", "code": "workflow_error"},
    )


def test_repeated_key_has_no_effect_after_the_run_ends(clerk):
    run = start_claim_run()
    for _ in range(2):
        response = clerk.post(get_run_url(run, "events/reject/"), {"reason": "no"}, headers={"Idempotency-Key": "k"})
        assert (response.status_code, response.json()["status"]) == (200, "failed")
    assert get_accepted_events(run) == ["reject"]


def test_stale_visit_is_rejected(clerk):
    run = start_claim_run()
    visit = clerk.post(get_run_url(run, f"events/rework/?visit={run.visit}")).json()["visit"]
    assert get_error(clerk.post(get_run_url(run, f"events/approve/?visit={run.visit}"))) == (409, "event_not_allowed")
    assert clerk.post(get_run_url(run, f"events/approve/?visit={visit}")).status_code == 200


def test_finished_run_does_not_forward_events_to_the_next_run(clerk):
    old = start_claim_run()
    ClaimFlow.bounce.send(old.item)
    Claim.objects.update(status="")
    new = ClaimFlow.start(old.item)
    assert get_error(clerk.post(get_run_url(old, "events/approve/"))) == (409, "event_not_allowed")
    assert get_accepted_events(new) == []


def test_events_describe_their_fields(clerk):
    Voucher.objects.create(tenant="b")
    events = {event["name"]: event["fields"] for event in clerk.get(get_run_url(start_claim_run())).json()["events"]}
    assert list(events) == ["approve", "reject", "rework", "annotate"]
    reason = {"name": "reason", "type": "string", "label": "Reason", "required": True, "choices": None}
    assert events["reject"] == [{**reason, "help_text": "The claimant reads this."}]
    fields = {field["name"]: field for field in events["annotate"]}
    types = "string integer decimal number date datetime boolean choice choices choice json"
    assert [field["type"] for field in fields.values()] == types.split()
    assert fields["size"]["choices"] == [{"value": "s", "label": "Small"}, {"value": "l", "label": "Large"}]
    assert fields["voucher"]["choices"] is None


@pytest.mark.parametrize(
    ("body", "cleaned"),
    [
        ('{"amount": 12345678901234567.89}', "{'amount': Decimal('12345678901234567.89')}"),
        ('{"count": 3, "ratio": 0.5, "text": 7}', "{'text': '7', 'count': 3, 'ratio': 0.5}"),
        ('{"urgent": true, "tags": ["x", "y"]}', "{'urgent': True, 'tags': ['x', 'y']}"),
        ('{"urgent": " False", "day": null}', "{}"),
        ('{"extra": "12"}', "{'extra': '12'}"),
        ('{"extra": {"a": [1.5, null]}}', "{'extra': {'a': [1.5, None]}}"),
    ],
)
def test_json_values_are_converted_for_the_form(clerk, body, cleaned):
    run = start_claim_run()
    assert clerk.post(get_run_url(run, "events/annotate/"), body, content_type="application/json").status_code == 200
    assert run.item.note == cleaned


@pytest.mark.parametrize(
    "options",
    [
        {"data": "tags=x&tags=y", "content_type": "application/x-www-form-urlencoded"},
        {"data": {"tags": ["x", "y"]}, "format": "multipart"},
    ],
)
def test_form_encoded_bodies_are_accepted(clerk, options):
    run = start_claim_run()
    clerk.post(get_run_url(run, "events/annotate/"), **options)
    assert run.item.note == "{'tags': ['x', 'y']}"


def test_get_request_changes_nothing(operator):
    run = start_claim_run()
    for suffix in ("events/approve/", "cancel/", "retry/", "restart/"):
        assert get_error(operator.get(get_run_url(run, suffix))) == (405, "method_not_allowed")
    assert run.history.count() == 1


def test_session_authentication_requires_a_csrf_token():
    run, client = start_claim_run(), APIClient(enforce_csrf_checks=True)
    client.force_login(create_user(*EDIT_PERMISSIONS))
    assert "CSRF" in client.post(get_run_url(run, "events/approve/")).json()["detail"]
    assert get_accepted_events(run) == []
    client.cookies["csrftoken"] = "a" * 32
    assert client.post(get_run_url(run, "events/approve/"), headers={"X-CSRFToken": "a" * 32}).status_code == 200


@pytest.mark.parametrize("crashes", [False, True])
def test_atomic_requests_roll_back_on_error(clerk, monkeypatch, crashes):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    run, unstarted = start_claim_run(), Claim.objects.create()
    if crashes:
        monkeypatch.setattr(views, "build_run_response", lambda *args, **kwargs: 1 / 0)
        clerk.raise_request_exception = False
    started = clerk.post(f"{API_URL}runs/", {"workflow": "tenants.ClaimFlow", "object_id": unstarted.pk})
    sent = clerk.post(get_run_url(run, "events/approve/"))
    results = (started.status_code, sent.status_code, Run.objects.count(), get_accepted_events(run), run.item.status)
    assert results == ((500, 500, 1, [], "review") if crashes else (201, 200, 2, ["approve"], "paying"))


@pytest.mark.parametrize("suffix", ["events/approve/", "events/annotate/", "cancel/", "restart/"])
@pytest.mark.parametrize("location", ["query", "json", "multipart"])
def test_visit_is_accepted_in_the_query_and_in_the_body(operator, suffix, location):
    run = start_claim_run()

    def post(visit):
        if location == "query":
            return operator.post(get_run_url(run, f"{suffix}?visit={visit}"))
        return operator.post(get_run_url(run, suffix), {"visit": visit}, format=location)

    assert (post(run.visit + 1).status_code, run.history.count()) == (409, 1)
    assert get_error(operator.post(get_run_url(run, f"{suffix}?visit=1"), {"visit": 2})) == (400, "invalid")
    assert post(run.visit).status_code == 200


@pytest.mark.parametrize(
    ("values", "expected"), [(["0", "no", "OFF", "false", ""], "{}"), (["1", "yes", "on", "True"], "{'urgent': True}")]
)
def test_form_encoded_booleans_keep_their_meaning(clerk, values, expected):
    for value in values:
        run = start_claim_run()
        body = {"urgent": value, "csrfmiddlewaretoken": "token"}
        assert clerk.post(get_run_url(run, "events/annotate/"), body, format="multipart").status_code == 200
        assert run.item.note == expected


def test_values_do_not_depend_on_the_locale_or_the_widget(settings):
    class LocalForm(forms.Form):
        day = forms.DateField(input_formats=["%Y-%d-%m"])
        birthday = forms.DateField(widget=forms.SelectDateWidget)
        start = forms.SplitDateTimeField()
        amount = forms.DecimalField(localize=True)

    settings.USE_THOUSAND_SEPARATOR, settings.TIME_ZONE = True, "UTC"
    form = LocalForm({})
    body = {"day": "2027-03-04", "start_0": "2027-03-04", "start_1": "14:30", "amount": "1.500"}
    with translation.override("de"):
        bind_body(form, body | {"birthday_year": 2000, "birthday_month": 3, "birthday_day": 4})
        assert form.is_valid(), form.errors
    assert form.cleaned_data == {
        "day": date(2027, 3, 4),
        "birthday": date(2000, 3, 4),
        "start": datetime(2027, 3, 4, 14, 30, tzinfo=UTC),
        "amount": Decimal("1.5"),
    }


def test_wrong_state_is_reported_without_calling_the_permission_function(monkeypatch):
    calls, run = [], start_claim_run(slug="taxi", status="paying")
    monkeypatch.setattr(ClaimFlow.approve, "permission", lambda row, user: calls.append(user))
    viewer = create_user("view_claim")
    with pytest.raises(EventNotAllowed):
        ClaimFlow.approve.send(run.item, viewer)
    assert build_client(viewer).post(get_run_url(run, "events/approve/")).status_code == 409
    assert build_client(create_user(is_staff=False)).post("/api/claims/taxi/events/approve/").status_code == 409
    admin_url = f"{reverse('admin:sagas_run_send', args=[run.id, 'approve'])}?_visit={run.visit}"
    assert "is not possible in the state" in build_client(viewer).get(admin_url).text
    assert calls == []


def test_state_is_not_revealed_to_a_user_who_may_not_view_the_row():
    with pytest.raises(EventForbidden):
        ClaimFlow.approve.send(start_claim_run(status="paying").item, create_user())
