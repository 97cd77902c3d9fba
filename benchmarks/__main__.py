"""Run the workloads on each engine sequentially, and print the medians."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psycopg

from benchmarks.cluster import start_latency_proxy, start_postgresql

DEFAULT_WORKLOADS = [
    *("trips", "unwinding", "activities", "fanout:1000", "latency", "cost"),
    *("functions", "background_tasks", "messages", "slow_commits"),
]


def recreate_database(server):
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        for statement in ("DROP DATABASE IF EXISTS bench WITH (FORCE)", "CREATE DATABASE bench", "CHECKPOINT"):
            connection.execute(statement)
    return f"{server}/bench"


def run_workloads(engine, url, workloads, broker):
    environment = {**os.environ, "BENCH_BROKER": broker} if broker else None
    command = [sys.executable, "-m", "benchmarks.measure", engine, url, *workloads]
    lines = subprocess.check_output(command, text=True, env=environment).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def get_speed_ratios(metrics_by_engine):
    """Return how many times as fast as the fastest other engine django-sagas is, for each rate and duration."""
    others = [metrics for engine, metrics in metrics_by_engine.items() if engine != "ours"]
    ratios = {}
    for name, value in metrics_by_engine.get("ours", {}).items() if others else ():
        if name.endswith("per_second"):
            ratios[name] = value / max(metrics[name] for metrics in others)
        elif name.endswith(("seconds", "_ms")):
            ratios[name] = min(metrics[name] for metrics in others) / value
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS, help="NAME or NAME:SIZE, run in this order")
    parser.add_argument("--contenders", default="ours,absurd,absurd-orm,dbos,tasks-db")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument(
        "--database", help="an empty database for django-sagas, instead of a temporary PostgreSQL server"
    )
    parser.add_argument("--broker", help="run django-sagas on Celery, with this disposable broker")
    parser.add_argument("--distance", type=float, default=0, help="milliseconds to add to each round trip")
    parser.add_argument("--json", type=Path, help="also write the medians to this file")
    options = parser.parse_args()
    samples = defaultdict(list)
    with start_postgresql() as direct_url, start_latency_proxy(direct_url, options.distance / 1000) as server:
        for _ in range(options.repeat):
            for engine in options.contenders.split(","):
                url = options.database or recreate_database(server)
                for metrics in run_workloads(engine, url, options.workloads, options.broker):
                    workload = metrics.pop("workload")
                    for metric, value in metrics.items():
                        samples[workload, engine, metric].append(value)
    medians = defaultdict(lambda: defaultdict(dict))
    for (workload, engine, metric), values in samples.items():
        medians[workload][engine][metric] = round(statistics.median(values), 2)
    for workload, metrics_by_engine in medians.items():
        for engine, metrics in metrics_by_engine.items():
            print(f"{workload:16} {engine:10}", "  ".join(f"{name}={value:,}" for name, value in metrics.items()))
        if ratios := get_speed_ratios(metrics_by_engine):
            print(f"{workload:16} ratio     ", "  ".join(f"{name}={ratio:.2f}" for name, ratio in ratios.items()))
    if options.json:
        options.json.write_text(json.dumps(medians, indent=1))


if __name__ == "__main__":
    main()
