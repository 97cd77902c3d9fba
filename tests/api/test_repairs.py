import pytest

from sagas.testing import settle
from tests.apps.tenants.helpers import (
    EDIT_PERMISSIONS,
    REPAIR_PERMISSIONS,
    VIEW_PERMISSIONS,
    create_client,
    create_stuck_run,
    get_error,
    get_run_url,
    start_bundle_run,
    start_claim_run,
)
from tests.apps.tenants.models import Claim
from tests.support.worker_utils import create_stuck_undo_activity, retry_and_lease_attempt

# The stuck function, the URL suffix, the permission, the history kind and the run's final status.
REPAIRS = [
    ("quote", "retry/", "retry_run", "retried", "succeeded"),
    ("quote", "cancel/", "cancel_run", "cancelled", "cancelled"),
    ("quote", "restart/", "restart_run", "restarted", "succeeded"),
    ("charge", "legs/{leg}/retry/", "retry_run", "retried", "succeeded"),
    ("charge", "legs/{leg}/fail/", "fail_activity", "activity_failed", "failed"),
    ("release", "compensations/{leg}/retry/", "retry_run", "retried", "failed"),
    ("release", "compensations/{leg}/skip/", "skip_undo", "undo_skipped", "failed"),
]


@pytest.mark.parametrize(("function", "suffix", "permission", "kind", "end"), REPAIRS)
def test_repair_requires_its_permission_and_records_its_reason(function, suffix, permission, kind, end):
    run = create_stuck_run(function)
    url = get_run_url(run, suffix.format(leg=run.legs.values_list("id", flat=True).first()))
    others = create_client(*EDIT_PERMISSIONS, *(set(REPAIR_PERMISSIONS) - {permission}))
    assert get_error(others.post(url, {"reason": "why"})) == (403, "permission_denied")
    assert (
        create_client(*VIEW_PERMISSIONS, *REPAIR_PERMISSIONS, tenant="b").post(url, {"reason": "why"}).status_code
        == 404
    )
    response = create_client(*VIEW_PERMISSIONS, permission, username="ops").post(url, {"reason": " why "})
    assert (response.status_code, response.json()["id"]) == (200, str(run.id))
    assert response.json()["status"] != "stuck"
    settle()
    run.refresh_from_db()
    assert run.status == end
    assert list(run.history.filter(kind=kind).values_list("actor_name", "reason")) == [("ops", "why")]


@pytest.mark.parametrize(("function", "suffix"), [("charge", "legs/{}/fail/"), ("release", "compensations/{}/skip/")])
def test_failing_an_activity_or_skipping_an_undo_requires_a_reason(operator, function, suffix):
    run = create_stuck_run(function)
    response = operator.post(get_run_url(run, suffix.format(run.legs.get().id)), {"reason": " "})
    assert get_error(response) == (400, "invalid")
    assert list(response.json()["errors"]) == ["reason"]


def test_record_that_is_not_stuck_cannot_be_repaired(operator):
    run = start_bundle_run(Claim.objects.create())
    leg = run.legs.get(label="reserve")
    for suffix in ("retry/", f"legs/{leg.id}/retry/", f"legs/{leg.id}/fail/", f"compensations/{leg.id}/skip/"):
        assert get_error(operator.post(get_run_url(run, suffix), {"reason": "why"})) == (409, "cannot_repair")


def test_leg_of_another_run_is_not_found(operator):
    leg = create_stuck_run("charge").legs.get()
    assert get_error(operator.post(get_run_url(start_claim_run(), f"legs/{leg.id}/retry/"))) == (404, "not_found")


def test_finished_run_cannot_be_cancelled(operator):
    run = start_claim_run()
    assert operator.post(get_run_url(run, "cancel/")).json()["state"] == "withdrawn"
    settle()
    assert get_error(operator.post(get_run_url(run, "cancel/"))) == (409, "cannot_cancel")


def test_repair_with_a_stale_visit_is_rejected(operator):
    run = start_claim_run()
    operator.post(get_run_url(run, "events/rework/"))
    assert get_error(operator.post(get_run_url(run, "cancel/"), {"visit": run.visit})) == (409, "cannot_cancel")


def test_restart_lists_repeated_steps_unless_forced(operator):
    run = start_bundle_run(Claim.objects.create())
    rejected = operator.post(get_run_url(run, "restart/"), {"force": "false"})
    assert (*get_error(rejected), rejected.json()["steps"]) == (409, "cannot_restart", ["quote", "claims"])
    assert operator.post(get_run_url(run, "restart/"), {"force": True}).json()["visit"] == run.visit + 1


def test_unwinding_cancelled_run_cannot_be_cancelled_again(operator):
    run = start_bundle_run(Claim.objects.create())
    assert operator.post(get_run_url(run, "cancel/")).json()["status"] == "unwinding"
    assert get_error(operator.post(get_run_url(run, "cancel/"))) == (409, "cannot_cancel")


def test_only_a_running_attempt_can_be_abandoned():
    run = create_stuck_run("charge")
    url = get_run_url(run, f"legs/{run.legs.values_list('id', flat=True).first()}/abandon/")
    client = create_client(*VIEW_PERMISSIONS, "retry_run", username="ops")
    assert client.post(url, {}).status_code == 409
    job = retry_and_lease_attempt(run)
    assert get_error(create_client(*EDIT_PERMISSIONS).post(url, {})) == (403, "permission_denied")

    assert client.post(url, {"reason": "why"}).status_code == 200

    assert list(run.history.filter(kind="abandoned").values_list("actor_name", "reason")) == [("ops", "why")]
    assert not run.jobs.filter(lease_token=job.lease_token).exists()


def test_running_attempt_of_undo_can_be_abandoned(admin_client):
    job = retry_and_lease_attempt(run := create_stuck_undo_activity())
    url = get_run_url(run, f"compensations/{job.record_id}/abandon/")

    assert [admin_client.post(url, {}, "application/json").status_code for _ in range(2)] == [200, 409]


@pytest.mark.parametrize(("function", "suffix"), [("charge", "legs/{}/fail/"), ("release", "compensations/{}/skip/")])
def test_repair_of_a_record_rejects_a_stale_visit(operator, function, suffix):
    run = create_stuck_run(function)
    url = get_run_url(run, suffix.format(run.legs.get().id))
    assert get_error(operator.post(f"{url}?visit={run.visit + 1}", {"reason": "why"})) == (409, "cannot_repair")
    assert operator.post(url, {"reason": "why", "visit": run.visit}).status_code == 200
