"""Publishes messages, and gives a job to each run that has messages to collect. It never locks a run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from hashlib import sha256
from itertools import batched
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.db.models import Field, Model
from django.utils.translation import gettext as _

from sagas import telemetry
from sagas.definition import registry
from sagas.definition.datetimes import add_duration
from sagas.definition.declarations import EventDefinition
from sagas.definition.forms import build_form
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import messages
from sagas.engine.batch import begin_transaction
from sagas.engine.unit_of_work import UnitOfWork
from sagas.enums import JobKind, MessageStatus
from sagas.errors import CannotRepair, EventInvalid, Unrecordable, UsageError
from sagas.models import Job, Message, Run, get_database_alias
from sagas.serialization import codec
from sagas.serialization.references import sanitize_text
from sagas.services.events import get_event_names, validate_form
from sagas.store.clock import get_now

DEFAULT_TTL = timedelta(days=7)
MAX_VALUE_LENGTH = 1000
REPUBLISHABLE_STATUSES = (MessageStatus.REJECTED, MessageStatus.EXPIRED)
_SWEEP_SIZE = 500
# A message is swept again after a quarter of its age, within these limits, so that old ones cost almost nothing.
_MIN_SWEEP_DELAY, _MAX_SWEEP_DELAY = timedelta(seconds=10), timedelta(hours=1)

type ScheduledIds = set[tuple[UUID, UUID]]  # of a message and a run


def publish_message(
    definition: WorkflowDefinition, event: EventDefinition, value: object, data: object, key: object, ttl: timedelta
) -> Message:
    if (field := definition.get_correlation_field(event)) is None:
        problem = f"The event {event.name} cannot be published: its correlation_field is {event.correlation_field!r}."
        raise UsageError(problem, "Set it to the name of a field, or call send().", code="no_correlation_field")
    if not isinstance(ttl, timedelta) or ttl <= timedelta(0):
        raise UsageError(f"ttl must be a positive timedelta; got {ttl!r}.", code="invalid_argument")
    text, recorded_data = _clean_value(event, field, value), _clean_data(event, data)
    key_text = "" if key is None else str(key).strip()
    key_digests = [
        sha256(codec.dump_json([definition.name, name, text, key_text]).encode()).hexdigest()
        for name in (get_event_names(definition, event) if key_text else ())
    ]
    values = {"workflow": definition.name, "name": event.name, "value": text, "data": recorded_data}
    if not key_digests:
        return _store_message(definition, ttl, values)
    first_messages = Message.objects.filter(key_digest__in=key_digests)
    if first := first_messages.first():
        return first
    try:
        return _store_message(definition, ttl, {**values, "key_digest": key_digests[0]})
    except IntegrityError:  # a concurrent publisher had the same key
        if first := first_messages.first():
            return first
        raise


def republish_message(message: Message) -> Message:
    """Publish a copy of a rejected or expired message, at most once."""
    definition = registry.definitions.get(message.workflow)
    if definition is None or messages.get_field(definition, message) is None:
        raise CannotRepair(
            _("%(workflow)s no longer has the event %(name)s with a correlation_field.")
            % {"workflow": message.workflow, "name": message.name}
        )
    originals = Message.objects.filter(pk=message.pk, status__in=REPUBLISHABLE_STATUSES, is_republished=False)
    if not message.data:
        raise CannotRepair(_("The message cannot be published again, because its values have been erased."))
    with transaction.atomic(get_database_alias()):
        if not originals.update(is_republished=True):
            raise CannotRepair(_("Only a rejected or expired message can be published again, and only once."))
        values = {name: getattr(message, name) for name in ("workflow", "name", "value", "data")}
        return _store_message(definition, DEFAULT_TTL, values)


def _clean_value(event: EventDefinition, field: Field[Any, Any], value: object) -> str:
    try:
        text = messages.format_value(field, value)
    except ValidationError as error:
        raise EventInvalid(f"The value of {event.name} is not a valid {field.name}. {error.messages[0]}") from None
    if not text or isinstance(value, Model | bytes) or len(text) > MAX_VALUE_LENGTH or sanitize_text(text) != text:
        raise EventInvalid(
            f"The value of {event.name} must be a {field.name} of 1 to {MAX_VALUE_LENGTH:,} valid characters; "
            f"got {value!r:.60}."
        )
    return text


def _clean_data(event: EventDefinition, data: object) -> str:
    if data is not None and not isinstance(data, Mapping):
        raise EventInvalid(f"The data of {event.name} must be a mapping; got {type(data).__name__}.")
    if (form := build_form(event, row=None, data=data or {})) is not None:
        validate_form(event, form)
    try:
        return codec.encode({} if form is None else dict(form.cleaned_data))
    except Unrecordable as error:
        raise EventInvalid(f"The data of {event.name} cannot be recorded. {error}") from None


def _store_message(definition: WorkflowDefinition, ttl: timedelta, values: Mapping[str, str]) -> Message:
    with begin_transaction() as batch:
        unit = batch.unit
        message = unit.changes.add(Message, created_at=unit.now, expires_at=add_duration(unit.now, ttl), **values)
        message.value_digest = messages.compute_value_digest(definition, message.value)
        message.sweep_at = _get_next_sweep_time(message, unit.now)
        _add_jobs(unit, ready_times := _get_ready_times([message], set()))
    if not ready_times:
        # The row may be saved by a transaction that commits before this one.
        schedule = partial(_schedule_for_values, definition, [message.value])
        transaction.on_commit(schedule, get_database_alias(), robust=True)
    return message


def observe_saved_row(definition: WorkflowDefinition, row: Model, update_fields: Collection[str] | None) -> None:
    """Messages are read after the commit, so either this sees a concurrent one or its publisher sees the row."""
    fields = definition.correlation_fields.values()
    values = {
        messages.format_value(field, vars(row).get(field.attname))
        for field in fields
        if update_fields is None or {field.name, field.attname} & {*update_fields}
    }
    if values := values - {""}:
        transaction.on_commit(partial(_schedule_for_values, definition, values), get_database_alias(), robust=True)


def _schedule_for_values(definition: WorkflowDefinition, values: Collection[str]) -> None:
    for page in batched(messages.fetch_pending_messages(definition, values), _SWEEP_SIZE, strict=False):
        _schedule_collection(page, set())


def sweep_messages() -> None:
    """Expire messages, and match those whose values were written without ``save()``."""
    due_messages = Message.objects.filter(sweep_at__lte=get_now()).order_by("sweep_at")
    while page := list(due_messages[:_SWEEP_SIZE]):
        _sweep_page(page, now := get_now(), set())
        ids_by_time = defaultdict(list)
        for message in page:
            ids_by_time[_get_next_sweep_time(message, now)].append(message.id)
        for sweep_at, ids in ids_by_time.items():
            due_messages.filter(pk__in=ids).update(sweep_at=sweep_at)


def sweep_all_messages(scheduled_ids: ScheduledIds) -> None:
    """For ``settle()``: ignore the delays of the sweep, and schedule each message once for each run."""
    if any(definition.correlation_fields for definition in registry.definitions.values()):
        pending = Message.objects.filter(status=MessageStatus.PENDING).exclude(value_digest="")
        for page in batched(pending, _SWEEP_SIZE, strict=False):
            _sweep_page(page, get_now(), scheduled_ids)


def _get_next_sweep_time(message: Message, now: datetime) -> datetime:
    """The delay is a power of two times the minimum, so that a page needs few UPDATEs."""
    limit = (now - message.created_at) / 4
    delay = _MIN_SWEEP_DELAY * 2 ** max(int(limit / _MIN_SWEEP_DELAY).bit_length() - 1, 0)
    sweep_at = add_duration(now, min(delay, _MAX_SWEEP_DELAY))
    return message.expires_at if message.expires_at and now < message.expires_at < sweep_at else sweep_at


def _sweep_page(page: Sequence[Message], now: datetime, scheduled_ids: ScheduledIds) -> None:
    """A run expires the messages that it holds."""
    if ids := [message.id for message in page if message.has_expired(now)]:
        Message.objects.filter(pk__in=ids, run=None, status=MessageStatus.PENDING).update(
            status=MessageStatus.EXPIRED, sweep_at=None, finished_at=now
        )
    _schedule_collection([each for each in page if each.run_id or not each.has_expired(now)], scheduled_ids)


def _schedule_collection(page: Sequence[Message], scheduled_ids: ScheduledIds) -> None:
    if ready_times := _get_ready_times(page, scheduled_ids):
        with begin_transaction() as batch:
            _add_jobs(batch.unit, ready_times)


def _get_ready_times(page: Sequence[Message], scheduled_ids: ScheduledIds) -> dict[Run, datetime]:
    """A run's job counts from the publication of its first message."""
    ready_times: dict[Run, datetime] = {}
    for message, run in _iter_recipients(page):
        if (message.id, run.id) not in scheduled_ids:
            scheduled_ids.add((message.id, run.id))
            ready_at = max(message.created_at, run.entered_at)
            ready_times[run] = min(ready_at, ready_times.get(run, ready_at))
    return ready_times


