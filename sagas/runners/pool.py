"""The threads that execute a worker's activities."""

import contextvars
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue, ShutDown
from typing import NamedTuple
from uuid import UUID

from django.db import connections, reset_queries

from sagas.conf import get_config
from sagas.context import AbortSignal
from sagas.engine.async_attempts import AttemptTimeoutError
from sagas.engine.attempts import AttemptResult, build_in_doubt_result, execute_attempt
from sagas.models import Job
from sagas.runners.threads import start_thread

logger = logging.getLogger("sagas")

_IDLE_TIMEOUT = 5.0
# After _FAST_STREAK attempts shorter than _FAST_SECONDS, the pool accepts _FAST_CAPACITY jobs, so that their results
# commit together. That ends when no attempt has finished for _STALL_SECONDS.
_FAST_SECONDS, _FAST_STREAK, _FAST_CAPACITY, _STALL_SECONDS = 0.002, 16, 128, 0.1
_FAST_COLLECT_INTERVAL, _COLLECT_INTERVAL = 0.02, 0.2
# When every thread has been on its attempt for _SLOW_SECONDS, other functions get spare threads.
_SLOW_SECONDS, _THREADS_PER_SPARE = 0.5, 4

# Set once any pool of this process has abandoned a thread.
thread_abandoned = threading.Event()


class _RunningAttempt(NamedTuple):
    job: Job
    signal: AbortSignal
    started_at: float
    is_spare: bool


class ActivityPool:
    """Threads start on demand. An idle thread closes its connections and exits."""

    def __init__(self, thread_limit: int, on_result: Callable[[], None]) -> None:
        self.thread_limit = thread_limit
        self.in_flight: dict[tuple[UUID, str], Job] = {}  # from submission until the result is collected
        self._on_result = on_result
        self._queue: Queue[tuple[Job, AbortSignal]] = Queue()
        self._results: deque[AttemptResult] = deque()
        # Whichever thread pops an attempt reports its result: the one that executes it, or the one that abandons it.
        self._running: dict[tuple[UUID, str], _RunningAttempt] = {}
        self._lock = threading.Lock()
        self._queue_emptied = threading.Event()
        self._thread_count = self._fast_streak = 0
        self._last_result_at = 0.0

    @property
    def is_fast(self) -> bool:
        is_stalled = self.unfinished_count and time.monotonic() - self._last_result_at >= _STALL_SECONDS
        return self._fast_streak >= _FAST_STREAK and not is_stalled

    @property
    def unfinished_count(self) -> int:
        return len(self.in_flight) - len(self._results)

    @property
    def free_slots(self) -> int:
        return max(self.thread_limit, _FAST_CAPACITY * self.is_fast) - len(self.in_flight)

    @property
    def is_blocked(self) -> bool:
        return self.free_slots <= 0 and self.count_attempts_older_than(_SLOW_SECONDS) >= self.thread_limit

    @property
    def has_spare_thread(self) -> bool:
        return len(self.in_flight) - self.thread_limit < math.ceil((self.thread_limit - 1) / _THREADS_PER_SPARE)

    @property
    def collect_interval(self) -> float:
        """The maximum time until the next ``collect_results``. Fast attempts call ``on_result`` only after the last."""
        if not self.in_flight:
            return math.inf
        return _FAST_COLLECT_INTERVAL if self.unfinished_count > self.thread_limit else _COLLECT_INTERVAL

    def count_attempts_older_than(self, seconds: float) -> int:
        cutoff = time.monotonic() - seconds
        return sum(attempt.started_at < cutoff for attempt in list(self._running.values()))

    def submit_job(self, job: Job, signal: AbortSignal, is_spare: bool = False) -> None:
        if not self.unfinished_count:
            self._last_result_at = time.monotonic()
        self.in_flight[job.id, job.lease_token] = job
        if is_spare:
            start_thread("sagas-spare", self._execute_job, job, signal, True)
        else:
            self._queue.put((job, signal))
            self._add_thread()

    def collect_results(self) -> list[AttemptResult]:
        self._queue_emptied.clear()
        if not self._queue.empty() and self.is_fast:  # fast attempts get the GIL only while this thread waits
            self._queue_emptied.wait(_FAST_COLLECT_INTERVAL)
        self._abandon_overdue_attempts()
        results = [self._results.popleft() for _ in range(len(self._results))]
        for result in results:
            del self.in_flight[result.job.id, result.job.lease_token]
        return results

    def withdraw_jobs(self, keep_count: int = 0) -> list[Job]:
        """Remove jobs that have not started, until ``keep_count`` unfinished jobs remain."""
        jobs: list[Job] = []
        with suppress(Empty):
            while self.unfinished_count > keep_count:
                job, _ = self._queue.get_nowait()
                jobs.append(self.in_flight.pop((job.id, job.lease_token)))
        return jobs

    def close(self) -> None:
        self._queue.shutdown(immediate=True)

    def _add_thread(self) -> None:
        with self._lock:
            if self._thread_count < min(self.thread_limit, self.unfinished_count):
                start_thread("sagas-activity", self._run_thread)
                self._thread_count += 1

    def _abandon_overdue_attempts(self) -> None:
        """A thread cannot be terminated, so it is replaced, and its result is discarded if it ever returns."""
        lease_seconds = get_config().LEASE
        for key, attempt in list(self._running.items()):
            if attempt.signal.is_overdue(lease_seconds) and self._running.pop(key, None) is not None:
                error = AttemptTimeoutError(
                    f"The attempt was abandoned {lease_seconds} seconds after its abort signal was set."
                )
                thread_abandoned.set()
                self._results.append(build_in_doubt_result(attempt.job, error))
                with self._lock:
                    self._thread_count -= not attempt.is_spare
                self._add_thread()

    def _run_thread(self) -> None:
        with suppress(ShutDown):
            while (entry := self._wait_for_job()) is not None and self._execute_job(*entry):
                pass

    def _execute_job(self, job: Job, signal: AbortSignal, is_spare: bool = False) -> bool:
        """Return False if the attempt was abandoned."""
        attempt = self._running[job.id, job.lease_token] = _RunningAttempt(job, signal, time.monotonic(), is_spare)
        try:
            result = contextvars.Context().run(execute_attempt, job, signal)
        except BaseException as error:
            result = build_in_doubt_result(job, error)
        if self._running.pop((job.id, job.lease_token), None) is None:
            logger.warning("An abandoned attempt of %s in run %s ended. Its result is discarded.", job.name, job.run_id)
            return False
        self._last_result_at = time.monotonic()
        is_fast = self._last_result_at - attempt.started_at < _FAST_SECONDS and not is_spare
        # One attempt that waited for the GIL must not end the streak.
        self._fast_streak = max(0, min(self._fast_streak + (1 if is_fast else -4), 4 * _FAST_STREAK))
        self._results.append(result)
        if is_empty := self._queue.empty():
            self._queue_emptied.set()
        if is_empty or not is_fast:
            reset_queries()
            self._on_result()
        if not result.is_completed:
            connections.close_all()  # the cause may be a broken connection
        return True

    def _wait_for_job(self) -> tuple[Job, AbortSignal] | None:
        while True:
            with suppress(Empty):
                return self._queue.get(timeout=_IDLE_TIMEOUT)
            with self._lock:
                if self._queue.empty():
                    self._thread_count -= 1
                    return None
