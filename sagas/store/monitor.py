"""Classifies the statements of an engine transaction, including those of the project's code."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.db import Error, connections

from sagas import compat
from sagas.context import enter_context, thread_state
from sagas.store.backends import Connection, get_backend
from sagas.store.row_cache import RowCache
from sagas.store.transactions import is_transient_error

_PREFIX = r"(?:\s|\(|--[^\n]*\n|/\*.*?\*/)*+"
_WRITE = re.compile(
    _PREFIX + r"(?:INSERT|UPDATE|DELETE|REPLACE|MERGE|TRUNCATE|CREATE|ALTER|DROP|CALL|DO\b"
    r"|WITH\b.*?\b(?:INSERT\s+INTO|DELETE\s+FROM|UPDATE\s+\S+\s+SET))",
    re.IGNORECASE | re.DOTALL,
)


class StatementMonitor:
    """An execute wrapper. It invalidates ``rows`` after writes, and reports each statement to the active replay."""

    supports_batching = True

    def __init__(self, connection: Connection, rows: RowCache, is_retried_on_error: bool) -> None:
        self.connection = connection
        self.backend = get_backend(connection)
        self.write_count = 0
        self.written_sql: set[str] = set()
        self._statement_count = 0
        self._lock_deadline = float("inf")
        self._are_lock_waits_disabled = self._must_enable_lock_waits = False
        # An error that must roll the transaction back, even if user code caught it.
        self.fatal_error: BaseException | None = None
        # Called with the SQL of a statement that is about to overwrite rows.
        self.before_overwrite: Callable[[str], None] | None = None
        self._rows = rows
        self._is_retried_on_error = is_retried_on_error
        self._connections = connections.all()

    @contextmanager
    def install(self) -> Iterator[None]:
        previous, self.backend.is_retried_on_error = self.backend.is_retried_on_error, self._is_retried_on_error
        wrapper_lists = [each.execute_wrappers for each in self._connections if self not in each.execute_wrappers]
        for wrappers in wrapper_lists:
            wrappers.append(self)
        try:
            yield
        finally:
            self.backend.is_retried_on_error = previous
            for wrappers in wrapper_lists:
                wrappers.remove(self)

    @contextmanager
    def avoid_deadlocks(self, locked_at: float) -> Iterator[None]:
        """Do not wait for a lock if a request that has waited since ``locked_at`` could become a deadlock's victim."""
        self._lock_deadline = locked_at + self.backend.safe_lock_wait_seconds
        try:
            yield
        finally:
            self._lock_deadline = float("inf")
            if self._must_enable_lock_waits:
                with suppress(Error):  # the next statement reports a lost connection or an aborted transaction
                    self.backend.enable_lock_waits()

    @contextmanager
    def attribute_to_engine(self) -> Iterator[None]:
        """For buffered writes that are executed during user code. The row cache has already accounted for them."""
        hook, self.before_overwrite = self.before_overwrite, None
        try:
            with enter_context(), self._rows.ignore_writes():
                yield
        except BaseException as error:
            self.fatal_error = error
            raise
        finally:
            self.before_overwrite = hook

    def count_statements(self) -> tuple[int, int, int]:
        """The result changes whenever a statement that may write or lock is executed or deferred."""
        return self._statement_count, self.backend.cursor_count, self.backend.deferred_count

    def get_atomic_depth(self) -> int:
        return sum(map(compat.get_atomic_depth, self._connections))

    def raise_if_failed(self) -> None:
        if self.fatal_error is not None:
            raise self.fatal_error

    def __call__(self, execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
        self.backend.flush_updates()
        batch = self.backend.current_batch if context["connection"] is self.connection else None
        write_count = self.write_count
        for text in [sql] if batch is None else batch.texts:
            self._classify(text if isinstance(text, str) else "UPDATE", is_batched=batch is not None)
        # The engine's own reads leave nothing to roll back, unless they lock.
        self._statement_count += batch is None or any(
            not each.startswith("SELECT") or " FOR " in each for each in batch.texts
        )
        if context["connection"] is self.connection and time.monotonic() >= self._lock_deadline:
            self._disable_lock_waits(sql)
        self.backend.flush_deferred()
        try:
            if (replay := thread_state.replay) and batch is None and self.write_count == write_count and not many:
                return replay.execute_read(
                    partial(execute, sql, params, many, context), str(sql), params, context["cursor"]
                )
            return execute(sql, params, many, context)
        except Error as error:
            # A deferred write belongs to the engine, whichever statement it was sent with.
            has_own_write = batch is not None and batch.has_deferred and self.backend.deferred_owner is self
            if is_transient_error(error) or has_own_write or (batch is not None and self._is_retried_on_error):
                self.fatal_error = error
            raise

    def _disable_lock_waits(self, next_sql: object) -> None:
        if isinstance(next_sql, str) and next_sql.startswith("ROLLBACK"):
            self._are_lock_waits_disabled = False
        elif not self._are_lock_waits_disabled:
            self._are_lock_waits_disabled = self._must_enable_lock_waits = True
            self.backend.disable_lock_waits()

    def _classify(self, sql: str, is_batched: bool) -> None:
        is_write = not sql.startswith("SELECT") and _WRITE.match(sql) is not None
        if thread_state.replay is not None:
            thread_state.replay.observe_statement(sql, is_write)
        if is_write:
            self.write_count += 1
            self.written_sql.add(sql)
        if is_write and (not sql.startswith("INSERT") or "UPDATE" in sql):
            if self.before_overwrite is not None and not is_batched:
                self.before_overwrite(sql)
            self._rows.invalidate()
        elif not is_write and thread_state.activity_calls is not None and " FOR " in sql:
            self._rows.invalidate()  # a row that a step locks may have changed since it was read without a lock
