from datetime import timedelta

import pytest
from django.urls import reverse

from sagas.models import Occurrence, Run
from sagas.testing import settle
from tests.apps.functions_app.workflows import multiply, return_later
from tests.apps.tenants.helpers import create_client, get_error, get_run_url


@pytest.fixture(autouse=True)
def url_configuration(settings):
    settings.ROOT_URLCONF = "tests.apps.tenants.urls"


@pytest.fixture
def manager():
    return create_client("view_function_runs", "manage_schedules", "view_values", "cancel_run", username="manager")


@pytest.fixture
def viewer():
    return create_client("view_function_runs", username="viewer")


def get_url(suffix=""):
    return f"{reverse('sagas-api:schedules')}tests.reconcile/{suffix}"


def test_function_run_needs_permission_and_has_usual_repairs(manager, viewer):
    finished, parked = multiply.start(21), return_later.start(1)
    settle()

    assert [client.get(get_run_url(finished)).json()["result"] for client in (manager, viewer)] == ["42", None]
    assert create_client("view_values", username="other").get(get_run_url(finished)).status_code == 404
    assert viewer.post(get_run_url(parked, "cancel/")).status_code == 403
    assert manager.post(get_run_url(parked, "cancel/")).json()["status"] == "cancelled"


def test_schedule_and_its_occurrences_are_listed(viewer, define_schedule, move_clock):
    define_schedule()
    settle()
    move_clock(hours=3)
    settle()

    [schedule] = viewer.get(reverse("sagas-api:schedules")).json()["results"]
    assert schedule == viewer.get(get_url()).json()
    assert (schedule["next_times"][0], schedule["skipped_count"]) == ("2027-01-01T04:00:00Z", 2)
    assert schedule["last_started"].items() >= {"run": str(Run.objects.get().id), "run_status": "succeeded"}.items()
    first_page = viewer.get(get_url("occurrences/"), {"status": "skipped", "limit": 1}).json()
    occurrences = first_page["results"] + viewer.get(first_page["next"]).json()["results"]
    assert [(each["scheduled_at"][11:13], each["skip_reason"], each["run_status"]) for each in occurrences] == [
        ("03", "overlap", None),
        ("02", "overlap", None),
    ]


@pytest.mark.parametrize("action", ["pause/", "resume/", "run/", "backfill/", "skip-queued/"])
def test_action_needs_both_permissions(viewer, define_schedule, action):
    define_schedule()
    other = create_client("manage_schedules", username="other")

    assert [client.post(get_url(action)).status_code for client in (viewer, other)] == [403, 404]
    assert other.get(reverse("sagas-api:schedules")).json()["results"] == []


def test_actions_change_schedule(manager, define_schedule):
    define_schedule(duration=timedelta(hours=1))
    period = {"start": "2026-12-31T23:00:00Z", "end": "2027-01-01T01:00:00+01:00"}

    assert manager.post(get_url("pause/")).json()["paused_at"] == "2027-01-01T00:30:00Z"
    first, second = (manager.post(get_url("run/"), headers={"Idempotency-Key": "once"}) for _ in range(2))
    assert (first.status_code, first.json(), second["Idempotent-Replayed"]) == (201, second.json(), "true")
    assert get_error(manager.post(get_url("run/"))) == (409, "cannot_start")
    assert manager.post(get_url("backfill/"), period).json() == {"queued_count": 2, "existing_count": 0}
    assert manager.post(get_url("skip-queued/")).json()["skipped_count"] == 2
    assert manager.post(get_url("resume/")).json()["paused_at"] is None
    assert Run.objects.count() == 1


@pytest.mark.parametrize(
    ("action", "body", "code"),
    [
        ("backfill/", {}, "invalid"),
        ("backfill/", {"start": "yesterday", "end": "2027-01-01T00:00Z"}, "invalid"),
        ("backfill/", {"start": "2020-01-01T00:00Z", "end": "2027-01-01T00:00Z"}, "invalid_backfill"),
        ("run/", {"scheduled_at": "2027-01-01T00:00Z"}, "invalid"),
    ],
)
def test_invalid_body_stores_nothing(manager, define_schedule, action, body, code):
    define_schedule()

    assert get_error(manager.post(get_url(action), body)) == (400, code)
    assert not Occurrence.objects.exists()
