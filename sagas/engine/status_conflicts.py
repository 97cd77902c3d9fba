"""Stops a run whose status column was changed behind the engine, as by raw SQL."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from uuid import UUID

from django.db.models import Model

from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import failures
from sagas.engine.locked_run import LockedRun
from sagas.errors import StatusIsTracked
from sagas.models import Job, Run
from sagas.serialization.failures import describe_exception
from sagas.store import reads
from sagas.store.backends import Connection


def find_conflict(definition: WorkflowDefinition, run: Run, row: Model | None) -> StatusIsTracked | None:
    """Return an error if the status of ``row`` is not the value of the state that ``run`` is in."""
    if row is None or run.outcome or run.workflow != definition.name or not (state := definition.get_state(run.state)):
        return None
    field = definition.field
    status = vars(row)[field.attname]
    # A row keeps a renamed state's old value until the data migration reaches it.
    if status == state.value or definition.renamed.get(status) == state.name:
        return None
    return StatusIsTracked(
        f"{definition.model.__name__} {run.object_id} has {field.name}={status!r}, but its run is in the state "
        f"{state.name}, whose value is {state.value!r}. The column was changed outside the run.",
        f"Cancel the run, or restore {field.name}={state.value!r} and retry the run.",
        code="status_conflict",
        subject=state.name,
    )


def raise_if_conflicting(locked_run: LockedRun, row: Model | None) -> None:
    if error := find_conflict(locked_run.definition, locked_run.run, row):
        raise error


def mark_stuck_if_conflicting(locked_run: LockedRun) -> bool:
    if error := find_conflict(locked_run.definition, locked_run.run, locked_run.row):
        locked_run.discard_replay()
        failures.mark_run_stuck(locked_run, describe_exception(error))
    return error is not None


def find_conflicting_runs(connection: Connection, jobs: Collection[Job]) -> set[UUID]:
    """Return the ids of the runs whose claimed activity ``jobs`` must not start.

    The reads take no lock, so a concurrent transition can look like a conflict. The run's next pass confirms it.
    """
    runs_by_definition = defaultdict(list)
    run_ids: set[UUID] = set()
    # A row that cannot be loaded is reported by its own run's pass. Raising would abandon every claimed job.
    with suppress(Exception):
        for run in reads.fetch_by_id(connection, Run, {job.run_id for job in jobs if job.is_activity}):
            if run.definition is not None and not run.outcome:
                runs_by_definition[run.definition].append(run)
    for definition, runs in runs_by_definition.items():
        with suppress(Exception):
            rows = reads.fetch_rows(connection, definition.model, [run.object_id for run in runs])
            run_ids.update(run.id for run in runs if find_conflict(definition, run, rows.get(run.object_id)))
    return run_ids


def suspend_activity(locked_run: LockedRun, job: Job) -> None:
    """No worker claims the job. Its ``ready_at`` gives it to each later pass, for ``resume_activities()``."""
    job.due_at, job.ready_at = None, locked_run.unit.now


def resume_activities(locked_run: LockedRun, ready_jobs: Collection[Job]) -> None:
    for job in ready_jobs:
        if job.is_activity:
            job.due_at, job.ready_at = locked_run.unit.now, None
            locked_run.unit.changes.save(job)
