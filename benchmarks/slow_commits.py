"""Eight clients on a database whose commits take 10 ms, as they do with synchronous replication."""

import multiprocessing
import time
from contextlib import contextmanager

import psycopg

from benchmarks.workloads import assert_results, wait_until

CLIENT_COUNT = 8
SETTINGS = {"commit_delay": 10_000, "commit_siblings": 0}


@contextmanager
def delay_commits(url):
    with psycopg.connect(url, autocommit=True) as connection:
        for name, value in SETTINGS.items():
            connection.execute(f"ALTER SYSTEM SET {name} = {value}")
        connection.execute("SELECT pg_reload_conf()")
        try:
            yield
        finally:
            connection.execute("ALTER SYSTEM RESET ALL")
            connection.execute("SELECT pg_reload_conf()")


def run_clients(engine, workers, function, arguments):
    """Return the results and the seconds. The workers are suspended, since they would compete for two cores."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(CLIENT_COUNT + 1), context.Queue()

    def run_client(index):
        engine.connect()
        barrier.wait()
        results.put([function(each) for each in arguments[index::CLIENT_COUNT]])

    engine.disconnect()
    for worker in workers:
        worker.suspend()
    clients = [context.Process(target=run_client, args=[index]) for index in range(CLIENT_COUNT)]
    for client in clients:
        client.start()
    barrier.wait()
    start_time = time.perf_counter()
    values = [value for _ in clients for value in results.get()]
    seconds = time.perf_counter() - start_time
    for client in clients:
        client.join()
    for worker in workers:
        worker.resume()
    engine.connect()
    return values, seconds


def measure_slow_commits(engine, url, workers, count=400):
    with delay_commits(url):
        keys, start_seconds = run_clients(engine, workers, lambda _: engine.start_trip(), range(count))
        start_time = time.perf_counter()
        legs = [leg for pair in wait_until(lambda: engine.get_parked_legs(keys)) for leg in pair]
        worker_seconds = time.perf_counter() - start_time
        _, event_seconds = run_clients(engine, workers, lambda leg: engine.send_event(leg, "confirm"), legs)
        start_time = time.perf_counter()
        assert_results(engine.get_trip_outcomes, keys, "booked")
        worker_seconds += time.perf_counter() - start_time
    return {
        "starts_per_second": count / start_seconds,
        "events_per_second": len(legs) / event_seconds,
        "worker_trips_per_second": count / worker_seconds,
    }
