"""The notifications that wake a worker on PostgreSQL, and the durability of its claims."""

from datetime import timedelta
from threading import Event
from types import SimpleNamespace

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from sagas.enums import ACTIVITY_CLASSES, PASS_CLASSES
from sagas.runners import listener as listener_thread
from sagas.services import passes
from sagas.store import leases
from sagas.store.backends import batching, get_connection, has_psycopg3, notifications, postgresql
from tests.apps.trips.models import Tally, Trip
from tests.apps.trips.workflows import TallyFlow, TripFlow

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(not has_psycopg3(connection), reason="requires PostgreSQL with psycopg 3"),
]


@pytest.fixture(autouse=True)
def monotonic_clock(monkeypatch):
    """Stops the clock of the modules that coalesce notifications. Assign its ``seconds`` to advance it."""
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    for module in (batching, notifications, postgresql, listener_thread):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(notifications, "coalescer", notifications.Coalescer())
    return clock


@pytest.fixture
def listener():
    listener = get_connection("default").copy()
    with notifications.listen_for_notifications(listener):
        yield listener
    listener.close()


def capture_statements(function):
    with CaptureQueriesContext(connection) as queries:
        function()
    return [statement for query in queries for statement in query["sql"].split("; ")]


def start_trips(count=1):
    return [TripFlow.start(Trip.objects.create()) for _ in range(count)]


@pytest.mark.parametrize("start", [start_trips, transaction.atomic(lambda: start_trips(3))], ids=["alone", "nested"])
def test_one_notification_follows_commit(listener, start):
    statements = capture_statements(start)

    assert statements.count(notifications.NOTIFY) == 1
    assert statements[statements.index(notifications.NOTIFY) - 1] == "COMMIT"
    assert notifications.wait_for_notifications(listener, 20) == {""}


@pytest.mark.parametrize("start", [start_trips, transaction.atomic(start_trips)], ids=["alone", "nested"])
def test_burst_is_announced_once_per_period(listener, start, monotonic_clock):
    def get_notifications(count):
        return [sql for _ in range(count) for sql in capture_statements(start) if sql.startswith("NOTIFY")]

    assert get_notifications(8) == [notifications.NOTIFY] * 4 + [notifications.NOTIFY_BURST]
    monotonic_clock.seconds += notifications.BURST_SECONDS
    assert get_notifications(1) == [notifications.NOTIFY]


def test_commit_that_outlasts_burst_sends_notification(monotonic_clock):
    def delay_commit(execute, *arguments):
        result = execute(*arguments)
        monotonic_clock.seconds += notifications.BURST_SECONDS
        return result

    delay_commit.supports_batching = True
    start_trips(5)
    trip = Trip.objects.create()
    with connection.execute_wrapper(delay_commit):
        assert notifications.NOTIFY in capture_statements(lambda: TripFlow.start(trip))


def test_listener_requests_claims_until_burst_has_ended(monkeypatch, monotonic_clock):
    stop, request_times = Event(), []

    def wait_for_notifications(connection, timeout):
        monotonic_clock.seconds += timeout
        if monotonic_clock.seconds > 5:
            stop.set()
        return {notifications.BURST_PAYLOAD} if timeout >= 1 and monotonic_clock.seconds < 2 else set()

    monkeypatch.setattr(notifications, "wait_for_notifications", wait_for_notifications)
    listener_thread.run_listener(
        lambda: request_times.append(round(1000 * monotonic_clock.seconds)), lambda: False, stop
    )

    # A burst may also have been announced just before LISTEN.
    assert request_times == [*range(0, 106, 15), *range(1105, 1211, 15)]


def test_rollback_sends_no_notification():
    @transaction.atomic
    def start_and_roll_back():
        start_trips()
        transaction.set_rollback(True)

    assert notifications.NOTIFY not in capture_statements(start_and_roll_back)


def test_no_notification_is_sent_without_listen(settings):
    settings.SAGAS = {**getattr(settings, "SAGAS", {}), "LISTEN": False}

    assert notifications.NOTIFY not in capture_statements(start_trips)


def test_failed_notification_does_not_fail_committed_start(monkeypatch):
    monkeypatch.setattr(notifications, "NOTIFY", "SELECT 1 / 0")

    (run,) = start_trips()

    assert TripFlow.run_for(Trip.objects.get()) == run


@pytest.mark.parametrize(("classes", "expected"), [(PASS_CLASSES, "off"), (ACTIVITY_CLASSES, "on")])
def test_only_claim_of_activity_commits_synchronously(classes, expected):
    run = TallyFlow.start(Tally.objects.create(steps=1))
    if classes == ACTIVITY_CLASSES:
        passes.advance_runs({run.id: []})
    observed_settings, now = [], timezone.now()

    def read_setting(execute, sql, params, many, context):
        result = execute(f"{sql}; SHOW synchronous_commit", params, many, context)
        cursor = context["cursor"].cursor
        observed_settings.append(cursor.set_result(1).fetchone()[0])
        cursor.set_result(0)
        return result

    job_filter, limits = leases.JobFilter([run.workflow]), [leases.ClaimLimit(classes, 1)]
    with connection.execute_wrapper(read_setting):
        jobs = leases.claim_jobs(get_connection("default"), job_filter, limits, "token", now, now + timedelta(1))

    assert (len(jobs), observed_settings) == (1, [expected])
