"""What is executing on this thread: a body, a function that the engine called, an activity, or none of them."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from functools import wraps
from typing import Any, Protocol
from uuid import UUID

from django.utils import timezone, translation

from sagas.actors import Actor, find_user
from sagas.errors import AbortError, UsageError


class ActiveReplay(Protocol):
    """What the lower layers need of the replay that is executing."""

    @property
    def actor_key(self) -> str: ...

    def observe_statement(self, sql: str, is_write: bool) -> None: ...

    def execute_read(self, execute: Callable[[], object], sql: str, params: object, cursor: object) -> object: ...


class _ThreadState(threading.local):
    """Not a ``ContextVar``, which ``sync_to_async`` would copy to another thread."""

    replay: ActiveReplay | None = None
    # The activity calls made by the step, handler, timer or undo that is executing, if one is.
    activity_calls: list[object] | None = None
    actor_key = ""
    # Called with each queryset that is about to be evaluated.
    query_observer: Callable[[Any], None] | None = None


thread_state = _ThreadState()


@contextmanager
def enter_context(replay: ActiveReplay | None = None, actor_key: str = "") -> Iterator[list[object]]:
    """Execute ``replay``'s body or, without one, a synchronous function. Yields that function's activity calls."""
    state = thread_state
    previous = state.replay, state.activity_calls, state.actor_key
    calls: list[object] = []
    state.replay, state.activity_calls, state.actor_key = replay, None if replay else calls, actor_key
    try:
        yield calls
    finally:
        state.replay, state.activity_calls, state.actor_key = previous


def is_user_interrupt(error: BaseException) -> bool:
    """Return whether Ctrl-C can be the cause. If SIGINT has another handler, user code raised the exception."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return isinstance(error, KeyboardInterrupt) and is_main_thread and has_default_handler


@contextmanager
def observe_queries(observer: Callable[[Any], None]) -> Iterator[None]:
    previous, thread_state.query_observer = thread_state.query_observer, observer
    try:
        yield
    finally:
        thread_state.query_observer = previous


def create_default_context() -> Context:
    """Return a copy of the current context in which the project's default language and time zone are active."""
    context = copy_context()
    context.run(translation.deactivate)
    context.run(timezone.deactivate)
    return context


def in_default_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make ``function`` start in the default language and time zone, and leave neither behind."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return create_default_context().run(function, *args, **kwargs)

    return call


class AbortSignal:
    """Set when the activity is cancelled, loses its lease, or exceeds its timeout."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._deadline = float("inf")

    def set(self) -> None:
        self._event.set()

    def set_after(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def is_overdue(self, grace_seconds: float) -> bool:
        """Return whether the deadline of ``set_after`` passed at least ``grace_seconds`` ago."""
        return time.monotonic() >= self._deadline + grace_seconds

    def is_set(self) -> bool:
        return self._event.is_set() or time.monotonic() >= self._deadline

    def wait(self, seconds: float | None = None) -> bool:
        """Block for ``seconds``, or until the signal is set. Return whether it is set."""
        timeout = min(threading.TIMEOUT_MAX if seconds is None else seconds, self._deadline - time.monotonic())
        self._event.wait(max(timeout, 0))
        return self.is_set()

    def raise_if_set(self) -> None:
        if self.is_set():
            raise AbortError("the activity was asked to stop")


@dataclass(frozen=True)
class ActivityInfo:
    idempotency_key: str
    attempt: int
    signal: AbortSignal
    actor_key: str = ""


activity_info: ContextVar[ActivityInfo | None] = ContextVar("sagas_activity_info", default=None)


class RequestScope(Protocol):
    def release_runs(self, run_id: UUID | None = None) -> None: ...


request_scope: ContextVar[RequestScope | None] = ContextVar("sagas_request_scope", default=None)


def release_postponed_runs(run_id: UUID | None = None) -> None:
    """Let workers begin the runs that this request autostarted. Call it before waiting for a run in a view."""
    if (scope := request_scope.get()) is not None:
        scope.release_runs(run_id)


def current_activity() -> ActivityInfo:
    info = activity_info.get()
    if info is None:
        raise UsageError("current_activity() was called outside an activity.", "Call it inside an @activity function.")
    return info


def get_actor_key() -> str:
    if thread_state.replay is not None:
        return thread_state.replay.actor_key
    info = activity_info.get()
    return thread_state.actor_key if thread_state.activity_calls is not None or info is None else info.actor_key


def current_actor() -> Actor | None:
    """Return the user of the innermost ``run_as``, or ``None``."""
    return find_user(get_actor_key())
