"""Moves published messages to the run whose row has their value. From then on they are held events."""

from collections.abc import Collection, Mapping
from datetime import datetime
from hashlib import sha256
from operator import itemgetter
from typing import Any

from django.db.models import Field

from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.locked_run import LockedRun
from sagas.enums import JobKind, MessageStatus
from sagas.models import Message, Run, get_database_alias
from sagas.serialization.codec import dump_json
from sagas.store import reads
from sagas.store.backends import Connection, get_connection
from sagas.store.selects import Lock, get_table

AMBIGUOUS_REASON = "Several rows with a live run have this value."


def format_value(field: Field[Any, Any], value: object) -> str:
    """Return the text by which a value is matched, which is empty for a blank one."""
    if value is None or hasattr(value, "resolve_expression") or not str(value).strip():
        return ""
    return str(field.to_python(value.strip() if isinstance(value, str) else value))


def compute_value_digest(definition: WorkflowDefinition, value: str) -> str:
    return sha256(dump_json([definition.name, value]).encode()).hexdigest()


def fetch_pending_messages(definition: WorkflowDefinition, values: Collection[str]) -> list[Message]:
    return _read_messages(definition, values, "AND status = %s", Lock.NONE)


def _lock_unheld_messages(definition: WorkflowDefinition, values: Collection[str]) -> list[Message]:
    return _read_messages(definition, values, "AND status = %s AND run_id IS NULL", Lock.WAIT)


def _read_messages(definition: WorkflowDefinition, values: Collection[str], suffix: str, lock: Lock) -> list[Message]:
    """Return the oldest first. The parameter of ``suffix`` is the pending status."""
    connection, digests = _get_connection(), [compute_value_digest(definition, value) for value in values]
    select = get_table(connection, Message).select_where_in(
        connection, "value_digest", digests, suffix, [MessageStatus.PENDING.value], lock
    )
    return sorted(select.read(connection), key=lambda message: (message.created_at, message.id))


def get_field(definition: WorkflowDefinition, message: Message) -> Field[Any, Any] | None:
    event = definition.get_event(message.name)
    return definition.get_correlation_field(event) if event else None


def find_row_keys(definition: WorkflowDefinition, field: Field[Any, Any], values: Collection[str]) -> dict[str, str]:
    """Return the values of the rows that have one of ``values``, by key. The collation may have matched others."""
    connection = _get_connection()
    rows = get_table(connection, definition.model)
    indexes = rows.pk_index, rows.attnames.index(field.attname)
    raw_rows = rows.select_where_in(connection, field.attname, values).read_raw(connection)
    pairs = [itemgetter(*indexes)(rows.convert(connection, raw)) for raw in raw_rows]
    return {str(key): text for key, value in pairs if (text := format_value(field, value)) in values}


def fetch_live_runs(definition: WorkflowDefinition, row_keys: Collection[str]) -> list[Run]:
    runs = reads.fetch_latest_runs(_get_connection(), definition.subject, row_keys).values()
    return [run for run in runs if run.workflow == definition.name and not run.outcome]


def _get_connection() -> Connection:
    return get_connection(get_database_alias())


def observe_values(locked_run: LockedRun, values: Mapping[str, object]) -> None:
    """The run has started with these values of its row, or has written them."""
    fields = locked_run.definition.correlation_fields.values()
    if fields and any(format_value(field, values.get(field.attname)) for field in fields):
        collect_messages(locked_run, locked_run.pass_state.effective_at)
        # A concurrent publisher sees this transaction only after its commit, and vice versa. The job follows this one.
        locked_run.add_job(JobKind.COLLECT_MESSAGES)


def collect_messages(locked_run: LockedRun, published_by: datetime | None) -> None:
    """Hold the pending messages for the row's values. Later ones get a job, since a deadline may precede them."""
    definition, unit, run = locked_run.definition, locked_run.unit, locked_run.run
    for message in [held for held in locked_run.get_held_events() if held.has_expired(unit.now)]:
        locked_run.remove_held_event(message, MessageStatus.EXPIRED)
    if run.outcome or (row := locked_run.get_current_row()) is None:
        return
    values = {
        field: format_value(field, getattr(row, field.attname)) for field in definition.correlation_fields.values()
    }
    held_events, later_times = locked_run.get_held_events(), []
    for message in _lock_unheld_messages(definition, set(values.values()) - {""}):
        field = get_field(definition, message)
        if field is None or values[field] != message.value or unit.changes.get_pending(Message, message.id):
            continue
        if published_by is not None and message.created_at > published_by:
            later_times.append(message.created_at)
            continue
        message.run_id, message.sweep_at = run.id, message.expires_at
        unit.changes.save(message)
        held_events.append(message)
        run.held_event_count += 1
    held_events.sort(key=lambda held: (held.created_at, held.id))
    locked_run.pass_state.held_events_checked_visit = 0
    if later_times:
        locked_run.add_job(JobKind.COLLECT_MESSAGES).ready_at = later_times[0]


def verify_recipient(locked_run: LockedRun, message: Message, event: EventDefinition) -> bool:
    """Return whether ``message`` is still for this run. If it is not, the run no longer holds it."""
    definition, row = locked_run.definition, locked_run.get_current_row()
    field = definition.get_correlation_field(event)
    if message.has_expired(locked_run.unit.now):
        locked_run.remove_held_event(message, MessageStatus.EXPIRED)
    elif field is None or row is None or format_value(field, getattr(row, field.attname)) != message.value:
        locked_run.remove_held_event(message, MessageStatus.PENDING)
    elif fetch_live_runs(definition, find_row_keys(definition, field, [message.value]).keys() - {str(row.pk)}):
        locked_run.remove_held_event(message, MessageStatus.REJECTED, AMBIGUOUS_REASON)
    else:
        return True
    return False
