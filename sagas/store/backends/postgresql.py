"""PostgreSQL, through public APIs only."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from django.db import Error, transaction
lazy from django.db.backends.postgresql.psycopg_any import IsolationLevel

from sagas import compat
from sagas.conf import get_config
from sagas.store.backends import notifications
from sagas.store.backends.generic import Backend, Connection, Statement

_IDLE_TIMEOUT_LEASES = 4
_SET_TIMEOUTS = (
    "SELECT set_config('lock_timeout', '400', true), set_config('idle_in_transaction_session_timeout', %s, true)"
)
_SELECT_LOCK_HOLDERS = (
    "SELECT virtualtransaction FROM pg_locks WHERE locktype = 'relation' AND granted "
    "AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock') "
    "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
    "AND pid IS DISTINCT FROM pg_backend_pid()"
)


def has_psycopg3(connection: Any) -> bool:
    return bool(connection.vendor == "postgresql" and connection.Database.__name__ == "psycopg")


class PostgresBackend(Backend):
    """The generic backend with PostgreSQL's SQL."""

    supports_postgresql_syntax = True
    safe_lock_wait_seconds = 0.5  # with lock_timeout, less than the default deadlock_timeout
    unix_time_sql = "extract(epoch FROM clock_timestamp())"

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.supports_notifications = has_psycopg3(connection)
        self._has_pending_notification = False

    def notify_after_commit(self) -> None:
        """Inside the transaction, NOTIFY would hold a global lock while the commit is flushed and replicated."""
        is_enabled = self.supports_notifications and notifications.are_notifications_enabled()
        if is_enabled and not compat.is_in_test_case(self.connection):
            if not self._has_pending_notification:
                notifications.coalescer.record_request()
            self._has_pending_notification = True
            transaction.on_commit(self._send_notification, self.connection.alias)

    def _needs_notification(self) -> bool:
        """A transaction that was rolled back leaves the flag set."""
        return self._has_pending_notification and notifications.are_notifications_enabled()

    def _send_notification(self) -> None:
        is_pending, self._has_pending_notification = self._has_pending_notification, False
        if is_pending and (sql := notifications.coalescer.get_sql()):
            with suppress(Error):  # the workers also poll
                sent_at = time.monotonic()
                self.execute([Statement(sql)])
                notifications.coalescer.record_sent(sql, sent_at)

    def limit_lock_waits(self) -> None:
        idle_timeout_ms = int(_IDLE_TIMEOUT_LEASES * get_config().LEASE * 1000)
        self.defer_statement(Statement(_SET_TIMEOUTS, [str(idle_timeout_ms)], should_prepare=True))

    def get_isolation_level(self, can_connect: bool) -> str | None:
        if (level := self.connection.settings_dict["OPTIONS"].get("isolation_level")) is not None:
            return str(IsolationLevel(level).name).replace("_", " ")
        statement = Statement("SHOW default_transaction_isolation")
        return self.execute([statement])[0][0][0].upper() if can_connect else None

    def disable_lock_waits(self) -> None:
        self._execute_unobserved("SET LOCAL lock_timeout = 1")

    def enable_lock_waits(self) -> None:
        self.defer_statement(Statement("SET LOCAL lock_timeout = 400"))

    def get_lock_holders(self) -> set[str]:
        return {row[0] for row in self.execute([Statement(_SELECT_LOCK_HOLDERS)])[0]}

    def check_constraints(self, written_sql: Collection[str]) -> list[Statement]:
        return [Statement("SET CONSTRAINTS ALL IMMEDIATE"), Statement("SET CONSTRAINTS ALL DEFERRED")]
