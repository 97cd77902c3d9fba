"""Runs workloads on one engine, in a separate process: python -m benchmarks.measure ENGINE URL WORKLOAD[:SIZE]…"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib import import_module

import psutil
import psycopg

from benchmarks import workloads
from benchmarks.slow_commits import measure_slow_commits

ENGINE_MODULES = {
    "ours": "benchmarks.engines.django_sagas",
    "absurd": "benchmarks.engines.absurd",
    "absurd-orm": "benchmarks.engines.absurd_orm",
    "dbos": "benchmarks.engines.dbos",
    "tasks-db": "benchmarks.engines.tasks_db",
}
IDLE_SECONDS = 20
COPY_ROWS_SQL = """
    INSERT INTO {table} SELECT (jsonb_populate_record(one, jsonb_build_object({changes}))).*
    FROM (SELECT * FROM {table} LIMIT 1) AS sample, LATERAL (SELECT ROW(sample.*)::{table} AS one) AS typed,
    generate_series(1, {count}) AS n
"""


def is_supported(engine, workload):
    return workload in getattr(engine, "workloads", [workload])


@contextmanager
def start_workers(engine):
    workers = [psutil.Popen(engine.get_worker_command(), stdout=subprocess.DEVNULL) for _ in range(2)]
    try:
        time.sleep(2)
        for name in ("activities", "trips", "unwinding", "background_tasks"):
            if is_supported(engine, name):
                workloads.WORKLOADS[name](engine, 10)
        yield [process for worker in workers for process in (worker, *worker.children(recursive=True))]
    finally:
        for worker in workers:
            for process in (*worker.children(recursive=True), worker):
                process.kill()
            worker.wait()


def get_cpu_seconds(processes):
    seconds = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds


def get_backend_processes(url):
    if not url.startswith("postgres"):
        return []
    with psycopg.connect(url) as connection:
        query = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        pids = {pid for (pid,) in connection.execute(query)}
    return [process for process in psutil.process_iter() if process.pid in pids]


def get_server_cpu_seconds(url):
    """Return the CPU time of all PostgreSQL processes, including those that have exited."""
    if not (live := get_backend_processes(url)):
        return 0
    server = live[0].parent()
    return sum(server.cpu_times()[:4]) + get_cpu_seconds(server.children())


def get_cpu_seconds_by_component(url, workers):
    return {"client": time.process_time(), "workers": get_cpu_seconds(workers), "server": get_server_cpu_seconds(url)}


def measure_idle_usage(engine, url, workers, parked_count):
    if parked_count:
        engine.create_parked_runs(parked_count)
    time.sleep(6)
    servers = get_backend_processes(url)
    before = get_cpu_seconds(workers + servers)
    time.sleep(IDLE_SECONDS)
    return {
        "percent_of_a_core": 100 * (get_cpu_seconds(workers + servers) - before) / IDLE_SECONDS,
        "resident_mib": sum(worker.memory_info().rss for worker in workers) / 2**20,
        "threads": sum(worker.num_threads() for worker in workers),
    }


def measure_trip_cost(engine, url, count=300):
    """Return statements and bytes per trip, excluding the benchmark's polling and writes to application tables."""
    with psycopg.connect(url, autocommit=True) as connection:
        size = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname NOT LIKE 'site%'"
        connection.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        before = connection.execute(size).fetchone()[0]
        connection.execute("SELECT pg_stat_statements_reset()")
        workloads.measure_trips(engine, count)
        excluded_pattern = (
            r"""/\* poll|pg_stat_statements|(^|AS )(INSERT INTO|UPDATE) "site_|COUNT\(\*\) AS "__count" """
        )
        statements = connection.execute(
            "SELECT sum(calls) FROM pg_stat_statements WHERE query !~ %s", [excluded_pattern]
        )
        return {
            "statements": float(statements.fetchone()[0]) / count,
            "bytes": float(connection.execute(size).fetchone()[0] - before) / count,
        }


def add_finished_runs(url, count):
    """Insert `count` copies of a finished run with its history. As with trips, two in three have a leg and a step."""
    key = "md5(n::text)::uuid"
    child = f"'id', {key}, 'run_id', {key}"
    with psycopg.connect(url, autocommit=True) as connection:
        for table, changes, copies in (
            ("sagas_run", f"'id', {key}, 'object_id', (n + 10000000)::text", count),
            ("sagas_leg", child, count * 2 // 3),
            ("sagas_step", child, count * 2 // 3),
            ("sagas_historyentry", f"'id', -n, 'run_id', {key}", count),
        ):
            connection.execute(COPY_ROWS_SQL.format(table=table, changes=changes, count=copies))
        connection.execute("VACUUM ANALYZE")
        connection.execute("CHECKPOINT")
    return {}


def main(engine_name, url, *workload_specs):
    engine = import_module(ENGINE_MODULES[engine_name]).Engine(url)
    with start_workers(engine) as workers:
        for spec in workload_specs:
            workload, *sizes = spec.split(":")
            if not is_supported(engine, workload):
                continue
            sizes = [int(size) for size in sizes]
            before = get_cpu_seconds_by_component(url, workers)
            if workload == "idle":
                metrics = measure_idle_usage(engine, url, workers, *sizes)
            elif workload == "cost":
                metrics = measure_trip_cost(engine, url, *sizes)
            elif workload == "slow_commits":
                metrics = measure_slow_commits(engine, url, workers, *sizes)
            elif workload == "finished":
                metrics = add_finished_runs(url, *sizes)
            else:
                metrics = workloads.WORKLOADS[workload](engine, *sizes)
            cpu = {
                f"{component}_cpu": seconds - before[component]
                for component, seconds in get_cpu_seconds_by_component(url, workers).items()
            }
            print(json.dumps({"workload": spec, **metrics, **cpu}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
