"""A run that a transaction has locked, with its row and the part of its journal that is needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import cast

from django.db.models import Model

from sagas import telemetry
from sagas.actors import Actor, find_user, get_user_key
from sagas.definition import registry
from sagas.definition.activities import ActivityDefinition
from sagas.definition.declarations import EventDefinition, State
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.garbage import count_discarded_bytes
from sagas.engine.unit_of_work import UnitOfWork
from sagas.enums import (
    ACTIVITY_CLASSES,
    ACTIVITY_JOB_KINDS,
    PASS_CLASSES,
    BodyStatus,
    HistoryKind,
    JobKind,
    LegStatus,
    MessageStatus,
)
from sagas.errors import CodeMismatch
from sagas.models import HistoryEntry, Job, Join, JournalRecord, Leg, Message, Run, Step
from sagas.replay.driver import Replay
from sagas.replay.journal import Journal
from sagas.rows.state import FieldValues
from sagas.serialization.calls import StoredCall
from sagas.serialization.references import import_object, sanitize_text
from sagas.store import code_versions, reads

# A run's further jobs in one pass are a fan-out, and get a bulk scheduling class.
BULK_JOB_THRESHOLD = 50
# How many times, and for how long, a job is deferred to a worker with newer code before its run sticks.
MAX_DEFERRAL_COUNT = 200
DEFERRAL_DELAY = timedelta(seconds=3)


def get_run_state(definition: WorkflowDefinition, run: Run, row: Model | None) -> State | None:
    """A state that was renamed and kept its value is found through the row's status."""
    state = definition.get_state(run.state)
    if state is None and row is not None and run.is_live:
        return definition.get_state_by_value(getattr(row, definition.field.attname))
    return state


@dataclass
class PassState:
    """What the engine knows about a run for the length of one transaction."""

    initial_status: str
    row_generation: int  # that of the row cache when the row was read
    # Whether the engine has written values since, which the database may have rounded, converted or computed.
    has_unread_values: bool = False
    # When the input that is being handled arrived. The jobs that it causes are ordered by this, not by the pass's time.
    effective_at: datetime | None = None
    # The parent of the spans and jobs that follow.
    trace_context: str = field(default_factory=telemetry.get_trace_context)
    job_count: int = 0
    crash_count: int = 0
    saved_values: FieldValues = field(default_factory=dict)
    # What a handler assigned, or the body in its last segment. It is written by the UPDATE that changes the status.
    final_assignments: FieldValues = field(default_factory=dict)
    # The fields that were assigned by the handler or timer that is about to end the visit.
    ending_fields: list[str] = field(default_factory=list)
    pending_children: list[Leg] = field(default_factory=list)
    held_events: list[Message] | None = None
    users: dict[str, Actor | None] = field(default_factory=dict)
    held_events_checked_visit: int = 0
    on_behalf_of: Actor | None = None
    has_undos_to_start: bool = False
    has_advance_job: bool = False
    has_started_cleanup: bool = False
    is_bulk: bool = False