def _add_jobs(unit: UnitOfWork, ready_times: Mapping[Run, datetime]) -> None:
    for run, ready_at in ready_times.items():
        values = {"run_id": run.id, "workflow": run.workflow, "priority": run.priority, "ready_at": ready_at}
        values["trace_context"] = telemetry.get_trace_context()
        unit.changes.add(Job, kind=JobKind.COLLECT_MESSAGES, due_at=unit.now, **values)


def _iter_recipients(page: Sequence[Message]) -> Iterator[tuple[Message, Run]]:
    """Reject the messages that have several recipients."""
    holder_ids = {message.run_id for message in page if message.run_id}
    holders = Run.objects.in_bulk(holder_ids) if holder_ids else {}
    groups: dict[tuple[WorkflowDefinition, Field[Any, Any]], list[Message]] = defaultdict(list)
    for message in page:
        if message.run_id in holders:
            yield message, holders[message.run_id]
        elif (definition := registry.definitions.get(message.workflow)) and (
            field := messages.get_field(definition, message)
        ):
            groups[definition, field].append(message)
    for (definition, field), group in groups.items():
        values_by_key = messages.find_row_keys(definition, field, {message.value for message in group})
        runs_by_value = defaultdict(list)
        for run in messages.fetch_live_runs(definition, values_by_key):
            runs_by_value[values_by_key[run.object_id]].append(run)
        for message in group:
            if len(runs := runs_by_value[message.value]) == 1:
                yield message, runs[0]
            elif runs:
                message.status, message.reason = MessageStatus.REJECTED, messages.AMBIGUOUS_REASON
                message.sweep_at, message.finished_at = None, get_now()
                Message.objects.filter(pk=message.pk, run=None, status=MessageStatus.PENDING).update(
                    status=message.status, reason=message.reason, sweep_at=None, finished_at=message.finished_at
                )
