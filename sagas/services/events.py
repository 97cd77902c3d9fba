"""Accepts events. Python, the admin and REST all send them through ``send_event``."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import Enum
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import ValidationError
from django.core.files import File
from django.core.files.uploadedfile import UploadedFile
from django.db.models import Model
from django.forms import BaseForm
from django.utils.translation import gettext as _
from django.utils.translation import gettext_noop

from sagas.actors import Actor, find_user, get_user_key, has_view_permission
from sagas.context import get_actor_key, release_postponed_runs
from sagas.definition.declarations import EventDefinition
from sagas.definition.forms import build_form, get_uploads
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import ordering, progress, status_conflicts, user_code, work_items
from sagas.engine.batch import RunBatch, begin_transaction
from sagas.engine.events import apply_event, is_awaiting_activities
from sagas.engine.job_handlers import Stage, handle_jobs
from sagas.engine.locked_run import LockedRun, get_run_state
from sagas.engine.locking import load_records
from sagas.engine.unit_of_work import reject_own_run
from sagas.enums import BodyStatus, HistoryKind, JobKind
from sagas.errors import EventForbidden, EventInvalid, EventNotAllowed, EventRefused, Unrecordable, UsageError
from sagas.models import IdempotencyKey, Run
from sagas.queries.runs import get_latest_run
from sagas.rows import writer
from sagas.serialization import codec
from sagas.serialization.failures import describe_exception
from sagas.serialization.references import get_object_id
from sagas.serialization.renames import get_all_names
from sagas.services import assignments
from sagas.services.starting import get_row_key
from sagas.services.uploads import delete_created_files_on_error
from sagas.store import reads
from sagas.store.transactions import is_transient_error

_NO_DATA = codec.encode({})
_EARLIER_WORK_FAILS = gettext_noop("its state's body or timer comes first, and fails (%(error)s)")
_PRECEDING_KINDS = (*ordering.DEADLINE_KINDS, JobKind.COLLECT_MESSAGES)


class SendResult(NamedTuple):
    run: Run
    held: bool = False
    repeated: bool = False


class RejectionReason(Enum):
    """Each value is the template of the exception's message."""

    OTHER_WORKFLOW = gettext_noop("its run belongs to the workflow %(workflow)s")
    RUN_ENDED = gettext_noop("its run has ended (%(outcome)s) in the state %(state)s")
    WRONG_STATE = gettext_noop("its state is %(state)s, and the event's source is %(sources)s")
    BODY_STUCK = gettext_noop("its run is stuck before the first pass of its state's body. Retry the run first")
    UNWINDING = gettext_noop("its run is still unwinding the previous state. Try again shortly")
    CONDITION_NOT_MET = gettext_noop("the condition %(condition)s is not met")


class EventRejection(NamedTuple):
    reason: RejectionReason
    condition: Callable[[Any], bool] | None = None

    def format_message(self, event: EventDefinition, run: Run) -> str:
        values = {"workflow": run.workflow, "outcome": run.outcome, "state": run.state}
        sources, condition = _(" or ").join(event.source_names), getattr(self.condition, "__name__", self.condition)
        return _(self.reason.value) % {**values, "sources": sources, "condition": condition}


class EventRequest(NamedTuple):
    """An event for one row. ``manual`` means that a user who sees the row sends it."""

    definition: WorkflowDefinition
    event: EventDefinition
    row_key: str
    actor: Actor | None = None
    data: object = None
    manual: bool = False
    # The run and the visit that the sender has seen.
    run_id: UUID | str | None = None
    visit: int | None = None
    # Called before the form is validated.
    prepare_form: Callable[[BaseForm], None] | None = None

    @property
    def has_uploads(self) -> bool:
        return isinstance(self.data, Mapping) and bool(get_uploads(self.data))

    def reject(self, reason: str, error_type: type[EventRefused] = EventNotAllowed) -> EventRefused:
        names = {"event": self.event.name, "model": self.definition.model.__name__, "key": self.row_key}
        message = _("%(event)s cannot be sent to %(model)s %(key)s: %(reason)s.")
        return error_type(message % {**names, "reason": reason})

    def reject_actor(self) -> EventRefused:
        return self.reject(_("%(user)s does not have permission") % {"user": self.actor}, EventForbidden)

    def resolve_actor(self) -> EventRequest:
        """Inside ``run_as()``, its user is the default."""
        if self.actor is not None or not (actor_key := get_actor_key()):
            return self
        if (actor := find_user(actor_key)) is None:
            raise self.reject(_("the user of run_as() has been deleted"), EventForbidden)
        return self._replace(actor=actor)


