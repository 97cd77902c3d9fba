"""The ``Workflow`` class that projects subclass, its events, and the repairs that code can call."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Self, cast, get_args, get_origin

from asgiref.sync import sync_to_async
from django.apps import apps
from django.db.models import Model

from sagas.actors import Actor
from sagas.definition import registry
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import RepairAction
from sagas.errors import UsageError
from sagas.models import Compensation, Leg, Message, Run, get_database_alias
from sagas.queries.runs import get_latest_run
from sagas.rows import writer
from sagas.services import assignments, bulk, events, messages, starting
from sagas.services.repairs import REPAIRS
from sagas.store.backends import get_connection
from sagas.tracking import saves


class Event(EventDefinition):
    _definition: WorkflowDefinition | None = None

    def __get__(self, instance: object, owner: type) -> Self:
        # Each workflow has its own copy, so that an inherited event is sent to the subclass.
        definition = vars(owner).get("workflow_definition")
        return (
            cast(Self, definition.events.get(self.name, self)) if isinstance(definition, WorkflowDefinition) else self
        )

    def send(
        self, row: Model, actor: Actor | None = None, data: Mapping[str, object] | None = None, key: object = None
    ) -> Run:
        """Apply the event in the caller's transaction, or raise an ``EventRefused``."""
        return events.send_event(self._get_definition(), self.name, row, actor, data, key).run

    async def asend(
        self, row: Model, actor: Actor | None = None, data: Mapping[str, object] | None = None, key: object = None
    ) -> Run:
        return await sync_to_async(self.send)(row, actor, data, key)

    def send_many(
        self, rows: Iterable[Model], actor: Actor | None = None, data: Mapping[str, object] | None = None
    ) -> bulk.BulkResult:
        """Send the event to each row of a list or queryset. A rejection affects only its own row."""
        return bulk.send_many(self._get_definition(), self, rows, actor, data)

    def publish(
        self,
        value: object,
        data: Mapping[str, object] | None = None,
        key: object = None,
        ttl: timedelta = messages.DEFAULT_TTL,
    ) -> Message:
        """Store a message for the live run whose row has, or will have, ``value`` in the ``correlation_field``."""
        return messages.publish_message(self._get_definition(), self, value, data, key, ttl)

    async def apublish(
        self,
        value: object,
        data: Mapping[str, object] | None = None,
        key: object = None,
        ttl: timedelta = messages.DEFAULT_TTL,
    ) -> Message:
        return await sync_to_async(self.publish)(value, data, key, ttl)

    def _get_definition(self) -> WorkflowDefinition:
        if self._definition is None:
            raise UsageError(f"The event {self.name} is on a workflow with no model.", "Send it through a subclass.")
        return self._definition


