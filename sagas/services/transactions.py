"""Transactions around the project's own code."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import transaction

from sagas.models import get_database_alias
from sagas.store.backends import get_backend, get_connection


@contextmanager
def begin_write_transaction() -> Iterator[None]:
    """Like ``atomic()``, but on SQLite a write that follows a read cannot fail because a worker wrote in between."""
    connection = get_connection(get_database_alias())
    with transaction.atomic(connection.alias):
        get_backend(connection).acquire_write_lock()
        yield
