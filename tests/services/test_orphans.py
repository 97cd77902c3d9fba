import pytest
from django.db import connection

from sagas.models import Job
from sagas.services import orphans
from tests.apps.trips.models import Hotel, Trip
from tests.apps.trips.workflows import HotelFlow


@pytest.mark.django_db
def test_orphan_scan_paginates_runs_with_equal_start_time(monkeypatch):
    monkeypatch.setattr(orphans, "_PAGE_SIZE", 2)
    trip = Trip.objects.create()
    keys = [Hotel.objects.create(trip=trip).pk for _ in range(7)]
    HotelFlow.start_many(Hotel.objects.filter(pk__in=keys))
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM trips_hotel WHERE id IN (%s, %s, %s)", keys[::3])

    assert orphans.schedule_orphaned_runs() == 3
    assert {job.run.object_id for job in Job.objects.all()} == {str(key) for key in keys[::3]}
