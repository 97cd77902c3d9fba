"""Writes that a body makes outside ``once``. A replay repeats them, so they are valid only if no wait follows."""

from functools import partial

from sagas import compat
from sagas.call_sites import get_call_site
from sagas.enums import Disposition, UndoStatus
from sagas.errors import UsageError
from sagas.models import Compensation, Step
from sagas.replay.guard import ReplayGuard
from sagas.replay.host import ReplayHost
from sagas.replay.tasks import Task


def _build_error(action: str) -> UsageError:
    error = UsageError(
        f"The body {action} {get_call_site()}, outside once(), and then waits. A replay would repeat that.",
        'Wrap it in a step, as in once("label", function, …), or move it after the last await.',
        code="unrecorded_write",
    )
    error.location = get_call_site()
    return error


class UnrecordedWrites:
    def __init__(self, host: ReplayHost, guard: ReplayGuard) -> None:
        self._host = host
        self._guard = guard
        self._count_callbacks = partial(compat.count_commit_callbacks, host.transaction.monitor.connection)
        self._error: UsageError | None = None
        self._callback_count = 0  # of the on_commit callbacks that are accounted for
        # The savepoint before the first write, with the callback count and the journal position at that time.
        self._savepoint: tuple[str, int, int] | None = None
        self._steps: list[Step] = []
        # Undos called after the writes. They are marked done only when the body ends, as they too may be rolled back.
        self.undos: list[Compensation] = []

    @property
    def has_savepoint(self) -> bool:
        return self._savepoint is not None

    @property
    def has_error(self) -> bool:
        return self._error is not None

    def has_any(self) -> bool:
        self.check_callbacks()
        return self._error is not None

    def before_statement(self, task: Task, is_write: bool) -> None:
        if is_write and task.leg is not None:
            problem = f"The task {task.leg.label} wrote to the database at {get_call_site()}."
            hint = 'A task writes only through once("label", function, …), or returns what the body should write.'
            raise self._guard.abort(UsageError(problem, hint, code="unrecorded_write"))
        if is_write and self._error is None:
            self._error = _build_error("wrote to the database at")
        self._create_savepoint()

    def add_error(self, error: UsageError) -> None:
        self._error = self._error or error

    def add_step(self, step: Step) -> None:
        if self._savepoint is not None:
            self._steps.append(step)

    def check_callbacks(self) -> None:
        """Outside the engine and its steps, the body must have registered any callback that is new."""
        if self._error is None and not self._guard.engine_depth and self._count_callbacks() > self._callback_count:
            self._error = _build_error("called transaction.on_commit() before")

    def accept_callbacks(self) -> None:
        self._callback_count = self._count_callbacks()

    def raise_if_any(self) -> None:
        if self.has_any():
            raise self._guard.abort(self._error)
        self._savepoint = None
        self._steps.clear()

    def call_pending_undos(self) -> bool:
        """Call the pending undos after the writes, in the body's order. Return false if any cannot be done now."""
        called_ids = {undo.id for undo in self.undos}
        undos = [undo for undo in self._host.journal.undos.values() if undo.status == UndoStatus.PENDING]
        undos = sorted((undo for undo in undos if undo.id not in called_ids), key=lambda undo: -undo.position)
        self._create_savepoint()
        self.undos += undos
        return self._host.call_undos(undos)

    def roll_back(self) -> None:
        """Roll back the writes and the steps that followed them. The replay after the unwinding repeats them."""
        transaction, journal = self._host.transaction, self._host.journal
        transaction.require_savepoints()
        if self._savepoint is not None:
            savepoint_id, self._callback_count, position = self._savepoint
            transaction.monitor.connection.savepoint_rollback(savepoint_id)
            transaction.rows.invalidate()
            for step in self._steps:
                journal.delete(step)
            enqueued = [leg for leg in journal.legs.values() if leg.position > position and leg.is_detached]
            self._host.cancel_legs(enqueued, Disposition.CANCELLED)
        compat.truncate_commit_callbacks(transaction.monitor.connection, self._callback_count)
        self.undos.clear()
        self._savepoint = self._error = None

    def _create_savepoint(self) -> None:
        transaction = self._host.transaction
        if transaction.has_savepoints and self._savepoint is None:
            self._guard.engine_depth += 1
            try:
                savepoint_id = transaction.monitor.connection.savepoint() or ""
            finally:
                self._guard.engine_depth -= 1
            self._savepoint = savepoint_id, self._callback_count, self._host.journal.run.last_position
