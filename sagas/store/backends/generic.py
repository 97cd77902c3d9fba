"""The backend for every database. It uses public APIs only and does not modify the connection."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from typing import Any, NamedTuple, Protocol, cast

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

Connection = BaseDatabaseWrapper
type Rows = list[Sequence[Any]]


class Statement(NamedTuple):
    sql: str
    params: Sequence[object] = ()
    should_prepare: bool = False  # true if `sql` recurs and concerns few rows


class StatementBatch(NamedTuple):
    """Statements that share a round trip."""

    texts: list[str]  # the SQL passed to execute(), without the deferred statements
    has_deferred: bool


class UpdateBuffer(Protocol):
    def add_update(self, statement: Statement) -> None:
        """The last parameter of ``statement`` is the primary key."""

    def materialize(self) -> None: ...


class Backend:
    """Executes each statement immediately, in its own round trip."""

    supports_postgresql_syntax = False  # arrays, casts and data-modifying CTEs
    supports_notifications = False
    joins_statements = False  # whether the statements of one execute() share a round trip
    has_single_writer = False
    observes_cursors = False  # whether any statement of the project is noticed before it is executed
    primary_key_hint = ""
    delete_sql = "DELETE FROM {table}"
    nests_savepoints = True  # otherwise a savepoint replaces an earlier one of the same name
    # For how long a transaction can begin to wait for locks without making another one the victim of a deadlock.
    safe_lock_wait_seconds = float("inf")
    unix_time_sql = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) * 0.000001"  # MariaDB and MySQL
    has_loose_index_scan = False  # whether GROUP BY reads one index entry per group

    def __init__(self, connection: Connection) -> None:
        self._connection = weakref.ref(connection)  # the backend is cached for as long as the connection exists
        self._deferred: list[Statement] = []
        self._cursor_count = 0
        # A backend that batches sends these after the next statements, in their round trip, and clears the list.
        self.trailing: list[Statement] = []
        self.deferred_count = 0  # cumulative
        self.deferred_owner: object = None  # the monitor of the innermost transaction
        self.update_buffer: UpdateBuffer | None = None
        self.current_batch: StatementBatch | None = None
        self.is_retried_on_error = False  # whether the caller repeats the open transaction after an error

    @property
    def connection(self) -> Connection:
        return cast(Connection, self._connection())

    @property
    def cursor_count(self) -> int:
        """Differs between two reads if a cursor may have been created in between.

        ``callproc()`` bypasses execute wrappers and no public API reports it, so here it differs on every read.
        """
        self._cursor_count += 1
        return self._cursor_count

    def execute(self, statements: Sequence[Statement], is_last: bool = False) -> list[Rows]:
        """Return the rows of each statement. With ``is_last``, the block of ``begin_transaction`` ends next."""
        results: list[Rows] = []
        self.flush_updates()
        with self.connection.cursor() as cursor:
            for sql, params, _ in statements:
                cursor.execute(sql, cast(Any, params))
                results.append(list(cursor.fetchall()) if cursor.description else [])
        return results

    def execute_updates(self, updates: Sequence[Statement]) -> None:
        """Like ``execute``, with one call of the driver for consecutive statements that have the same SQL."""
        with self.connection.cursor() as cursor:
            for sql, group in groupby(updates, lambda update: update.sql):
                cursor.executemany(sql, cast(Any, [update.params for update in group]))

    def defer_statement(self, statement: Statement) -> None:
        """Execute ``statement`` no later than the connection's next statement, and discard its result."""
        self.execute([statement])

    def defer_update(self, statement: Statement) -> None:
        if self.update_buffer is None:
            self.defer_statement(statement)
        else:
            self.deferred_count += 1
            self.update_buffer.add_update(statement)

    def flush_updates(self) -> None:
        if self.update_buffer is not None:
            self.update_buffer.materialize()

    def flush_deferred(self) -> None:
        """Execute the buffered updates and the deferred statements now."""
        self.flush_updates()

    def prepare_for_user_code(self) -> None:
        """``callproc()`` and ``copy()`` bypass the execute wrapper that flushes the deferred statements."""
        if self.update_buffer is None or not self.observes_cursors:
            self.flush_deferred()

    def discard_deferred(self) -> list[Statement]:
        deferred, self._deferred = self._deferred, []
        return deferred

    def begin_transaction(self) -> AbstractContextManager[None]:
        """Like ``atomic()``. The block has its own deferred statements, and those that remain are discarded."""
        return transaction.atomic(self.connection.alias)

    def begin_savepoint(self) -> AbstractContextManager[None]:
        """Like ``atomic()``, inside ``begin_transaction``."""
        return transaction.atomic(self.connection.alias)

    def notify_after_commit(self) -> None:
        """Wake the workers once the transaction has committed, if the database can."""

    def acquire_write_lock(self) -> None:
        """Call first in a transaction that reads and then writes. Databases with row locks need nothing."""

    def limit_lock_waits(self) -> None:
        """Time out a worker's transaction before a deadlock can abort a request, or when its process is suspended."""

    def get_isolation_level(self, can_connect: bool) -> str | None:
        """Return the level's name in SQL. ``None`` means that it is irrelevant, or unknown without a connection."""
        return None

    def disable_lock_waits(self) -> None:
        """Make a statement that needs a locked row fail immediately. A savepoint rollback may reverse this."""

    def enable_lock_waits(self) -> None:
        """Reverse ``disable_lock_waits``."""

    def get_lock_holders(self) -> set[str] | None:
        """Return the other transactions that may hold row locks, or ``None`` if the database does not tell."""
        return None

    def check_constraints(self, written_sql: Collection[str]) -> list[Statement]:
        """Raise if a deferred constraint is violated, or return the statements that do so."""
        return []

    def _execute_unobserved(self, sql: str) -> None:
        """For a session setting, which may be changed from inside an execute wrapper."""
        with self.connection.wrap_database_errors, self.connection.connection.cursor() as cursor:
            cursor.execute(sql)
