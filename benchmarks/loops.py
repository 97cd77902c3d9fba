"""Measures what a long loop costs `sagas worker` processes: python -m benchmarks.loops [SHAPE…]

The exit status is 1 if a loop's cost is not linear, or if a worker uses too much memory.
"""

import argparse
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.cluster import start_postgresql
from benchmarks.engines.django_sagas import Engine
from benchmarks.measure import get_cpu_seconds
from benchmarks.workloads import assert_results, wait_until

SHAPES = ("sleeps", "events", "children", "blobs")
MAX_COST_PER_WAIT_RATIO = 1.2
BLOB_COUNT, MAX_RESIDENT_MB = 100, 400


@contextmanager
def start_workers(engine, worker_count):
    workers = [psutil.Popen(engine.get_worker_command(), stdout=subprocess.DEVNULL) for _ in range(worker_count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def send_ticks(engine, key, count):
    """Each event is sent once the body waits for it, so that each costs one pass."""
    from sagas.models import Leg

    row = engine.workflows.Sum.objects.get(pk=key)
    legs = Leg.objects.filter(run=engine.workflows.SumFlow.run_for(row))
    position = 0
    for _ in range(count):
        positions = legs.filter(position__gt=position).order_by("position").values_list("position", flat=True)
        position = wait_until(positions.first, 0.002)
        engine.workflows.SumFlow.tick.send(row)


def confirm_children(engine):
    """Each child is confirmed once its task has received the previous one's result."""
    bookings = engine.workflows.Booking.objects
    for booking in wait_until(lambda: list(bookings.filter(status="pending").order_by("pk"))):
        engine.send_event(booking, "confirm")
        wait_until(booking.refund_set.exists, 0.002)


def run_loop(engine, shape, size):
    key = engine.start_sum(shape, size)
    if shape == "events":
        send_ticks(engine, key, size)
    elif shape == "children":
        confirm_children(engine)
    assert_results(engine.get_totals, [key], size, 0.1)


def measure_cpu_seconds(engine, workers, shape, size):
    before = get_cpu_seconds(workers)
    run_loop(engine, shape, size)
    return get_cpu_seconds(workers) - before


def get_peak_resident_mb(worker):
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def measure_shape(engine, shape, worker_count, sizes):
    """Print the measurements, and return whether they are within the limits."""
    with start_workers(engine, worker_count) as workers:
        time.sleep(2)
        run_loop(engine, shape, 5)  # imports, connections and prepared statements are not measured
        if shape == "blobs":
            for _ in range(3):  # a finished run's journal must be freed
                run_loop(engine, shape, BLOB_COUNT)
            peak_mb = max(map(get_peak_resident_mb, workers))
            print(f"{shape:9} workers={worker_count}  peak_resident_mb={peak_mb:.0f}", flush=True)
            return peak_mb < MAX_RESIDENT_MB
        small, large = (measure_cpu_seconds(engine, workers, shape, size) for size in sizes)
    seconds = f"cpu_seconds[{sizes[0]}]={small:.2f}  cpu_seconds[{sizes[1]}]={large:.2f}"
    print(f"{shape:9} workers={worker_count}  {seconds}  ratio={large / small:.1f}", flush=True)
    return large / small <= MAX_COST_PER_WAIT_RATIO * sizes[1] / sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=f"any of {', '.join(SHAPES)}")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", type=int, nargs=2, default=[500, 5000])
    options = parser.parse_args()
    with start_postgresql() as server:
        engine = Engine(f"{server}/postgres")
        results = [
            measure_shape(engine, shape, worker_count, options.sizes)
            for shape in options.shapes
            for worker_count in options.workers
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
