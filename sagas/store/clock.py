"""The engine's current time. Workers follow the database's clock, so that a skewed host cannot expire leases early."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from django.utils import timezone

from sagas.definition.datetimes import to_engine_time
from sagas.store.backends import Connection, Statement, get_backend

_SYNC_INTERVAL = 30
_RESOLUTION = 0.001  # of SQLite's clock
_MAX_CLOCK_STEP = 0.5


class _Measurement(NamedTuple):
    """The database's Unix time at some point between two readings of the monotonic clock."""

    database_time: float
    sent_at: float
    received_at: float
    local_time: float  # at received_at


_measurement: _Measurement | None = None
_active_scopes: list[None] = []  # append() and pop() are atomic, unlike +=


def get_now() -> datetime:
    """Return the current engine time, which does not go back when a naive local clock does."""
    now = _read_clock()
    return now if timezone.is_aware(now) else to_engine_time(now)


def _read_clock() -> datetime:
    """Return ``timezone.now()``. Inside ``use_database_clock()``, correct it if it contradicts the database's clock."""
    if not _active_scopes or (measurement := _measurement) is None:
        return timezone.now()
    earliest = measurement.database_time + time.monotonic() - measurement.received_at - _RESOLUTION
    now = timezone.now()
    latest = measurement.database_time + time.monotonic() - measurement.sent_at + _RESOLUTION
    timestamp = min(max(now.timestamp(), earliest), latest)
    return now if timestamp == now.timestamp() else datetime.fromtimestamp(timestamp, now.tzinfo)


@contextmanager
def use_database_clock() -> Iterator[None]:
    """Applies to all threads of the process, from the first call of ``synchronize_clock()``."""
    _active_scopes.append(None)
    try:
        yield
    finally:
        _active_scopes.pop()


def synchronize_clock(connection: Connection) -> None:
    """Inside ``use_database_clock()``, read the database's clock unless the last measurement is still valid."""
    global _measurement
    if not _active_scopes:
        return
    if _measurement is not None:
        age = time.monotonic() - _measurement.received_at
        # The monotonic clock stops while the host is suspended, which appears as a step of the local clock.
        if age < _SYNC_INTERVAL and abs(time.time() - _measurement.local_time - age) < _MAX_CLOCK_STEP:
            return
    backend = get_backend(connection)
    connection.ensure_connection()
    sent_at = time.monotonic()
    (((database_time,),),) = backend.execute([Statement(f"SELECT {backend.unix_time_sql}")])
    _measurement = _Measurement(float(database_time), sent_at, time.monotonic(), time.time())
