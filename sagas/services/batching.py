"""Decides which passes may share a transaction. A batch locks all its rows for as long as its slowest pass takes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from sagas.engine.locked_run import LockedRun
from sagas.engine.unit_of_work import StateKey
from sagas.enums import JobKind
from sagas.models import Job

_SLOW_SECONDS = 0.1
_INITIAL_REQUIRED_PASSES = 3
# A slow pass must be followed by this many fast ones for each of its seconds, up to the maximum.
_FAST_PASSES_PER_SECOND, MAX_REQUIRED_PASSES = 100, 1000
_MAX_DISTINGUISHED_LENGTH = 16
# So that one slow state leaves threads for the other states.
_MAX_CONCURRENT_PASSES = 4


class PassKind(NamedTuple):
    """Passes of one kind are expected to execute the same code."""

    state: StateKey
    body_status: str
    resume_point: str | int  # the call site of the leg or join that has ended, or else the journal's length
    is_unwinding: bool
    job_names: frozenset[tuple[str, str]]

    @classmethod
    def for_run(cls, locked_run: LockedRun, jobs: list[Job]) -> PassKind:
        """Call this after the run's input has been recorded."""
        run, journal = locked_run.run, locked_run.journal
        resume_point: str | int = min(run.last_position - run.visit_start_position, _MAX_DISTINGUISHED_LENGTH)
        for record_id in journal.changed_ids[-1:]:
            if (record := journal.legs.get(record_id) or journal.joins.get(record_id)) is not None:
                resume_point = record.call_site
        job_names = frozenset((job.kind, job.name) for job in jobs if job.kind != JobKind.ADVANCE)
        return cls((run.workflow, run.state), run.body_status, resume_point, locked_run.is_unwinding, job_names)


class BatchPolicy:
    """A kind of pass is batched after a few fast ones. A worker's threads share one instance."""

    def __init__(self) -> None:
        self._remaining_passes: dict[PassKind, int] = {}
        self._executing_counts: Counter[StateKey] = Counter()
        self._lock = threading.Lock()

    def is_fast(self, kind: PassKind) -> bool:
        return self._remaining_passes.get(kind, _INITIAL_REQUIRED_PASSES) <= 0

    def record_duration(self, kind: PassKind, seconds: float) -> None:
        if seconds >= _SLOW_SECONDS:
            self.require_passes(kind, min(int(seconds * _FAST_PASSES_PER_SECOND), MAX_REQUIRED_PASSES))
        elif not self.is_fast(kind):
            self._remaining_passes[kind] = self._remaining_passes.get(kind, _INITIAL_REQUIRED_PASSES) - 1

    def require_passes(self, kind: PassKind, count: int) -> None:
        self._remaining_passes[kind] = max(self._remaining_passes.get(kind, _INITIAL_REQUIRED_PASSES), count)

    def has_capacity(self, state: StateKey) -> bool:
        return self._executing_counts[state] < _MAX_CONCURRENT_PASSES

    @contextmanager
    def count_execution(self, state: StateKey) -> Iterator[None]:
        with self._lock:
            self._executing_counts[state] += 1
        try:
            yield
        finally:
            with self._lock:
                self._executing_counts[state] -= 1
