"""Starts runs and sends an event for many rows, one transaction per batch."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Any

from django.db import Error
from django.db.models import Model, QuerySet

from sagas import compat
from sagas.actors import Actor
from sagas.context import current_actor, release_postponed_runs
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import status_conflicts
from sagas.engine.batch import RunBatch, begin_transaction
from sagas.engine.isolation import RunIsolator
from sagas.engine.locked_run import LockedRun, load_journals, reload_rows
from sagas.engine.unit_of_work import BatchAborted, find_locked_run
from sagas.enums import BodyStatus
from sagas.errors import CannotStart, EventNotAllowed, EventRefused, WorkflowError
from sagas.queries.pagination import Keyset
from sagas.services import events, starting
from sagas.services.events import EventRequest
from sagas.store import reads
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

BATCH_SIZE = 1000

type Instances = dict[str, Sequence[Model]]  # the caller's, by row key
type Errors = dict[str, Exception]  # by row key


@dataclass
class BulkResult:
    """Both are by primary key."""

    accepted: list[Any] = field(default_factory=list)
    rejected: dict[Any, EventRefused] = field(default_factory=dict)


def start_many(definition: WorkflowDefinition, rows: Iterable[Model], actor: Actor | None) -> int:
    actor = actor or current_actor()
    return sum(starting.start_rows(definition, each, actor) for each in _iter_batches(definition, rows, CannotStart))


def send_many(
    definition: WorkflowDefinition, event: EventDefinition, rows: Iterable[Model], actor: Actor | None, data: object
) -> BulkResult:
    result, to_python = BulkResult(), definition.model._meta.pk.to_python
    actor = EventRequest(definition, event, "", actor).resolve_actor().actor
    for instances in _iter_batches(definition, rows, EventNotAllowed):
        requests = [EventRequest(definition, event, key, actor, data) for key in instances]
        errors = send_batch(requests, instances)
        for request in requests:
            key, error = to_python(request.row_key), errors.get(request.row_key)
            if error is None:
                result.accepted.append(key)
            elif isinstance(error, EventRefused):
                result.rejected[key] = error.with_traceback(None)  # its frames refer to the whole batch
            elif isinstance(error, WorkflowError):
                result.rejected[key] = request.reject(error.message.removesuffix("."))
            else:
                error.add_note(f"send_many() stopped after the batch that has {definition.model.__name__} {key}.")
                raise error
    return result


def _iter_batches(
    definition: WorkflowDefinition, rows: Iterable[Model], unsaved_error: type[Exception]
) -> Iterator[Instances]:
    """A queryset is read one page of keys at a time, so rows may stop matching it in between."""
    if isinstance(rows, Model) or not isinstance(rows, Iterable):
        raise TypeError(f"rows must be a list or a queryset; got {type(rows).__name__}. Use .all() on a manager.")
    if isinstance(rows, QuerySet) and not compat.is_evaluated(rows):
        if not issubclass(rows.model, definition.field.model):
            raise TypeError(f"{definition.name} tracks {definition.model.__name__} rows; got {rows.model.__name__}.")
        for keys in _iter_key_pages(rows):
            yield dict.fromkeys(map(str, keys), ())
        return
    seen_keys: set[str] = set()
    for batch in batched(rows, BATCH_SIZE, strict=False):
        instances: Instances = {}
        for row in batch:
            if (key := starting.get_row_key(definition, row, unsaved_error)) not in seen_keys:
                instances[key] = (*instances.get(key, ()), row)
        seen_keys.update(instances)
        yield instances


def _iter_key_pages(rows: QuerySet[Any]) -> Iterator[Iterable[object]]:
    if rows.query.is_sliced or rows.query.combinator or rows.query.distinct_fields:  # these cannot be paged by key
        yield from batched(dict.fromkeys(rows.values_list("pk", flat=True)), BATCH_SIZE, strict=False)
    else:
        for page in Keyset(rows.model, "pk").iter_pages(rows, BATCH_SIZE):
            yield [row["pk"] for row in page]


def send_batch(requests: Sequence[EventRequest], instances: Instances) -> Errors:
    """Send one event to different rows. Return the exception of each row that did not accept it."""
    errors: Errors = {}
    accepted: list[LockedRun] = []
    if len(requests) > 1 and not requests[0].has_uploads:
        try:
            accepted, errors = _send_together(requests, instances)
        except Error as error:
            if is_transient_error(error):
                raise
            logger.info("A batch of %s was rolled back, and is sent row by row: %r", requests[0].event.name, error)
    for locked_run in accepted:
        release_postponed_runs(locked_run.run.id)
        for instance in instances.get(locked_run.run.object_id, ()):
            events.copy_written_columns(instance, locked_run)
    handled_keys = errors.keys() | {each.run.object_id for each in accepted}
    for request in requests:
        if request.row_key not in handled_keys:
            try:
                events.send_request(request, next(iter(instances.get(request.row_key, ())), None))
            except Exception as error:
                if is_transient_error(error):
                    raise
                errors[request.row_key] = error
    return errors


def _send_together(requests: Sequence[EventRequest], instances: Instances) -> tuple[list[LockedRun], Errors]:
    """Leave out the rows that need a transaction of their own."""
    definition = requests[0].definition
    by_key = {each.row_key: each for each in requests if find_locked_run(definition.subject, each.row_key) is None}
    errors: Errors = {}
    with begin_transaction(savepoint_states=set()) as batch:
        unit = batch.unit
        rows, runs = reads.lock_rows_and_latest_runs(unit.connection, definition.model, definition.subject, by_key)
        busy_ids = reads.fetch_run_ids_with_ready_jobs(unit.connection, [run.id for run in runs.values()], unit.now)
        for key, request in by_key.items():
            row, run = rows.get(key), runs.get(key)
            if row is None or run is None or run.outcome:
                try:
                    events.check_request(request, row, run, next(iter(instances.get(key, ())), None))
                except EventRefused as error:
                    errors[key] = error
                continue
            has_earlier_work = run.id in busy_ids or run.held_event_count or run.body_status == BodyStatus.NOT_STARTED
            if not has_earlier_work and not status_conflicts.find_conflict(definition, run, row):
                batch.add_run(run, definition, row).pass_state.is_bulk = True
        load_journals(locked_runs := list(batch.runs.values()))
        isolator = RunIsolator(batch, is_bulk=True)
        for each in locked_runs:
            if isolator.is_unfinished(each):
                isolator.execute_phase(each, partial(_deliver, batch, each, by_key[each.run.object_id]), False)
        isolator.close()
        accepted = isolator.get_committed_runs()
        reload_rows([each for each in accepted if instances.get(each.run.object_id)])
    for each in locked_runs:
        if isinstance(failure := isolator.errors.get(each.run.id), Exception):
            errors[each.run.object_id] = failure
        elif failure is not None and not isinstance(failure, BatchAborted):
            raise failure
    return accepted, errors


def _deliver(batch: RunBatch, locked_run: LockedRun, request: EventRequest) -> bool:
    events.check_request(request, locked_run.get_current_row(), locked_run.run, None)
    events.Delivery(batch, locked_run, request, has_ready_job=False).accept()
    return False
