"""The worker's threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

from django.db import connections

_IDLE_TIMEOUT = 5.0


def call_without_connection_pool[*Ts](function: Callable[[*Ts], object], *args: *Ts) -> None:
    """Call ``function`` first in a new thread, and close the thread's connections afterwards.

    These threads keep their connections for as long as an activity takes. Taken from the pool of
    ``OPTIONS["pool"]``, they would exhaust it and block lease renewal.
    """
    for alias, settings in connections.settings.items():
        if settings["OPTIONS"].get("pool"):
            connections[alias].settings_dict = {**settings, "OPTIONS": {**settings["OPTIONS"], "pool": False}}
    try:
        function(*args)
    finally:
        connections.close_all()


def start_thread[*Ts](name: str, function: Callable[[*Ts], object], *args: *Ts) -> None:
    threading.Thread(target=call_without_connection_pool, args=(function, *args), name=name, daemon=True).start()


class ThreadCache:
    """Starts a thread for each concurrent call. An idle one keeps its connections for ``_IDLE_TIMEOUT`` seconds."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def submit(self, function: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((function, future))
        if not self._idle_threads.acquire(blocking=False):
            start_thread(self._name, self._run_thread)
        return future

    def _run_thread(self) -> None:
        while True:
            try:
                function, future = self._calls.get(timeout=_IDLE_TIMEOUT)
            except Empty:
                if self._idle_threads.acquire(blocking=False):
                    return
                continue  # a call is about to arrive
            try:
                function()
            except BaseException as error:
                future.set_exception(error)
                return
            self._idle_threads.release()
            future.set_result(None)
