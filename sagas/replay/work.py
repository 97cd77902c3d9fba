"""Activity calls, undos and results, in the form in which they are recorded."""

import inspect
import json
from contextlib import suppress
from functools import lru_cache, partial

from sagas.call_sites import format_call_site, get_call_site, get_project_frame
from sagas.definition.activities import ActivityDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import Unrecordable, UsageError
from sagas.replay.drift import ArgumentPreviews, get_stored_previews
from sagas.replay.source import CallSyntax, get_call_syntax
from sagas.replay.tasks import Pending
from sagas.serialization import codec
from sagas.serialization.calls import StoredCall, encode_arguments
from sagas.serialization.references import get_import_path

# Half of MariaDB's default max_allowed_packet.
_MAX_APPROXIMATION_LENGTH = 8 * 1024 * 1024
_get_activity_path = lru_cache(maxsize=1000)(get_import_path)


class BoundCall(Pending):
    """The call of an activity or of a durable function, not yet started."""

    def __init__(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.name = name
        self.args = args
        self.kwargs = kwargs
        frame = get_project_frame()
        self.call_site, self._position = format_call_site(frame), (frame.f_code, frame.f_lasti)

    @property
    def syntax(self) -> CallSyntax:
        return get_call_syntax(self._position, self.name)

    def get_previews(self) -> ArgumentPreviews:
        return get_stored_previews(self.encode().arguments)

    def get_identity_parts(self) -> object:
        return self.args, self.kwargs

    def encode(self) -> StoredCall:
        raise NotImplementedError


class BoundFunction(BoundCall):
    def __init__(self, definition: WorkflowDefinition, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        # A function that keeps its name through a rename also keeps the label of its legs.
        super().__init__(definition.name.rpartition(".")[2], args, kwargs)
        self.definition = definition

    def get_unawaited_error(self) -> UsageError:
        problem = f"The durable function {self.name} was called at {self.call_site} but never started."
        return UsageError(problem, "Await the call, or pass it to run().", code="not_started", subject=self.name)

    def encode(self) -> StoredCall:
        assert self.definition.function is not None
        if reason := self.definition.function.get_argument_error(self.args, self.kwargs):
            problem = f"{self.name} was called with invalid arguments at {self.call_site}: {reason}."
            raise UsageError(problem, code="invalid_arguments", subject=self.name)
        return StoredCall(self.definition.name, encode_arguments(self.name, self.args, self.kwargs))


class BoundActivity(BoundCall):
    def __init__(self, activity: ActivityDefinition, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        super().__init__(activity.__name__, args, kwargs)
        self.activity = activity
        self.is_enqueued = False

    def get_unawaited_error(self) -> UsageError:
        return UsageError(
            f"The activity {self.name} was called at {self.call_site} but never started.",
            "In a body, await the call or pass it to run(). In a step, handler or timer, call .enqueue() on it.",
            code="not_started",
            subject=self.name,
        )

    def encode(self) -> StoredCall:
        try:
            # A call that can never begin is a bug in the caller, not an attempt with an unknown outcome.
            _check_arguments(self.activity, len(self.args), tuple(self.kwargs))
        except TypeError as error:
            problem = f"The activity {self.name} was called with invalid arguments at {self.call_site}: {error}."
            raise UsageError(problem, code="invalid_arguments", subject=self.name) from None
        return _encode_call(self.activity, self.args, self.kwargs)


def _encode_call(function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> StoredCall:
    if not isinstance(function, ActivityDefinition):
        return StoredCall.encode(function, args, kwargs)
    options = json.dumps(function.options) if function.options else ""
    return StoredCall(_get_activity_path(function.original), encode_arguments(function.__name__, args, kwargs), options)


@lru_cache(maxsize=1000)
def _check_arguments(activity: ActivityDefinition, positional_count: int, keywords: tuple[str, ...]) -> None:
    activity.signature.bind(*[None] * positional_count, **dict.fromkeys(keywords))


def encode_undo(undo: object, label: str) -> StoredCall:
    if undo is None:
        return StoredCall()
    function, args, kwargs = (undo.func, undo.args, undo.keywords) if isinstance(undo, partial) else (undo, (), {})
    try:
        if not isinstance(function, ActivityDefinition) and not inspect.isfunction(function):
            hint = "Pass a module-level function or an activity, uncalled, or a functools.partial of one."
            raise Unrecordable(f"Got {type(function).__name__}.", hint)
        if inspect.iscoroutinefunction(function):
            raise Unrecordable(
                f"{function.__name__} is an async def.", "Make it a synchronous function or an @activity."
            )
        return _encode_call(function, args, kwargs)
    except Unrecordable as error:
        raise error.add_context(f'The undo of "{label}" at {get_call_site()} cannot be recorded.') from None


def encode_result(source: str, value: object) -> str:
    try:
        if inspect.iscoroutine(value):
            value.close()
            raise Unrecordable("It is a coroutine.", "Await an async function, or pass its call to start_task().")
        return codec.encode(value)
    except Unrecordable as error:
        raise error.add_context(f"The result of {source} cannot be recorded.") from None


def encode_approximation(value: object) -> str:
    """Encode ``value`` past ``MAX_VALUE_BYTES``, with the ``repr()`` of each part that cannot be recorded."""
    with suppress(Exception):
        if len(text := codec.encode(_approximate(value), limited=False)) <= _MAX_APPROXIMATION_LENGTH:
            return text
    return codec.encode(f"<{type(value).__name__}>")


def _approximate(value: object) -> object:
    try:
        codec.encode(value, limited=False)
    except Unrecordable:
        if isinstance(value, dict):
            return {_approximate(key): _approximate(each) for key, each in value.items()}
        return [*map(_approximate, value)] if isinstance(value, list | tuple) else repr(value)
    return value
