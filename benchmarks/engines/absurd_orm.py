"""Absurd, doing the site's work too: it validates the same form, and writes the same rows through Django's ORM."""

import os
import sys
from threading import Thread

import django
from absurd_sdk import Absurd
from django.core.management import call_command
from django.db import connection, transaction

from benchmarks.engines import absurd, django_sagas
from benchmarks.site.forms import ConfirmationForm
lazy from benchmarks.site import models


def set_up_django(url):
    os.environ.update(DJANGO_SETTINGS_MODULE="benchmarks.site.plain_settings", BENCH_DATABASE=url)
    django.setup()


def create_client(connection_or_url):
    client = Absurd(connection_or_url, queue_name=absurd.QUEUE, default_max_attempts=1)

    def create_bookings(trip_id):
        keys = [str(models.Booking.objects.create(trip_id=trip_id, is_flight=each).pk) for each in (True, False)]
        for key in keys:
            client.spawn("booking", {"name": key}, idempotency_key=key)
        return keys

    def book_trip(params, context):
        keys = context.step("create", lambda: create_bookings(params["trip"]))
        confirmed = [key for key in keys if context.await_event(f"{key} ended")]
        for key in confirmed if confirmed != keys else ():
            context.step("release", lambda key=key: str(models.Refund.objects.create(booking_id=key).pk))
        models.Trip.objects.filter(pk=params["trip"]).update(status="booked" if confirmed == keys else "abandoned")

    client.register_task("trip")(book_trip)
    client.register_task("booking")(absurd.await_booking)
    return client


class Engine(django_sagas.Engine):
    workloads = frozenset(("trips", "unwinding", "latency", "slow_commits"))

    def __init__(self, url):
        absurd.Engine(url).disconnect()  # creates the schema and the queue
        self.url = url
        set_up_django(url)
        call_command("migrate", run_syncdb=True, verbosity=0)
        self.connect()

    def connect(self):
        connection.ensure_connection()
        self.client = create_client(connection.connection)  # so that its calls commit with the rows

    def get_worker_command(self):
        return [sys.executable, "-m", __name__, self.url]

    @transaction.atomic
    def start_trip(self):
        trip = models.Trip.objects.create()
        self.client.spawn("trip", {"trip": str(trip.pk)})
        return trip.pk

    @transaction.atomic
    def send_event(self, leg, event):
        values = {"status": "refused"}
        if event == "confirm":
            form = ConfirmationForm({"reference": "AB12"})
            assert form.is_valid()
            values = {"status": "confirmed", **form.cleaned_data}
        assert models.Booking.objects.filter(pk=leg.pk, status="pending").update(**values)
        self.client.emit_event(f"{leg.pk} answered", event)


if __name__ == "__main__":
    set_up_django(sys.argv[1])
    for _ in range(2):
        Thread(target=lambda: create_client(sys.argv[1]).start_worker(poll_interval=0.01, batch_size=64)).start()
