"""ClaimScheduler, with a fake clock."""

from types import SimpleNamespace
from uuid import uuid4

import pytest
from pytest import approx

from sagas.enums import SchedulingClass
from sagas.models import Job
from sagas.runners import scheduler as limits
from sagas.runners.scheduler import ClaimScheduler

POLL_SECONDS = 0.5


@pytest.fixture
def clock():
    return SimpleNamespace(now=100.0)


@pytest.fixture
def scheduler(clock):
    scheduler = ClaimScheduler(lambda: clock.now)
    assert scheduler.begin_poll(POLL_SECONDS)  # a new worker claims without polling
    return scheduler


def build_jobs(count, kind="advance"):
    return [Job(run_id=uuid4(), kind=kind) for _ in range(count)]


def test_idle_worker_polls_at_interval(scheduler, clock):
    clock.now += 0.2
    assert scheduler.get_claim_delay() == approx(0.3)
    assert not scheduler.begin_poll(POLL_SECONDS)


def test_poll_within_only_shortens_delay(scheduler):
    scheduler.poll_within(0.1)
    scheduler.poll_within(60)
    assert scheduler.get_claim_delay() == approx(0.1)


def test_notification_requests_one_immediate_claim(scheduler):
    assert [scheduler.notify(), scheduler.notify()] == [True, False]
    assert scheduler.get_claim_delay() <= 0
    assert [scheduler.begin_poll(POLL_SECONDS), scheduler.begin_poll(POLL_SECONDS)] == [True, False]


@pytest.mark.parametrize(("idle_seconds", "expected"), [(0, limits.MIN_POLL_DELAY), (5, 0.1), (60, POLL_SECONDS)])
def test_worker_without_notifications_polls_faster_after_work(scheduler, clock, idle_seconds, expected):
    scheduler.polls_after_work = True
    scheduler.record_claim(build_jobs(1), scheduler.begin_claim(1))
    clock.now += idle_seconds

    scheduler.begin_poll(POLL_SECONDS)

    assert scheduler.get_claim_delay() == approx(expected)


@pytest.mark.parametrize(("interval", "is_stream"), [(0.01, True), (0.1, False)])
def test_stream_delays_notified_claims(scheduler, clock, interval, is_stream):
    for _ in range(limits.STREAM_RUN_COUNT):
        clock.now += interval
        scheduler.record_claim(build_jobs(1), scheduler.begin_claim(activity_limit=4))
    scheduler.notify()

    assert (scheduler.is_streaming(), scheduler.get_claim_delay() > 0) == (is_stream, is_stream)
    clock.now += 3 * limits.STREAM_DELAY
    assert not scheduler.is_streaming()


def test_full_claim_is_followed_by_immediate_claim(scheduler):
    scheduler.record_claim(build_jobs(limits.PASS_CLAIM_SIZE), scheduler.begin_claim(activity_limit=4))
    assert scheduler.is_saturated
    assert scheduler.get_claim_delay() <= 0


@pytest.mark.parametrize("free_slots", [0, 1])
def test_activity_backlog_is_claimed_when_slot_is_free(scheduler, free_slots):
    scheduler.record_claim(build_jobs(4, "activity"), scheduler.begin_claim(activity_limit=4))
    scheduler.record_pass(advanced_count=1, seconds=0.001, has_more_work=False, free_slots=free_slots)
    assert scheduler.begin_poll(POLL_SECONDS) == bool(free_slots)


def test_every_fourth_claim_prefers_bulk_classes(scheduler):
    first_classes = [scheduler.begin_claim(1)[0].classes[0] for _ in range(8)]
    assert first_classes == ([SchedulingClass.PASS] * 3 + [SchedulingClass.BULK_PASS]) * 2


def test_reserved_slots_yield_one_to_every_second_claim(scheduler):
    assert scheduler.get_activity_limit(free_slots=4, result_count=1) == 3
    assert scheduler.get_activity_limit(free_slots=4, result_count=4) == 0
    scheduler.begin_claim(0)
    assert scheduler.get_activity_limit(free_slots=4, result_count=4) == 1
    assert scheduler.get_activity_limit(free_slots=0, result_count=4) == 0


def test_busy_delay_doubles_up_to_maximum_and_resets(scheduler):
    delays = []
    for advanced_count in [0] * 9 + [1]:
        scheduler.record_pass(advanced_count, seconds=0.001, has_more_work=False, free_slots=0)
        delays.append(scheduler.busy_delay)
    assert delays == approx([0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128, 0.2, 0.2, 0])


def claim_passes(scheduler, clock, backlog, claim_seconds=0.001):
    """Claim from ``backlog``, workflow names in order of due_at. Return the names, and whether any were excluded."""
    claim_limits = scheduler.begin_claim(activity_limit=4)
    _, job_count, excluded, _ = claim_limits[0]
    names = [name for name in backlog if (name, "") not in excluded][:job_count]
    for name in names:
        backlog.remove(name)
    clock.now += claim_seconds
    scheduler.record_claim([Job(run_id=uuid4(), kind="advance", workflow=name) for name in names], claim_limits)
    clock.now += 0.02
    return names, bool(excluded)


def test_backlogs_take_turns_and_do_not_delay_third_workflow(scheduler, clock):
    backlog = ["a"] * 1000 + ["b"] * 1000 + ["c"]
    claims = [set(claim_passes(scheduler, clock, backlog)[0]) for _ in range(7)]
    assert claims == [{"a"}, {"b"}, {"c"}, {"a"}, {"b"}, {"a"}, {"b"}]


@pytest.mark.parametrize(("claim_seconds", "scan_count"), [(0.001, 4), (0.1, 3)])
def test_single_backlog_is_rarely_scanned(scheduler, clock, claim_seconds, scan_count):
    backlog = ["a"] * 3000
    assert sum(claim_passes(scheduler, clock, backlog, claim_seconds)[1] for _ in range(40)) == scan_count


def test_claims_without_backlog_exclude_nothing(scheduler, clock):
    assert not any(claim_passes(scheduler, clock, ["a", "b"])[1] for _ in range(5))


def test_slow_passes_shrink_passes_and_claims(scheduler):
    scheduler.record_pass(advanced_count=10, seconds=1, has_more_work=False, free_slots=0)
    assert (scheduler.runs_per_pass, scheduler.begin_claim(0)[0].job_count) == (2, 2)
    assert scheduler.begin_claim(0, pending_run_count=50)[0].job_count == 1

    scheduler.record_pass(advanced_count=2, seconds=0.001, has_more_work=False, free_slots=0)
    assert scheduler.begin_claim(0)[0].job_count == limits.PASS_CLAIM_SIZE


def test_empty_spare_claim_delays_next_one(scheduler, clock):
    assert scheduler.begin_spare_claim()
    scheduler.record_empty_spare_claim()
    assert not scheduler.begin_spare_claim()
    clock.now += limits.MIN_SCAN_DELAY
    assert scheduler.begin_spare_claim()


@pytest.mark.parametrize(("pass_seconds", "expected_count"), [(0.2, 4), (0.001, 0)], ids=["busy", "nearly idle"])
def test_busy_worker_outlasts_retry_interval_of_sqlite_before_its_timeout(
    scheduler, clock, pass_seconds, expected_count
):
    pauses = []
    for _ in range(26):  # just over 5 seconds
        scheduler.record_pass(1, pass_seconds, False, 0)
        clock.now += 0.2
        pauses.append(scheduler.take_writer_pause())

    assert sum(pause > 0.1 for pause in pauses) == expected_count
