"""PostgreSQL's LISTEN and NOTIFY, by which a commit wakes the workers."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from selectors import EVENT_READ, DefaultSelector

from sagas.conf import get_config
from sagas.store.backends.generic import Connection

# After a notification with BURST_PAYLOAD its process sends none for BURST_SECONDS, and the workers poll instead.
BURST_PAYLOAD, BURST_SECONDS = "burst", 0.1
NOTIFY, NOTIFY_BURST = "NOTIFY sagas", f"NOTIFY sagas, '{BURST_PAYLOAD}'"
# A process that requests more than this many notifications within BURST_SECONDS is in a burst.
_BURST_COUNT = 4


class Coalescer:
    """Shared by the threads of a process. A race between them sends one notification too many."""

    def __init__(self) -> None:
        self._request_times = deque([float("-inf")] * (_BURST_COUNT + 1), maxlen=_BURST_COUNT + 1)
        self._burst_end = float("-inf")

    def record_request(self) -> None:
        self._request_times.append(time.monotonic())

    def get_sql(self) -> str:
        """Return "" if the workers will find everything that has been committed so far by polling."""
        if (now := time.monotonic()) < self._burst_end:
            return ""
        return NOTIFY_BURST if now - self._request_times[0] < BURST_SECONDS else NOTIFY

    def record_sent(self, sql: str, sent_at: float) -> None:
        if sql == NOTIFY_BURST:
            self._burst_end = sent_at + BURST_SECONDS


coalescer = Coalescer()


def are_notifications_enabled() -> bool:
    return get_config().LISTEN and get_config().RUNNER == "database"


@contextmanager
def listen_for_notifications(connection: Connection) -> Iterator[None]:
    with connection.cursor() as cursor, connection.wrap_database_errors:
        cursor.execute("LISTEN sagas")
        yield
        cursor.execute("UNLISTEN sagas")  # a pool may reuse the connection


def wait_for_notifications(connection: Connection, timeout: float) -> set[str]:
    """Return their payloads."""
    driver = connection.connection
    # notifies(timeout=...) polls ten times a second, which would be most of an idle worker's CPU time.
    with DefaultSelector() as selector:
        selector.register(driver, EVENT_READ)
        is_readable = selector.select(timeout)
    return {each.payload for each in driver.notifies(timeout=0)} if is_readable else set()
