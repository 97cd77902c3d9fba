"""Publishes drain messages from a background thread, so that no request waits for the broker."""

import logging
import math
import os
import threading
import time
from contextlib import suppress

from celery import Celery
from kombu import Connection

logger = logging.getLogger("sagas")

DRAIN_TASK = "sagas.drain"
# Longer than a queue's backlog. It bounds the size of a queue that has no worker.
MESSAGE_EXPIRY = 3600
# One drain executes every due job, so the seconds between messages double while commits keep arriving.
_MIN_INTERVAL, _MAX_INTERVAL = 0.0125, 0.1
# A drain executes the activities of many runs, and killing it would repeat them all. A message's limits override
# those of the worker, the settings and task_annotations. Celery treats 0 and None as unset.
_NO_TIME_LIMIT = 365 * 24 * 3600
_TIMEOUT = 2
_TIMEOUT_OPTIONS = ("socket_connect_timeout", "socket_timeout", "read_timeout", "write_timeout")
_FAIL_FAST = {"max_retries": 0} | dict.fromkeys(_TIMEOUT_OPTIONS, _TIMEOUT)


class Publisher:
    """If this process or the broker loses a message, the next sweep replaces it."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self._reset_state()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_state)

    def _reset_state(self) -> None:
        self._changed = threading.Condition()
        self._publish_at: dict[str, float] = {}  # when to publish to each queue, on the monotonic clock
        self._is_started = self._is_sending = self._is_failing = False
        self._connection: Connection | None = None

    def request_drain(self, queue: str, delay: float = 0.0) -> None:
        """Publish to ``queue`` after ``delay`` seconds. ``queue=""`` follows the project's route for the task."""
        with self._changed:
            self._publish_at[queue] = min(self._publish_at.get(queue, math.inf), time.monotonic() + delay)
            self._changed.notify_all()
            if not self._is_started:
                threading.Thread(target=self._run_thread, name="sagas-publisher", daemon=True).start()
                self._is_started = True

    def flush_messages(self, timeout: float = 1.0) -> None:
        """Wait up to ``timeout`` seconds for the due messages to be published."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_sending or self._get_due_queues()), timeout)

    def _get_due_queues(self) -> list[str]:
        return [queue for queue, due_at in self._publish_at.items() if due_at <= time.monotonic()]

    def _run_thread(self) -> None:
        interval = _MIN_INTERVAL
        while True:
            with self._changed:
                while not (queues := self._get_due_queues()):
                    interval = _MIN_INTERVAL
                    self._changed.wait(min(self._publish_at.values()) - time.monotonic() if self._publish_at else None)
                for queue in queues:
                    del self._publish_at[queue]
                self._is_sending = True
            for queue in queues:
                self._publish_or_log(queue)
            with self._changed:
                self._is_sending = False
                self._changed.notify_all()
            time.sleep(interval)
            interval = min(2 * interval, _MAX_INTERVAL)

    def _publish_or_log(self, queue: str) -> None:
        was_connected = self._connection is not None
        try:
            self._publish_message(queue)
        except Exception as error:
            with suppress(Exception):
                if self._connection is not None:
                    self._connection.collect(socket_timeout=_TIMEOUT)
            self._connection = None
            if was_connected:
                self._publish_or_log(queue)  # the connection may have been stale
            elif not self._is_failing:
                self._is_failing = True
                logger.warning("The broker is unavailable. Jobs remain in the database until it recovers: %r", error)
        else:
            self._is_failing = False

    def _publish_message(self, queue: str) -> None:
        if self._connection is None:
            self._connection = self.app.connection_for_write(connect_timeout=_TIMEOUT, transport_options=_FAIL_FAST)
        self.app.send_task(
            DRAIN_TASK,
            (queue,),
            connection=self._connection,
            expires=MESSAGE_EXPIRY,
            ignore_result=True,
            retry=False,
            time_limit=_NO_TIME_LIMIT,
            soft_time_limit=_NO_TIME_LIMIT,
            **({"queue": queue} if queue else {}),  # type: ignore[arg-type]
        )