def get_state_rejection(
    definition: WorkflowDefinition, event: EventDefinition, run: Run, row: Model
) -> EventRejection | None:
    """Return why the run is not in a source state of the event, or ``None`` if it is."""
    if run.workflow != definition.name:
        return EventRejection(RejectionReason.OTHER_WORKFLOW)
    if run.outcome:
        return EventRejection(RejectionReason.RUN_ENDED)
    state = get_run_state(definition, run, row)
    if state is None or state.name not in event.source_names:
        return EventRejection(RejectionReason.WRONG_STATE)
    return None


def get_rejection(
    definition: WorkflowDefinition, event: EventDefinition, run: Run, row: Model
) -> EventRejection | None:
    """Return why the run's state or a condition rejects the event now, or ``None`` if neither does."""
    if rejection := get_state_rejection(definition, event, run, row):
        return rejection
    if run.body_status == BodyStatus.NOT_STARTED and definition.can_leave_state(event):
        if run.is_body_stuck:
            return EventRejection(RejectionReason.BODY_STUCK)
        if run.cancelling_count or run.cleanup_status == BodyStatus.PARKED:
            return EventRejection(RejectionReason.UNWINDING)
    unmet = next((condition for condition in event.conditions if not condition(row)), None)
    return None if unmet is None else EventRejection(RejectionReason.CONDITION_NOT_MET, unmet)


def is_permitted(definition: WorkflowDefinition, event: EventDefinition, row: Model, user: Actor) -> bool:
    """Without a ``row``, return whether ``user`` may be permitted on some row."""
    if definition.is_assigned_event(event) and row is None:
        return True
    if _is_decided_by_item(definition, event, row):
        return assignments.can_act(definition, get_latest_run(definition.subject, get_object_id(row)), row, user)
    if callable(event.permission):
        return bool(event.permission(row, user))
    options = definition.model._meta
    permission = event.permission or f"{options.app_label}.change_{options.model_name}"
    return user.has_perm(permission, row) or user.has_perm(permission)


def _is_decided_by_item(definition: WorkflowDefinition, event: EventDefinition, row: Model) -> bool:
    """Outside its source states too, so that nobody can have the event held before the work item opens."""
    if not definition.is_assigned_event(event):
        return False
    state = definition.get_state_by_value(getattr(row, definition.field.attname))
    if state is not None and state.name in event.source_names:
        return state.name in definition.assignments
    return event.hold


def get_available_events(
    definition: WorkflowDefinition,
    run: Run | None,
    row: Model | None,
    user: Actor | None = None,
    is_assignee: bool | None = None,
) -> list[EventDefinition]:
    """Return the events that would be accepted now; with ``user``, only those that the user may send manually.

    ``is_assignee`` tells whether the user may act on the run's work item, if the caller knows.
    """
    if run is None or row is None:
        return []
    events = [event for event in definition.events.values() if not get_rejection(definition, event, run, row)]
    if user is None:
        return events
    can_act = cache(lambda: assignments.can_act(definition, run, row, user) if is_assignee is None else is_assignee)
    return [
        event
        for event in events
        if event.manual
        and (can_act() if _is_decided_by_item(definition, event, row) else is_permitted(definition, event, row, user))
    ]


