"""The workloads of every engine. The client makes one call for each start and event, and verifies every result."""

import random
import statistics
import time

TIMEOUT_SECONDS = 300


def wait_until(get_result, poll_interval=0.02):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := get_result()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"The workload did not finish within {TIMEOUT_SECONDS} s.")
        time.sleep(poll_interval)
    return result


def assert_results(get_results, keys, expected, poll_interval=0.02):
    wait_until(lambda: get_results(keys[-1:]), poll_interval)  # Polling one key minimizes the load on the database.
    results = wait_until(lambda: found if len(found := get_results(keys)) == len(keys) else None, poll_interval)
    if mismatches := {key: result for key, result in results.items() if result != expected}:
        raise AssertionError(f"Expected {expected!r}, got {mismatches!r:.200}.")


def time_sums(engine, shape, size, count=1):
    start_time = time.perf_counter()
    assert_results(engine.get_totals, [engine.start_sum(shape, size) for _ in range(count)], size)
    return time.perf_counter() - start_time


def start_parked_trips(engine, count):
    keys = [engine.start_trip() for _ in range(count)]
    return keys, wait_until(lambda: engine.get_parked_legs(keys))


def measure_trips(engine, count=300, hotel_event="confirm"):
    is_unwinding = hotel_event == "refuse"
    initial_undo_count, start_time = engine.count_undos(), time.perf_counter()
    keys, legs = start_parked_trips(engine, count)
    for flight, hotel in legs:
        engine.send_event(flight, "confirm")
        engine.send_event(hotel, hotel_event)
    assert_results(engine.get_trip_outcomes, keys, "abandoned" if is_unwinding else "booked")
    seconds = time.perf_counter() - start_time
    if engine.count_undos() - initial_undo_count != count * is_unwinding:
        raise AssertionError("The number of undos differs from the number of failed trips.")
    return {"per_second": count / seconds}


def measure_unwinding(engine, count=300):
    return measure_trips(engine, count, "refuse")


def measure_activities(engine, count=200):
    return {"per_second": 10 * count / time_sums(engine, "steps", 10, count)}


def measure_calls(start, get_results, count):
    start_time = time.perf_counter()
    assert_results(get_results, [start() for _ in range(count)], 1)
    return {"per_second": count / (time.perf_counter() - start_time)}


def measure_functions(engine, count=500):
    return measure_calls(engine.start_function, engine.get_function_results, count)


def measure_background_tasks(engine, count=500):
    return measure_calls(engine.enqueue_task, engine.get_task_results, count)


def measure_messages(engine, count=500):
    values_by_key = engine.park_recipients(count)
    time.sleep(1)
    keys = iter(values_by_key)

    def publish_next():
        engine.publish_message(values_by_key[key := next(keys)])
        return key

    return measure_calls(publish_next, engine.get_recipient_results, count)


def measure_latency(engine, count=50):
    keys, legs = start_parked_trips(engine, count)
    for flight, _ in legs:
        engine.send_event(flight, "confirm")
    time.sleep(1)
    milliseconds = []
    for key, (_, hotel) in zip(keys, legs, strict=True):
        time.sleep(random.uniform(0.03, 0.13))  # Jitter avoids synchronizing with a poll interval.
        start_time = time.perf_counter()
        engine.send_event(hotel, "confirm")
        result = wait_until(lambda key=key: engine.get_trip_outcomes([key]), 0.001)
        milliseconds.append(1000 * (time.perf_counter() - start_time))
        if result != {key: "booked"}:
            raise AssertionError(f"The trip ended as {result}.")
    return {"p50_ms": statistics.median(milliseconds), "max_ms": max(milliseconds)}


def measure_fail_fast(engine):
    time_sums(engine, "fail_fast", 30)  # more branches than one worker has threads
    signal_delays = engine.get_signal_delays()
    if len({process for process, _ in signal_delays}) < 2:
        raise AssertionError("The branches did not run in two processes.")
    return {"seconds": max(seconds for _, seconds in signal_delays)}


def create_single_run_workload(shape):
    return lambda engine, size: {"seconds": time_sums(engine, shape, size)}


WORKLOADS = {
    "trips": measure_trips,
    "unwinding": measure_unwinding,
    "activities": measure_activities,
    "functions": measure_functions,
    "background_tasks": measure_background_tasks,
    "messages": measure_messages,
    "latency": measure_latency,
    "fail_fast": measure_fail_fast,
    **{shape: create_single_run_workload(shape) for shape in ("fanout", "steps", "map", "tasks", "naps")},
}
