"""Measure limits, priorities, partitions and messages with two workers on a temporary PostgreSQL server."""

import argparse
import os
import sys
import tempfile
import time
from bisect import bisect_left
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import dj_database_url
import django
import psutil
from django.core.management import call_command
from django.db import connection, transaction

from benchmarks.cluster import start_postgresql
from benchmarks.measure import COPY_ROWS_SQL
from tests.support.processes import Deployment, wait_until
lazy from sagas.models import Job, Message, Run
lazy from tests.apps.worker_app import external_state
lazy from tests.apps.worker_app.models import Payout
lazy from tests.apps.worker_app.workflows import CaseFlow, PayoutFlow
lazy from tests.support.message_race import run_message_race
lazy from tests.support.worker_utils import start_scenario

TIMEOUT_SECONDS = 300


@transaction.atomic
def start_runs(scenario, sizes):
    for size in sizes:
        start_scenario(scenario, size)


def read_call_times(keys):
    records = external_state.read_records("provider")
    return sorted(record["at"] for record in records if record["change"] == 1 and record["key"] in keys)


def wait_for_calls(keys):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(times := read_call_times(keys)) < len(keys):
        assert time.monotonic() < deadline, f"{len(times)} of {len(keys)} calls were made."
        time.sleep(0.2)
    return times


def get_cpu_seconds(workers):
    return sum(sum(psutil.Process(worker.pid).cpu_times()[:2]) for worker in workers)


def measure_rate(deployment):
    workers, keys = deployment.start_workers(2), range(300)
    start_runs("rate_limited", keys)
    wait_until(lambda: len(read_call_times(keys)) >= 50)
    cpu_seconds, started_at = get_cpu_seconds(workers), time.monotonic()
    wait_for_calls(keys)
    cpu_percent = 100 * (get_cpu_seconds(workers) - cpu_seconds) / (time.monotonic() - started_at)
    wait_until(lambda: not Job.objects.exists())
    times = read_call_times(keys)
    return {
        "calls": len(times),
        "max_calls_per_second": max(bisect_left(times, at + 1) - index for index, at in enumerate(times)),
        "succeeded": Run.objects.filter(status="succeeded").count(),
        "seconds": times[-1] - times[0],
        "worker_cpu_percent": cpu_percent,
    }


def measure_waiting(deployment):
    workers = deployment.start_workers(2)
    start_runs("hourly_limited", range(300))
    wait_until(lambda: Job.objects.filter(is_throttled=True).count() == 299)
    cpu_seconds, started_at = get_cpu_seconds(workers), time.monotonic()
    time.sleep(10)
    return {"worker_cpu_percent": 100 * (get_cpu_seconds(workers) - cpu_seconds) / (time.monotonic() - started_at)}


def measure_concurrency(deployment):
    workers = deployment.start_workers(2, SAGAS={"LEASE": 3})
    start_runs("concurrency_limited", range(400))
    lease_counts, kill_count, kill_at = [], 0, time.monotonic() + 1
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while Job.objects.filter(due_at__isnull=False).exists() or Job.objects.filter(is_throttled=True).exists():
        assert time.monotonic() < deadline, "A slot has leaked."
        lease_counts.append(Job.objects.filter(kind="activity").exclude(lease_token="").count())
        if kill_count < 4 and time.monotonic() > kill_at and workers[-1].output:
            workers.pop(0).kill()
            workers.append(deployment.start_command("sagas", "worker", SAGAS={"LEASE": 3}))
            kill_count, kill_at, lease_counts_at_kill = kill_count + 1, time.monotonic() + 1, len(lease_counts)
        time.sleep(0.01)
    return {
        "kills": kill_count,
        "max_leases": max(lease_counts),
        "max_leases_after_last_kill": max(lease_counts[lease_counts_at_kill:]),
        "succeeded": Run.objects.filter(status="succeeded").count(),
    }


def measure_priority(deployment):
    start_runs("doubling", range(10_000))
    deployment.start_workers(2)
    wait_until(Run.objects.filter(status="succeeded").exists)
    CaseFlow.priority, delays = 1, []
    for key in range(3):
        started_at = time.time()
        start_scenario("concurrency_limited", key)
        delays.append(wait_for_calls([key])[0] - started_at)
    CaseFlow.priority = 0
    return {"max_seconds_to_first_attempt": max(delays), "backlog": Run.objects.filter(finished_at=None).count()}


