"""Compares the bulk calls with loops, and recorded reads with plain queries: python -m benchmarks.bulk [ROW_COUNT]"""

import statistics
import sys
import tracemalloc
from functools import partial

from benchmarks.cluster import start_postgresql
from benchmarks.engines.django_sagas import Engine
from benchmarks.interfaces import measure_ms

LOOP_SIZE = 2000


def get_peak_mb(action):
    tracemalloc.start()
    action()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure_bulk_calls(engine, row_count):
    from benchmarks.site.models import Booking

    flow = engine.workflows.BookingFlow

    def create_rows(count):
        label = f"group {Booking.objects.count()}"
        Booking.objects.bulk_create((Booking(reference=label) for _ in range(count)), batch_size=5000)
        return Booking.objects.filter(reference=label)

    calls = [("start", flow.start, flow.start_many), ("send", flow.refuse.send, flow.refuse.send_many)]
    loop_rows, rows = list(create_rows(LOOP_SIZE)), create_rows(row_count)
    for name, call, call_many in calls:
        loop_ms = measure_ms(list, map(call, loop_rows)) / LOOP_SIZE
        bulk_ms = measure_ms(call_many, rows.all()) / row_count
        print(f"{name}: {loop_ms:.3f} ms a row in a loop, {bulk_ms:.3f} in bulk, ratio {loop_ms / bulk_ms:.1f}")
    assert rows.filter(status="refused").count() == row_count
    for count in (row_count // 10, row_count):
        rows = create_rows(count)
        peaks = [f"{name} {get_peak_mb(partial(call_many, rows.all())):.1f} MB" for name, _, call_many in calls]
        print(f"peak memory for {count:,} rows: {', '.join(peaks)}", flush=True)


def measure_reads(engine, run_count=200):
    """The cost of the reads is that of a body with 20 of them, minus that of the same body with none."""
    from sagas.services.passes import advance_runs

    workflows, samples = engine.workflows, {0: [], 20: []}
    workflows.create_bookings(1)
    for _ in range(run_count):
        for read_count, times in samples.items():
            row = workflows.Sum.objects.create(shape="reads", size=read_count)
            work = {workflows.SumFlow.start(row).id: []}
            first_pass_ms = measure_ms(advance_runs, work)
            workflows.SumFlow.tick.send(row)
            replay_ms = measure_ms(advance_runs, work)
            times.append((measure_ms(workflows.read_rows, row.pk, read_count), first_pass_ms, replay_ms))
            assert engine.get_totals([row.pk]) == {row.pk: read_count}
    empty, full = ([statistics.median(column) for column in zip(*times, strict=True)] for times in samples.values())
    plain_ms, first_pass_ms, replay_ms = (after - before for before, after in zip(empty, full, strict=True))
    print(f"20 reads: {plain_ms:.2f} ms plain, {first_pass_ms:.2f} in a first pass, {replay_ms:.2f} in a replay")


if __name__ == "__main__":
    with start_postgresql() as server:
        engine = Engine(f"{server}/postgres")
        measure_reads(engine)
        measure_bulk_calls(engine, int(sys.argv[1]) if sys.argv[1:] else 50_000)
