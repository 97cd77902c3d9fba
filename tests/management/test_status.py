import json
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from sagas.models import Heartbeat
from sagas.queries.health import get_health
from sagas.testing import RunStuck, settle
from tests.apps.commands_app.dynamic_modules import build_body_source
from tests.apps.commands_app.models import Document, Invoice
from tests.apps.commands_app.workflows import BillingFlow
from tests.support.failing_runs import create_run_with_late_result

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def clock():
    with time_machine.travel(timezone.now().replace(microsecond=0), tick=False) as traveller:
        yield traveller


def create_due_job():
    BillingFlow.start(Invoice.objects.create(status="approving"))


def record_heartbeat(kind, seconds_ago=0):
    Heartbeat.objects.create(
        name=f"{kind} {seconds_ago}", kind=kind, seen_at=timezone.now() - timedelta(seconds=seconds_ago)
    )


def test_parked_runs_and_future_timers_are_healthy(run_command, create_invoice_run):
    create_invoice_run()
    BillingFlow.start(Invoice.objects.create())

    assert run_command("status") == (0, "Due:     0 jobs\nStuck:   0 runs\nWorker:  last seen never\n", "")


@pytest.mark.parametrize(
    ("lag_seconds", "heartbeat_age", "problems"),
    [(5, None, []), (60, None, ["unattended"]), (60, 600, ["unattended"]), (60, 20, []), (600, 20, ["lagging"])],
)
def test_overdue_jobs_are_reported(run_command, clock, lag_seconds, heartbeat_age, problems):
    create_due_job()
    clock.shift(lag_seconds)
    if heartbeat_age:
        record_heartbeat("worker", 9000)
        record_heartbeat("worker", heartbeat_age)

    result = run_command("status", "--json")

    metrics = json.loads(result.stdout)
    assert (metrics["due"], metrics["lag_seconds"], metrics["problems"]) == (1, lag_seconds, problems)
    assert (result.exit_code, metrics["ok"]) == (len(problems), not problems)


def test_max_lag_option_sets_threshold(run_command, clock):
    create_due_job()
    clock.shift(600)
    record_heartbeat("worker", 12)

    result = run_command("status", "--max-lag", "1h")

    assert result.exit_code == 0
    assert "1 job, the oldest for 0:10:00" in result.stdout
    assert "Worker:  last seen 0:00:12 ago" in result.stdout


def test_the_celery_runner_needs_its_sweep_even_when_idle(run_command, settings):
    settings.SAGAS = {"RUNNER": "celery"}
    record_heartbeat("sweep", 600)

    assert "start Celery beat" in run_command("status").stderr
    record_heartbeat("sweep", 10)
    assert run_command("status").exit_code == 0


def test_stuck_runs_are_counted_by_cause(run_command, load_module):
    flow = load_module(build_body_source("raise UsageError('odd \\x1b[2J note')")).Flow
    for _ in range(2):
        flow.start(Document.objects.create())
    with pytest.raises(RunStuck):
        settle()

    result = run_command("status")

    assert result.exit_code == 1
    assert "Stuck:   2 runs\n         2 of commands_app.Flow: usage_error at " in result.stdout
    assert "\n           odd \\x1b[2J note\n" in result.stdout
    assert json.loads(run_command("status", "--json").stdout)["stuck_by_cause"][0]["runs"] == 2


def test_health_takes_four_queries(create_invoice_run, django_assert_num_queries):
    create_invoice_run()

    with django_assert_num_queries(4):
        get_health()


def test_late_results_are_counted_and_are_not_a_problem(run_command):
    create_run_with_late_result()

    result = run_command("status")

    assert (result.exit_code, "Late:    1 result to acknowledge" in result.stdout) == (0, True)
    assert json.loads(run_command("status", "--json").stdout)["late_results"] == 1