class LockedRun:
    def __init__(self, unit: UnitOfWork, run: Run, definition: WorkflowDefinition, row: Model | None) -> None:
        self.run = run
        self.definition = definition
        self.journal = Journal(run, unit.changes, unit.now)
        self.replay: Replay | None = None
        self.groups_to_fill: dict[Join, None] = {}
        self.enter_transaction(unit, row)

    def enter_transaction(self, unit: UnitOfWork, row: Model | None) -> None:
        """A worker that caches a run brings it into one transaction after another."""
        run = self.run
        self.unit, self.row = unit, row
        self.journal.changes, self.journal.now = unit.changes, unit.now
        self.pass_state = PassState(run.status, unit.rows.generation)
        unit.reserved_rows[run.subject, run.object_id] = run
        is_renamed = run.workflow == self.definition.name and run.state not in self.definition.states
        if is_renamed and (state := get_run_state(self.definition, run, row)):
            run.state, run.visited_states = state.name, [*run.visited_states, state.name]

    @property
    def is_compensating(self) -> bool:
        return bool(self.run.cancelling_count or self.run.pending_undo_count)

    @property
    def is_unwinding(self) -> bool:
        return self.is_compensating or bool(self.run.cleanup_status)

    def get_state(self) -> State:
        name = self.run.state
        if name not in self.definition.states:
            problem = f"The run is in the state {name}, which {self.definition.name} no longer has."
            hint = f'Restore the state, or declare its new name: renamed = {{"{name}": "new_name"}}.'
            raise CodeMismatch(problem, hint, code="state_missing", subject=name)
        return self.definition.states[name]

    def get_user(self, key: str) -> Actor | None:
        if key not in self.pass_state.users:
            self.pass_state.users[key] = find_user(key)
        return self.pass_state.users[key]

    @property
    def may_be_overwritten(self) -> bool:
        """Whether the project's code may have changed or deleted the row since it was read."""
        return self.pass_state.row_generation != self.unit.rows.generation

    def get_current_row(self) -> Model | None:
        if self.pass_state.has_unread_values or self.may_be_overwritten:
            reload_rows([self])
        return self.row

    def can_defer(self, deferral_count: int) -> bool:
        """Return whether a code mismatch should be left for a worker with newer code."""
        return deferral_count < MAX_DEFERRAL_COUNT and self.has_newer_code()

    def has_newer_code(self) -> bool:
        return code_versions.has_newer_code(self.run, self.definition.code_version, self.unit.now)

    def start_span(self, kind: str, name: str) -> AbstractContextManager[None]:
        run = self.run
        return telemetry.start_span(kind, name, self.pass_state.trace_context, run.id, run.workflow)

    def adopt_current_span(self) -> None:
        self.pass_state.trace_context = telemetry.get_trace_context()

    def wake_body(self) -> None:
        if self.run.body_status == BodyStatus.PARKED:
            self.run.body_status = BodyStatus.RUNNABLE
        elif self.run.cleanup_status == BodyStatus.PARKED:
            self.run.cleanup_status = BodyStatus.RUNNABLE

    def discard_replay(self) -> None:
        if self.replay is not None:
            replay, self.replay = self.replay, None
            replay.close()
            count_discarded_bytes(self.journal.byte_count)

    def next_sequence_number(self) -> int:
        self.run.version += 1
        return self.run.version

    def update_counts(
        self, *, activities: int = 0, cancelling: int = 0, pending_undos: int = 0, stuck: int = 0
    ) -> None:
        run = self.run
        run.activity_count += activities
        run.cancelling_count += cancelling
        run.pending_undo_count += pending_undos
        run.stuck_count += stuck
        self.pass_state.has_undos_to_start |= bool(cancelling < 0 or pending_undos)
        if min(cancelling, pending_undos) < 0 and not self.is_compensating:
            self.wake_body()

    def count_new_job(self) -> bool:
        """Return whether the job belongs in a bulk scheduling class."""
        self.pass_state.job_count += 1
        return self.pass_state.job_count > BULK_JOB_THRESHOLD

    def add_job(self, kind: JobKind, due_at: datetime | None = None, **values: object) -> Job:
        """The job is for this run, unless ``run_id`` and ``workflow`` name another."""
        run, is_activity = self.run, kind in ACTIVITY_JOB_KINDS
        scheduling_class = (ACTIVITY_CLASSES if is_activity else PASS_CLASSES)[self.count_new_job()]
        other = registry.definitions.get(str(values["workflow"])) if "workflow" in values else None
        defaults = {
            "run_id": run.id,
            "workflow": run.workflow,
            "visit": run.visit,
            "scheduling_class": scheduling_class,
            "priority": (other and other.priority) or run.priority,
            "trace_context": self.pass_state.trace_context,
        }
        ready_at = None if is_activity else due_at or self.pass_state.effective_at or self.unit.now
        due_at = due_at or self.unit.now
        return self.unit.changes.add(Job, kind=kind, due_at=due_at, ready_at=ready_at, **defaults | values)

    def start_activity(self, leg: Leg) -> None:
        leg.status = LegStatus.RUNNING
        self.update_counts(activities=1)
        self.add_activity_job(JobKind.ACTIVITY, leg.call, id=leg.id, name=leg.label, actor_key=leg.actor_key)

    def add_activity_job(self, kind: JobKind, call: StoredCall, **values: object) -> Job:
        activity = _import_activity(call.function).apply_stored_options(call.options)
        job = self.add_job(kind, None, queue=activity.queue, **call._asdict(), **values)
        if activity.priority is not None:
            job.priority = activity.priority
        if (limit := activity.limit) is not None:
            # Without a key, the attempt computes it again, and reports the error for this activity alone.
            with suppress(Exception):
                args, kwargs = self.unit.rows.decode(call.arguments) if limit.partition else ((), {})
                job.budget_key = limit.compute_key(args, kwargs)
            self.unit.monitor.raise_if_failed()
        return job

    def add_history(
        self, kind: HistoryKind, name: str = "", actor: Actor | None = None, reason: object = "", **values: object
    ) -> None:
        if actor is not None and (key := get_user_key(actor)):
            values.update(actor_key=key, actor_name=sanitize_text(actor.get_username(), 255))
            if (principal := self.pass_state.on_behalf_of) is not None and principal.pk != actor.pk:
                values["on_behalf_of_key"] = get_user_key(principal)
                values["on_behalf_of_name"] = sanitize_text(principal.get_username(), 255)
        values = {"source": self.run.state, "reason": sanitize_text(reason) if reason else "", **values}
        self.unit.changes.add(HistoryEntry, run_id=self.run.id, at=self.unit.now, kind=kind, name=name, **values)

    @contextmanager
    def act_on_behalf_of(self, principal: Actor | None) -> Iterator[None]:
        """Make the history entries that have an actor name ``principal`` too."""
        previous, self.pass_state.on_behalf_of = self.pass_state.on_behalf_of, principal
        try:
            yield
        finally:
            self.pass_state.on_behalf_of = previous

    def get_held_events(self) -> list[Message]:
        if self.pass_state.held_events is None:
            has_any = self.run.held_event_count
            self.pass_state.held_events = reads.fetch_held_events(self.unit.connection, self.run) if has_any else []
        return self.pass_state.held_events

    def get_deliverable_events(self) -> list[tuple[Message, EventDefinition]]:
        pairs = [(held, self.definition.get_event(held.name)) for held in self.get_held_events()]
        return [(held, event) for held, event in pairs if event and self.run.state in event.source_names]

    def are_conditions_met(self, event: EventDefinition) -> bool:
        return all(condition(self.get_current_row()) for condition in event.conditions)

    def has_leaving_event(self) -> bool:
        """Return whether a held event may end this visit as soon as the activities that have started are over."""
        if not self.run.held_event_count or self.run.cleanup_status:
            return False
        return any(
            self.definition.can_leave_state(event) and self.are_conditions_met(event)
            for _, event in self.get_deliverable_events()
        )

    def has_unchecked_events(self) -> bool:
        """Return whether a held event can be applied in this visit, and this transaction has not tried yet."""
        run = self.run
        if not run.held_event_count or run.outcome or run.is_body_stuck or run.body_status == BodyStatus.NOT_STARTED:
            return False
        return self.pass_state.held_events_checked_visit != run.visit and bool(self.get_deliverable_events())

    def hold_event(self, name: str, data: str, actor: Actor | None) -> None:
        values = {"name": name, "data": data, "actor_key": get_user_key(actor), "created_at": self.unit.now}
        self.get_held_events().append(self.unit.changes.add(Message, run_id=self.run.id, **values))
        self.run.held_event_count += 1

    def remove_held_event(self, held: Message, status: MessageStatus, reason: str = "") -> None:
        self.get_held_events().remove(held)
        self.run.held_event_count -= 1
        self.set_message_status(held, status, reason)

    def set_message_status(self, held: Message, status: MessageStatus, reason: str) -> None:
        """Only a published message is kept. If ``status`` is pending, another run may collect it."""
        if not held.is_published:
            self.unit.changes.remove(Message, held.id)
            return
        held.status, held.reason = status.value, sanitize_text(reason)
        if status != MessageStatus.DELIVERED:
            held.run_id = None  # so that it outlives the run
        is_pending = status == MessageStatus.PENDING
        held.sweep_at, held.finished_at = (self.unit.now, None) if is_pending else (None, self.unit.now)
        self.unit.changes.save(held)


