"""Detects a task that changes an object of the body. A finished task is not replayed, so the change would be lost."""

import dataclasses
import dis
import sys
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from types import CodeType, FrameType, MethodType, SimpleNamespace
from typing import Any

from django.db.models import QuerySet

from sagas import compat
from sagas.call_sites import is_library_frame
from sagas.errors import UsageError

_MAX_DEPTH = 3
# The elements of a larger container are not searched, and those of a much larger one are not compared.
_MAX_SEARCHED_LENGTH = 50
_MAX_COMPARED_LENGTH = 20_000


class SharedObjects:
    """The mutable objects that a task can reach from its arguments and its closure."""

    def __init__(self, variables: dict[str, object], workflow_class: type) -> None:
        self._workflow_class = workflow_class
        self._objects = {
            id(each): (name, each)
            for name, value in variables.items()
            for each in self._iter_mutable(value, _MAX_DEPTH, _MAX_SEARCHED_LENGTH)
        }
        self._contents: list[object] = []

    def __bool__(self) -> bool:
        return bool(self._objects)

    def capture(self) -> None:
        self._contents = [_get_contents(each) for _, each in self._objects.values()]

    def check(self, task_name: str, other_frames: Iterable[FrameType]) -> UsageError | None:
        """Return an error if an object that one of ``other_frames`` also has was changed since ``capture``."""
        pairs = zip(self._objects.values(), self._contents, strict=True)
        changed = [(name, each) for (name, each), contents in pairs if _get_contents(each) != contents]
        if not changed:
            return None
        # A free variable belongs to an enclosing function: either one of these frames, or none of this replay.
        values = [
            value
            for frame in other_frames
            for name, value in frame.f_locals.items()
            if name not in frame.f_code.co_freevars
        ]
        shared_ids = {id(each) for value in values for each in self._iter_mutable(value, _MAX_DEPTH, sys.maxsize)}
        for name, each in changed:
            if id(each) not in shared_ids:
                del self._objects[id(each)]
            elif isinstance(each, QuerySet):
                compat.reset_queryset(each)  # the body must make, and record, its own read
            else:
                return build_error(task_name, f"changed {name}, a {type(each).__name__}")
        return None

    def _iter_mutable(self, value: Any, depth: int, max_length: int) -> Iterator[object]:
        children: Any = ()
        if isinstance(value, MethodType):
            children = (value.__self__,)
        elif isinstance(value, (tuple, frozenset)):
            children = value
        elif isinstance(value, QuerySet):
            yield value
        elif isinstance(value, (list, set, dict)):
            yield value
            children = value.values() if isinstance(value, dict) else value
        elif isinstance(value, (self._workflow_class, SimpleNamespace)) or (
            dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__")
        ):
            yield value
            children = vars(value).values()
        if depth and len(children) <= max_length:
            for child in children:
                yield from self._iter_mutable(child, depth - 1, max_length)


def _get_contents(value: Any) -> object:
    if isinstance(value, QuerySet):
        return compat.is_evaluated(value)
    if not isinstance(value, (list, set, dict)):
        return [
            pair for pair in vars(value).items() if not isinstance(getattr(type(value), pair[0], None), cached_property)
        ]
    if len(value) > _MAX_COMPARED_LENGTH:
        return len(value)
    return (list(value), list(value.values())) if isinstance(value, dict) else list(value)


def check_nonlocal_assignments(code: CodeType) -> UsageError | None:
    """Return an error if a task with this code assigns a variable of one of the functions that are executing."""
    for name in _get_assigned_free_variables(code):
        if any(name in frame.f_code.co_cellvars for frame in iter_stack_frames()):
            return build_error(code.co_name, f"assigns {name}, a variable")
    return None


@cache
def _get_assigned_free_variables(code: CodeType) -> list[str]:
    stores = (each for each in dis.get_instructions(code) if each.opname == "STORE_DEREF")
    return [each.argval for each in stores if each.argval in code.co_freevars]


def iter_stack_frames() -> Iterator[FrameType]:
    """Yield the executing frames of the project's code, out to the replay's entry point."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_qualname != "Replay.run":
        if not is_library_frame(frame):
            yield frame
        frame = frame.f_back


def build_error(task_name: str, action: str) -> UsageError:
    return UsageError(
        f"The task {task_name} {action} that it shares with the body. A finished task is not replayed, so the change "
        "would be lost.",
        "Return the value from the task, and store it in the body.",
        code="shared_object",
        subject=task_name,
    )
