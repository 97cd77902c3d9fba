"""The thread that receives PostgreSQL notifications. A lost notification only delays a job until the next poll."""

import threading
import time
from collections.abc import Callable

from django.db import Error, connections

from sagas.models import get_database_alias
from sagas.store.backends import Connection, get_backend, notifications

_WAIT_SECONDS, _STREAM_INTERVAL, _BURST_INTERVAL = 1, 0.03, 0.015


def can_listen() -> bool:
    backend = get_backend(connections[get_database_alias()])
    return backend.supports_notifications and notifications.are_notifications_enabled()


def run_listener(notify: Callable[[], None], is_streaming: Callable[[], bool], stop: threading.Event) -> None:
    connection = connections[get_database_alias()]
    while not stop.is_set():
        try:
            with notifications.listen_for_notifications(connection):
                _relay_notifications(connection, notify, lambda: stop.is_set() or is_streaming())
            # During a stream there are always due jobs, and a notification for each costs more than its pass.
            while is_streaming() and not stop.wait(_STREAM_INTERVAL):
                notify()
        except Error:
            connection.close()
            stop.wait(_WAIT_SECONDS)


def _relay_notifications(connection: Connection, notify: Callable[[], None], should_stop: Callable[[], bool]) -> None:
    # A burst may have been announced just before LISTEN.
    burst_end = time.monotonic() + notifications.BURST_SECONDS
    notify()
    while not should_stop():
        is_burst = time.monotonic() < burst_end
        payloads = notifications.wait_for_notifications(connection, _BURST_INTERVAL if is_burst else _WAIT_SECONDS)
        if notifications.BURST_PAYLOAD in payloads:
            burst_end = time.monotonic() + notifications.BURST_SECONDS
        if payloads or is_burst:
            notify()
