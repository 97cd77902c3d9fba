"""The leases that a worker holds, and the thread that renews them."""

import logging
import threading
import time
from collections.abc import Iterable
from uuid import UUID

from django.db import connections

from sagas.conf import get_config
from sagas.context import AbortSignal
from sagas.engine.attempts import should_abort
from sagas.models import Job, get_database_alias
from sagas.services.passes import get_lease_end
from sagas.store import leases
from sagas.store.clock import get_now

logger = logging.getLogger("sagas")

_CHECK_INTERVAL = 0.25


class LeaseSet:
    """The leased jobs of one worker, with the abort signal of each activity job. Thread-safe."""

    def __init__(self) -> None:
        self.closed = threading.Event()
        self._changed = threading.Condition()
        self._leases: dict[tuple[UUID, str], tuple[Job, AbortSignal | None]] = {}

    def add_job(self, job: Job, signal: AbortSignal | None = None) -> None:
        with self._changed:
            self._leases[job.id, job.lease_token] = job, signal
            self._changed.notify()

    def remove_jobs(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            for job in jobs:
                self._leases.pop((job.id, job.lease_token), None)

    def get_leases(self) -> list[tuple[Job, AbortSignal | None]]:
        with self._changed:
            return list(self._leases.values())

    def wait_for_lease(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._leases or self.closed.is_set())

    def close(self) -> None:
        with self._changed:
            self.closed.set()
            self._changed.notify()


def _signal_attempts(held: list[tuple[Job, AbortSignal | None]], stored_jobs: list[Job]) -> None:
    stored_by_key = {(job.id, job.lease_token): job for job in stored_jobs}
    for job, signal in held:
        if signal is None:
            continue
        if (stored := stored_by_key.get((job.id, job.lease_token))) is None:
            signal.set_after(0)  # it can record nothing, so it is treated as timed out, which frees its thread
            signal.set()
        elif should_abort(stored):
            signal.set()


def renew_leases(lease_set: LeaseSet) -> None:
    """Until ``lease_set`` is closed, renew its leases and signal the attempts that were cancelled or superseded."""
    connection, renewed_at = connections[get_database_alias()], time.monotonic()
    while not lease_set.closed.wait(min(_CHECK_INTERVAL, get_config().LEASE / 6)):
        if not (held := lease_set.get_leases()):
            lease_set.wait_for_lease()
            renewed_at = time.monotonic()
            continue
        try:
            stored_jobs = leases.get_current_leases(connection, [job for job, signal in held if signal])
            _signal_attempts(held, stored_jobs)
            if time.monotonic() - renewed_at > get_config().LEASE / 4:
                leases.renew_leases(connection, [job for job, _ in held], get_lease_end(get_now()))
                renewed_at = time.monotonic()
        except Exception as error:
            logger.warning("Lease renewal failed: %s", error)
            connection.close()
