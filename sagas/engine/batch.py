"""Opens and commits the engine's transactions."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import UUID

from django.db.models import Model

from sagas import compat
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import lifecycle
from sagas.engine.locked_run import LockedRun
from sagas.engine.unit_of_work import (
    BatchedTransaction,
    SingleRunTransaction,
    StateKey,
    UnitOfWork,
    open_units,
    work_due,
)
from sagas.models import Run, get_database_alias
from sagas.store import reads
from sagas.store.backends import Statement, get_backend, get_connection
from sagas.store.selects import Lock

logger = logging.getLogger("sagas")


class RunBatch:
    """The runs that one transaction has locked."""

    def __init__(self, unit: UnitOfWork) -> None:
        self.unit = unit
        self.runs: dict[UUID, LockedRun] = {}
        self.before_flush: Callable[[], None] | None = None
        self._reloaded_run: LockedRun | None = None
        self._condition: Statement | None = None

    def add(self, locked_run: LockedRun) -> LockedRun:
        self.runs[locked_run.run.id] = locked_run
        return locked_run

    def add_run(self, run: Run, definition: WorkflowDefinition, row: Model | None) -> LockedRun:
        return self.add(LockedRun(self.unit, run, definition, row))

    def finalize(self) -> None:
        for locked_run in (*self.runs.values(), *lifecycle.start_children(self.unit, self.runs.values())):
            lifecycle.finalize_run(locked_run)
        if self.before_flush is not None:
            self.before_flush()

    def reload_row_at_end(self, locked_run: LockedRun, condition: Statement | None = None) -> None:
        """Make ``locked_run.row`` current once the transaction has ended, in the round trip of the last writes.

        With ``condition``, the row is locked only then, and the transaction raises ``ConditionFailed`` unless it holds.
        """
        self._reloaded_run, self._condition = locked_run, condition

    def flush_last(self) -> None:
        unit, locked_run, condition = self.unit, self._reloaded_run, self._condition
        if locked_run is not None and compat.loads_subclasses(locked_run.definition.model):
            locked_run.get_current_row()
        if locked_run is None or not (condition or locked_run.pass_state.has_unread_values):
            unit.flush(is_last=True)
            return
        lock = Lock.NONE if condition is None else Lock.WAIT
        select = reads.select_rows(unit.connection, locked_run.definition.model, [locked_run.run.object_id], lock)
        (raw_rows,) = unit.flush(is_last=True, selects=select.statements, condition=condition)
        locked_run.row = select.table.build(unit.connection, raw_rows[0]) if raw_rows else None

    def discard_replays(self) -> None:
        for locked_run in self.runs.values():
            locked_run.discard_replay()


@contextmanager
def begin_transaction(savepoint_states: set[StateKey] | None = None) -> Iterator[RunBatch]:
    """With ``savepoint_states`` the transaction is a ``BatchedTransaction``; otherwise a ``SingleRunTransaction``."""
    connection = get_connection(get_database_alias())
    backend, will_commit = get_backend(connection), not connection.in_atomic_block
    with backend.begin_transaction():
        backend.acquire_write_lock()
        unit = (
            SingleRunTransaction(connection)
            if savepoint_states is None
            else BatchedTransaction(connection, savepoint_states)
        )
        batch, backend.deferred_owner = RunBatch(unit), unit.monitor
        outer_buffer = backend.update_buffer
        open_units.stack.append(unit)
        try:
            with unit.monitor.install():
                try:
                    yield batch
                    batch.finalize()
                except BaseException:
                    batch.discard_replays()  # before the rollback, in case a body stopped in an atomic block of its own
                    raise
                unit.monitor.raise_if_failed()
                batch.flush_last()
        finally:
            open_units.stack.pop()
            # These form reference cycles, which would keep every run's journal until the next garbage collection.
            unit.isolator, batch.before_flush, backend.update_buffer = None, None, outer_buffer
        if will_commit:
            compat.wrap_commit_callbacks(connection, lambda callback: partial(_call_after_commit, callback))
        if unit.queues_with_work:
            unit.send_after_commit(work_due, UnitOfWork, queues=unit.queues_with_work)


def _call_after_commit(callback: Callable[[], object]) -> None:
    """Raising would make a commit look like a rollback, and skip the callbacks of the batch's other runs."""
    try:
        callback()
    except Exception:
        logger.exception("The on_commit() callback %r failed. Use an activity for work that must be retried.", callback)
