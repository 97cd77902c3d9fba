"""Absurd, tuned: two loops in each worker, polling every 10 ms for up to 64 tasks."""

import subprocess
import sys
from pathlib import Path
from threading import Thread

import psycopg
from absurd_sdk import Absurd

from benchmarks.workloads import wait_until

QUEUE = "q"


def run_steps(params, context):
    total = 0
    for _ in range(params["size"]):
        total = context.step("add", lambda before=total: before + 1)
    if params.get("name"):
        context.emit_event(f"{params['name']} ended", total)
    return total


def await_booking(params, context):
    is_confirmed = context.await_event(f"{params['name']} answered") == "confirm"
    context.emit_event(f"{params['name']} ended", is_confirmed)
    if not is_confirmed:
        raise ValueError("not available")


def create_client(url):
    absurd = Absurd(url, queue_name=QUEUE, default_max_attempts=1)

    def run_children(context, task, names):
        # Joining through events suspends the parent. Waiting for a task's result would block a worker loop.
        context.step(
            "start", lambda: len([absurd.spawn(task, {"name": n, "size": 1}, idempotency_key=n) for n in names])
        )
        return [context.await_event(f"{name} ended") for name in names]

    def run_fanout(params, context):
        return sum(run_children(context, "steps", [f"{context.task_id} {number}" for number in range(params["size"])]))

    def book_trip(params, context):
        if all(run_children(context, "booking", [f"{context.task_id} flight", f"{context.task_id} hotel"])):
            return "booked"
        return context.step("release", lambda: "abandoned")

    for name, task in {"steps": run_steps, "booking": await_booking, "fanout": run_fanout, "trip": book_trip}.items():
        absurd.register_task(name)(task)
    absurd.register_task("one")(lambda params, context: 1)
    absurd.register_task("recipient")(lambda params, context: context.await_event(f"{context.task_id} settled"))
    return absurd


class Engine:
    def __init__(self, url):
        self.url = url
        subprocess.run(
            [Path(sys.executable).with_name("absurdctl"), "init", "-d", url], check=True, capture_output=True
        )
        self.connect()
        self.absurd.create_queue()

    def connect(self):
        self.absurd = create_client(self.url)
        self.polling_connection = psycopg.connect(self.url, autocommit=True, prepare_threshold=None)

    def disconnect(self):
        self.absurd.close()
        self.polling_connection.close()

    def get_worker_command(self):
        return [sys.executable, "-m", __name__, self.url]

    def start_sum(self, shape, size):
        return self.absurd.spawn(shape, {"size": size})["task_id"]

    def start_trip(self):
        return self.start_sum("trip", 0)

    def get_totals(self, keys):
        query = f"/* poll */ SELECT task_id, completed_payload FROM absurd.t_{QUEUE} WHERE state = 'completed'"
        return dict(self.polling_connection.execute(f"{query} AND task_id = ANY(%s)", [keys]).fetchall())

    get_trip_outcomes = get_function_results = get_task_results = get_recipient_results = get_totals

    def start_function(self):
        return self.start_sum("steps", 1)

    def enqueue_task(self):
        return self.start_sum("one", 0)

    def park_recipients(self, count):
        keys = [self.start_sum("recipient", 0) for _ in range(count)]
        wait_until(lambda: self._count_rows(f"w_{QUEUE} WHERE event_name LIKE '% settled'") == count)
        return {key: f"{key} settled" for key in keys}

    def publish_message(self, value):
        self.absurd.emit_event(value, 1)

    def get_parked_legs(self, keys):
        if self._count_rows(f"w_{QUEUE} WHERE event_name LIKE '% answered'") < 2 * len(keys):
            return None
        return [(f"{key} flight", f"{key} hotel") for key in keys]

    def send_event(self, leg, event):
        self.absurd.emit_event(f"{leg} answered", event)

    def count_undos(self):
        return self._count_rows(f"c_{QUEUE} WHERE checkpoint_name = 'release'")

    def _count_rows(self, rows):
        return self.polling_connection.execute(f"/* poll */ SELECT count(*) FROM absurd.{rows}").fetchone()[0]


if __name__ == "__main__":
    for _ in range(2):
        Thread(target=create_client(sys.argv[1]).start_worker, kwargs={"poll_interval": 0.01, "batch_size": 64}).start()
