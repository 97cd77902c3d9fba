"""A backlog of one workflow or activity does not delay the others. The worker is driven one iteration at a time."""

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from sagas.models import Run
from sagas.runners import scheduler
from sagas.runners.worker import Worker
from sagas.services.passes import advance_runs
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Crate
from tests.apps.worker_app.workflows import CrateFlow
from tests.support.processes import wait_until
from tests.support.worker_utils import reload_run, start_scenario

pytestmark = pytest.mark.usefixtures("external_state_directory", "transactional_db")


@pytest.fixture(autouse=True)
def use_small_claims(monkeypatch):
    monkeypatch.setattr(scheduler, "PASS_CLAIM_SIZE", 4)
    monkeypatch.setattr(scheduler, "FULL_SCAN_FACTOR", 0)


def run_until(worker, condition):
    def run_and_check():
        worker.run_iteration()
        return condition()

    try:
        wait_until(run_and_check)
    finally:
        worker.stop()
        worker.run()


@transaction.atomic
def start_backlog(scenario, run_count=60):
    for _ in range(run_count):
        start_scenario(scenario)


def test_pass_backlog_does_not_delay_other_workflow():
    start_backlog("busy_step")
    run = CrateFlow.start(Crate.objects.create())

    run_until(Worker(), lambda: reload_run(run).status == "waiting")

    assert len(external_state.read_records("item")) < 20


def test_activity_backlog_does_not_delay_other_function():
    start_backlog("busy_activity")
    advance_runs({run.id: [] for run in Run.objects.all()})  # without a worker, the activity jobs are left unleased
    advance_runs({(run := start_scenario("doubling")).id: []})

    run_until(Worker(threads=1), lambda: reload_run(run).status == "succeeded")

    assert len(external_state.read_records("process_item")) < 10


def test_two_backlogs_advance_together():
    start_backlog("busy_step")
    for _ in range(60):
        CrateFlow.start(Crate.objects.create())

    run_until(Worker(), lambda: Run.objects.filter(status="waiting").count() >= 20)

    assert 8 <= len(external_state.read_records("item")) <= 40


def test_idle_poll_is_one_query():
    worker = Worker()
    worker.run_iteration()
    worker.scheduler.poll_within(0)

    with CaptureQueriesContext(connection) as queries:
        worker.run_iteration()

    assert len(queries) == 1
