"""Worker processes that are killed or suspended."""

import signal

import pytest

from sagas import retry
from sagas.models import Compensation, Run
from tests.apps.worker_app import external_state
from tests.support.processes import wait_until
from tests.support.worker_utils import (
    get_effects,
    reload_run,
    start_scenario,
    suspend_between_transactions,
    wait_for_records,
    wait_for_result,
    wait_for_status,
)

pytestmark = pytest.mark.processes

SHORT_LEASE = {"LEASE": 1}


def test_runs_that_kill_worker_become_stuck_and_others_finish(deployment):
    fatal = [start_scenario("fatal_body"), start_scenario("fatal_activity")]
    healthy = [start_scenario("doubling", size) for size in range(3)]
    worker = None

    def restart_worker_and_check_runs():
        nonlocal worker
        if worker is None or not worker.is_alive:
            worker = deployment.start_command("sagas", "worker", "--skip-checks", SAGAS={"LEASE": 0.4})
        return not Run.objects.filter(status="running").exists()

    wait_until(restart_worker_and_check_runs, timeout=120)

    assert [wait_for_result(run) for run in healthy] == ["0", "2", "4"]
    assert [(reload_run(run).status, "5 times" in reload_run(run).error) for run in fatal] == [("stuck", True)] * 2
    assert len(external_state.read_records("crash")) <= 10

    external_state.set_flag("fixed")
    for run in fatal:
        wait_for_status(retry(run), "succeeded")


def test_interrupted_activity_uses_no_retry_and_keeps_idempotency_key(deployment):
    run = start_scenario("blocking_activity")
    for attempts in (1, 2):
        worker = deployment.start_worker(SAGAS=SHORT_LEASE)
        wait_for_records("blocked", attempts)
        worker.kill()
    external_state.set_flag("unblock")
    deployment.start_worker()

    assert wait_for_result(run) == "3"
    assert len({call["key"] for call in external_state.read_records("blocked")}) == 1
    assert get_effects(run.item) == ["before", "after"]


def test_interrupted_step_is_rolled_back(deployment):
    run = start_scenario("blocking_step")
    worker = deployment.start_worker(SAGAS=SHORT_LEASE)
    wait_for_records("blocked")
    worker.kill()
    external_state.set_flag("unblock")
    deployment.start_worker()

    wait_for_status(run, "succeeded")
    assert len(external_state.read_records("write")) == 2
    assert get_effects(run.item) == ["written"]


def test_suspended_worker_cannot_commit_after_lease_expiry(deployment):
    run = start_scenario("blocking_activity")
    stale = deployment.start_worker(SAGAS=SHORT_LEASE)
    wait_for_records("blocked")
    suspend_between_transactions(stale)
    successor = deployment.start_worker()
    first, second = wait_for_records("blocked", 2)

    # The stale attempt ends first, while the one that holds the lease is still running.
    suspend_between_transactions(successor)
    external_state.set_flag("unblock")
    stale.resume()
    wait_for_records("unblocked")
    stale.send_signal(signal.SIGTERM)
    assert stale.wait() == 0
    assert get_effects(run.item) == ["before"]

    successor.resume()
    assert wait_for_result(run) == "2"
    assert first["key"] == second["key"]
    assert get_effects(run.item) == ["before", "after"]


def test_lease_is_renewed_while_activity_runs(deployment):
    run = start_scenario("blocking_activity")
    deployment.start_workers(2, SAGAS={"LEASE": 1.5})
    wait_for_records("blocked")

    wait_for_status(start_scenario("sleeping", 2), "succeeded")
    external_state.set_flag("unblock")

    assert wait_for_result(run) == "1"
    assert len(external_state.read_records("blocked")) == 1


def test_kill_during_unwinding_repeats_no_finished_undo_and_failing_undo_becomes_stuck(deployment):
    run = start_scenario("unwinding")
    worker = deployment.start_worker(SAGAS=SHORT_LEASE)
    wait_for_records("undo-second")
    worker.kill()
    external_state.set_flag("broken")
    deployment.start_worker()

    wait_for_status(run, "stuck")
    undos = Compensation.objects.filter(run=run).order_by("position")
    assert [undo.status for undo in undos] == ["pending", "stuck", "done"]

    external_state.set_flag("fixed")
    external_state.set_flag("unblock")
    wait_for_status(retry(run), "failed")
    assert get_effects(run.item) == ["first", "second", "third", "undid third", "undid first"]
    assert [call["attempt"] for call in external_state.read_records("undo-second")] == [1, 2, 3, 4]
    assert len({call["key"] for call in external_state.read_records("undo-second")}) == 1