class Workflow[M: Model]:
    """Subclass as ``Workflow[Model]``. A subclass with no concrete model is a base for others."""

    tracks: ClassVar[str] = "status"
    autostart: ClassVar[bool] = False
    priority: ClassVar[int] = 0
    name: ClassVar[str]
    # Old names of states, events, timers, labels, tasks and activities, each with its new name or, if removed, None.
    renamed: ClassVar[Mapping[str, str | None]] = frozendict()
    workflow_definition: ClassVar[WorkflowDefinition]

    item: M
    run: Run

    @cached_property
    def actor(self) -> Any:
        """In a handler, the user who sent the event. In a body or timer, the user who started the run."""
        return self.run.actor

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        model = _get_model(cls)
        if model is None or model._meta.abstract:
            return
        definition = cls.workflow_definition = WorkflowDefinition(cls, model)
        cls.name = definition.name
        for event in definition.events.values():
            vars(event)["_definition"] = definition
        registry.register_definition(definition)
        if apps.models_ready:
            saves.install_tracking(definition)

    def save_status(self, value: Any) -> None:
        """Write the status of ``self.item``. Override it if the model has a method of its own for that."""
        connection = get_connection(get_database_alias())
        writer.write_status(self.workflow_definition, self.item, value, "save_status", self.actor, connection)

    @classmethod
    def start(cls, row: M, actor: Actor | None = None) -> Run:
        """Start the row's run in the caller's transaction, or return its live run."""
        return starting.start_run(_get_definition(cls), row, actor).run

    @classmethod
    async def astart(cls, row: M, actor: Actor | None = None) -> Run:
        return await sync_to_async(cls.start)(row, actor)

    @classmethod
    def start_many(cls, rows: Iterable[M], actor: Actor | None = None) -> int:
        """Start each row of a list or queryset that is neither live nor finished, and return how many it started."""
        return bulk.start_many(_get_definition(cls), rows, actor)

    @classmethod
    async def arun_for(cls, row: M) -> Run | None:
        return await sync_to_async(cls.run_for)(row)

    @classmethod
    def run_for(cls, row: M) -> Run | None:
        """Return the row's latest run of this workflow."""
        definition = _get_definition(cls)
        if getattr(row, "pk", True) is None:
            return None
        key = starting.get_row_key(definition, row, UsageError)
        run = get_latest_run(definition.subject, key)
        if run is None or run.workflow == definition.name:
            return run
        return (
            Run.objects.filter(object_id=key, subject=run.subject, workflow=definition.name)
            .order_by("generation")
            .last()
        )

    @classmethod
    def available_events(cls, row: M, user: Actor | None = None) -> list[Event]:
        """Return the events that would be accepted now; with ``user``, only those that the user may send."""
        run = cls.run_for(row)
        return cast(list[Event], events.get_available_events(cls.workflow_definition, run, run and run.item, user))


RESERVED_NAMES = frozenset(name for name in (*vars(Workflow), *Workflow.__annotations__) if not name.startswith("_"))


def _get_definition(workflow: type) -> WorkflowDefinition:
    if not isinstance(definition := getattr(workflow, "workflow_definition", None), WorkflowDefinition):
        hint = "Declare it as Workflow[YourModel], with the class and not its name, or use a subclass that has one."
        raise UsageError(f"{workflow.__name__} has no model.", hint)
    return definition


def _get_model(workflow: type) -> type[Model] | None:
    for base in workflow.__mro__:
        for generic in vars(base).get("__orig_bases__", ()):
            origin = get_origin(generic)
            for argument in get_args(generic) if isinstance(origin, type) and issubclass(origin, Workflow) else ():
                if isinstance(argument, type) and issubclass(argument, Model):
                    return argument
    return None


def claim(run: Run, user: Actor) -> None:
    """Make a candidate the assignee of the run's work item, or raise ``CannotAssign``."""
    assignments.claim_item(run, user)


def release(run: Run, user: Actor) -> None:
    """Return the assignee's work item to its candidates, or raise ``CannotAssign``."""
    assignments.release_item(run, user)


def assign(run: Run, user: Actor, actor: Actor | None = None, reason: str = "") -> None:
    """Make any active user who is not excluded the assignee of the run's work item, or raise ``CannotAssign``."""
    assignments.assign_item(run, user, actor, reason)


def cancel(run: Run, actor: Actor | None = None, reason: str = "") -> Run:
    """Cancel the run and its open legs, and undo the legs that succeeded."""
    return REPAIRS[RepairAction.CANCEL].apply(run, actor, reason)


def retry(run: Run, actor: Actor | None = None, reason: str = "", *, reread: bool = False) -> Run:
    """Resume a stuck run, with its stuck activities and undos. ``reread`` also discards its recorded reads."""
    return REPAIRS[RepairAction.RETRY].apply(run, actor, reason, reread=reread)


def restart(run: Run, actor: Actor | None = None, force: bool = False, reason: str = "") -> Run:
    """Cancel and undo the current visit, and then enter its state again."""
    return REPAIRS[RepairAction.RESTART].apply(run, actor, reason, force=force)


def abandon_attempt(record: Leg | Compensation, actor: Actor | None = None, reason: str = "") -> Run:
    """Discard the result of the activity's running attempt, and count it as an attempt with an unknown outcome."""
    action = RepairAction.ABANDON_UNDO if isinstance(record, Compensation) else RepairAction.ABANDON_ACTIVITY
    return REPAIRS[action].apply(record, actor, reason)
