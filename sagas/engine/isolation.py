"""Lets the runs of a batch share one commit and one flush, and rolls back a run that fails without the others."""

import copy
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from uuid import UUID

from django.db import Error, transaction

from sagas import compat
from sagas.context import enter_context, is_user_interrupt
from sagas.engine import host, lifecycle
from sagas.engine.batch import RunBatch
from sagas.engine.locked_run import LockedRun, PassState
from sagas.engine.unit_of_work import BatchedTransaction, RowKey
from sagas.models import Run
from sagas.store import reads
from sagas.store.changes import Changes
from sagas.store.savepoints import RunSavepoint

type _Checkpoint = tuple[Changes, Run, PassState]  # as the previous phase left them


class RunIsolator:
    """Executes one run at a time, in a savepoint and with a write buffer of its own.

    A pass consists of one or more phases. If a later phase fails, the earlier ones are still committed.
    """

    def __init__(self, batch: RunBatch, is_bulk: bool = False) -> None:
        assert isinstance(batch.unit, BatchedTransaction)
        self._unit = batch.unit
        self._unit.isolator = self
        self._runs = batch.runs
        self.errors: dict[UUID, BaseException] = {}
        # The CPU time of the last constraint check.
        self.check_seconds = 0.0
        # The runs that may get another phase.
        self._unfinished_ids = set(self._runs)
        self._buffers: dict[UUID, Changes] = {}
        self._flushed_ids: set[UUID] = set()
        self._owner_ids = {_get_row_key(each): run_id for run_id, each in self._runs.items()}
        self._active: LockedRun | None = None
        self._atomic_depth = self._unit.monitor.get_atomic_depth()
        # A body's callproc() must follow the buffered updates. A bulk event's user code is preceded by a flush.
        buffers_updates = is_bulk or self._unit.monitor.backend.observes_cursors
        # The savepoint of a worker's only run is the transaction.
        self._savepoint = RunSavepoint(self._unit.monitor, buffers_updates) if is_bulk or len(self._runs) > 1 else None
        batch.runs = {}  # each is finalized with its last phase

    def get_committed_runs(self) -> list[LockedRun]:
        return [self._runs[run_id] for run_id in self._buffers]

    def is_unfinished(self, locked_run: LockedRun) -> bool:
        return locked_run.run.id in self._unfinished_ids

    def execute_phase(self, locked_run: LockedRun, phase: Callable[[], bool | None], has_savepoints: bool) -> None:
        """Call ``phase``, and store its exception in ``errors``.

        It returns whether another phase follows, or ``None`` if it wrote nothing and must be discarded.
        """
        self.check_seconds = 0.0
        unit, run_id = self._unit, locked_run.run.id
        checkpoint = None
        if (buffer := self._buffers.pop(run_id, None)) is not None:
            checkpoint = buffer.copy(), compat.copy_record(locked_run.run), copy.copy(locked_run.pass_state)
            unit.changes.merge(buffer)
        unit.reserved_rows, unit.has_savepoints = {_get_row_key(locked_run): locked_run.run}, has_savepoints
        unit.child_flush_count = 0
        self._active, callback_count = locked_run, compat.count_commit_callbacks(unit.connection)
        try:
            if (is_paused := phase()) is None:
                unit.changes.detach()
                compat.truncate_commit_callbacks(unit.connection, callback_count)
                self.finish_run(locked_run)
                return
            if locked_run.pass_state.pending_children:
                with self._savepoint.advance_with_next_read() if self._savepoint else nullcontext():
                    for child in lifecycle.start_children(unit, [locked_run]):
                        lifecycle.finalize_run(child)
            if not is_paused:
                lifecycle.finalize_run(locked_run)
            unit.monitor.raise_if_failed()
            if self._savepoint is not None:
                started_at = time.thread_time()
                callbacks = range(callback_count, compat.count_commit_callbacks(unit.connection))
                on_late_error = partial(self._discard_phase, locked_run, checkpoint, callbacks)
                self._savepoint.advance(None if is_paused else on_late_error)
                # Only SQLite checks in this process. Elsewhere the time would be that of a garbage collection.
                self.check_seconds = time.thread_time() - started_at if unit.monitor.backend.has_single_writer else 0.0
        except BaseException as error:
            if is_user_interrupt(error):
                raise
            self._roll_back(locked_run, error, callback_count)
            self._discard_phase(locked_run, checkpoint, range(0), error)
        else:
            self._buffers[run_id] = unit.changes.detach()
            self._owner_ids.update(dict.fromkeys(unit.reserved_rows, run_id))
            if not is_paused:
                self._unfinished_ids.remove(run_id)
        finally:
            self._active, unit.reserved_rows = None, {}

    def _discard_phase(
        self, locked_run: LockedRun, checkpoint: _Checkpoint | None, callbacks: range, error: BaseException
    ) -> None:
        """The phase's statements have been rolled back. If its UPDATE was buffered, another run may be active."""
        run_id = locked_run.run.id
        self.errors[run_id] = error
        compat.cancel_commit_callbacks(self._unit.connection, callbacks)
        self._buffers.pop(run_id, None)
        if checkpoint is not None:
            self._buffers[run_id], locked_run.run, locked_run.pass_state = checkpoint
        self.finish_run(locked_run)

    def finish_run(self, locked_run: LockedRun) -> None:
        """Give the run no more phases. If it has had none, the batch does not change it."""
        run_id, changes = locked_run.run.id, self._unit.changes
        self._unfinished_ids.discard(run_id)
        locked_run.discard_replay()
        if run_id in self._buffers:
            active_buffer = changes.detach()
            changes.merge(self._buffers[run_id])
            lifecycle.finalize_run(locked_run)
            self._buffers[run_id] = changes.detach()
            changes.merge(active_buffer)

    def close(self) -> None:
        """Move the changes of all runs to the transaction's buffer."""
        for run_id in list(self._unfinished_ids):
            self.finish_run(self._runs[run_id])
        if self._savepoint is not None:
            self._savepoint.release()
        for run_id, buffer in self._buffers.items():
            if run_id not in self._flushed_ids or not self._is_stored(run_id):
                self._unit.changes.merge(buffer)

    def discard_replays(self) -> None:
        for locked_run in self._runs.values():
            locked_run.discard_replay()

    def release_rows(self, keys: Iterable[RowKey]) -> bool:
        return self._release_runs({self._owner_ids[key] for key in keys if key in self._owner_ids})

    def flush_all(self) -> bool:
        has_released = self._release_runs(set(self._buffers))
        if self._unit.has_savepoints or self._active is None:
            return has_released
        replay = self._active.replay
        has_unrecorded_writes = replay is not None and replay.unrecorded_writes.has_error
        if has_unrecorded_writes or self._unit.monitor.get_atomic_depth() > self._atomic_depth:
            self._unit.require_savepoints()  # user code could roll the flush back
        self._unit.has_savepoints = True
        try:
            with enter_context():
                host.flush_changes(self._active)
        except Exception as error:
            self._unit.monitor.fatal_error = error
            raise
        finally:
            self._unit.has_savepoints = False
        return True

    def _release_runs(self, run_ids: set[UUID]) -> bool:
        has_written, changes = False, self._unit.changes
        for run_id in run_ids - {self._active.run.id if self._active else None}:
            with enter_context():  # these statements are not the body's
                self._unit.monitor.backend.flush_updates()  # one that fails discards its run's buffer
                if run_id in self._unfinished_ids:
                    self.finish_run(self._runs[run_id])
                # The active run may roll the flush back, so the buffer is kept, and the stored version is checked.
                if run_id in self._buffers and not (run_id in self._flushed_ids and self._is_stored(run_id)):
                    self._flushed_ids.add(run_id)
                    active_buffer, has_written = changes.detach(), True
                    try:
                        changes.merge(self._buffers[run_id].copy())
                        self._unit.flush()
                    finally:
                        changes.detach()
                        changes.merge(active_buffer)
        return has_written

    def _is_stored(self, run_id: UUID) -> bool:
        version = self._runs[run_id].run.version
        return all(run.version >= version for run in reads.fetch_by_id(self._unit.connection, Run, [run_id]))

    def _roll_back(self, locked_run: LockedRun, error: BaseException, callback_count: int) -> None:
        unit = self._unit
        locked_run.discard_replay()  # first, in case the body stopped in an atomic block of its own
        if self._savepoint is None or unit.monitor.get_atomic_depth() != self._atomic_depth:
            raise error
        transaction.set_rollback(False, unit.connection.alias)
        try:
            self._savepoint.roll_back()
        except Error:
            raise error from None  # the connection is lost, or the database has rolled back the whole transaction
        compat.truncate_commit_callbacks(unit.connection, callback_count)
        unit.changes.detach()
        unit.rows.invalidate()
        unit.monitor.fatal_error = None


def _get_row_key(locked_run: LockedRun) -> RowKey:
    return locked_run.run.subject, locked_run.run.object_id
