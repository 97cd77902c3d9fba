"""What differs between databases and drivers. Only this package tests ``connection.vendor``."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from django.db import connections

from sagas.conf import get_config
from sagas.store.backends.batching import BatchingBackend
from sagas.store.backends.generic import Backend, Connection, Rows, Statement, StatementBatch
from sagas.store.backends.mysql import MySQLBackend
from sagas.store.backends.postgresql import PostgresBackend, has_psycopg3
from sagas.store.backends.sqlite import SQLiteBackend

__all__ = [
    "Backend",
    "Connection",
    "Rows",
    "Statement",
    "StatementBatch",
    "get_backend",
    "get_connection",
    "has_psycopg3",
    "set_default_options",
]

# Keyed by the value of POSTGRES_FAST_PATH, which a test may override.
_backends: dict[bool, WeakKeyDictionary[Connection, Backend]] = defaultdict(WeakKeyDictionary)


def get_connection(alias: str) -> Connection:
    return connections[alias]


def get_backend(connection: Connection) -> Backend:
    use_fast_path = get_config().POSTGRES_FAST_PATH
    backend = _backends[use_fast_path].get(connection)
    if backend is None:
        backend = _backends[use_fast_path][connection] = _create_backend(connection, use_fast_path)
    return backend


def set_default_options(alias: str) -> None:
    """On SQLite, a deferred transaction that reads and then writes fails immediately if a worker is writing."""
    if (connection := connections[alias]).vendor == "sqlite":
        options = connection.settings_dict["OPTIONS"]
        options.setdefault("transaction_mode", "IMMEDIATE")
        options.setdefault("timeout", 20)  # writers do not queue, so several busy workers can outlast the usual 5 s


def _create_backend(connection: Connection, use_fast_path: bool) -> Backend:
    if connection.vendor == "sqlite":
        return SQLiteBackend(connection)
    if connection.vendor == "mysql":
        return MySQLBackend(connection)
    if connection.vendor != "postgresql":
        return Backend(connection)
    # With server-side binding, one query cannot contain several statements.
    can_batch = has_psycopg3(connection) and not connection.settings_dict["OPTIONS"].get("server_side_binding")
    return BatchingBackend(connection) if use_fast_path and can_batch else PostgresBackend(connection)