def send_event(
    definition: WorkflowDefinition,
    event_name: str,
    row: Model,
    actor: Actor | None = None,
    data: object = None,
    key: object = None,
    *,
    manual: bool = False,
    run_id: UUID | str | None = None,
    visit: int | None = None,
    prepare_form: Callable[[BaseForm], None] | None = None,
) -> SendResult:
    event, row_key = definition.events[event_name], get_row_key(definition, row, EventNotAllowed)
    request = EventRequest(definition, event, row_key, actor, data, manual, run_id, visit, prepare_form)
    return send_request(request.resolve_actor(), row, key)


def send_request(request: EventRequest, row: Model | None, key: object = None) -> SendResult:
    """``row`` is the caller's instance, which is given the values that the event writes."""
    definition, event, row_key = request.definition, request.event, request.row_key
    reject_own_run(definition.subject, row_key, f"send {event.name} to")
    conflict = locked_run = None
    # The cleanup ends before the commit, whose outcome may be unknown: a row must not refer to a deleted file.
    with begin_transaction() as batch, delete_created_files_on_error() if request.has_uploads else nullcontext():
        connection = batch.unit.connection
        stored_row, stored_run, has_ready_job = reads.lock_row_for_event(
            connection, definition.model, definition.subject, row_key, batch.unit.now
        )
        digests = [] if key in (None, "") else _get_key_digests(definition, row_key, event, key)
        is_repeated = bool(digests and reads.fetch_by_id(connection, IdempotencyKey, digests))
        run = check_request(request, stored_row, stored_run, row, is_repeated)
        if is_repeated:
            result = _build_repeated_result(definition, event, run)
        elif conflict := status_conflicts.find_conflict(definition, run, stored_row):
            status_conflicts.mark_stuck_if_conflicting(batch.add_run(run, definition, stored_row))
        else:
            locked_run = batch.add_run(run, definition, stored_row)
            result = SendResult(run, Delivery(batch, locked_run, request, has_ready_job).accept())
            if row is not None:
                batch.reload_row_at_end(locked_run)
            if digests:
                batch.unit.changes.add(IdempotencyKey, id=digests[0], run_id=run.id)
    if conflict is not None:  # raised only now, so that the run remains stuck
        raise request.reject(str(conflict).removesuffix("."))
    release_postponed_runs(run.id)
    if row is not None and locked_run is not None:
        copy_written_columns(row, locked_run)
    elif row is not None and stored_row is not None:
        writer.copy_columns(row, stored_row, [definition.field.attname])
    return result


def copy_written_columns(row: Model, locked_run: LockedRun) -> None:
    if locked_run.row is not None:
        names = [name for name in locked_run.pass_state.saved_values if name in vars(row)]
        writer.copy_columns(row, locked_run.row, [locked_run.definition.field.attname, *names])


def check_request(
    request: EventRequest, stored_row: Model | None, run: Run | None, row: Model | None, is_repeated: bool = False
) -> Run:
    """Raise unless the sender may send the event to the locked row's latest run, and return that run."""
    definition, event, actor = request.definition, request.event, request.actor
    if request.manual and not event.manual:
        raise request.reject(_("it is declared with manual=False"), EventForbidden)
    if (current_row := stored_row or row) is None:
        raise request.reject(_("the row has been deleted"))
    rejection = None
    if run is not None and not is_repeated and not _is_held(definition, event, run):
        rejection = get_state_rejection(definition, event, run, current_row)
    is_assigned = run is not None and definition.is_assigned_event(event)
    # The delivery checks these, once it has refreshed the work item.
    is_checked_later = is_assigned and not (is_repeated or rejection) and stored_row is not None
    if actor is not None and not is_checked_later:
        # A permission function may rely on the source state, but only those who see the row may learn the state.
        reports_state = (run is None or rejection) and (
            request.manual or has_view_permission(actor, definition.model, current_row)
        )
        reports_state = reports_state or bool(run and is_assigned and assignments.has_participated(run, actor))
        if not reports_state and not is_permitted(definition, event, current_row, actor):
            raise request.reject_actor()
    if run is None:
        reason = _("it has no run. Start one with %(workflow)s.start(row)")
        raise request.reject(reason % {"workflow": definition.workflow.__name__})
    if is_repeated:
        return run
    if stored_row is None:
        raise request.reject(_("the row has been deleted"))
    if request.run_id is not None and str(request.run_id) != str(run.id):
        reason = _("expected the run %(expected)s, but its latest run is %(latest)s. Reload the run")
        raise request.reject(reason % {"expected": request.run_id, "latest": run.id})
    if rejection:
        raise request.reject(rejection.format_message(event, run))
    return run