def measure_partitions(deployment):
    def time_partitions(keys):
        start_runs("partitioned", keys)
        started_at = time.time()
        return wait_for_calls(keys)[-1] - started_at

    deployment.start_workers(2)
    baseline_seconds = time_partitions(range(1, 1000))
    start_runs("partitioned", [0] * 1000)
    wait_until(lambda: not Job.objects.filter(kind="advance").exists(), TIMEOUT_SECONDS)
    return {
        "seconds_without_backlog": baseline_seconds,
        "seconds_with_backlog": time_partitions(range(1001, 2000)),
        "backlog": Job.objects.filter(is_throttled=True).count(),
    }


def measure_message_race(deployment):
    workers, kill_times = deployment.start_workers(2, SAGAS={"LEASE": 3}), []

    def replace_worker():
        if workers[-1].output:
            workers.pop(0).kill()
            workers.append(deployment.start_command("sagas", "worker", SAGAS={"LEASE": 3}))
            kill_times.append(time.monotonic())

    wrong_rows = run_message_race(1000, replace_worker)
    return {"delivered": Message.objects.count(), "wrong_rows": len(wrong_rows), "kills": len(kill_times)}


def measure_pending_messages(deployment):
    def measure_costs(label):
        save_times, start_times = [], []
        for index in range(500):
            row = Payout.objects.create(provider_id=f"{label} {index}")
            for function, times in ((partial(PayoutFlow.start, row), start_times), (row.save, save_times)):
                started_at = time.perf_counter()
                function()
                times.append(1000 * (time.perf_counter() - started_at))
        workers = deployment.start_workers(2)
        wait_until(lambda: not Job.objects.exists())
        time.sleep(5)
        cpu_seconds = get_cpu_seconds(workers)
        time.sleep(20)
        cpu_percent = 100 * (get_cpu_seconds(workers) - cpu_seconds) / 20
        deployment.close()
        costs = {"save_ms": median(save_times), "start_ms": median(start_times), "idle_cpu_percent": cpu_percent}
        return {f"{name}[{label}]": value for name, value in costs.items()}

    costs = measure_costs("none")
    PayoutFlow.settled.publish("unknown")
    # They arrived evenly over the last six days.
    changes = (
        "'id', gen_random_uuid(), 'value', n, 'value_digest', md5(n::text), 'created_at', now() - n * interval '5 s'"
    )
    with connection.cursor() as cursor:
        cursor.execute(COPY_ROWS_SQL.format(table="sagas_message", changes=changes, count=99_999))
        cursor.execute("UPDATE sagas_message SET sweep_at = now() + random() * least((now() - created_at) / 4, '1 h')")
        cursor.execute("VACUUM ANALYZE")
    return costs | measure_costs("100,000")


WORKLOADS = {
    "rate": measure_rate,
    "waiting": measure_waiting,
    "concurrency": measure_concurrency,
    "priority": measure_priority,
    "partitions": measure_partitions,
    "message_race": measure_message_race,
    "pending_messages": measure_pending_messages,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS))
    names = parser.parse_args().workloads or WORKLOADS
    with start_postgresql() as server, tempfile.TemporaryDirectory() as directory:
        databases = {"default": dj_database_url.parse(f"{server}/postgres")}
        os.environ.update(Deployment(Path(directory), DATABASES=databases).build_environment())
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        for name in names:
            with closing(Deployment(Path(directory), DATABASES=databases)) as deployment:
                metrics = WORKLOADS[name](deployment)
                sys.stderr.writelines(each.output for each in deployment.processes if "ERROR" in each.output)
            print(
                f"{name:12}",
                "  ".join(f"{metric}={round(value, 2):,}" for metric, value in metrics.items()),
                flush=True,
            )
            Path(directory, "provider.jsonl").unlink(missing_ok=True)
            with connection.cursor() as cursor:
                cursor.execute("TRUNCATE sagas_run, sagas_job, sagas_budget, sagas_ratetoken CASCADE")


if __name__ == "__main__":
    main()
