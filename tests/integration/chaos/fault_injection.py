"""The chaos test for one runner: generates load while it injects faults into workers and servers."""

import json
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.conf import settings

from tests.integration.chaos.worker_processes import WorkerOptions, WorkerProcess  # isort: skip  (it calls django.setup())
from tests.apps.worker_app import external_state
from tests.support.audit import Audit
from tests.support.load_generator import LoadGenerator

WORKER_OPTIONS = {
    "database": [WorkerOptions(None, 600, False), WorkerOptions(None, -600, False), WorkerOptions(None, 0, True)],
    "celery": [
        WorkerOptions("prefork", 0, False),
        WorkerOptions("threads", 600, False),
        WorkerOptions("threads", 0, True),
    ],
}


class FaultInjector:
    def __init__(self, sagas, disruptive, kills, freezes, restarts, seed):
        runner = settings.SAGAS["RUNNER"]
        self.load_generator = LoadGenerator(
            sagas, seed, concurrency=6, expects_outages=True, disruptive_count=disruptive
        )
        self.random = random.Random(seed)
        self.faults = ["kill"] * kills + ["suspend"] * freezes + ["restart PostgreSQL"] * restarts
        self.faults += ["flush broker"] * (freezes if runner == "celery" else 0)
        self.random.shuffle(self.faults)
        self.injected = Counter()
        self.fault_times = []
        self.violations = []
        self.finished = threading.Event()
        self.workers = [WorkerProcess(options) for options in WORKER_OPTIONS[runner]]

    def get_order_limit(self):
        """Distribute the orders over the faults, so that every fault occurs under load."""
        return self.load_generator.order_count * (self.injected.total() + 1) // (len(self.faults) + 1)

    def inject_faults(self):
        while not self.finished.wait(self.random.uniform(0.01, 0.15)):
            self._supervise_workers()
            if self.injected.total() < len(self.faults) and self.load_generator.placed_count >= self.get_order_limit():
                fault = self.faults[self.injected.total()]
                self.injected[fault] += self._inject_fault(fault)

    def _supervise_workers(self):
        for index, worker in enumerate(self.workers):
            if not worker.is_alive:
                if worker.has_started:  # a worker exits if the database is down at startup
                    self.violations.append(
                        f"A worker ({worker.options.celery_pool or 'database'}) exited unexpectedly. See workers.log."
                    )
                self._replace_worker(index)
            elif worker.resume_at is not None and time.monotonic() > worker.resume_at:
                worker.resume()

    def _inject_fault(self, fault):
        if fault not in ("kill", "suspend"):
            self.fault_times.append(time.monotonic())
            # The servers belong to the process that started this one.
            done = len(external_state.read_records("fault-responses"))
            external_state.append_record("fault-requests", fault=fault)
            while len(external_state.read_records("fault-responses")) == done and not self.finished.wait(0.02):
                self._supervise_workers()
            return True
        working = [worker for worker in self.workers if worker.is_working]
        if len(working) < 2:
            return False
        worker = self.random.choice(working)
        if fault == "suspend":
            self.fault_times.append(time.monotonic())
            worker.suspend(settings.SAGAS["LEASE"] * self.random.uniform(1.5, 2.5))
        elif worker.options.celery_pool == "prefork" and self.random.random() < 0.5:
            return worker.kill_child(self.random.choice)
        else:
            self._replace_worker(self.workers.index(worker))
        return True

    def _replace_worker(self, index):
        self.workers[index].kill()
        self.workers[index] = WorkerProcess(self.workers[index].options)


def main(seconds, **sizes):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    injector, started_at = FaultInjector(**sizes), time.monotonic()
    try:
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(injector.inject_faults)
            try:
                injector.load_generator.run_load(
                    seconds, lambda: future.result() if future.done() else injector.get_order_limit()
                )
            finally:
                injector.finished.set()
    finally:
        for worker in injector.workers:
            worker.kill()
    audit = Audit(injector.load_generator, injector.fault_times)
    metrics = {
        "sagas": injector.load_generator.placed_count,
        "disruptive runs": injector.load_generator.disruptive_count,
        "seconds": round(time.monotonic() - started_at),
        **dict(sorted(injector.injected.items())),
        **audit.metrics,
        "events sent": len(injector.load_generator.accepted),
        "runs retried after five crashes": len(injector.load_generator.retried),
        **{f"{kind}: {status}": count for (kind, status), count in sorted(audit.status_counts.items())},
    }
    report = {"metrics": metrics, "violations": injector.violations + audit.violations}
    Path(settings.EXTERNAL_STATE_DIRECTORY, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
