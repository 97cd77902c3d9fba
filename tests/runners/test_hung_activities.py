"""Attempts that do not return: timeouts, spare threads, and abandonment by an operator."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db.models import F

from sagas import abandon_attempt
from sagas.errors import CannotRepair
from sagas.models import Compensation, HistoryEntry, Job, Leg
from sagas.runners import celery
from sagas.runners.threads import call_without_connection_pool
from sagas.runners.worker import Worker
from tests.apps.worker_app import external_state
from tests.support.processes import wait_until
from tests.support.worker_utils import reload_run, start_scenario, wait_for_records, wait_for_result, wait_for_status


@pytest.fixture
def start_worker(transactional_db, external_state_directory, settings):
    """Start a worker on a thread. Create the runs first: on SQLite, the test competes with it for the write lock."""
    settings.SAGAS = {"LEASE": 1, "POLL": 0.05}
    workers = []

    def run_worker(threads, stop_policy):
        workers.append(Worker(threads, stop_policy=stop_policy))
        workers[-1].run()

    with ThreadPoolExecutor(1) as executor:
        yield lambda threads, policy=None: executor.submit(call_without_connection_pool, run_worker, threads, policy)
        external_state.set_flag("unblock")
        wait_until(lambda: workers)[0].stop()
    wait_until(lambda: not any(thread.name in ("sagas-activity", "sagas-spare") for thread in threading.enumerate()))


def test_timed_out_thread_is_replaced_and_its_late_result_is_discarded(start_worker, caplog):
    runs = [start_scenario("hung_activity") for _ in range(2)]
    start_worker(threads=1)

    assert [wait_for_result(run) for run in runs] == ["2", "2"]
    assert len({record["key"] for record in external_state.read_records("hung")}) == 2

    external_state.set_flag("unblock")
    wait_until(lambda: caplog.text.count("Its result is discarded") == 2)
    assert [wait_for_result(run) for run in runs] == ["2", "2"]


@pytest.mark.parametrize("scenario", ["hung_activity", "hung_async_activity"])
def test_timeout_is_unknown_outcome_regardless_of_fails_on(start_worker, scenario):
    run = start_scenario(scenario, size=2)
    start_worker(threads=1)

    assert "TimeoutError" in wait_for_status(run, "stuck").error
    assert (Leg.objects.get().attempts, Job.objects.get().in_doubt) == (2, True)


def test_async_attempt_is_cancelled_after_its_signal_is_set(start_worker, settings):
    settings.SAGAS = {"LEASE": 3600, "POLL": 0.05}
    run = start_scenario("hung_async_activity")
    start_worker(threads=1)

    assert wait_for_result(run) == "2"
    assert external_state.read_records("cleanup")[0]["is_set"]


def test_hung_function_does_not_block_other_functions(start_worker):
    for _ in range(20):
        start_scenario("hung_without_timeout")
    start_worker(threads=4)
    wait_for_records("hung", 4)

    runs = [start_scenario("doubling", size) for size in range(5)]

    assert [wait_for_result(run) for run in runs] == ["0", "2", "4", "6", "8"]
    assert len(external_state.read_records("hung")) == 4


def test_stopping_drain_with_hung_attempt_executes_only_other_functions(start_worker, monkeypatch):
    class StoppingPolicy(celery.DrainPolicy):
        def should_stop(self, worker):
            return bool(external_state.read_records("hung"))

    monkeypatch.setattr(celery, "_DRAIN_SECONDS", 0.3)
    start_scenario("hung_without_timeout")
    start_worker(threads=4, policy=StoppingPolicy(""))
    wait_for_records("hung")
    assert wait_for_result(start_scenario("doubling")) == "2"

    start_scenario("hung_without_timeout")

    assert wait_for_result(start_scenario("doubling", 2)) == "4"
    assert len(external_state.read_records("hung")) == 1


@pytest.mark.parametrize(
    ("scenario", "model", "status"), [("hung_without_timeout", Leg, "succeeded"), ("hung_undo", Compensation, "failed")]
)
def test_abandoned_attempt_frees_its_thread_and_is_retried(start_worker, admin_user, scenario, model, status):
    run = start_scenario(scenario)
    start_worker(threads=1)
    wait_for_records("hung")

    abandon_attempt(model.objects.get(), admin_user, "No response")

    wait_for_status(run, status)
    assert [record["attempt"] for record in external_state.read_records("hung")] == [1, 2]
    entry = HistoryEntry.objects.get(kind="abandoned")
    assert (entry.actor, entry.reason) == (admin_user, "No response")
    with pytest.raises(CannotRepair):
        abandon_attempt(model.objects.get())


def test_abandoning_last_attempt_marks_run_stuck(start_worker):
    run = start_scenario("blocking_activity")  # it has no retries, and fails_on=(Exception,)
    start_worker(threads=1)
    wait_for_records("blocked")

    assert abandon_attempt(Leg.objects.get()).status == "stuck"

    external_state.set_flag("unblock")
    assert wait_for_result(start_scenario("doubling")) == "2"
    assert reload_run(run).status == "stuck"


def test_status_lists_long_attempts_and_fails_after_max_attempt(start_worker):
    def get_status(*arguments):
        with suppress(CommandError):
            call_command("sagas", "status", *arguments, stdout=(output := StringIO()))
        return output.getvalue()

    def get_long_attempts(*arguments):
        status = json.loads(get_status("--json", *arguments))
        return status["problems"], [(each["function"], each["attempts"]) for each in status["long_attempts"]]

    for _ in range(3):
        start_scenario("hung_without_timeout")
    start_worker(threads=2)
    wait_for_records("hung", 2)
    listed = [(Job.objects.filter(kind="activity").first().function, 2)]
    assert get_long_attempts() == ([], [])

    Job.objects.update(leased_at=F("leased_at") - timedelta(minutes=2))

    assert get_long_attempts() == ([], listed)
    assert get_long_attempts("--max-attempt=90s") == (["long_attempts"], listed)
    assert "2 of tests.apps.worker_app.scenarios" in get_status()
