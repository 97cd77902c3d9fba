"""Limits, RetryAfter, per-call options and the database worker's queues."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
import time_machine
from django.core.management import CommandError, call_command
from django.db import connections, transaction
from django.utils import timezone

from sagas import Limit, RetryAfter, UsageError, WorkflowError, begin_saga, cancel, retry
from sagas.checks.limits import check_limits
from sagas.context import AbortSignal
from sagas.definition.limits import limits_by_activity
from sagas.engine.attempts import NotStarted, execute_attempt
from sagas.enums import ACTIVITY_CLASSES
from sagas.models import Budget, Job, Leg, RateToken, Run
from sagas.queries.attempts import get_awaited_limits
from sagas.runners.limiter import Limiter
from sagas.runners.worker import Worker
from sagas.services.passes import advance_runs, get_lease_end
from sagas.services.pruning import prune_runs
from sagas.store import leases
from sagas.testing import RunStuck, replace_activity, settle
from tests.apps.worker_app import external_state, scenarios
from tests.apps.worker_app.workflows import CaseFlow
from tests.support.load_generator import get_queryset
from tests.support.processes import wait_until
from tests.support.servers import Redis
from tests.support.worker_utils import reload_run, start_scenario

pytestmark = pytest.mark.usefixtures("external_state_directory")


@pytest.fixture
def clock(db):
    with time_machine.travel(timezone.now(), tick=False) as traveller:
        yield traveller


def create_jobs(scenario, sizes):
    """Start runs, and leave their activity jobs unleased."""
    runs = [start_scenario(scenario, size) for size in sizes]
    advance_runs({run.id: [] for run in runs})
    return runs


def claim_and_admit(limiter, job_count=100):
    limiter.resume_jobs()
    now, limits = timezone.now(), [leases.ClaimLimit(ACTIVITY_CLASSES, job_count)]
    job_filter = leases.JobFilter([CaseFlow.name])
    jobs = leases.claim_jobs(connections["default"], job_filter, limits, "token", now, get_lease_end(now))
    return [job for job in jobs if job.lease_token] + limiter.admit_jobs([job for job in jobs if not job.lease_token])


def finish_jobs(limiter, jobs):
    advance_runs({job.run_id: [execute_attempt(job, AbortSignal())] for job in jobs})
    limiter.release_slots(jobs)


def get_start_times():
    return sorted(record["at"] for record in external_state.read_records("provider") if record["change"] == 1)


def test_rate_counts_from_start_of_attempt_and_not_from_admission(clock):
    create_jobs("rate_limited", range(12))
    jobs = claim_and_admit(limiter := Limiter())
    clock.shift(0.5)
    finish_jobs(limiter, jobs)

    clock.shift(0.9)
    assert (len(jobs), claim_and_admit(limiter)) == (10, [])
    assert list(get_awaited_limits(Leg.objects.all()).values()) == ["renewals"] * 2
    clock.shift(0.11)
    assert len(claim_and_admit(limiter)) == 2


def test_attempt_does_not_begin_with_expired_permit(clock):
    create_jobs("rate_limited", [1])
    (job,) = claim_and_admit(Limiter())
    clock.shift(6)

    assert isinstance(execute_attempt(job, AbortSignal()), NotStarted)
    assert get_start_times() == []


def test_freed_slot_goes_to_highest_priority_and_then_to_oldest(clock, monkeypatch):
    runs = create_jobs("concurrency_limited", range(7))
    jobs = claim_and_admit(limiter := Limiter())
    monkeypatch.setattr(CaseFlow, "priority", 1)
    (urgent,) = create_jobs("concurrency_limited", [7])
    assert (len(jobs), claim_and_admit(limiter)) == (5, [])

    finish_jobs(limiter, jobs[:2])

    assert [job.run_id for job in claim_and_admit(limiter)] == [urgent.id, runs[5].id]


def test_new_job_does_not_overtake_throttled_job(clock):
    runs = create_jobs("concurrency_limited", range(6))
    finish_jobs(Limiter(), claim_and_admit(Limiter())[:1])
    create_jobs("concurrency_limited", [6])

    assert claim_and_admit(limiter := Limiter()) == []
    assert [job.run_id for job in claim_and_admit(limiter)] == [runs[5].id]


def test_crash_leaks_no_slot_and_waiting_counts_no_attempt(clock):
    create_jobs("concurrency_limited", range(7))
    claim_and_admit(Limiter())
    clock.move_to(get_lease_end(timezone.now()) + timedelta(seconds=1))

    (limiter := Limiter()).request_check()
    finish_jobs(limiter, jobs := claim_and_admit(limiter))
    finish_jobs(limiter, remaining_jobs := claim_and_admit(limiter))

    assert (len(jobs), len(remaining_jobs), Job.objects.count()) == (5, 2, 0)
    assert sorted(Leg.objects.values_list("attempts", flat=True)) == [1] * 2 + [2] * 5


def test_backlog_of_one_partition_is_throttled_at_once(clock):
    create_jobs("partitioned", [1] * 10)
    clock.shift(0.01)
    (other,) = create_jobs("partitioned", [2])

    assert len(claim_and_admit(limiter := Limiter(), 3)) == 2
    assert [job.run_id for job in claim_and_admit(limiter, 3)] == [other.id]


def test_throttled_job_can_be_cancelled(clock):
    runs = create_jobs("partitioned", [1] * 3)
    claim_and_admit(Limiter())

    cancel(runs[2])
    advance_runs({runs[2].id: []})

    assert (reload_run(runs[2]).status, Job.objects.count()) == ("cancelled", 2)


def test_limit_added_by_deploy_applies_to_existing_jobs(clock, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scenarios.notify_tenant, "limit", None)
        create_jobs("partitioned", [1] * 3)

    finish_jobs(limiter := Limiter(), claim_and_admit(limiter))

    assert (get_start_times(), len(claim_and_admit(limiter))) == ([], 2)


def test_limit_removed_by_deploy_releases_throttled_jobs(clock, monkeypatch):
    create_jobs("partitioned", [1] * 5)
    finish_jobs(limiter := Limiter(), claim_and_admit(limiter))
    monkeypatch.setattr(scenarios.notify_tenant, "limit", None)

    for _ in range(3):
        clock.shift(2)
        finish_jobs(limiter, claim_and_admit(limiter))

    assert Run.objects.filter(status="succeeded").count() == 5


def test_undo_is_limited_and_keeps_its_options(clock, monkeypatch):
    async def undo_call(case):
        async with begin_saga() as saga:
            await saga.run("double", scenarios.double_number(1), undo=scenarios.notify_tenant.using(priority=4))
            raise WorkflowError("declined")

    monkeypatch.setattr(scenarios, "undo_call", undo_call, raising=False)
    create_jobs("undo_call", [1])
    finish_jobs(limiter := Limiter(), claim_and_admit(limiter))
    create_jobs("partitioned", [2, 2])

    assert [(job.kind, job.priority) for job in claim_and_admit(limiter)] == [("undo", 4), ("activity", 0)]


def test_partition_error_makes_activity_stuck_until_retried(db, monkeypatch):
    run = start_scenario("partitioned")
    with monkeypatch.context() as patch, pytest.raises(RunStuck, match="returned float"):
        patch.setattr(scenarios.notify_tenant, "limit", Limit("tenants", rate=1, partition=float))
        settle()

    retry(run)
    settle()

    assert (reload_run(run).status, len(get_start_times())) == ("succeeded", 1)


def test_settle_skips_waits_and_prune_removes_unused_budgets(clock):
    create_jobs("partitioned", [1] * 5)
    finish_jobs(limiter := Limiter(), claim_and_admit(limiter))
    settle()
    list(prune_runs(timezone.now()))
    assert (len(get_start_times()), Budget.objects.count(), RateToken.objects.count()) == (5, 1, 2)

    clock.shift(10)
    list(prune_runs(timezone.now()))
    assert (Budget.objects.count(), RateToken.objects.count()) == (0, 0)


def test_retry_after_sets_due_time_and_uses_no_retry(clock):
    (run,) = create_jobs("doubling", [1])
    outcomes = [*[RetryAfter(90)] * 6, *[ConnectionError()] * 3, 2]
    with replace_activity(scenarios.double_number, Mock(side_effect=outcomes)):
        finish_jobs(limiter := Limiter(), claim_and_admit(limiter))
        job = Job.objects.get()
        assert (job.due_at - timezone.now(), job.in_doubt) == (timedelta(seconds=90), False)
        settle()

    assert reload_run(run).status == "succeeded"


def test_settle_returns_if_activity_always_raises_retry_after(db):
    run = start_scenario("doubling")
    with replace_activity(scenarios.double_number, Mock(side_effect=RetryAfter(0))):
        settle()

    assert reload_run(run).status == "running"


def test_using_overrides_retries_and_timeout_for_one_call(db, monkeypatch):
    async def call_with_options(case):
        await scenarios.double_number.using(retries=1).using(timeout=timedelta())(1)

    def fail_call(number):
        signals.append(scenarios.current_activity().signal.is_set())
        raise ConnectionError

    signals = []
    monkeypatch.setattr(scenarios, "call_with_options", call_with_options, raising=False)
    for scenario in ("call_with_options", "doubling"):
        start_scenario(scenario)
        with replace_activity(scenarios.double_number, fail_call), pytest.raises(RunStuck):
            settle()

    assert signals == [True] * 2 + [False] * 4


def test_worker_takes_only_its_queues(transactional_db):
    run = start_scenario("queued_per_call")
    progress = []
    for queues in ("reports", "default", "mail, reports"):
        call_command("sagas", "worker", "--until-idle", "--queues", queues)
        progress.append(list(Job.objects.values_list("kind", "queue")))

    assert progress == [[("advance", "")], [("activity", "reports")], []]
    assert reload_run(run).status == "succeeded"
    with pytest.raises(CommandError, match="--queues must be names"):
        call_command("sagas", "worker", "--queues", "mail,")


def test_worker_until_idle_waits_for_throttled_jobs(transactional_db):
    for _ in range(3):
        start_scenario("partitioned")

    Worker().run(until_idle=True)

    assert len(get_start_times()) == 3


@pytest.mark.processes
def test_two_workers_share_rate(deployment):
    deployment.start_workers(2)
    with transaction.atomic():
        for number in range(25):
            start_scenario("rate_limited", number)
    wait_until(lambda: get_queryset(Run).filter(status="succeeded").count() == 25)
    times = get_start_times()
    assert len(times) == 25
    # The margin allows for a thread that is descheduled between the attempt's start and its record.
    assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) > 0.5


@pytest.mark.processes
@pytest.mark.services
def test_celery_resumes_throttled_jobs_without_beat(postgres_deployment):
    with Redis() as redis:
        postgres_deployment.settings |= {"CELERY_BROKER_URL": redis.url, "SAGAS": {"RUNNER": "celery"}}
        postgres_deployment.start_celery_worker("prefork")
        code = "import django; django.setup(); from tests.support.worker_utils import start_scenario as start\n"
        code += "for number in range(25): start('rate_limited', number)"
        assert postgres_deployment.start_python("-c", code).wait() == 0
        wait_until(lambda: get_queryset(Run).filter(status="succeeded").count() == 25)

    times = get_start_times()
    assert min(later - earlier for earlier, later in zip(times, times[10:], strict=False)) > 0.5


def test_different_limits_of_one_name_are_check_error(monkeypatch):
    monkeypatch.setitem(limits_by_activity, "shop.same", Limit("renewals", rate=10, per=timedelta(seconds=1)))
    assert list(check_limits()) == []

    monkeypatch.setitem(limits_by_activity, "workshop.other", Limit("renewals", rate=11))
    assert [message.id for message in check_limits()] == ["sagas.E111"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Limit(" ", rate=1), "name of the limit"),
        (lambda: Limit("api"), "limits nothing"),
        (lambda: Limit("api", rate=0.5), "rate of the limit 'api' must be a positive integer or None; got 0.5"),
        (lambda: Limit("api", concurrency=0), "concurrency of the limit"),
        (lambda: Limit("api", rate=1, per="1s"), "per of the limit"),
        (lambda: Limit("api", rate=1, partition="tenant"), "partition of the limit"),
        (lambda: RetryAfter("30"), "seconds of RetryAfter"),
        (lambda: RetryAfter(float("nan")), "seconds of RetryAfter"),
        (lambda: scenarios.double_number.using(retries=-1), "retries of the activity"),
        (lambda: scenarios.double_number.using(priority="high"), "priority of the activity"),
        (lambda: scenarios.double_number.using(queue=5), "queue of the activity"),
    ],
)
def test_invalid_option_is_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()
