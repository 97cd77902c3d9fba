"""The declarations in a workflow class: states, terminals, timers and events."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum, auto
from typing import TYPE_CHECKING, Any, ClassVar

from django.utils.text import capfirst

from sagas.definition.assignments import Assignment
from sagas.definition.business_time import BusinessTime
from sagas.enums import RunStatus

if TYPE_CHECKING:
    from django.forms import BaseForm
    from django.utils.functional import _StrOrPromise

type Interval = timedelta | BusinessTime
type TimerStart = Interval | Callable[[Any], datetime | Interval | None]

BINDINGS_ATTRIBUTE = "_sagas_bindings"
_LABEL_ATTRIBUTE = "_sagas_label"


class MethodKind(StrEnum):
    BODY = auto()
    HANDLER = auto()
    TIMER = auto()


@dataclass(frozen=True)
class MethodBinding:
    """Binds a method to a state or event. It is stored on the method, so a subclass never modifies its base."""

    kind: MethodKind
    owner: State | EventDefinition
    when: TimerStart | None = None
    every: Interval | None = None

    def attach_to[F: Callable[..., object]](self, method: F) -> F:
        vars(method).setdefault(BINDINGS_ATTRIBUTE, []).append(self)
        return method


class Declaration:
    name = ""
    label: _StrOrPromise

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.label = self.label or capfirst(name.replace("_", " "))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class State(Declaration):
    # The final status of a run that enters this state; None if the state is not terminal.
    outcome: ClassVar[RunStatus | None] = None
    message: _StrOrPromise = ""
    default = False

    def __init__(
        self,
        initial: bool = False,
        value: str | int | None = None,
        label: _StrOrPromise | None = None,
        assignment: Assignment | None = None,
    ) -> None:
        self.assignment = assignment
        self.initial = initial
        self.value: Any = value
        self.label = label or ""

    def __set_name__(self, owner: type, name: str) -> None:
        super().__set_name__(owner, name)
        if self.value is None:
            self.value = name

    def enter[F: Callable[..., object]](self, method: F) -> F:
        """Make the method this state's body."""
        return MethodBinding(MethodKind.BODY, self).attach_to(method)

    def after[F: Callable[..., object]](self, when: TimerStart, every: Interval | None = None) -> Callable[[F], F]:
        """Make the method a timer of each visit to this state."""
        return MethodBinding(MethodKind.TIMER, self, when, every).attach_to


class Terminal(State):
    def __init__(
        self,
        message: _StrOrPromise = "",
        value: str | int | None = None,
        label: _StrOrPromise | None = None,
        default: bool = False,
    ) -> None:
        super().__init__(value=value, label=label)
        self.message = message
        self.default = default


class Success(Terminal):
    outcome = RunStatus.SUCCEEDED

    def __init__(
        self, value: str | int | None = None, label: _StrOrPromise | None = None, default: bool = False
    ) -> None:
        super().__init__(value=value, label=label, default=default)


class Failure(Terminal):
    outcome = RunStatus.FAILED


class Cancelled(Terminal):
    outcome = RunStatus.CANCELLED


class EventDefinition(Declaration):
    """An event as declared. ``sagas.Event`` adds the methods that send it."""

    def __init__(
        self,
        source: State | Iterable[State],
        target: State | None = None,
        permission: str | Callable[[Any, Any], bool] | None = None,
        conditions: Iterable[Callable[[Any], bool]] = (),
        form: type[BaseForm] | None = None,
        manual: bool = True,
        hold: bool = False,
        label: _StrOrPromise | None = None,
        correlation_field: str | None = None,
    ) -> None:
        self.sources = tuple(source) if isinstance(source, list | tuple | set | frozenset) else (source,)
        self.target = target
        self.permission = permission
        self.conditions = (conditions,) if callable(conditions) else tuple(conditions)
        self.form = form
        self.manual = manual
        self.hold = hold
        self.correlation_field = correlation_field
        self.label = label or ""

    @property
    def source_names(self) -> list[str]:
        return [source.name for source in self.sources if isinstance(source, State)]

    def handler[F: Callable[..., object]](self, method: F) -> F:
        """Make the method this event's handler."""
        return MethodBinding(MethodKind.HANDLER, self).attach_to(method)


def condition[F: Callable[..., object]](label: _StrOrPromise) -> Callable[[F], F]:
    """Give an event's condition the text that the admin shows while the condition is not met."""
    if callable(label):
        raise TypeError(f'condition() takes a label; got {label!r}. Write @condition("Why it is not met").')

    def set_label(function: F) -> F:
        vars(function)[_LABEL_ATTRIBUTE] = label
        return function

    return set_label


def get_condition_label(function: Callable[..., object] | None) -> str:
    return str(getattr(function, _LABEL_ATTRIBUTE, ""))
