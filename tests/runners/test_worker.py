"""`manage.py sagas worker`, in subprocesses."""

import os
import signal
import time
from itertools import accumulate

import pytest

from sagas.models import Heartbeat, Job, Run
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Case, Crate
from tests.apps.worker_app.workflows import CaseFlow, CrateFlow
from tests.support.processes import APP_PATH, wait_until
from tests.support.worker_utils import (
    get_effects,
    reload_run,
    start_scenario,
    wait_for_records,
    wait_for_result,
    wait_for_status,
)

pytestmark = pytest.mark.processes


def test_sigterm_finishes_running_attempt_and_claims_no_more(deployment):
    started = start_scenario("blocking_activity")
    worker = deployment.start_worker("--threads=1")
    wait_for_records("blocked")
    waiting = start_scenario("blocking_activity")
    wait_until(lambda: Job.objects.filter(run=waiting, kind="activity"))

    worker.send_signal(signal.SIGTERM)
    external_state.set_flag("unblock")

    assert worker.wait() == 0
    assert reload_run(started).status == "succeeded"
    assert len(external_state.read_records("blocked")) == 1
    assert list(Job.objects.values_list("run", "lease_token", "crash_count")) == [(waiting.pk, "", 0)]
    assert Heartbeat.objects.get().is_stopped


def test_slow_activity_blocks_neither_requests_nor_other_runs(deployment):
    slow = start_scenario("blocking_activity")
    deployment.start_worker()
    wait_for_records("blocked")

    row = slow.item
    row.size = 7
    row.save()

    assert wait_for_result(start_scenario("doubling", 21)) == "42"
    assert reload_run(slow).status == "running"


def test_log_records_contain_run_workflow_and_step(deployment):
    run = start_scenario("failing_activity")
    worker = deployment.start_worker()

    context = f"run={run.pk} workflow=worker_app.CaseFlow step=raise_connection_error"
    worker.wait_for_output(f"ERROR {context} Run {run.pk}")
    assert f"WARNING {context} Attempt 1 at raise_connection_error failed." in worker.output
    assert list(Heartbeat.objects.values_list("kind", "is_stopped")) == [("worker", False)]


def test_large_map_does_not_starve_small_runs(deployment):
    large_run = start_scenario("large_map", 3000)
    deployment.start_worker("--threads=4")
    wait_for_records("process_item", 60)

    assert [wait_for_result(run) for run in [start_scenario("doubling", size) for size in range(3)]] == ["0", "2", "4"]
    assert len(external_state.read_records("process_item")) < 1000
    assert reload_run(large_run).status == "running"


def test_concurrency_limit_holds_across_workers(deployment):
    workers = deployment.start_workers(2, "--threads=8")

    assert wait_for_result(start_scenario("limited_map", 100)) == "True"

    slots = external_state.read_records("slot")
    assert len(slots) == 200
    assert 8 < max(accumulate(slot["change"] for slot in slots)) <= 10
    assert {slot["pid"] for slot in slots} == {worker.pid for worker in workers}


def test_fail_fast_signals_branch_in_another_process(deployment):
    deployment.start_workers(2, "--threads=1")
    run = start_scenario("fail_fast")
    assert wait_for_records("listening")[0]["pid"] != wait_for_records("rejecting")[0]["pid"]

    external_state.set_flag("unblock")

    assert wait_for_status(run, "failed").error == "failed: refused"
    assert [each["is_set"] for each in external_state.read_records("signalled")] == [True]


def test_worker_reloads_changed_code_under_debug(deployment):
    code = deployment.copy_code("live", str)
    worker = deployment.start_worker(code=code, DEBUG=True)
    workflows = code / APP_PATH / "workflows.py"
    workflows.write_text(workflows.read_text().replace('"filled"', '"refilled"'))
    # The reloader may take its first snapshot after the edit.
    wait_until(lambda: os.utime(workflows, (time.time(),) * 2) or worker.output.count("is running") > 1)

    run = wait_for_status(CrateFlow.start(Crate.objects.create()), "waiting")

    assert get_effects(run.item) == ["refilled"]


def test_job_of_unknown_workflow_is_not_claimed(deployment):
    deployment.start_worker(code=deployment.copy_code("old", lambda source: source.partition("class CrateFlow")[0]))
    run = CrateFlow.start(Crate.objects.create())

    assert wait_for_result(start_scenario("doubling", 2)) == "4"
    assert list(Job.objects.filter(run=run).values_list("lease_token", "attempt_count", "crash_count")) == [("", 0, 0)]

    deployment.start_worker()
    assert get_effects(wait_for_status(run, "waiting").item) == ["filled"]


def test_old_code_defers_run_advanced_by_newer_code(deployment):
    wait = "        await wait_for(self.seal)\n"
    weigh = '        once("weigh", record_effect, self.item, "weighed")\n'
    new_code = deployment.copy_code("new", lambda source: source.replace(wait, weigh + wait))
    crate = Crate.objects.create()
    run = CrateFlow.start(crate)
    assert deployment.start_command("sagas", "worker", "--until-idle", code=new_code).wait() == 0

    old = deployment.start_worker()
    CrateFlow.seal.send(crate)
    wait_until(lambda: Job.objects.filter(run=run, deferral_count__gt=0) or reload_run(run).status == "stuck")
    assert reload_run(run).status == "running"

    old.send_signal(signal.SIGTERM)
    old.wait()
    deployment.start_worker(code=new_code)
    wait_for_status(run, "succeeded")
    assert get_effects(crate) == ["filled", "weighed"]


def test_base_exceptions_from_user_code_do_not_end_worker(deployment):
    runs = [
        CaseFlow.start(Case.objects.create(scenario=scenario, result=name))
        for scenario in ("raising_step", "raising_callback")
        for name in ("exit", "interrupt", "cancel")
    ]
    worker = deployment.start_worker(SAGAS={"LEASE": 0.3})

    wait_until(lambda: not Run.objects.filter(status="running").exists() or not worker.is_alive)

    assert [reload_run(run).status for run in runs] == ["stuck"] * 3 + ["succeeded"] * 3
    assert wait_for_result(start_scenario("doubling")) == "2"


def test_worker_exits_after_abandoning_attempt_that_blocks_its_event_loop(deployment):
    run = start_scenario("blocked_event_loop")

    assert deployment.start_command("sagas", "worker", "--until-idle", SAGAS={"LEASE": 1}).wait() == 0

    assert "abandoned" in wait_for_status(run, "stuck").error
