"""Activities: functions with external effects, executed at least once and outside any transaction."""

from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Protocol, overload

from sagas.context import thread_state
from sagas.definition.activities import ActivityDefinition, Duration, ExceptionTypes
from sagas.definition.limits import Limit
from sagas.errors import UsageError
from sagas.primitives.legs import ActivityWork, run
from sagas.primitives.steps import once
from sagas.replay.driver import get_replay
from sagas.replay.work import BoundActivity


class ActivityCall[T](ActivityWork[T]):
    """A call that has not started: await it, pass it to ``run`` or ``branch``, or enqueue it."""

    def __await__(self) -> Generator[object, None, T]:
        return run(self.name, self).__await__()

    def enqueue(self) -> None:
        """Execute the activity after the commit, without waiting for it."""
        self.unregister()
        if thread_state.activity_calls is not None:
            self.is_enqueued = True
        else:
            once(self.name, _enqueue_in_step, self)


def _enqueue_in_step(call: BoundActivity) -> None:
    assert thread_state.activity_calls is not None
    call.is_enqueued = True
    thread_state.activity_calls.append(call)


class Activity[**P, T](ActivityDefinition):
    func: Callable[P, Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> ActivityCall[T]:
        if thread_state.replay is None and thread_state.activity_calls is None:
            raise UsageError(
                f"The activity {self.__name__} was called outside a workflow.",
                "Await it in a state's body, call .enqueue() on it in a handler or timer, or call "
                f"{self.__name__}.func(…) to execute the function directly.",
                code="outside_body",
            )
        call: ActivityCall[T] = ActivityCall(self, args, kwargs)
        if thread_state.activity_calls is not None:
            thread_state.activity_calls.append(call)
        else:
            call.register(get_replay(self.__name__).task)
        return call


class _Decorator(Protocol):
    @overload
    def __call__[**P, T](self, func: Callable[P, Coroutine[Any, Any, T]], /) -> Activity[P, T]: ...
    @overload
    def __call__[**P, T](self, func: Callable[P, T], /) -> Activity[P, T]: ...


@overload
def activity[**P, T](func: Callable[P, Coroutine[Any, Any, T]], /) -> Activity[P, T]: ...
@overload
def activity[**P, T](func: Callable[P, T], /) -> Activity[P, T]: ...
@overload
def activity(
    *,
    retries: int = ...,
    backoff: Duration = ...,
    timeout: Duration | None = ...,
    fails_on: ExceptionTypes = ...,
    queue: str | None = ...,
    limit: Limit | None = ...,
) -> _Decorator: ...
def activity(
    func: Callable[..., object] | None = None,
    /,
    *,
    retries: int = 3,
    backoff: Duration = 1.0,
    timeout: Duration | None = None,
    fails_on: ExceptionTypes = (),
    queue: str | None = None,
    limit: Limit | None = None,
) -> object:
    """Declare a module-level function as an activity."""
    decorate = partial(
        Activity[..., object],
        retries=retries,
        backoff=backoff,
        timeout=timeout,
        fails_on=fails_on,
        queue=queue,
        limit=limit,
    )
    return decorate if func is None else decorate(func)
