"""The number of queries of a sender, and of a worker's batch."""

import re
from contextlib import contextmanager

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from sagas.conf import get_config
from sagas.models import Job, Run
from sagas.services import passes
from tests.apps.trips.models import Flight, Hotel, Trip
from tests.apps.trips.workflows import FlightFlow, HotelFlow, TripFlow
from tests.support.batching import create_batching_context

pytestmark = pytest.mark.django_db


@contextmanager
def capture_queries():
    """Omit Django's savepoints, which replace BEGIN and COMMIT inside a test."""
    observed = []
    with CaptureQueriesContext(connection) as queries:
        yield observed
    observed += [query["sql"] for query in queries if not re.search(r"SAVEPOINT \Ws\d+_x", query["sql"])]


def get_expected_count(**counts_by_backend):
    is_generic = connection.vendor == "postgresql" and not get_config().POSTGRES_FAST_PATH
    return counts_by_backend["generic" if is_generic else connection.vendor]


def count_pass_queries():
    work = {run_id: [] for run_id in Job.objects.values_list("run_id", flat=True)}
    with capture_queries() as observed:
        assert passes.advance_runs(work, create_batching_context()).busy_run_ids == set()
    return len(observed)


def test_query_count_of_start():
    trip = Trip.objects.create()
    with capture_queries() as observed:
        TripFlow.start(trip)

    assert len(observed) == get_expected_count(postgresql=1, generic=3, sqlite=6, mysql=5)


def test_query_count_of_event_that_finishes_leg():
    TripFlow.start(Trip.objects.create())
    count_pass_queries()
    hotel = Hotel.objects.get()
    with capture_queries() as observed:
        HotelFlow.confirm.send(hotel)

    assert len(observed) == get_expected_count(postgresql=2, generic=4, sqlite=7, mysql=6)


def count_trip_queries(trip_count):
    """Return the query counts of the batch that parks the trips, and of the one that finishes them."""
    trips = [Trip.objects.create() for _ in range(trip_count)]
    for trip in trips:
        TripFlow.start(trip)
    parking = count_pass_queries()
    for trip in trips:
        FlightFlow.confirm.send(Flight.objects.get(trip=trip))
        HotelFlow.confirm.send(Hotel.objects.get(trip=trip))
    finishing = count_pass_queries()
    assert not Trip.objects.exclude(status="booked").exists()
    return parking, finishing


def test_query_counts_of_passes_of_one_run():
    expected = get_expected_count(postgresql=(6, 3), generic=(11, 10), sqlite=(17, 15), mysql=(16, 14))
    assert count_trip_queries(1) == expected


@pytest.mark.parametrize("count", [2, 12])
@pytest.mark.usefixtures("disable_batch_timeout")
def test_each_additional_run_in_batch_adds_only_queries_of_its_rows_and_savepoint(count):
    parking, finishing = count_trip_queries(count)

    # Parking creates two rows, and locks them with their runs. Finishing updates the trips, together if possible.
    parking -= count * get_expected_count(postgresql=3, generic=10, sqlite=10, mysql=7)
    finishing -= count * get_expected_count(postgresql=0, generic=5, sqlite=0, mysql=2)
    assert (parking, finishing) == get_expected_count(
        postgresql=(4, 4), generic=(7, 11), sqlite=(12, 18), mysql=(11, 14)
    )


@pytest.mark.parametrize("count", [2, 4])
def test_each_unwinding_run_adds_only_queries_of_its_undo_and_its_row(count):
    for _ in range(count):
        TripFlow.start(Trip.objects.create())
    count_pass_queries()
    for flight, hotel in zip(Flight.objects.all(), Hotel.objects.all(), strict=True):
        FlightFlow.confirm.send(flight)
        HotelFlow.refuse.send(hotel)
    unwinding = count_pass_queries()

    assert set(Trip.objects.values_list("status", "flight__undone", "hotel__undone")) == {("abandoned", 1, 0)}
    unwinding -= count * get_expected_count(postgresql=3, generic=15, sqlite=4, mysql=6)
    assert unwinding == get_expected_count(postgresql=6, generic=12, sqlite=23, mysql=16)


def test_run_without_ready_jobs_is_not_written():
    run = TripFlow.start(Trip.objects.create())
    count_pass_queries()
    run.refresh_from_db()

    assert passes.advance_runs({run.id: []}, create_batching_context()).busy_run_ids == set()
    assert Run.objects.get(pk=run.pk).version == run.version
