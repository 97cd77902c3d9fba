"""Four clients complete trips on two workers while `sagas prune` runs: python -m benchmarks.soak [MINUTES]"""

import argparse
import multiprocessing
import subprocess
import sys
import time

import psycopg

from benchmarks.cluster import start_postgresql
from benchmarks.engines.django_sagas import Engine
from benchmarks.measure import start_workers
from benchmarks.workloads import assert_results, wait_until

CLIENT_COUNT, TRIPS_PER_ROUND = 4, 50
PRUNE_COMMAND = [sys.executable, "-m", "django", "sagas", "prune", "--older-than", "20s", "--skip-checks"]
SIZES_SQL = "SELECT pg_total_relation_size('sagas_job') / 1e6, (SELECT count(*) FROM sagas_run)"


def run_client(engine, trip_count):
    from benchmarks.site.models import Booking

    while True:
        keys = [engine.start_trip() for _ in range(TRIPS_PER_ROUND)]
        bookings = Booking.objects.filter(trip__in=keys)
        wait_until(lambda: bookings.count() == 2 * TRIPS_PER_ROUND)  # noqa: B023
        for booking in bookings:
            engine.send_event(booking, "confirm")
        assert_results(engine.get_trip_outcomes, keys, "booked")
        with trip_count.get_lock():
            trip_count.value += TRIPS_PER_ROUND


def run_soak(url, minutes):
    engine, context = Engine(url), multiprocessing.get_context("fork")
    trip_count = context.Value("i")
    with start_workers(engine) as workers:
        engine.disconnect()
        clients = [
            context.Process(target=run_client, args=[engine, trip_count], daemon=True) for _ in range(CLIENT_COUNT)
        ]
        for client in clients:
            client.start()
        for minute in range(1, minutes + 1):
            started_at, initial_count = time.monotonic(), trip_count.value
            for index in range(1, 4):
                subprocess.run(PRUNE_COMMAND, check=True, stdout=subprocess.DEVNULL)
                time.sleep(max(0, started_at + 20 * index - time.monotonic()))
            assert all(client.is_alive() for client in clients)
            rate = (trip_count.value - initial_count) / (time.monotonic() - started_at)
            resident_mb = sum(worker.memory_info().rss for worker in workers) / 1e6
            with psycopg.connect(url) as connection:
                job_mb, run_count = connection.execute(SIZES_SQL).fetchone()
            sizes = f"workers_mb={resident_mb:.0f}  job_table_mb={job_mb:.1f}  runs={run_count:,}"
            print(f"minute={minute}  trips_per_second={rate:.0f}  {sizes}", flush=True)
        for client in clients:
            client.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=int, nargs="?", default=10)
    with start_postgresql() as server:
        run_soak(f"{server}/postgres", parser.parse_args().minutes)
