"""The savepoint that separates the runs of a batch."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from django.db import Error

from sagas.store.backends import Statement
from sagas.store.monitor import StatementMonitor
from sagas.store.updates import merge_updates

# On PostgreSQL, each open savepoint takes an entry in the shared lock table.
_MAX_DEPTH = 16

type ErrorHandler = Callable[[Exception], None]


class RunSavepoint:
    """Moves forward after each run that executed a statement, in the round trip of that run's last one if possible.

    If a run's only statement is the UPDATE of its row, that is buffered until any other statement is executed.
    """

    def __init__(self, monitor: StatementMonitor, buffers_updates: bool) -> None:
        self._monitor = monitor
        self._backend = monitor.backend
        self._buffers_updates = buffers_updates
        # On MariaDB, the savepoint of a bulk call in a step would replace one of the same name.
        self._name = f"sagas_run_{monitor.get_atomic_depth()}"
        self._create = Statement(f"SAVEPOINT {self._name}_0")
        self._release = Statement(f"RELEASE SAVEPOINT {self._name}_0")
        self._backend.defer_statement(self._create)
        self._depth = 0
        self._next_counts: tuple[int, int, int] | None = None  # when the savepoint one level deeper was created
        self._updates: list[Statement] = []  # of the active run
        self._earlier_updates: deque[tuple[Statement, ErrorHandler]] = deque()
        self._begin_run()

    def add_update(self, statement: Statement) -> None:
        self._updates.append(statement)
        if len(self._updates) > 1:  # merging could reorder the updates of one row
            self.materialize()

    def materialize(self) -> None:
        """Until the run ends, its statements are executed as in any other transaction."""
        if self._backend.connection.get_rollback():
            return  # Django rejects the next statement
        updates, self._updates, self._backend.update_buffer = self._updates, [], None
        if self._earlier_updates or updates:
            with self._monitor.attribute_to_engine():
                self._write_earlier_updates()
                self._backend.execute(updates)

    @contextmanager
    def advance_with_next_read(self) -> Iterator[None]:
        """If the block makes only one locking read, ``advance`` needs no round trip. ``roll_back`` is unaffected."""
        backend = self._backend
        if not backend.supports_postgresql_syntax or self._depth >= _MAX_DEPTH:
            yield
            return
        if backend.update_buffer is self:
            self.materialize()
        statement_count, cursor_count, deferred_count = self._monitor.count_statements()
        backend.trailing = [*backend.check_constraints(()), Statement(f"SAVEPOINT {self._name}_{self._depth + 1}")]
        try:
            yield
            if not backend.trailing:
                self._next_counts = statement_count + 1, cursor_count, deferred_count
        finally:
            backend.trailing = []

    def advance(self, on_late_error: ErrorHandler | None) -> None:
        """Keep the statements since the last call. Raise if one of them would make the COMMIT fail.

        With ``on_late_error``, an UPDATE may remain buffered. If it fails, that function receives the error.
        """
        needs_rollback = self._backend.connection.get_rollback()
        if self._backend.update_buffer is self and on_late_error is not None and not needs_rollback:
            self._earlier_updates += [(update, on_late_error) for update in self._updates]
        elif (counts := self._monitor.count_statements()) == self._next_counts and not needs_rollback:
            self._depth += 1
        elif counts != self._counts or needs_rollback:
            self._backend.flush_updates()
            self._move_savepoint([])
        self._begin_run()

    def roll_back(self) -> None:
        if self._backend.update_buffer is not self:
            self._roll_back_statements()
        self._begin_run()

    def release(self) -> None:
        """On PostgreSQL, a subtransaction that updates a row locked by its parent creates a MultiXact."""
        self._backend.flush_updates()
        if self._create not in self._backend.discard_deferred() and self._backend.supports_postgresql_syntax:
            self._backend.defer_statement(self._release)

    def _begin_run(self) -> None:
        self._monitor.written_sql.clear()
        self._updates, self._counts, self._next_counts = [], self._monitor.count_statements(), None
        self._backend.update_buffer = self if self._buffers_updates else None

    def _move_savepoint(self, updates: list[Statement]) -> None:
        backend = self._backend
        if updates and not backend.joins_statements:
            backend.execute_updates(updates)
            updates = []
        checks = backend.check_constraints(self._monitor.written_sql)
        backend.execute([*updates, *checks, *[self._release] * backend.nests_savepoints, self._create])
        self._monitor.written_sql.clear()
        self._depth = 0

    def _roll_back_statements(self) -> None:
        if self._create in self._backend.discard_deferred():
            self._backend.defer_statement(self._create)
        else:
            with self._backend.connection.cursor() as cursor:  # alone, because the transaction may be aborted
                cursor.execute(f"ROLLBACK TO SAVEPOINT {self._name}_{self._depth}")

    def _write_earlier_updates(self) -> None:
        """The active run has executed nothing yet, so the savepoint can move past them.

        An entry is removed only once it has been handled. If this is interrupted, the rest are written later.
        """
        entries = self._earlier_updates
        if entries and self._try_updates(merge_updates([update for update, _ in entries])) is None:
            entries.clear()
        while entries:
            update, on_error = entries[0]
            if (error := self._try_updates([update])) is not None:
                on_error(error)
            entries.popleft()

    def _try_updates(self, updates: list[Statement]) -> Exception | None:
        fatal_error = self._monitor.fatal_error
        try:
            self._move_savepoint(updates)
        except Exception as error:
            try:
                self._roll_back_statements()
            except Error:
                raise error from None  # the connection is lost, or the whole transaction has been rolled back
            self._monitor.fatal_error = fatal_error
            return error
        return None
