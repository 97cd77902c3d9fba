"""Higher priorities go first. The worker is driven one iteration at a time."""

from datetime import timedelta

import pytest
from django.db import connections
from django.utils import timezone

from sagas.checks.states import check_states
from sagas.enums import PASS_CLASSES, SchedulingClass
from sagas.models import Job, Run
from sagas.runners.worker import Worker
from sagas.services.passes import advance_runs
from sagas.store import leases
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Crate
from tests.apps.worker_app.workflows import CaseFlow, CrateFlow
from tests.runners.test_fairness import run_until, start_backlog, use_small_claims  # noqa: F401
from tests.support.worker_utils import reload_run, start_scenario

pytestmark = pytest.mark.usefixtures("external_state_directory", "transactional_db")


def test_claims_are_ordered_by_priority_before_class_and_skip_future_jobs(monkeypatch):
    for priority in (0, -3, 7, 2, 9, 0):
        monkeypatch.setattr(CaseFlow, "priority", priority)
        start_scenario("doubling")
    now, job_filter = timezone.now(), leases.JobFilter([CaseFlow.name])
    Job.objects.filter(priority=9).update(due_at=now + timedelta(hours=1))
    Job.objects.filter(priority=7).update(scheduling_class=SchedulingClass.BULK_PASS)

    connection = connections["default"]
    claims = [
        leases.claim_jobs(
            connection, job_filter, [leases.ClaimLimit(PASS_CLASSES, count)], "token", now, now + timedelta(minutes=1)
        )
        for count in (1, 2, 5)
    ]

    assert [[job.priority for job in jobs] for jobs in claims] == [[7], [2, 0], [0, -3]]


def test_run_overtakes_backlog_of_same_workflow(monkeypatch):
    start_backlog("busy_activity")
    advance_runs({run.id: [] for run in Run.objects.all()})
    monkeypatch.setattr(CaseFlow, "priority", 1)
    run = start_scenario("busy_activity")

    run_until(Worker(threads=1), lambda: reload_run(run).status == "succeeded")

    assert len(external_state.read_records("process_item")) < 10


def test_lower_priority_gets_no_turn_during_backlog(monkeypatch):
    monkeypatch.setattr(CrateFlow, "priority", -1)
    run = CrateFlow.start(Crate.objects.create())
    start_backlog("busy_step", 24)

    run_until(Worker(), lambda: reload_run(run).status == "waiting")

    assert len(external_state.read_records("item")) == 24


@pytest.mark.parametrize("priority", ["high", True, 2**31, None])
def test_invalid_priority_is_check_error(monkeypatch, priority):
    monkeypatch.setattr(CrateFlow, "priority", priority)

    assert [message.id for message in check_states(CrateFlow.workflow_definition)] == ["sagas.E110"]