def find_send_by_key(
    definition: WorkflowDefinition, event: EventDefinition, row: Model, actor: Actor, key: str
) -> SendResult | None:
    """Return the result of ``send_event(key=key)`` if ``actor`` sent the event. Such a key does not store its user."""
    digests = _get_key_digests(definition, get_row_key(definition, row, EventNotAllowed), event, key)
    entries = {"history__name__in": get_event_names(definition, event), "history__actor_key": get_user_key(actor)}
    run = Run.objects.filter(idempotency_keys__in=digests, **entries).first()
    return None if run is None else _build_repeated_result(definition, event, run)


def _build_repeated_result(definition: WorkflowDefinition, event: EventDefinition, run: Run) -> SendResult:
    held_events = run.messages.filter(name__in=get_event_names(definition, event), value_digest="")
    return SendResult(run, bool(run.held_event_count) and held_events.exists(), repeated=True)


def _is_held(definition: WorkflowDefinition, event: EventDefinition, run: Run) -> bool:
    """Whether the event has ``hold=True`` and the run has yet to enter a source state."""
    if not event.hold or run.outcome or run.workflow != definition.name:
        return False
    visited = {state.name for name in run.visited_states if (state := definition.get_state(name))}
    return visited.isdisjoint(event.source_names)


def get_event_names(definition: WorkflowDefinition, event: EventDefinition) -> list[str]:
    """Return the event's name, and then its former names."""
    return [event.name, *(old for old, new in definition.renamed.items() if new == event.name)]


def get_key_scopes(definition: WorkflowDefinition, row_key: str, event: EventDefinition) -> list[list[str]]:
    """Return the subject, row and event to which an idempotency key applies, and then their former names."""
    names = get_event_names(definition, event)
    return [[subject, row_key, name] for subject in get_all_names(definition.subject) for name in names]


def _get_key_digests(definition: WorkflowDefinition, row_key: str, event: EventDefinition, key: object) -> list[str]:
    texts = [json.dumps([*scope, str(key).strip()]) for scope in get_key_scopes(definition, row_key, event)]
    return [sha256(text.encode()).hexdigest() for text in texts]