def get_child_definition(leg: Leg) -> WorkflowDefinition:
    if leg.child_workflow not in registry.definitions:
        problem = f'The leg "{leg.label}" needs the workflow {leg.child_workflow}, which no longer exists.'
        raise CodeMismatch(problem, code="workflow_missing", subject=leg.child_workflow)
    return registry.definitions[leg.child_workflow]


@cache
def _import_activity(function: str) -> ActivityDefinition:
    return cast(ActivityDefinition, import_object(function))


def reload_rows(locked_runs: Collection[LockedRun]) -> None:
    """Read again, in one query per model, the rows that may have been overwritten."""
    stale_by_model = defaultdict(list)
    for each in locked_runs:
        if each.row is not None and (each.pass_state.has_unread_values or each.may_be_overwritten):
            stale_by_model[each.definition.model].append(each)
    for model, stale in stale_by_model.items():
        rows = reads.fetch_rows(stale[0].unit.connection, model, [each.run.object_id for each in stale])
        for each in stale:
            each.row, each.pass_state.row_generation = rows.get(each.run.object_id), each.unit.rows.generation
            each.pass_state.has_unread_values = False


def load_journals(locked_runs: Collection[LockedRun]) -> None:
    """Load all the records of these runs' visits, and their open undos."""
    if unloaded := [each for each in locked_runs if not each.journal.is_fully_loaded]:
        attach_journals(unloaded, reads.fetch_journals(unloaded[0].unit.connection, [each.run for each in unloaded]))


def attach_journals(locked_runs: Collection[LockedRun], records: Iterable[JournalRecord]) -> None:
    by_id = {each.run.id: each for each in locked_runs}
    for record in records:
        if (owner := by_id.get(record.run_id)) is not None:
            owner.journal.load(record)
            if isinstance(record, (Step, Leg)):
                owner.unit.rows.expect_value(record.value)
    for each in locked_runs:
        each.journal.is_fully_loaded = True
