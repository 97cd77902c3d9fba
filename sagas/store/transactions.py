"""Database errors that a retry can resolve, and per-transaction settings."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import DatabaseError, InterfaceError, OperationalError, transaction

from sagas.models import get_database_alias
from sagas.store.backends import Statement, get_backend, get_connection

_SQLITE_TRANSIENT_CODES = frozenset((5, 6))  # SQLITE_BUSY, SQLITE_LOCKED
_MYSQL_TRANSIENT_CODES = frozenset((1020, 1040, 1053, 1205, 1213, 1927, 2002, 2003, 2006, 2013, 4031))
# Lost connection, rollback, shutdown, too many connections, lock timeout, idle transaction timeout.
_POSTGRESQL_TRANSIENT_SQLSTATES = ("08", "40", "57P", "53300", "55P03", "25P03")


@contextmanager
def disable_jit() -> Iterator[None]:
    """PostgreSQL overestimates the cost of a subquery on each run's row, and spends seconds compiling it."""
    backend = get_backend(get_connection(get_database_alias()))
    if not backend.supports_postgresql_syntax:
        yield
        return
    with transaction.atomic(backend.connection.alias):
        backend.execute([Statement("SET LOCAL jit = off")])
        yield


def is_transient_error(error: BaseException) -> bool:
    """Return whether an unchanged retry may succeed, as after a deadlock, a lock timeout or a lost connection."""
    if isinstance(error, InterfaceError):
        return True
    if not isinstance(error, DatabaseError):
        return False
    cause = error.__cause__
    if code := getattr(cause, "sqlite_errorcode", None):
        return code & 0xFF in _SQLITE_TRANSIENT_CODES
    if error.args and isinstance(error.args[0], int):
        return error.args[0] in _MYSQL_TRANSIENT_CODES
    if sqlstate := getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None):
        return bool(sqlstate.startswith(_POSTGRESQL_TRANSIENT_SQLSTATES))
    return isinstance(error, OperationalError) and cause is not None
