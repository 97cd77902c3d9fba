"""A worker's side of limits: it admits jobs, reports when their attempts began, and resumes throttled jobs."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from django.db import Error

from sagas.conf import get_config
from sagas.definition.activities import find_limit
from sagas.definition.permits import Permit
from sagas.engine.unit_of_work import UnitOfWork, work_due
from sagas.models import Job
from sagas.store import budgets
from sagas.store.clock import get_now
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

_RETRY_DELAY = timedelta(seconds=0.5)
_PERMIT_POLL_SECONDS = 0.05


class Limiter:
    """It executes no query until it is given a limited job, or ``request_check`` is called."""

    def __init__(self, on_due_jobs: Callable[[], object] = lambda: None) -> None:
        self._on_due_jobs = on_due_jobs
        self._check_at: datetime | None = None
        self._permits: list[Permit] = []
        self._released_keys: set[str] = set()

    def request_check(self) -> None:
        """Look for throttled jobs, including those of a worker that has stopped."""
        self._check_at = get_now()

    def get_delay(self) -> float:
        """Return the seconds until ``resume_jobs`` should next be called."""
        delay = math.inf if self._check_at is None else (self._check_at - get_now()).total_seconds()
        return min(delay, _PERMIT_POLL_SECONDS) if self._permits else delay

    def admit_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return those of the reserved ``jobs`` that may start. They are now leased."""
        admitted: list[Job] = []
        if jobs:
            with self._retry_transient_error():  # the jobs are claimed again when their reservations end
                limits_by_job = {job: find_limit(job.function) for job in jobs}
                admission = budgets.admit_jobs(limits_by_job, timedelta(seconds=get_config().LEASE))
                admitted = admission.jobs
                self._permits += [job.permit for job in admitted if job.permit]
                self._record_admission(admission)
            if len(admitted) < len(jobs):
                self._on_due_jobs()  # other jobs can use their threads
        return admitted

    def release_slots(self, jobs: Iterable[Job]) -> None:
        """Record that the leases of ``jobs`` have ended."""
        for job in jobs:
            if job.permit is not None and job.permit.finished_at is None:
                job.permit.finished_at = get_now()
            if job.budget_key and (limit := find_limit(job.function)) and limit.concurrency:
                self._released_keys.add(job.budget_key)

    def resume_jobs(self) -> None:
        if not (self._check_at or self._permits or self._released_keys):
            return
        now = get_now()
        with self._retry_transient_error():
            expiries = {each.token_id: expiry for each in self._permits if (expiry := each.get_expiry(now))}
            keys = self._released_keys | {each.budget_key for each in self._permits if each.token_id in expiries}
            if self._check_at and self._check_at <= now:
                checks = budgets.fetch_next_checks()
                keys |= {key for key, due_at in checks.items() if due_at <= now}
                later = (due_at for due_at in checks.values() if due_at > now)
                self._check_at = min(later, default=now if checks else None)
            if keys:
                self._record_admission(budgets.resume_jobs(keys, expiries))
            self._permits = [each for each in self._permits if each.token_id not in expiries]
            self._released_keys = set()

    def _record_admission(self, admission: budgets.Admission) -> None:
        self._check_at = min(filter(None, (self._check_at, admission.check_at)), default=None)
        if admission.resumed_queues:
            self._on_due_jobs()
            work_due.send_robust(UnitOfWork, queues=admission.resumed_queues)

    @contextmanager
    def _retry_transient_error(self) -> Iterator[None]:
        """A budget that another worker keeps locked must not delay jobs that have no limit."""
        try:
            yield
        except Error as error:
            if not is_transient_error(error):
                raise
            logger.info("A limit will be checked again: %s", error)
            self._check_at = get_now() + _RETRY_DELAY
