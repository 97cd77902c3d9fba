"""Status changes on a django-fsm field, as real transitions that only the engine can make."""

import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from django.db.models import Field, Model

from sagas import compat
from sagas.actors import Actor
from sagas.definition import graph
from sagas.definition.workflows import WorkflowDefinition

_in_transition = threading.local()
_guards: set[Callable[..., None]] = set()  # the engine's own receivers


def is_fsm_field(field: Field[Any, Any]) -> bool:
    # A project with such a field has imported the module, whichever distribution provides it.
    django_fsm = sys.modules.get("django_fsm")
    return django_fsm is not None and isinstance(field, django_fsm.FSMFieldMixin)


def declare_transitions(definition: WorkflowDefinition) -> None:
    """Add the workflow's transitions to its model, where ``graph_transitions`` finds them."""
    field, states = definition.field, definition.states
    sources: dict[tuple[str, str], dict[object, None]] = defaultdict(dict)
    for edge in graph.get_edges(definition):
        sources[edge.name, edge.target][states[edge.source].value] = None
    # django-fsm 5 does not collect transitions. It looks one up on the row by the name of its function.
    can_collect = compat.can_collect_fsm_transitions(field)
    for (cause, target), values in sources.items():
        attribute = f"_{definition.workflow.__name__}_{cause}_to_{target}"
        method = _build_transition(field, cause if can_collect else attribute, list(values), states[target].value)
        setattr(definition.model, attribute, method)
    if can_collect:
        compat.collect_fsm_transitions(field, definition.model)


def guard_transitions(receiver: Callable[..., None]) -> None:
    _guards.add(receiver)
    import_module("django_fsm.signals").pre_transition.connect(receiver)


def is_transition_observed(field: Field[Any, Any]) -> bool:
    """Return false if a transition would only assign the status."""
    signals = sys.modules["django_fsm.signals"]
    has_receivers = len(signals.pre_transition.receivers) > len(_guards) or bool(signals.post_transition.receivers)
    return has_receivers or bool(getattr(field, "state_proxy", None)) or type(field).__module__ != "django_fsm"


def make_transition(definition: WorkflowDefinition, row: Model, value: object, cause: str, actor: Actor | None) -> None:
    # Bound explicitly: django-fsm 5 returns a descriptor, where other versions return a function.
    method = _get_wildcard_transition(definition, cause, value).__get__(row, type(row))
    fsm_log = sys.modules.get("django_fsm_log.helpers") if isinstance(actor, Model) else None
    _in_transition.row = row
    try:
        with fsm_log.FSMLogDescriptor(row, "by", actor) if fsm_log else nullcontext():
            method(**({} if actor is None else {"by": actor}))
    finally:
        _in_transition.row = None


def get_unrefreshed_attnames(row: Model, fields: Iterable[Field[Any, Any]]) -> list[str]:
    """In most versions, ``FSMModelMixin.refresh_from_db()`` skips protected fields."""
    if not isinstance(row, getattr(sys.modules.get("django_fsm"), "FSMModelMixin", ())):
        return []
    return [field.attname for field in fields if getattr(field, "protected", False) and field.attname in vars(row)]


@cache
def _get_wildcard_transition(definition: WorkflowDefinition, cause: str, target: object) -> Any:
    # A cancellation, or a state that the code computes, has no declared edge.
    return _build_transition(definition.field, cause, "*", target)


def _build_transition(field: Field[Any, Any], name: str, source: object, target: object) -> Any:
    def end_transition(row: Model, by: object = None) -> None:
        _in_transition.row = None

    end_transition.__name__ = end_transition.__qualname__ = name
    transition = sys.modules["django_fsm"].transition
    return transition(field, source=source, target=target, conditions=[is_moved_by_workflow])(end_transition)


def is_moved_by_workflow(row: Model) -> bool:
    return getattr(_in_transition, "row", None) is row
