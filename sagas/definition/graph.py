"""The transitions of a workflow, as far as its code references them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from types import CodeType, FunctionType, LazyImportType

from sagas.definition.functions import FunctionState
from sagas.definition.workflows import WorkflowDefinition


class EdgeKind(StrEnum):
    EVENT = auto()
    BODY = auto()
    TIMER = auto()


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    kind: EdgeKind
    name: str  # of the event or the method


def get_edges(definition: WorkflowDefinition) -> list[Edge]:
    """Return edges to the declared targets, and to the states that each body, handler and timer references."""

    def get_targets(method: Callable[..., object] | None) -> list[str]:
        names = get_referenced_names(definition, method) if method else ()
        return [name for name in definition.states if name in names]

    edges: list[Edge] = []
    for name, event in definition.events.items():
        targets = [getattr(event.target, "name", ""), *get_targets(definition.handlers.get(name))]
        edges += [Edge(source, target, EdgeKind.EVENT, name) for source in event.source_names for target in targets]
    for source, body in definition.bodies.items():
        targets = [FunctionState.SUCCEEDED.value] if definition.function else get_targets(body)
        edges += [Edge(source, target, EdgeKind.BODY, body.__name__) for target in targets]
    for source, timers in definition.timers.items():
        for method in (timer.method for timer in timers.values()):
            edges += [Edge(source, target, EdgeKind.TIMER, method.__name__) for target in get_targets(method)]
    return [edge for edge in dict.fromkeys(edges) if {edge.source, edge.target} <= definition.states.keys()]


def get_referenced_names(definition: WorkflowDefinition, method: Callable[..., object]) -> set[str]:
    """Return the attribute and global names in ``method``, and in the methods and global functions that it calls."""
    names: set[str] = set()
    pending = [inspect.unwrap(method)]
    while pending:
        function = pending.pop()
        for name in _get_code_names(function.__code__) - names if inspect.isfunction(function) else ():
            names.add(name)
            helper = getattr(definition.workflow, name, None) or resolve_global(function, name)
            # Unlike isinstance(), type() does not evaluate a lazy object.
            if type(helper) is FunctionType and not helper.__module__.startswith("sagas."):
                pending.append(inspect.unwrap(helper))
    return names


def resolve_global(function: object, name: str, default: object = None) -> object:
    """Return the value of the global ``name`` in the module of ``function``. A ``lazy import`` is executed."""
    value = getattr(function, "__globals__", {}).get(name, default)
    with suppress(Exception):  # a failing import is raised when the function uses the name
        return value.resolve() if type(value) is LazyImportType else value
    return default


def _get_code_names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_get_code_names(each) for each in code.co_consts if isinstance(each, CodeType)))
