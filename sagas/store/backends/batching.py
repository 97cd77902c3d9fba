"""The fast path on PostgreSQL with psycopg 3, which ``SAGAS["POSTGRES_FAST_PATH"]`` enables."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

from django.db import Error, transaction

from sagas import compat
from sagas.store.backends import notifications
from sagas.store.backends.generic import Connection, Rows, Statement, StatementBatch
from sagas.store.backends.postgresql import PostgresBackend
from sagas.store.backends.prepared_statements import PreparedStatements
from sagas.store.backends.session_cursor import SessionCursor

_TRANSACTION_IDLE = 0  # libpq's PQTRANS_IDLE

_savepoint_numbers = count()


class BatchingBackend(PostgresBackend):
    """Joins BEGIN, savepoints, the deferred statements, the requested ones and COMMIT into one query."""

    joins_statements = observes_cursors = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        # SAVEPOINT and RELEASE statements that precede the deferred ones.
        self._savepoint_sql: list[str] = []
        # What ends the innermost transaction, if it can follow the last statement and has not been sent.
        self._end_sql = ""
        compat.observe_cursor_creation(connection, self._observe_cursor)

    def _observe_cursor(self) -> None:
        self._cursor_count += 1
        if self._savepoint_sql or self.update_buffer is not None:
            self.flush_deferred()  # callproc() and copy() bypass execute wrappers

    @property
    def cursor_count(self) -> int:
        return self._cursor_count

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        connection, outer = self.connection, (self.deferred_owner, self._end_sql)
        is_outermost = not connection.in_atomic_block
        # An enclosing pass must see the SAVEPOINT, which also flushes its deferred statements.
        can_defer = not is_outermost and self.deferred_owner is None and self._can_defer_savepoint()
        try:
            with self._defer_savepoint(ends_transaction=True) if can_defer else transaction.atomic(connection.alias):
                if not can_defer:
                    self._end_sql = "COMMIT" if is_outermost and compat.will_commit_on_exit(connection) else ""
                try:
                    yield
                finally:
                    self._deferred = []
                    self._savepoint_sql = [sql for sql in self._savepoint_sql if sql.startswith("SAVEPOINT")]
            self.flush_deferred()
        finally:
            self.deferred_owner, self._end_sql = outer

    def begin_savepoint(self) -> AbstractContextManager[None]:
        return self._defer_savepoint() if self._can_defer_savepoint() else super().begin_savepoint()

    def _can_defer_savepoint(self) -> bool:
        return not self.connection.get_rollback() and self._can_batch()

    @contextmanager
    def _defer_savepoint(self, ends_transaction: bool = False) -> Iterator[None]:
        """Like ``atomic()`` in a transaction, but a block that executes no statement creates no savepoint."""
        self.flush_updates()
        if self._deferred:
            self.flush_deferred()
        connection, savepoint = self.connection, f"SAVEPOINT sagas_{next(_savepoint_numbers)}"
        callback_count = compat.count_commit_callbacks(connection)
        self._savepoint_sql.append(savepoint)
        if ends_transaction:
            self._end_sql = f"RELEASE {savepoint}"
        try:
            with transaction.atomic(connection.alias, savepoint=False):
                yield
        finally:
            if is_unsent := savepoint in self._savepoint_sql:
                self._savepoint_sql.remove(savepoint)
            exists = not is_unsent and (bool(self._end_sql) or not ends_transaction)
            if connection.get_rollback():
                compat.truncate_commit_callbacks(connection, callback_count)
                self._roll_back(savepoint if exists else None)
            elif exists:
                self._savepoint_sql.append(f"RELEASE {savepoint}")

    def _roll_back(self, savepoint: str | None) -> None:
        connection, self._deferred = self.connection, []
        transaction.set_rollback(False, connection.alias)
        if savepoint is not None:
            self._savepoint_sql = []
            try:
                with connection.cursor() as cursor:
                    cursor.execute(f"ROLLBACK TO {savepoint}; RELEASE {savepoint}")
            except Error:
                transaction.set_rollback(True, connection.alias)

    def defer_statement(self, statement: Statement) -> None:
        if self._can_batch():
            self._deferred.append(statement)
            self.deferred_count += 1
        else:
            self.execute([statement])

    def flush_deferred(self) -> None:
        self.flush_updates()
        if (self._deferred or self._savepoint_sql) and self.current_batch is None:
            self.execute([])

    def execute(self, statements: Sequence[Statement], is_last: bool = False) -> list[Rows]:
        self.flush_updates()
        deferred, self._deferred = self._deferred, []
        try:
            if self._can_batch():
                has_work = deferred or statements or self._savepoint_sql
                return self._execute_batch(deferred, statements, is_last) if has_work else []
            self.current_batch = StatementBatch([], has_deferred=True)
            while self._savepoint_sql:
                super().execute([Statement(self._savepoint_sql[0])])
                del self._savepoint_sql[0]
            super().execute(deferred)
        except BaseException as error:
            # Only a database error aborts the transaction. After any other, the statements are still pending.
            if not isinstance(error, Error):
                self._deferred = deferred
            raise
        finally:
            self.current_batch = None
        return super().execute(statements)

    def _can_batch(self) -> bool:
        """A project's execute wrapper may rewrite the SQL, and expects one statement per call."""
        return all(getattr(wrapper, "supports_batching", False) for wrapper in self.connection.execute_wrappers)

    def _execute_batch(self, deferred: list[Statement], requested: Sequence[Statement], is_last: bool) -> list[Rows]:
        connection, statements = self.connection, [*deferred, *requested]
        if requested:
            statements, self.trailing = statements + self.trailing, []
        connection.close_if_health_check_failed()
        connection.ensure_connection()
        driver, savepoints, end_sql = connection.connection, self._savepoint_sql, self._end_sql if is_last else ""
        with connection.wrap_database_errors:
            is_first = driver.pgconn.transaction_status == _TRANSACTION_IDLE
            self.current_batch = StatementBatch([each.sql for each in requested], bool(deferred) and not is_first)
            cursor, prepared = self._get_session(driver)
            needs_notification, sent_at = end_sql == "COMMIT" and self._needs_notification(), time.monotonic()
            if notify_sql := notifications.coalescer.get_sql() if needs_notification else "":
                end_sql += f"; {notify_sql}"
            sent_count, has_savepoint = cursor.sent_count, bool(savepoints) and savepoints[-1].startswith("SAVEPOINT")
            # A migration can invalidate a prepared SELECT, so use one only where the error can be retried.
            use_prepared = is_first or has_savepoint or bool(end_sql) or self.is_retried_on_error
            try:
                prefix_count = self._send(cursor, prepared, savepoints, statements, end_sql, use_prepared)
            except Error as error:
                if not (prepared.disable_if_invalidated(error) and (is_first or has_savepoint)):
                    raise
                if is_first:
                    driver.rollback()
                prefix = savepoints if is_first else [f"ROLLBACK TO {savepoints[-1]}"]
                prefix_count = self._send(cursor, prepared, prefix, statements, end_sql, use_prepared=False)
            finally:
                if cursor.sent_count != sent_count:
                    self._savepoint_sql = []
            if end_sql:
                self._end_sql = ""
            if notify_sql:
                self._has_pending_notification = False
                notifications.coalescer.record_sent(notify_sql, sent_at)
            return cursor.take_rows(prefix_count + len(deferred), len(requested))

    def _get_session(self, driver: Any) -> tuple[SessionCursor, PreparedStatements]:
        """These belong to the driver's connection, so that they last while a pool lends it to other requests."""
        cursor, prepared = vars(driver).get("sagas_session") or (None, PreparedStatements())
        if cursor is None or not cursor.is_current(self.connection):
            cursor_count = self._cursor_count
            cursor, self._cursor_count = SessionCursor(self.connection), cursor_count
            vars(driver)["sagas_session"] = cursor, prepared
        return cursor, prepared

    def _send(
        self,
        cursor: SessionCursor,
        prepared: PreparedStatements,
        savepoints: list[str],
        statements: list[Statement],
        end_sql: str,
        use_prepared: bool,
    ) -> int:
        """Return the number of statements that were added before ``statements``."""
        driver = cursor.connection
        texts = [
            prepared.get_sql(driver, sql) if should_prepare and use_prepared else sql
            for sql, _, should_prepare in statements
        ]
        prefix = savepoints + prepared.take_maintenance_sql()
        if not driver.autocommit and driver.pgconn.transaction_status == _TRANSACTION_IDLE:
            level = driver.isolation_level
            prefix.insert(0, f"BEGIN ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "BEGIN")
        params = [param for statement in statements for param in statement.params]
        start_time = time.monotonic()
        sql = "; ".join([*prefix, *texts, end_sql] if end_sql else prefix + texts)
        compat.wrap_cursor(self.connection, cursor).execute(sql, params)  # type: ignore[arg-type]
        prepared.execution_seconds += time.monotonic() - start_time
        return len(prefix)
