"""Checks of a workflow's names and states."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from django.core.checks import CheckMessage

from sagas.checks.messages import build_message
from sagas.checks.source.functions import is_instance
from sagas.definition import graph, registry
from sagas.definition.declarations import State
from sagas.definition.priorities import PRIORITY_DESCRIPTION, is_valid_priority
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import RunStatus
from sagas.models import Job, Run
from sagas.workflow import RESERVED_NAMES


def check_states(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    yield from _check_names(definition)
    yield from _check_values(definition)
    yield from _check_defaults(definition)
    if "priority" not in (*definition.states, *definition.events) and not is_valid_priority(
        priority := definition.workflow.priority
    ):
        yield build_message("E110", definition, f"priority cannot be {priority!r}.", f"Use {PRIORITY_DESCRIPTION}.")
    initial = [name for name, state in definition.states.items() if state.initial]
    if not initial:
        yield build_message("E101", definition, "There is no initial state.", "Declare one with State(initial=True).")
    elif len(initial) > 1:
        problem = f"There are several initial states: {', '.join(initial)}."
        yield build_message("E102", definition, problem, "Set initial=True on only one of them.")
    else:
        yield from _check_reachability(definition)


def _check_names(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    for name in (*definition.states, *definition.events):
        if name in RESERVED_NAMES:
            kind = "state" if name in definition.states else "event"
            hint = "Rename it. Use value= to keep a state's column value, and label= to keep the label."
            yield build_message("E103", definition, f"The {kind} {name!r} shadows Workflow.{name}.", hint)
    for other in registry.duplicates:
        if other.name == definition.name and _get_class_path(other) != _get_class_path(definition):
            problem = f"{_get_class_path(other)} and {_get_class_path(definition)} are both named {definition.name!r}."
            yield build_message("E104", definition, problem, "Set a unique `name` on the newer one.")
    for kind, names, column in (
        ("workflow", [definition.name], Run._meta.get_field("workflow")),
        ("state", list(definition.states), Run._meta.get_field("state")),
        ("event", list(definition.events), Job._meta.get_field("name")),
    ):
        max_length = getattr(column, "max_length", 0)
        for name in names:
            if not isinstance(name, str) or len(name) > max_length:
                problem = f"The {kind} name {name!r} cannot be stored."
                yield build_message("E105", definition, problem, f"Use a string of at most {max_length} characters.")
    renamed = definition.renamed
    if "renamed" not in (*definition.states, *definition.events) and not (
        isinstance(renamed, Mapping)
        and all(isinstance(old, str) and isinstance(new, str | None) for old, new in renamed.items())
    ):
        hint = 'Use a dict of strings: renamed = {"old": "new", "removed": None}.'
        yield build_message("E106", definition, f"renamed cannot be {renamed!r}.", hint)


def _get_class_path(definition: WorkflowDefinition) -> str:
    return f"{definition.workflow.__module__}.{definition.workflow.__qualname__}"


def _check_values(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    for name, state in definition.states.items():
        first = next(other for other, each in definition.states.items() if each is state or each.value == state.value)
        if first != name:
            problem = f"The states {first} and {name} have the same value, {state.value!r}."
            hint = "Use unique values. To rename a state, declare it once and add the old name to renamed."
            yield build_message("E107", definition, problem, hint)


def _check_defaults(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    causes = {RunStatus.CANCELLED: "a cancelled run"}
    if definition.bodies:
        causes[RunStatus.FAILED] = "a body's uncaught WorkflowError"
    for outcome, cause in causes.items():
        terminals = {name: state for name, state in definition.states.items() if state.outcome == outcome}
        if len(terminals) > 1 and sum(bool(state.default) for state in terminals.values()) != 1:
            problem = f"The terminal state for {cause} is ambiguous: {', '.join(terminals)}."
            yield build_message("E108", definition, problem, "Set default=True on exactly one of them.")


def _check_reachability(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    if _has_dynamic_transitions(definition):
        return
    successors = defaultdict(list)
    for edge in graph.get_edges(definition):
        successors[edge.source].append(edge.target)
    outcomes = [RunStatus.CANCELLED, *([RunStatus.FAILED] if definition.bodies or definition.timers else [])]
    pending = [definition.initial.name, *(end.name for end in map(definition.get_default_terminal, outcomes) if end)]
    reached = set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += successors[name]
    for name, state in definition.states.items():
        if state.name not in reached:
            problem = f"The state {name} is unreachable: no event, body or timer leads to it from the initial state."
            hint = "Add a transition to it, or remove it. If only adopted rows use it, silence sagas.W109."
            yield build_message("W109", definition, problem, hint)


def _has_dynamic_transitions(definition: WorkflowDefinition) -> bool:
    """Whether a method may return a state that its code does not name, by dynamic lookup or from a collection."""
    for _, name, _ in definition.bindings:
        method = getattr(definition.workflow, name, None)
        for reference in graph.get_referenced_names(definition, method) if callable(method) else ():
            value: Any = getattr(definition.workflow, reference, None) or graph.resolve_global(method, reference)
            entries = (
                value.values() if is_instance(value, Mapping) else value if is_instance(value, list | tuple) else ()
            )
            is_lookup = reference in ("getattr", "workflow_definition", "super") or is_instance(value, property)
            if is_lookup or any(is_instance(entry, State) for entry in entries):
                return True
    return False
