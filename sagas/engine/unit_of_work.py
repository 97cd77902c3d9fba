"""One transaction of the engine: its connection, clock, write buffer and row cache."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Protocol
from uuid import UUID

from django.db import Error, transaction
from django.dispatch import Signal

from sagas import compat
from sagas.errors import UsageError
from sagas.models import Job, Run
from sagas.store.backends import Connection, Rows, Statement
from sagas.store.changes import Changes
from sagas.store.clock import get_now
from sagas.store.monitor import StatementMonitor
from sagas.store.row_cache import RowCache

type RowKey = tuple[str, str]  # subject and object id
type StateKey = tuple[str, str]  # workflow and state names

# Sent with `queues` after a commit that left due jobs, so that a runner can notify its workers.
work_due = Signal()

_NOTIFICATION_HORIZON = timedelta(seconds=2)
# Flushing a child run on its own costs two round trips, so a pass that starts more of them buffers the rest.
_MAX_CHILD_FLUSHES = 16


class _OpenUnits(threading.local):
    def __init__(self) -> None:
        self.stack: list[UnitOfWork] = []


open_units = _OpenUnits()


class BatchAborted(BaseException):
    """A run in a batch needs savepoints. Its pass is rolled back, and repeated in a transaction of its own."""


class Isolator(Protocol):
    """Writes a batch's buffered changes early. Each method returns whether it wrote any."""

    def release_rows(self, keys: Iterable[RowKey]) -> bool: ...

    def flush_all(self) -> bool: ...


class UnitOfWork(ABC):
    has_savepoints: bool

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.now: datetime = get_now()
        self.changes = Changes(connection)
        self.rows = RowCache()
        self.monitor = StatementMonitor(connection, self.rows, is_retried_on_error=not self.has_savepoints)
        # The rows whose runs have unwritten changes. None marks a child whose run has not been created yet.
        self.reserved_rows: dict[RowKey, Run | None] = {}
        # The run whose body, handler, timer or undo is executing, and the id of that undo.
        self.active_run_id: UUID | None = None
        self.active_undo_id: UUID | None = None
        self.queues_with_work: set[str] = set()
        self.child_flush_count = 0
        self.isolator: Isolator | None = None

    @abstractmethod
    def call_user_code[T](self, function: Callable[[], T], state: StateKey) -> T:
        """Call ``function``. If it raises, none of its writes remain."""

    @abstractmethod
    def flush_for_user_code(self) -> None:
        """Let the project's queries see what the engine has done, where the transaction's mode allows."""

    @abstractmethod
    def require_savepoints(self) -> None:
        """Raise ``BatchAborted`` unless this transaction creates savepoints and flushes as it proceeds."""

    @property
    def is_flushing_suspended(self) -> bool:
        return self.child_flush_count >= _MAX_CHILD_FLUSHES

    def record_child_flush(self) -> None:
        """After many consecutive flushes of a child run, buffer as a batch does, until ``resume_flushing``."""
        self.child_flush_count += self.isolator is not None
        self.has_savepoints = not self.is_flushing_suspended

    def resume_flushing(self) -> None:
        """Call before the project's code could see that child runs are missing."""
        was_suspended, self.child_flush_count = self.is_flushing_suspended, 0
        if was_suspended:
            self.flush_batch()
            self.has_savepoints = True

    def release_rows(self, keys: Iterable[RowKey]) -> None:
        """Let the active run read and change the runs of these rows, even if they are in its batch."""
        if self.isolator is not None:
            self.isolator.release_rows(keys)

    def flush_batch(self) -> bool:
        """Write the changes that only a batch would still buffer. Return whether there may have been any."""
        return self.isolator is not None and self.isolator.flush_all()

    @contextmanager
    def activate_run(self, run_id: UUID) -> Iterator[None]:
        previous_id, self.active_run_id = self.active_run_id, run_id
        try:
            yield
        finally:
            self.active_run_id = previous_id

    def flush(
        self, is_last: bool = False, selects: Sequence[Statement] = (), condition: Statement | None = None
    ) -> list[Rows]:
        jobs = [*self.changes.added[Job].values(), *self.changes.saved[Job].values()]
        horizon = self.now + _NOTIFICATION_HORIZON
        due_jobs = [job for job in jobs if not job.lease_token and job.due_at and job.due_at < horizon]
        self.queues_with_work.update([job.queue for job in due_jobs])
        if is_last and self.queues_with_work:
            self.monitor.backend.notify_after_commit()
        with self.rows.ignore_writes():
            if condition is not None:
                return self.changes.flush_conditionally(selects, condition)
            return self.changes.flush(is_last, selects)

    def send_after_commit(self, signal: Signal, sender: type, **arguments: object) -> None:
        if signal.receivers:
            transaction.on_commit(partial(signal.send_robust, sender, **arguments), self.connection.alias)

    def _call_in_savepoint[T](self, function: Callable[[], T]) -> T:
        try:
            with self.monitor.backend.begin_savepoint():
                return function()
        except Exception:
            self.rows.invalidate()
            raise


class SingleRunTransaction(UnitOfWork):
    has_savepoints = True

    def call_user_code[T](self, function: Callable[[], T], state: StateKey) -> T:
        return self._call_in_savepoint(function)

    def flush_for_user_code(self) -> None:
        self.flush()

    def require_savepoints(self) -> None:
        pass


class BatchedTransaction(UnitOfWork):
    """Contains many runs, and writes once at the end. ``has_savepoints`` applies to the active run."""

    has_savepoints = False

    def __init__(self, connection: Connection, savepoint_states: set[StateKey]) -> None:
        super().__init__(connection)
        self._savepoint_states = savepoint_states

    def call_user_code[T](self, function: Callable[[], T], state: StateKey) -> T:
        self.resume_flushing()
        has_savepoint, counts = self.has_savepoints, self._count_effects()
        try:
            return self._call_in_savepoint(function) if has_savepoint else function()
        except Exception as error:
            self.monitor.raise_if_failed()
            if isinstance(error, Error) or counts != self._count_effects():
                self._savepoint_states.add(state)
                if not has_savepoint:
                    self._abort_run()
            raise

    def flush_for_user_code(self) -> None:
        if self.has_savepoints:
            self.flush()

    def require_savepoints(self) -> None:
        if not self.has_savepoints:
            self._abort_run()

    def _abort_run(self) -> None:
        self.monitor.fatal_error = BatchAborted()
        raise self.monitor.fatal_error

    def _count_effects(self) -> tuple[int, ...]:
        # Reads are counted because any query may write, through a stored function.
        return *self.monitor.count_statements(), compat.count_commit_callbacks(self.connection)


def find_locked_run(subject: str, object_id: str, excluded: UnitOfWork | None = None) -> Run | None:
    """Return the row's run if this thread is changing it. Otherwise the caller can read it from the database."""
    key = subject, object_id
    for unit in reversed(open_units.stack):
        if unit is excluded:
            continue
        if key in unit.reserved_rows and unit.reserved_rows[key] is None:
            unit.flush_batch()
        if key in unit.reserved_rows:
            return unit.reserved_rows[key]
        unit.release_rows([key])
    return None


def reject_own_run(subject: str, object_id: str, action: str, excluded: UnitOfWork | None = None) -> None:
    if (run := find_locked_run(subject, object_id, excluded)) is not None:
        problem = f"Code executing for {run} tried to {action} that same run, which is in the middle of a change."
        raise UsageError(problem, "Return the next state instead.", code="own_run")
