"""django-sagas, through its public API, with default settings."""

import json
import os
import subprocess
import sys
from uuid import UUID, uuid4

import django
from django.db import connection, transaction

lazy from benchmarks.site import models, tasks
lazy from sagas.models import Leg


class Engine:
    def __init__(self, url, settings="settings"):
        os.environ.update(DJANGO_SETTINGS_MODULE=f"benchmarks.site.{settings}", BENCH_DATABASE=url)
        if self.is_celery_enabled():
            import benchmarks.site.celery  # noqa: F401
        django.setup()
        from benchmarks.site import workflows

        self.workflows = workflows
        # As in a deployment, the process that serves requests has not executed the migrations.
        subprocess.run([sys.executable, "-m", "django", "migrate", "--run-syncdb", "--verbosity=0"], check=True)

    @staticmethod
    def is_celery_enabled():
        return "BENCH_BROKER" in os.environ

    def get_worker_command(self):
        if self.is_celery_enabled():
            quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
            return [sys.executable, "-m", "celery", "-q", "-A", "benchmarks.site.celery", "worker", "-c1", *quiet]
        return [sys.executable, "-m", "django", "sagas", "worker"]

    def connect(self):
        connection.ensure_connection()

    def disconnect(self):
        connection.close()

    @transaction.atomic
    def start_sum(self, shape, size):
        row = models.Sum.objects.create(shape=shape, size=size)
        self.workflows.SumFlow.start(row)
        return row.pk

    def get_totals(self, keys):
        return self._fetch_results("SELECT id, total FROM site_sum WHERE status = 'added'", keys)

    @transaction.atomic
    def start_trip(self):
        trip = models.Trip.objects.create()
        self.workflows.TripFlow.start(trip)
        return trip.pk

    def get_parked_legs(self, keys):
        bookings = models.Booking.objects.filter(status="pending", trip__isnull=False)
        if not bookings.filter(trip=keys[-1]).exists() or bookings.count() < 2 * len(keys):
            return None
        rows = {(row.trip_id, row.is_flight): row for row in bookings}
        return [(rows[key, True], rows[key, False]) for key in keys]

    def send_event(self, leg, event):
        getattr(self.workflows.BookingFlow, event).send(leg, data={"reference": "AB12"} if event == "confirm" else None)

    def get_trip_outcomes(self, keys):
        return self._fetch_results("SELECT id, status FROM site_trip WHERE status <> 'planning'", keys)

    def count_undos(self):
        return models.Refund.objects.count()

    def start_function(self):
        return self.workflows.count_to_one.start().object_id

    def get_function_results(self, keys):
        results = self._fetch_results("SELECT id, result FROM sagas_functioncall WHERE status = 'succeeded'", keys)
        return {key: json.loads(result) for key, result in results.items()}

    def enqueue_task(self):
        return tasks.return_one.enqueue().id

    def get_task_results(self, keys):
        query = "SELECT run_id, result FROM sagas_functioncall WHERE status = 'succeeded'"
        return {key: json.loads(result) for key, result in self._fetch_results(query, keys, "run_id").items()}

    def park_recipients(self, count):
        rows = models.Payout.objects.bulk_create(models.Payout(provider_id=uuid4().hex) for _ in range(count))
        self.workflows.PayoutFlow.start_many(rows)
        return {row.pk: row.provider_id for row in rows}

    def publish_message(self, value):
        self.workflows.PayoutFlow.settled.publish(value)

    def get_recipient_results(self, keys):
        return self._fetch_results("SELECT id, 1 FROM site_payout WHERE status = 'paid'", keys)

    def get_signal_delays(self):
        """Return each branch's process id, and the seconds from its sibling's failure until it received the signal."""
        legs = Leg.objects.filter(label__startswith="listen")
        failed_at = float(legs.get(status="failed").error)
        receipts = [json.loads(leg.value)[1:] for leg in legs.filter(status="succeeded")]
        return [(process, received_at - failed_at) for process, received_at in receipts]

    def create_parked_runs(self, count):
        for _ in range(0, count, 1000):
            rows = models.Booking.objects.bulk_create(models.Booking() for _ in range(min(count, 1000)))
            self.workflows.BookingFlow.start_many(rows)

    def _fetch_results(self, query, keys, column="id"):
        """Return the rows of `query` as a dictionary. Its keys have the type of `keys`."""
        field, key_type = models.Trip._meta.pk, type(keys[0])
        with connection.cursor() as cursor:
            params = [field.get_db_prep_value(key, connection) for key in keys]
            cursor.execute(f"/* poll */ {query} AND {column} IN ({', '.join(['%s'] * len(keys))})", params)
            return {key_type(str(UUID(str(key)))): value for key, value in cursor.fetchall()}
