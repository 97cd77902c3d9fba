"""The states, events and methods of a workflow class, indexed for the engine."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

from django.apps import apps
from django.db.models import Field, Model

from sagas.definition.assignments import Assignment
from sagas.definition.declarations import (
    BINDINGS_ATTRIBUTE,
    EventDefinition,
    Interval,
    MethodBinding,
    MethodKind,
    State,
    TimerStart,
)
from sagas.definition.functions import FunctionDefinition
from sagas.definition.priorities import is_valid_priority
from sagas.definition.schedules import Cron
from sagas.definition.source_digests import compute_code_version
from sagas.errors import UsageError


class WorkflowProtocol(Protocol):
    """The attributes of ``sagas.Workflow`` that the lower layers use."""

    tracks: ClassVar[str]
    autostart: ClassVar[bool]
    priority: ClassVar[int]
    renamed: ClassVar[Mapping[str, str | None]]
    item: Any
    run: Any

    @cached_property
    def actor(self) -> Any: ...
    @classmethod
    def run_for(cls, row: Any) -> Any: ...


@dataclass(frozen=True)
class Timer:
    name: str
    when: TimerStart
    every: Interval | None
    method: Callable[..., Any]


class WorkflowDefinition:
    """The constructor accepts an invalid definition, so that the system checks can report it."""

    def __init__(self, workflow: type[WorkflowProtocol], model: type[Model]) -> None:
        self.workflow = workflow
        self.model = model
        explicit_name = vars(workflow).get("name")
        self.name: str = (
            explicit_name if explicit_name and isinstance(explicit_name, str) else _get_default_name(workflow)
        )
        # Set if the workflow is that of a durable function.
        self.function: FunctionDefinition | None = vars(workflow).get("function_definition")
        self.schedule: Cron | None = self.function.valid_schedule if self.function else None
        self.code_version = compute_code_version(workflow)
        self.states: dict[str, State] = {}
        self.events: dict[str, EventDefinition] = {}
        self.bodies: dict[str, Callable[..., Any]] = {}  # by state name
        self.handlers: dict[str, Callable[..., Any]] = {}  # by event name
        self.timers: dict[str, dict[str, Timer]] = {}  # by state name, then timer name
        self.bindings: list[tuple[type, str, MethodBinding]] = []  # class, method name and binding, bases first
        self._read_declarations()

    def __repr__(self) -> str:
        return f"<WorkflowDefinition {self.name}>"

    def _read_declarations(self) -> None:
        declared: dict[str, Any] = {}
        inherited: list[State] = []
        for base in reversed(self.workflow.__mro__):
            for name, value in vars(base).items():
                declared[name] = value
                if isinstance(value, State):
                    inherited.append(value)
                elif callable(value):
                    self.bindings += [(base, name, binding) for binding in _get_bindings(value)]
        self.states = {name: value for name, value in declared.items() if isinstance(value, State)}
        self.events = {name: copy.copy(value) for name, value in declared.items() if isinstance(value, EventDefinition)}
        for event in self.events.values():
            if event.target is not None and event.target in inherited:  # a subclass may redeclare the state
                event.target = self.states.get(event.target.name, event.target)
        for base, name, binding in self.bindings:
            method, owner = declared[name], binding.owner
            if binding.kind is MethodKind.BODY:
                self.bodies[owner.name] = method
            elif binding.kind is MethodKind.HANDLER:
                self.handlers[owner.name] = method
            elif binding.when is not None:
                siblings = _get_bindings(vars(base)[name])
                index = [each for each in siblings if (each.kind, each.owner) == (binding.kind, owner)].index(binding)
                timer = Timer(f"{name}#{index + 1}" if index else name, binding.when, binding.every, method)
                self.timers.setdefault(owner.name, {})[timer.name] = timer

    @property
    def renamed(self) -> Mapping[str, str | None]:
        return self.workflow.renamed

    @property
    def priority(self) -> int:
        return self.workflow.priority if is_valid_priority(self.workflow.priority) else 0

    @cached_property
    def field(self) -> Field[Any, Any]:
        for field in self.model._meta.concrete_fields:
            if field.name == self.workflow.tracks:
                return field
        problem = f"{self.name} has tracks={self.workflow.tracks!r}, which is not a field of {self.model.__name__}."
        raise UsageError(problem, "Set tracks to the name of the status field.", code="unknown_field")

    @cached_property
    def subject(self) -> str:
        return get_subject(self.field)

    @cached_property
    def base_model(self) -> type[Model]:
        """The model at the root of this one's table inheritance."""
        return [self.model, *self.model._meta.all_parents][-1]

    @cached_property
    def initial(self) -> State:
        for state in self.states.values():
            if state.initial:
                return state
        raise UsageError(f"{self.name} has no initial state.", "Declare State(initial=True).", code="no_initial_state")

    @cached_property
    def overrides_save_status(self) -> bool:
        return sum("save_status" in vars(base) for base in self.workflow.__mro__) > 1

    @cached_property
    def has_row_timers(self) -> bool:
        """Whether saving the row may move a timer or change a work item."""
        timers = [timer for each in self.timers.values() for timer in each.values()]
        return bool(self.assignments) or any(callable(timer.when) for timer in timers)

    @cached_property
    def assignments(self) -> dict[str, Assignment]:
        """By state name."""
        return {name: each.assignment for name, each in self.states.items() if isinstance(each.assignment, Assignment)}

    def is_assigned_event(self, event: EventDefinition, state_name: str | None = None) -> bool:
        """Whether the work item decides who may send ``event``: in that state or, without one, in some state."""
        names = [name for name in event.source_names if state_name in (None, name)]
        return event.manual and not event.permission and any(name in self.assignments for name in names)

    @cached_property
    def correlation_fields(self) -> dict[str, Field[Any, Any]]:
        """The fields that events name as their ``correlation_field``, by name. A system check reports unknown names."""
        names = [event.correlation_field for event in self.events.values()]
        return {field.name: field for field in self.model._meta.concrete_fields if field.name in names}

    def get_correlation_field(self, event: EventDefinition) -> Field[Any, Any] | None:
        return self.correlation_fields.get(event.correlation_field or "")

    def can_leave_state(self, event: EventDefinition) -> bool:
        return event.target is not None or event.name in self.handlers

    def get_event(self, name: str) -> EventDefinition | None:
        """Return the event that a stored name refers to, following ``renamed``."""
        return self.events.get(name) or self.events.get(self.renamed.get(name) or "")

    def get_state(self, name: str) -> State | None:
        return self.states.get(name) or self.states.get(self.renamed.get(name) or "")

    def get_state_by_value(self, value: object) -> State | None:
        return next((state for state in self.states.values() if state.value == value), None)

    def get_starting_state(self, value: object) -> State | None:
        """Return the state in which a row with the status ``value`` starts. A blank status means the initial state."""
        return self.get_state_by_value(value) or (self.initial if value in (None, "") else None)

    def get_default_terminal(self, outcome: str) -> State | None:
        terminals = [state for state in self.states.values() if state.outcome == outcome]
        return next((state for state in terminals if state.default), terminals[0] if terminals else None)

    def tracks_row(self, row: object) -> bool:
        """Whether the row has the tracked column, through any proxy or inherited model."""
        return isinstance(row, self.field.model)


def get_subject(field: Field[Any, Any]) -> str:
    """Return the stored name of a status column, which is the same through every proxy and inherited model."""
    return f"{field.model._meta.label_lower}.{field.name}"


def _get_bindings(method: object) -> list[MethodBinding]:
    return list(getattr(method, "__dict__", {}).get(BINDINGS_ATTRIBUTE, ()))


def _get_default_name(workflow: type) -> str:
    app = apps.get_containing_app_config(workflow.__module__)
    return f"{app.label if app else workflow.__module__.partition('.')[0]}.{workflow.__name__}"
