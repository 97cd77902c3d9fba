from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from django.db import connection

from sagas import CannotStart, Overlap, cancel
from sagas.errors import InvalidBackfill
from sagas.models import Occurrence, Run, Schedule
from sagas.runners.worker import Worker
from sagas.services import schedules
from sagas.testing import settle
from tests.apps.functions_app.workflows import calls
from tests.functions.conftest import MIDNIGHT


def get_called_hours():
    return [scheduled_at.hour for (scheduled_at,) in calls]


def get_outcomes():
    return [each.skip_reason or each.status for each in Occurrence.objects.order_by("scheduled_at")]


def backfill_hours(definition, first, last):
    return schedules.backfill_schedule(definition, MIDNIGHT + timedelta(hours=first), MIDNIGHT + timedelta(hours=last))


def test_schedule_starts_from_first_occurrence_after_it_is_seen(define_schedule, move_clock):
    define_schedule("0 3 * * *", time_zone="Asia/Tokyo")
    move_clock(days=5)
    settle()
    move_clock(days=5, hours=18, microseconds=-1)
    settle()
    assert calls == []

    move_clock(days=5, hours=18)
    settle()
    settle()

    assert [scheduled_at.isoformat() for (scheduled_at,) in calls] == ["2027-01-07T03:00:00+09:00"]
    assert Occurrence.objects.get().run.status == "succeeded"


def test_no_schedule_costs_no_query_and_idle_schedules_cost_one(define_schedule, django_assert_num_queries):
    with django_assert_num_queries(0):
        schedules.advance_schedules()
    define_schedule()
    settle()
    with django_assert_num_queries(1):
        schedules.advance_schedules()


@pytest.mark.parametrize(
    ("overlap", "expected_before", "expected_after"),
    [(Overlap.SKIP, [1], [1]), (Overlap.QUEUE, [1], [1, 2]), (Overlap.ALLOW, [1, 2], [1, 2])],
)
def test_overlap_with_live_run(define_schedule, move_clock, overlap, expected_before, expected_after):
    define_schedule(duration=timedelta(minutes=90), overlap=overlap)
    for hours in (0.5, 1, 2):
        move_clock(hours=hours)
        settle()
    assert get_called_hours() == expected_before

    move_clock(hours=2.5)
    settle()

    assert get_called_hours() == expected_after
    assert get_outcomes() == ["started", "overlap" if overlap == Overlap.SKIP else "started"]


@pytest.mark.parametrize(
    ("overlap", "expected_hours"), [(Overlap.SKIP, [3]), (Overlap.QUEUE, [3, 4, 5]), (Overlap.ALLOW, [3, 4, 5])]
)
def test_occurrences_within_catch_up_start_in_order(define_schedule, move_clock, overlap, expected_hours):
    define_schedule(overlap=overlap, catch_up=timedelta(hours=3))
    settle()

    move_clock(hours=5.5)
    settle()

    assert get_called_hours() == expected_hours
    assert get_outcomes() == ["missed", "missed", "started", *["overlap" if len(calls) == 1 else "started"] * 2]


def test_zero_catch_up_allows_for_polling_delay(define_schedule, move_clock):
    define_schedule(catch_up=timedelta(0))
    settle()

    move_clock(hours=2, seconds=20)
    settle()

    assert get_outcomes() == ["missed", "started"]


def test_long_downtime_is_recorded_in_several_transactions(define_schedule, move_clock, monkeypatch):
    monkeypatch.setattr(schedules, "_MAX_RECORDED_COUNT", 4)
    define_schedule(catch_up=timedelta(0))
    settle()

    move_clock(hours=12)
    settle()

    assert get_outcomes() == ["missed"] * 11 + ["started"]


def test_worker_starts_next_queued_occurrence_when_run_finishes(transactional_db, define_schedule, move_clock):
    define_schedule(overlap=Overlap.QUEUE)
    Worker().run(until_idle=True)

    move_clock(hours=6)
    Worker().run(until_idle=True)

    assert get_called_hours() == [1, 2, 3, 4, 5, 6]


def test_concurrent_workers_start_each_occurrence_once(transactional_db, define_schedule, move_clock):
    define_schedule(overlap=Overlap.ALLOW)
    barrier = Barrier(4)

    def advance_schedules(_):
        barrier.wait()
        schedules.advance_schedules()
        connection.close()

    with ThreadPoolExecutor(4) as pool:
        for hours in (0.5, 2, 3):
            move_clock(hours=hours)
            list(pool.map(advance_schedules, range(4)))

    assert (get_outcomes(), Run.objects.count()) == (["started"] * 3, 3)