class Delivery(NamedTuple):
    batch: RunBatch
    locked_run: LockedRun
    request: EventRequest
    has_ready_job: bool

    @property
    def event(self) -> EventDefinition:
        return self.request.event

    @property
    def actor(self) -> Actor | None:
        return self.request.actor

    def accept(self) -> bool:
        """Apply the event or hold it. Return whether it was held."""
        locked_run = self.locked_run
        with locked_run.start_span("send", self.event.name):
            locked_run.adopt_current_span()
            is_held = self._apply_or_hold()
        if locked_run.may_be_overwritten:
            locked_run.get_current_row()
        if locked_run.row is None and not locked_run.run.outcome:
            user_code.require_row(locked_run, self.event.name)
        return is_held

    def _apply_or_hold(self) -> bool:
        locked_run, event = self.locked_run, self.event
        is_held = _is_held(locked_run.definition, event, locked_run.run)
        principal = self._check_allowed(is_held)
        if not is_held and self._must_await_activities():
            # Only a deadline precedes an event that is held.
            if self._run_earlier_work(can_leave=False):
                principal = self._check_allowed(False)
            is_held = self._must_await_activities()
        cleaned_data = self._clean_data(self.request.data, self.request.prepare_form)
        try:
            recorded_data = (
                codec.encode(cleaned_data if is_held else self._get_data_to_record(cleaned_data))
                if cleaned_data
                else _NO_DATA
            )
        except Unrecordable as error:
            message = _("The data of %(event)s cannot be recorded. %(reason)s")
            raise EventInvalid(message % {"event": event.name, "reason": error}) from None
        if is_held:
            held_events = [held for held in locked_run.get_held_events() if not held.is_published]
            if any(locked_run.definition.get_event(held.name) is event for held in held_events):
                raise self._reject(_("one is already held. Give repeats the same key, or send it later"))
            locked_run.hold_event(event.name, recorded_data, self.actor)
            with locked_run.act_on_behalf_of(principal):
                locked_run.add_history(
                    HistoryKind.HELD, event.name, self.actor, data=recorded_data if cleaned_data else ""
                )
            return True
        if self._run_earlier_work(locked_run.definition.can_leave_state(event)):
            principal = self._check_allowed(False)
        try:
            with locked_run.act_on_behalf_of(principal):
                apply_event(locked_run, event, cleaned_data, recorded_data, self.actor)
        except ValidationError as error:
            raise _build_invalid(
                event, error.message_dict if hasattr(error, "error_dict") else {"__all__": error.messages}
            ) from error
        return False

    def _must_await_activities(self) -> bool:
        locked_run = self.locked_run
        return (
            self.event.hold and locked_run.definition.can_leave_state(self.event) and is_awaiting_activities(locked_run)
        )

    def _check_allowed(self, is_held: bool) -> Actor | None:
        """Return the user in whose right the actor acts on the work item, if it decides."""
        run, row = self.locked_run.run, self.locked_run.get_current_row()
        if row is None:
            raise self._reject(_("the row has been deleted"))
        if self.request.visit not in (None, run.visit):
            reason = _("expected visit=%(expected)s, but its run is in visit=%(visit)s. Reload the run")
            raise self._reject(reason % {"expected": self.request.visit, "visit": run.visit})
        principal = self._check_assignment(row)
        if not is_held and (rejection := get_rejection(self.locked_run.definition, self.event, run, row)):
            raise self._reject(rejection.format_message(self.event, run))
        return principal

    def _check_assignment(self, row: Model) -> Actor | None:
        definition, actor = self.locked_run.definition, self.actor
        if actor is None or not definition.is_assigned_event(self.event):
            return None
        if not definition.is_assigned_event(self.event, self.locked_run.run.state):
            if _is_decided_by_item(definition, self.event, row) or not is_permitted(definition, self.event, row, actor):
                raise self.request.reject_actor()
            return None
        with self._reject_on_error(gettext_noop("its state's assignment comes first, and fails (%(error)s)")):
            item = work_items.refresh_item(self.locked_run)
        if item is None or (principal := assignments.find_principal(item.id, actor)) is None:
            raise self.request.reject(_("%(user)s may not act on its work item") % {"user": actor}, EventForbidden)
        return principal

    def _run_earlier_work(self, can_leave: bool) -> bool:
        """An event never overtakes a body, a deadline or a held event. Return whether any had to be executed first."""
        locked_run, run = self.locked_run, self.locked_run.run
        has_ready_job = self.has_ready_job and not run.is_body_stuck
        has_run = has_ready_job and self._run_ready_jobs(can_leave)
        must_start_body = can_leave or has_run  # a due timer waits for the body
        while (must_start_body and run.body_status == BodyStatus.NOT_STARTED) or locked_run.has_unchecked_events():
            progress_before, has_run = (run.visit, run.cleanup_status), True
            with self._reject_on_error():
                progress.advance_run(locked_run)
            if run.body_status == BodyStatus.NOT_STARTED and (run.visit, run.cleanup_status) == progress_before:
                raise self._reject(_(RejectionReason.UNWINDING.value))
            if has_ready_job and run.body_status != BodyStatus.NOT_STARTED:
                self._run_ready_jobs(can_leave=False)  # a timer cannot fire until the body has started
        locked_run.discard_replay()
        locked_run.pass_state.effective_at = None
        return has_run

    def _run_ready_jobs(self, can_leave: bool) -> bool:
        locked_run, run, unit = self.locked_run, self.locked_run.run, self.locked_run.unit
        unit.flush()
        jobs = reads.fetch_ready_jobs(unit.connection, run, unit.now)
        if rescheduling_jobs := [job for job in jobs if job.kind == JobKind.RESCHEDULE_TIMERS]:
            with self._reject_on_error():
                handle_jobs(locked_run, rescheduling_jobs, Stage.BEFORE_BODY)
            unit.flush()
            jobs = reads.fetch_ready_jobs(unit.connection, run, unit.now)
        # A body orders the events that stay in the state by their times, so few jobs must precede one.
        if not jobs or not (can_leave or any(job.kind in _PRECEDING_KINDS for job in jobs)):
            return False
        load_records(self.batch, jobs)
        was_unwinding = locked_run.is_unwinding
        while jobs:
            with self._reject_on_error():
                ordered = ordering.record_input(locked_run, jobs)
                ordering.advance_in_order(locked_run, [job for job in ordered.jobs if job.kind != JobKind.TIMER])
                state = run.state, run.outcome
                handle_jobs(locked_run, ordered.jobs, Stage.AFTER_BODY)
            if state != (run.state, run.outcome):
                raise self._reject(_("a timer that is due leaves the state %(state)s first") % {"state": state[0]})
            jobs = ordered.late_jobs
        if can_leave and run.body_status == BodyStatus.PARKED and locked_run.is_unwinding and not was_unwinding:
            raise self._reject(_("its body comes first, and must unwind before it continues. Try again shortly"))
        return True

    @contextmanager
    def _reject_on_error(self, reason: str = _EARLIER_WORK_FAILS) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_transient_error(error):
                raise
            raise self._reject(_(reason) % {"error": describe_exception(error).fingerprint}) from error

    def _clean_data(self, data: object, prepare_form: Callable[[BaseForm], None] | None) -> dict[str, object]:
        if data is not None and not isinstance(data, Mapping):
            raise EventInvalid(f"The data of {self.event.name} must be a mapping; got {type(data).__name__}.")
        assert self.locked_run.row is not None
        form = build_form(self.event, row=self.locked_run.row, actor=self.actor, data={} if data is None else data)
        if form is None:
            return {}
        if prepare_form is not None:
            prepare_form(form)
        validate_form(self.event, form)
        # The system check E307 cannot see a file field that the form's __init__ adds.
        names = [name for name, value in form.cleaned_data.items() if isinstance(value, UploadedFile)]
        if names and self.event.name not in self.locked_run.definition.handlers:
            problem = f"The event {self.event.name} has no handler, so the upload in {names[0]} would be lost."
            raise UsageError(problem, "Store it in a handler.", code="unstored_upload", subject=self.event.name)
        return dict(form.cleaned_data)

    def _get_data_to_record(self, data: dict[str, object]) -> dict[str, object]:
        """A body that waits for the event needs its exact data. The history needs only the text of a value."""
        if not self.locked_run.run.body_status or self.event.target is not None:
            return {name: value if _is_recordable(value) else str(value) for name, value in data.items()}
        if self.event.name in self.locked_run.definition.handlers:  # the handler stores an upload
            return {name: _replace_files(value) for name, value in data.items()}
        return data

    def _reject(self, reason: str) -> EventRefused:
        return self.request.reject(reason)


def validate_form(event: EventDefinition, form: BaseForm) -> None:
    if not form.is_valid():
        raise _build_invalid(event, {name: [str(text) for text in errors] for name, errors in form.errors.items()})


def _build_invalid(event: EventDefinition, errors: Mapping[str, list[str]]) -> EventInvalid:
    parts = [("" if name == "__all__" else f"{name}: ") + " ".join(texts) for name, texts in errors.items()]
    message = _("The data of %(event)s is not valid. %(errors)s") % {"event": event.name, "errors": " ".join(parts)}
    return EventInvalid(message, errors)


def _replace_files(value: object) -> object:
    if isinstance(value, list):
        return [_replace_files(element) for element in value]
    return str(value) if isinstance(value, File) else value


def _is_recordable(value: object) -> bool:
    try:
        codec.encode(value, limited=False)
    except Unrecordable:
        return False
    return True
