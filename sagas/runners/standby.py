"""Keeps a worker's loop going while passes are slow."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sagas.runners.threads import start_thread

_STALL_SECONDS, _CHECK_INTERVAL = 0.3, 0.1
_MAX_THREADS = 16


class LoopThreads:
    """The threads that execute the loop. There is one, and another is added whenever all are stalled in passes."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # guards the worker's state
        self._standby_exited = threading.Condition(self.lock)
        self._pass_started = threading.Event()
        self._pass_start_times: dict[int, float] = {}  # by thread
        self._thread_count = 1
        self._is_closed = False

    @property
    def pass_count(self) -> int:
        return len(self._pass_start_times)

    @contextmanager
    def release_lock_for_pass(self) -> Iterator[None]:
        self._pass_start_times[threading.get_ident()] = time.monotonic()
        if not self._pass_started.is_set():
            self._pass_started.set()
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()
            del self._pass_start_times[threading.get_ident()]

    def is_standby_needed(self) -> bool:
        """Called by a standby thread between passes: whether all the other threads are in one."""
        return not self._is_closed and self.pass_count >= self._thread_count - 1

    def supervise(self, run_standby_loop: Callable[[], None]) -> None:
        """Start standby threads until ``close`` is called."""
        while self._pass_started.wait() and not self._is_closed:
            time.sleep(_CHECK_INTERVAL)
            with self.lock:
                if self._is_closed:
                    return
                if not self._pass_start_times:
                    self._pass_started.clear()
                elif self._are_all_stalled() and self._thread_count < _MAX_THREADS:
                    self._thread_count += 1
                    start_thread("sagas-standby", self._run_standby, run_standby_loop)

    def close(self) -> None:
        """Wait for the standby threads, apart from those that are in a pass."""
        with self.lock:
            self._is_closed = True
            self._pass_started.set()
            while self._thread_count - 1 > self.pass_count:
                self._standby_exited.wait(_CHECK_INTERVAL)

    def _are_all_stalled(self) -> bool:
        last_start_time = max(self._pass_start_times.values())
        return self.pass_count == self._thread_count and time.monotonic() - last_start_time >= _STALL_SECONDS

    def _run_standby(self, run_standby_loop: Callable[[], None]) -> None:
        try:
            run_standby_loop()
        finally:
            with self.lock:
                self._thread_count -= 1
                self._standby_exited.notify_all()
