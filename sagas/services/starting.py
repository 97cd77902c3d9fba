"""Starts runs, in the caller's transaction."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from django.db.models import Model

from sagas.actors import Actor
from sagas.context import current_actor
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.batch import begin_transaction
from sagas.engine.lifecycle import create_run
from sagas.engine.locked_run import reload_rows
from sagas.engine.unit_of_work import find_locked_run
from sagas.errors import CannotStart
from sagas.models import Run, get_database_alias
from sagas.rows import writer
from sagas.serialization.references import get_object_id
from sagas.services.request_scopes import RequestScope
from sagas.store import reads
from sagas.store.backends import get_backend, get_connection
from sagas.store.changes import ConditionFailed
from sagas.store.savepoints import RunSavepoint
from sagas.store.selects import Lock


class StartResult(NamedTuple):
    run: Run
    is_created: bool


def get_row_key(definition: WorkflowDefinition, row: object, unsaved_error: type[Exception]) -> str:
    if not isinstance(row, Model) or not definition.tracks_row(row):
        raise TypeError(f"{definition.name} tracks {definition.model.__name__} rows; got {type(row).__name__}.")
    if row.pk is None:
        raise unsaved_error(f"This {type(row).__name__} has not been saved. Save it first.")
    return get_object_id(row)


def start_run(
    definition: WorkflowDefinition, row: Model, actor: Actor | None = None, *, scope: RequestScope | None = None
) -> StartResult:
    """With ``scope``, a new run's first pass is postponed until that request's view returns."""
    key = get_row_key(definition, row, CannotStart)
    if (run := find_locked_run(definition.subject, key)) is not None:
        return StartResult(run, False)
    actor = actor or current_actor()
    if _can_start_unread(definition, row):
        with suppress(ConditionFailed):
            return _start_run(definition, key, row, actor, scope, is_unread=True)
    return _start_run(definition, key, row, actor, scope, is_unread=False)


def _can_start_unread(definition: WorkflowDefinition, row: Model) -> bool:
    """Return whether a first run depends on nothing in ``row`` but its status, and writes nothing to it."""
    if definition.has_row_timers or definition.correlation_fields:
        return False
    state = definition.get_state_by_value(vars(row).get(definition.field.attname))
    return (
        state is not None and not state.outcome and get_backend(get_connection(get_database_alias())).joins_statements
    )


def _start_run(
    definition: WorkflowDefinition,
    key: str,
    row: Model,
    actor: Actor | None,
    scope: RequestScope | None,
    is_unread: bool,
) -> StartResult:
    """``is_unread`` saves a round trip, by assuming that ``row`` has its stored status and has never had a run."""
    model, subject, attname = definition.model, definition.subject, definition.field.attname
    with begin_transaction() as batch:
        unit = batch.unit
        if scope is not None:
            batch.before_flush = partial(scope.postpone_jobs, unit)
        if is_unread:
            rows, run = {key: row}, None
            condition = reads.build_unstarted_condition(
                unit.connection, model, subject, key, attname, vars(row)[attname]
            )
        else:
            rows, runs = reads.lock_rows_and_latest_runs(unit.connection, model, subject, [key], Lock.NONE)
            run, condition = runs.get(key), None
        if run is None or not run.is_live:
            locked_run = batch.add(create_run(unit, definition, key, rows.get(key), run, actor))
            batch.reload_row_at_end(locked_run, condition)
            run = locked_run.run
    if (stored_row := batch.runs[run.id].row if batch.runs else rows.get(key)) is not None:
        writer.copy_columns(row, stored_row, [attname])
    return StartResult(run, bool(batch.runs))


def _raise_error(error: Exception) -> None:
    raise error


def start_rows(
    definition: WorkflowDefinition, instances: Mapping[str, Sequence[Model]], actor: Actor | None = None
) -> int:
    """Start the rows that have these keys, unless they are live, finished or deleted. Return how many it started."""
    keys = [key for key in instances if find_locked_run(definition.subject, key) is None]
    with begin_transaction() as batch:
        unit, attname = batch.unit, definition.field.attname
        rows, runs = reads.lock_rows_and_latest_runs(
            unit.connection, definition.model, definition.subject, keys, Lock.NONE
        )
        updates = RunSavepoint(unit.monitor, buffers_updates=True)
        for key, row in rows.items():
            state = definition.get_starting_state(vars(row)[attname])
            if not (key in runs and runs[key].is_live) and not (state and state.outcome):
                batch.add(create_run(unit, definition, key, row, runs.get(key), actor)).pass_state.is_bulk = True
                updates.advance(_raise_error)
        updates.release()
        reload_rows([each for each in batch.runs.values() if instances.get(each.run.object_id)])
    rows |= {each.run.object_id: each.row for each in batch.runs.values() if each.row is not None}
    for key, row in rows.items():
        for instance in instances.get(key, ()):
            writer.copy_columns(instance, row, [attname])
    return len(batch.runs)
