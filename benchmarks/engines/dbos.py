"""DBOS, tuned: a pool of two connections with no pre-ping, and a queue polled every 20 ms."""

import base64
import os
import pickle
import signal
import sys
from uuid import uuid4

import psycopg
from dbos import DBOS, DBOSClient, SetWorkflowID, run_dbos_database_migrations

from benchmarks.workloads import wait_until

QUEUE = "q"


@DBOS.step()
def add_one(total):
    return total + 1


@DBOS.step()
def release_booking():
    return "abandoned"


@DBOS.workflow()
def run_steps(size):
    total = 0
    for _ in range(size):
        total = add_one(total)
    return total


@DBOS.workflow()
def run_fanout(size):
    return sum(child.get_result() for child in [DBOS.start_workflow(run_steps, 1) for _ in range(size)])


@DBOS.workflow()
def await_booking():
    if DBOS.recv(timeout_seconds=3600) == "refuse":
        raise ValueError("not available")


@DBOS.workflow()
def run_one(size):
    return 1


@DBOS.workflow()
def run_recipient(size):
    return DBOS.recv(timeout_seconds=3600)


def start_booking(name):
    with SetWorkflowID(name):
        return DBOS.start_workflow(await_booking)


@DBOS.workflow()
def run_trip(size):
    try:
        for leg in [start_booking(f"{DBOS.workflow_id} {kind}") for kind in ("flight", "hotel")]:
            leg.get_result()
    except ValueError:
        return release_booking()
    return "booked"


class Engine:
    def __init__(self, url):
        self.url = url
        run_dbos_database_migrations(url)
        self.connect()

    def connect(self):
        self.client = DBOSClient(system_database_url=self.url)
        self.polling_connection = psycopg.connect(self.url, autocommit=True, prepare_threshold=None)

    def disconnect(self):
        self.client.destroy()
        self.polling_connection.close()

    def get_worker_command(self):
        return [sys.executable, "-m", __name__, self.url]

    def start_sum(self, shape, size):
        key = uuid4().hex
        self.client.enqueue({"queue_name": QUEUE, "workflow_name": f"run_{shape}", "workflow_id": key}, size)
        return key

    def start_trip(self):
        return self.start_sum("trip", 0)

    def get_totals(self, keys):
        query = (
            "/* poll */ SELECT workflow_uuid, result.output FROM dbos.workflow_output result "
            "JOIN dbos.workflow_status USING (workflow_uuid) WHERE status = 'SUCCESS' AND workflow_uuid = ANY(%s)"
        )
        return {
            key: pickle.loads(base64.b64decode(output))
            for key, output in self.polling_connection.execute(query, [keys])
        }

    get_trip_outcomes = get_function_results = get_task_results = get_recipient_results = get_totals

    def start_function(self):
        return self.start_sum("steps", 1)

    def enqueue_task(self):
        return self.start_sum("one", 0)

    def park_recipients(self, count):
        keys = [self.start_sum("recipient", 0) for _ in range(count)]
        wait_until(lambda: self._count_waits() == count)
        return {key: key for key in keys}

    def publish_message(self, value):
        self.client.send(value, 1)

    def get_parked_legs(self, keys):
        if self._count_waits() < 2 * len(keys):
            return None
        return [(f"{key} flight", f"{key} hotel") for key in keys]

    def send_event(self, leg, event):
        self.client.send(leg, event)

    def count_undos(self):
        return self._count_steps("release_booking")

    def _count_waits(self):
        """recv records its timeout, and then waits."""
        return self._count_steps("DBOS.sleep") - self._count_steps("DBOS.recv")

    def _count_steps(self, name):
        query = "/* poll */ SELECT count(*) FROM dbos.operation_outputs WHERE function_name = %s"
        return self.polling_connection.execute(query, [name]).fetchone()[0]


if __name__ == "__main__":
    tuning = {"sys_db_pool_size": 2, "db_engine_kwargs": {"pool_pre_ping": False}, "log_level": "CRITICAL"}
    identity = {"name": "benchmarks", "executor_id": str(os.getpid()), "application_version": "1"}
    DBOS(config={"system_database_url": sys.argv[1], "enable_otlp": False, **identity, **tuning})
    DBOS.launch()
    DBOS.register_queue(QUEUE, polling_interval_sec=0.02)
    signal.pause()
