"""A worker's batches and the single-run passes of ``settle()`` produce the same results."""

import pytest

from sagas.models import Job, Run
from tests.apps.trips.models import Flight, Hotel, Tally, Trip
from tests.apps.trips.workflows import FlightFlow, HotelFlow, TallyFlow, TripFlow

pytestmark = pytest.mark.django_db(transaction=True)


def test_each_trip_is_booked_or_compensated_by_its_own_legs(drain):
    trips = [Trip.objects.create() for _ in range(6)]
    for trip in trips:
        TripFlow.start(trip)
    drain()
    for number, trip in enumerate(trips):
        FlightFlow.confirm.send(Flight.objects.get(trip=trip))
        (HotelFlow.refuse if number % 2 else HotelFlow.confirm).send(Hotel.objects.get(trip=trip))
    drain()

    assert list(Trip.objects.order_by("pk").values_list("status", flat=True)) == ["booked", "abandoned"] * 3
    assert list(Flight.objects.order_by("trip").values_list("undone", flat=True)) == [0, 1] * 3
    assert not Hotel.objects.filter(undone__gt=0).exists()
    assert not Run.objects.filter(finished_at=None).exists()
    assert not Job.objects.exists()


def test_sequential_and_mapped_activities_return_results(drain):
    for steps in (0, 1, 7):
        TallyFlow.start(Tally.objects.create(steps=steps))
    drain()

    assert list(Tally.objects.order_by("pk").values_list("status", "total")) == [
        ("counted", 0),
        ("counted", 0),
        ("counted", 84),
    ]
