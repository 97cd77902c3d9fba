"""What a project's own saves and deletes may do to a tracked row."""

from collections.abc import Collection, Sequence
from functools import partial
from uuid import UUID

from django.db.models import Model, ProtectedError, Q

from sagas.context import activity_info
from sagas.definition.workflows import get_subject
from sagas.engine.batch import begin_transaction
from sagas.engine.unit_of_work import find_locked_run, open_units
from sagas.enums import OPEN_UNDO_STATUSES, Disposition, JobKind
from sagas.errors import StatusIsTracked
from sagas.models import Compensation, Job, Leg, Run, get_database_alias
from sagas.queries.runs import get_latest_runs, get_run_state
from sagas.rows.state import get_row_state
from sagas.serialization.references import get_object_id
from sagas.services import request_scopes
from sagas.store import reads
from sagas.store.backends import get_connection
from sagas.store.selects import Lock, split_params
from sagas.tracking.fields import StatusField, get_tracked_fields


def get_live_runs(field: StatusField, object_ids: Collection[str]) -> dict[str, Run]:
    subject = get_subject(field)
    locked_runs = {key: run for key in object_ids if (run := find_locked_run(subject, key))}
    runs = get_latest_runs(subject, [key for key in object_ids if key not in locked_runs]) | locked_runs
    return {key: run for key, run in runs.items() if run.is_live}


def get_live_run(row: Model, field: StatusField) -> Run | None:
    object_id = get_object_id(row)
    return get_live_runs(field, [object_id]).get(object_id)


def is_saved_by_run(row: Model, field: StatusField) -> bool:
    """Return whether the engine is saving ``row`` in a transaction that has locked the run of ``field``."""
    is_engine_save = get_row_state(row).writing_attname is not None
    return is_engine_save and find_locked_run(get_subject(field), get_object_id(row)) is not None


def find_protected_status(row: Model, field: StatusField, lock: Lock = Lock.WAIT) -> tuple[object, Run] | None:
    """Return the stored status of ``row`` and its run, if that is live.

    In the transaction of a save, ``lock`` prevents a run from starting between this check and the write.
    """
    # A new instance of a child model may have only the key of its parent.
    pk = vars(row).get(field.model._meta.pk.attname) if row.pk is None else row.pk
    if pk is None or hasattr(pk, "resolve_expression"):
        return None
    for stored in reads.fetch_rows(get_connection(get_database_alias()), field.model, [pk], lock).values():
        if run := get_live_run(stored, field):
            return vars(stored)[field.attname], run
    return None


def check_assigned_status(row: Model, field: StatusField, value: object, lock: Lock = Lock.WAIT) -> None:
    if protected := find_protected_status(row, field, lock):
        check_status_change(field, protected[0], value, protected[1])


def check_status_change(field: StatusField, stored_value: object, value: object, run: Run) -> None:
    """The only change allowed restores the value of the run's state, after raw SQL has overwritten it."""
    state = run.definition and run.definition.get_state(run.state)
    if value == stored_value or (state and value == state.value):
        return
    raise StatusIsTracked(
        f"Cannot set {field.name}={value!r} on {field.model.__name__} {run.object_id}: it has a live run of "
        f"{run.workflow}.",
        "Send an event, or cancel the run.",
        subject=get_subject(field),
    )


def request_timer_rescheduling(row: Model, field: StatusField) -> None:
    """Have a worker recompute the timers that read their due times from ``row``."""
    run = get_live_run(row, field)
    if run is None or (definition := run.definition) is None or (state := get_run_state(definition, run, row)) is None:
        return
    if any(callable(timer.when) for timer in definition.timers.get(state.name, {}).values()):
        scope = request_scopes.get_open_scope()
        with begin_transaction() as batch:
            if scope is not None and run.id in scope.run_ids:
                batch.before_flush = partial(scope.postpone_jobs, batch.unit)
            due = {"due_at": batch.unit.now, "ready_at": batch.unit.now}
            batch.unit.changes.add(Job, run_id=run.id, workflow=run.workflow, kind=JobKind.RESCHEDULE_TIMERS, **due)


def check_delete(rows: Sequence[Model], may_flush: bool = True) -> None:
    """Raise while Django collects ``rows``, as PROTECT does: the admin can explain it, and no transaction breaks."""
    for field in get_tracked_fields(type(rows[0])):
        subject = get_subject(field)
        # A run may delete its own row. The engine then verifies that it reaches a terminal state.
        object_ids = [key for key in map(get_object_id, rows) if find_locked_run(subject, key) is None]
        latest_runs = get_latest_runs(subject, object_ids).values()
        protecting_runs = [run for run in latest_runs if run.is_live] or _get_undoable_runs(latest_runs)
        if not protecting_runs:
            continue
        # A batch may have finished the run or discarded the undo without flushing yet.
        if may_flush and sum(unit.flush_batch() for unit in open_units.stack):
            check_delete(rows, may_flush=False)
            return
        run = protecting_runs[0]
        raise ProtectedError(
            f"Cannot delete {field.model.__name__} {run.object_id}: it "
            + (
                f"has a live run of {run.workflow}. Cancel the run first."
                if run.is_live
                else f"is a leg that may still be undone. Wait until the run {run.parent_id} has finished."
            ),
            set(protecting_runs),
        )


def _get_undoable_runs(runs: Collection[Run]) -> list[Run]:
    """Return the ``runs`` that are legs whose undo may still be called, apart from an undo that is executing."""
    executing_ids = {unit.active_undo_id for unit in open_units.stack}
    runs_by_leg: dict[UUID, Run] = {
        run.parent_leg: run for run in runs if run.parent_leg and run.parent_leg not in executing_ids
    }
    undos = Compensation.objects.filter(status__in=OPEN_UNDO_STATUSES)
    if (activity := activity_info.get()) is not None:
        own_job = Job.objects.filter(id=activity.idempotency_key, kind=JobKind.UNDO)
        undos = undos.exclude(id__in=own_job.values("record_id"))
    legs = Leg.objects.exclude(undo_function="").exclude(disposition=Disposition.DETACHED).values_list("id", flat=True)
    return [
        runs_by_leg[leg_id]
        for ids in split_params(runs_by_leg)
        for leg_id in legs.filter(Q(settled_at=None) | Q(id__in=undos.filter(id__in=ids).values("id")), id__in=ids)
    ]
