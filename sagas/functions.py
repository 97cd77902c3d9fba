"""Durable functions. Each is a workflow with one body, whose row is a ``FunctionCall``."""

from collections.abc import Callable, Coroutine, Mapping
from datetime import datetime, timedelta
from functools import partial, update_wrapper, wraps
from types import new_class
from typing import TYPE_CHECKING, Any, Protocol, cast, overload
from uuid import UUID

from django.db.models import Model
from django.utils.translation import gettext_lazy as _

from sagas.context import thread_state
from sagas.definition.declarations import Cancelled, Failure, State, Success
from sagas.definition.functions import FunctionDefinition
from sagas.definition.schedules import Cron
from sagas.errors import UsageError
from sagas.models import FunctionCall, Run
from sagas.primitives.functions import ChildCall, load_arguments
from sagas.replay.driver import get_replay
from sagas.replay.work import encode_result
from sagas.services.functions import StartOptions, start_function
from sagas.workflow import Workflow

type AsyncFunction[**P, T] = Callable[P, Coroutine[Any, Any, T]]

if TYPE_CHECKING:

    class FunctionRun[T](Run):
        """A ``Run`` whose result has a known type. It exists only for type checkers."""

        @property
        def result(self) -> T: ...


def _get_start_time(call: FunctionCall) -> datetime | None:
    return call.run_after


class FunctionWorkflow[M: Model](Workflow[M]):
    """The states that all durable functions share. A run with no ``run_after`` starts in ``running``."""

    scheduled = State(initial=True, label=_("Scheduled"))
    running = State(label=_("Called"))
    succeeded = Success(label=_("Returned"))
    failed = Failure(label=_("Failed"))
    cancelled = Cancelled(label=_("Cancelled"))

    @scheduled.after(_get_start_time)
    def run_after(self) -> State:
        return self.running


def _build_workflow(function: FunctionDefinition, **attributes: object) -> type[FunctionWorkflow[FunctionCall]]:
    func = function.func

    @FunctionWorkflow.running.enter
    @wraps(func, updated=())
    async def call_function(self: FunctionWorkflow[FunctionCall]) -> State:
        args, kwargs = load_arguments()
        function.check_stored_arguments(args, kwargs)
        self.item.result = encode_result(func.__name__, await func(*args, **kwargs))
        return self.succeeded

    attributes |= {"__module__": func.__module__, "__qualname__": func.__qualname__}
    attributes |= {"function_definition": function, "call_function": call_function}
    return new_class(func.__name__, (FunctionWorkflow[FunctionCall],), exec_body=lambda body: body.update(attributes))


class FunctionStarter[**P, T]:
    """A durable function with the options of ``using()``."""

    def __init__(self, function: DurableFunction[P, T], options: StartOptions) -> None:
        self._definition = function.workflow_definition
        self._options = options

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> FunctionRun[T]:
        """Start a run in the caller's transaction, or return the first run that was started with the same key."""
        return cast("FunctionRun[T]", start_function(self._definition, args, kwargs, self._options))


class DurableFunction[**P, T]:
    __name__: str

    def __init__(
        self,
        func: AsyncFunction[P, T],
        schedule: Cron | None,
        name: str | None,
        renamed: Mapping[str, str | None],
    ) -> None:
        if not callable(func) or not hasattr(func, "__qualname__"):
            raise TypeError(f"@durable takes an async def; got {func!r}. Pass a schedule as @durable(schedule=…).")
        update_wrapper(self, func)
        self.func = func
        workflow = _build_workflow(FunctionDefinition(func, schedule), name=name, renamed=renamed)
        self.workflow_definition = workflow.workflow_definition
        self.name = workflow.name

    def __repr__(self) -> str:
        return f"<durable function {self.name}>"

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> ChildCall[T]:
        if thread_state.replay is None:
            raise UsageError(
                f"The durable function {self.__name__} was called outside a body.",
                f"Start a run with {self.__name__}.start(…), or await the call in a body.",
                code="outside_body",
            )
        call: ChildCall[T] = ChildCall(self.workflow_definition, args, kwargs)
        call.register(get_replay(self.__name__).task)
        return call

    def start(self, /, *args: P.args, **kwargs: P.kwargs) -> FunctionRun[T]:
        """Start a run in the caller's transaction."""
        return self.using().start(*args, **kwargs)

    def using(
        self,
        key: str | int | UUID | None = None,
        priority: int | None = None,
        run_after: datetime | timedelta | None = None,
    ) -> FunctionStarter[P, T]:
        """Return an object whose ``start()`` applies these options."""
        return FunctionStarter(self, StartOptions(key, priority, run_after))


class _Decorator(Protocol):
    def __call__[**P, T](self, func: AsyncFunction[P, T], /) -> DurableFunction[P, T]: ...


@overload
def durable[**P, T](func: AsyncFunction[P, T], /) -> DurableFunction[P, T]: ...
@overload
def durable(
    *, schedule: Cron | None = ..., name: str | None = ..., renamed: Mapping[str, str | None] = ...
) -> _Decorator: ...
def durable(
    func: AsyncFunction[..., object] | None = None,
    /,
    *,
    schedule: Cron | None = None,
    name: str | None = None,
    renamed: Mapping[str, str | None] = frozendict(),
) -> object:
    """Make a module-level ``async def`` a body with no row. ``name`` and ``renamed`` are as on a ``Workflow``."""
    decorate = partial(DurableFunction, schedule=schedule, name=name, renamed=renamed)
    return decorate if func is None else decorate(func)