def test_changed_expression_applies_from_when_it_is_seen(define_schedule, move_clock):
    define_schedule("0 2 * * *", overlap=Overlap.ALLOW)
    settle()
    move_clock(hours=4.5)

    define_schedule("0 * * * *", overlap=Overlap.ALLOW)
    settle()
    move_clock(hours=5)
    settle()

    assert get_called_hours() == [2, 5]


def test_pause_skips_occurrences_even_if_no_worker_ran(define_schedule, move_clock):
    definition = define_schedule()
    assert [schedules.pause_schedule(definition) for _ in range(2)] == [True, False]
    move_clock(hours=1)
    settle()
    move_clock(hours=2.5)

    assert [schedules.resume_schedule(definition) for _ in range(2)] == [True, False]
    move_clock(hours=3)
    settle()

    assert (get_outcomes(), get_called_hours()) == (["paused", "paused", "started"], [3])


def test_run_now_works_while_paused_and_respects_overlap(define_schedule):
    definition = define_schedule(duration=timedelta(hours=1))
    schedules.pause_schedule(definition)

    occurrence, is_created = schedules.run_schedule_now(definition, "first")
    settle()

    assert (is_created, calls) == (True, [(MIDNIGHT + timedelta(minutes=30),)])
    assert schedules.run_schedule_now(definition, "first") == (occurrence, False)
    with pytest.raises(CannotStart, match="has a live run"):
        schedules.run_schedule_now(definition, "second")
    assert Occurrence.objects.count() == 1


def test_backfill_runs_each_occurrence_that_has_no_run_in_order(define_schedule, move_clock):
    definition = define_schedule()
    settle()
    move_clock(hours=3)
    settle()

    assert backfill_hours(definition, -1, 3) == (4, 1)
    assert backfill_hours(definition, -1, 3) == (0, 5)
    settle()

    assert get_called_hours() == [1, 23, 0, 2, 3]


def test_backfill_of_unrecorded_occurrence_is_not_repeated_by_worker(define_schedule, move_clock):
    definition = define_schedule(overlap=Overlap.ALLOW)
    settle()
    move_clock(hours=2)

    backfill_hours(definition, 1, 1)
    settle()

    assert get_called_hours() == [1, 2]


def test_backfill_delays_regular_occurrence_and_can_be_stopped(define_schedule, move_clock):
    definition = define_schedule(duration=timedelta(days=1))
    backfill_hours(definition, -2, 0)
    move_clock(hours=1)
    settle()
    assert get_outcomes() == ["started", "queued", "queued", "queued"]
    schedules.pause_schedule(definition)
    cancel(Run.objects.get())
    settle()

    assert schedules.skip_queued_occurrences(definition) == 3
    schedules.resume_schedule(definition)
    settle()

    assert get_outcomes() == ["started", "operator", "operator", "operator"]


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        (-10_000, 0, "more than 10,000 occurrences"),
        (-17_000_000, 0, "more than 10,000 occurrences"),
        (0, -1, "is later than the end"),
        (0, 1, "is in the future"),
        (0.1, 0.2, "no occurrence"),
    ],
)
def test_invalid_backfill_stores_nothing(define_schedule, first, last, message):
    with pytest.raises(InvalidBackfill, match=message):
        backfill_hours(define_schedule(), first, last)

    assert (Occurrence.objects.count(), Schedule.objects.count()) == (0, 0)


def test_largest_backfill_starts_one_batch_in_request(define_schedule):
    assert backfill_hours(define_schedule(overlap=Overlap.ALLOW), -9_999, 0) == (10_000, 0)
    assert Run.objects.count() == 100


def test_naive_datetimes_give_one_run_per_hour_when_clock_goes_back(define_schedule, settings, time_machine):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    define_schedule()
    for minutes in range(0, 240, 20):
        time_machine.move_to((datetime(2027, 10, 30, 22, 10, tzinfo=UTC) + timedelta(minutes=minutes)).timestamp())
        settle()

    assert [(time.hour, time.minute, time.fold, time.tzinfo) for (time,) in calls] == [
        (1, 0, 0, None),
        (2, 0, 0, None),
        (2, 0, 1, None),
    ]


def test_prune_deletes_calls_occurrences_and_undeclared_schedules(define_schedule, move_clock, run_command):
    definition = define_schedule()
    settle()
    for hours in (2, 50):
        move_clock(hours=hours)
        settle()

    assert run_command("prune", "--older-than", "1h").exit_code == 0
    assert (get_outcomes(), Run.objects.count()) == (["started", "overlap", "overlap"], 1)

    definition.schedule = None
    move_clock(hours=52)
    assert run_command("prune", "--older-than", "1h").exit_code == 0
    assert (get_outcomes(), Run.objects.count(), Schedule.objects.count()) == ([], 0, 0)
