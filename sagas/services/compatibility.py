"""Checks whether unfinished runs are compatible with the code that this process has loaded. Nothing is changed."""

import inspect
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from uuid import UUID

from django.db.models import Count, QuerySet

from sagas.definition import registry
from sagas.definition.activities import ActivityDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import messages, replays, status_conflicts, timers
from sagas.engine.dry_run import DryRunHost, DryRunTransaction, ReplayInconclusive
from sagas.engine.locked_run import LockedRun, get_child_definition, load_journals
from sagas.enums import (
    ACTIVITY_CLASSES,
    FINISHED_RUN_STATUSES,
    UNFINISHED_RUN_STATUSES,
    BodyStatus,
    JobKind,
    LegKind,
    LegStatus,
    MessageStatus,
)
from sagas.errors import CodeMismatch
from sagas.models import FunctionCall, Job, Message, Run, get_database_alias
from sagas.queries.pagination import iter_run_id_batches
from sagas.serialization.calls import StoredCall
from sagas.serialization.failures import FailureInfo, describe_exception
from sagas.store import reads
from sagas.store.backends import get_connection
from sagas.store.row_cache import RowCache
from sagas.store.selects import get_table
from sagas.store.transactions import is_transient_error

_MAX_READ_ATTEMPTS = 3


@dataclass
class CompatibilityResult:
    run: Run
    # What the run would stick on, by fingerprint.
    failures: dict[str, FailureInfo] = field(default_factory=dict)
    inconclusive_reason: str = ""
    # The patched() names that the replay passes, and whether they are true in every task.
    patches: dict[str, bool] = field(default_factory=dict)

    @contextmanager
    def capture_failure(self) -> Iterator[None]:
        try:
            yield
        except ReplayInconclusive as error:
            self.inconclusive_reason = str(error)
        except (Exception, SystemExit) as error:
            if is_transient_error(error):
                raise
            failure = describe_exception(error)
            self.failures.setdefault(failure.fingerprint, failure)


def get_unfinished_runs(workflow: str | None = None) -> list[QuerySet[Run]]:
    """Return the live runs, and the finished runs that still have an activity to execute."""
    runs = Run.objects.all() if workflow is None else Run.objects.filter(workflow=workflow)
    run_ids = Job.objects.filter(scheduling_class__in=ACTIVITY_CLASSES).values("run")
    return [
        runs.filter(status__in=UNFINISHED_RUN_STATUSES),
        runs.filter(status__in=FINISHED_RUN_STATUSES, id__in=run_ids),
    ]


def count_undeliverable_messages(workflow: str | None = None) -> dict[tuple[str, str], int]:
    """Count the pending messages that no event of this code would receive, by workflow and event name."""
    pending = Message.objects.filter(status=MessageStatus.PENDING, run=None)
    pending = pending if workflow is None else pending.filter(workflow=workflow)
    counts = {}
    for workflow_name, name, count in pending.values_list("workflow", "name").annotate(Count("id")).order_by():
        definition = registry.definitions.get(workflow_name)
        is_removed = definition is not None and definition.renamed.get(name, name) is None
        if not is_removed and (definition is None or messages.get_field(definition, Message(name=name)) is None):
            counts[workflow_name, name] = count
    return counts


def check_compatibility(workflow: str | None = None) -> Iterator[list[CompatibilityResult]]:
    """Yield the results a batch at a time."""
    for runs in get_unfinished_runs(workflow):
        for run_ids in iter_run_id_batches(runs):
            yield _check_unchanged_runs(run_ids, _MAX_READ_ATTEMPTS)


def _check_unchanged_runs(run_ids: list[UUID], attempt_count: int) -> list[CompatibilityResult]:
    """No lock is taken, so a run that a worker changed between two reads may look incompatible. It is read again."""
    connection = get_connection(get_database_alias())
    runs = reads.fetch_by_id(connection, Run, run_ids)
    versions = {run.id: run.version for run in runs}
    results = _check_runs(runs)
    failed_ids = {result.run.id for result in results if result.failures}
    changed_ids = failed_ids - {
        run.id for run in reads.fetch_by_id(connection, Run, failed_ids) if run.version == versions[run.id]
    }
    results = [result for result in results if result.run.id not in changed_ids]
    if changed_ids and attempt_count > 1:
        return results + _check_unchanged_runs(list(changed_ids), attempt_count - 1)
    reason = "The run kept changing while it was read."
    return results + [CompatibilityResult(run, inconclusive_reason=reason) for run in runs if run.id in changed_ids]


def _check_runs(runs: list[Run]) -> list[CompatibilityResult]:
    connection = get_connection(get_database_alias())
    unit = DryRunTransaction(connection)
    results = {run.id: CompatibilityResult(run) for run in runs}
    runs_by_workflow = defaultdict(list)
    for run in runs:
        with results[run.id].capture_failure():
            _check_workflow(run)
            runs_by_workflow[registry.definitions[run.workflow]].append(run)
    locked_runs: dict[UUID, LockedRun] = {}
    for definition, group in runs_by_workflow.items():
        rows = reads.fetch_rows(connection, definition.model, [run.object_id for run in group])
        locked_runs |= {run.id: LockedRun(unit, run, definition, rows.get(run.object_id)) for run in group}
    load_journals(locked_runs.values())
    jobs = defaultdict(list)
    for job in get_table(connection, Job).select_where_in(connection, "run_id", locked_runs).read(connection):
        jobs[job.run_id].append(job)
    calls = {run_id: dict(_iter_stored_calls(each, jobs[run_id])) for run_id, each in locked_runs.items()}
    for call in (call for run_calls in calls.values() for call in run_calls):
        unit.rows.expect_value(call.arguments)
    for run_id, locked_run in locked_runs.items():
        for call, must_be_activity in calls[run_id].items():
            with results[run_id].capture_failure():
                _check_call(unit.rows, call, must_be_activity)
        if not locked_run.run.outcome:
            with results[run_id].capture_failure():
                _check_visit(results[run_id], locked_run, jobs[run_id])
    return list(results.values())


def _check_workflow(run: Run) -> None:
    if run.definition is None and run.is_function:
        raise CodeMismatch(
            f"The durable function {run.workflow} no longer exists, so no worker would claim its jobs.",
            f'If it was renamed or moved, use @durable(name="{run.workflow}"). Otherwise cancel its runs first.',
            code="workflow_missing",
        )
    if (definition := run.definition) is None:
        raise CodeMismatch(
            f"The workflow {run.workflow} no longer exists, so no worker would claim its jobs.",
            f'If it was renamed or moved, set name = "{run.workflow}" on the class. Otherwise cancel its runs first.',
            code="workflow_missing",
        )
    if definition.subject != run.subject and run.is_live:
        raise CodeMismatch(
            f"The run tracks {run.subject}, but its workflow now tracks {definition.subject}, so events miss it.",
            f'In a migration: Run.objects.filter(subject="{run.subject}").update(subject="{definition.subject}").',
            code="subject_changed",
        )


def _check_visit(result: CompatibilityResult, locked_run: LockedRun, jobs: list[Job]) -> None:
    run, definition = locked_run.run, locked_run.definition
    if locked_run.row is None:
        problem = f"The run's row has been deleted from {definition.model._meta.label}."
        raise CodeMismatch(problem, "Cancel the run, which unwinds it and notifies its parent.", code="row_deleted")
    if locked_run.get_state().outcome:
        problem = f"The run is in the state {run.state}, which is now a terminal, so it would never end."
        raise CodeMismatch(
            problem, "Keep it a State() until its runs have left it.", code="state_terminal", subject=run.state
        )
    status_conflicts.raise_if_conflicting(locked_run, locked_run.row)
    if isinstance(locked_run.row, FunctionCall):
        _check_function_arguments(locked_run, definition, locked_run.row.arguments)
    body = replays.get_body(locked_run)
    for job in jobs:
        if job.kind == JobKind.TIMER and job.visit == run.visit and not job.is_expended_timer:
            with result.capture_failure():
                timers.get_timer(definition, run.state, job.name)
    for held in locked_run.get_held_events():
        if locked_run.definition.get_event(held.name) is None and held.name not in definition.renamed:
            problem = f"The run holds the event {held.name}, which {definition.name} no longer has."
            hint = f'Declare its new name, as in renamed = {{"{held.name}": "new_name"}}, or None if it was removed.'
            with result.capture_failure():
                raise CodeMismatch(problem, hint, code="event_missing", subject=held.name)
    for leg in locked_run.journal.legs.values():
        if leg.kind == LegKind.CHILD and leg.status == LegStatus.QUEUED:
            with result.capture_failure():
                _check_function_arguments(locked_run, get_child_definition(leg), leg.arguments)
    if body is not None and (run.cleanup_status or run.body_status in (BodyStatus.PARKED, BodyStatus.RUNNABLE)):
        dry_run = DryRunHost(locked_run, body)
        with result.capture_failure():
            dry_run.check_replay()
        for (_, name), is_patched in dry_run.replay.patches.items():
            result.patches[name] = result.patches.get(name, True) and is_patched


def _check_function_arguments(locked_run: LockedRun, definition: WorkflowDefinition, arguments: str) -> None:
    if definition.function is not None:
        definition.function.check_stored_arguments(*locked_run.unit.rows.decode(arguments))


def _iter_stored_calls(locked_run: LockedRun, jobs: list[Job]) -> Iterator[tuple[StoredCall, bool]]:
    """Yield each stored call that the engine may still make, and whether it must be an activity."""
    yield from ((undo.call, False) for undo in locked_run.journal.undos.values())
    for leg in locked_run.journal.legs.values():
        if leg.undo_function and leg.is_outstanding:
            yield leg.undo_call.append_argument("null"), False
        if leg.kind == LegKind.ACTIVITY and not leg.is_settled:
            yield leg.call, True
    yield from ((job.call, True) for job in jobs if job.is_activity)


def _check_call(rows: RowCache, call: StoredCall, must_be_activity: bool) -> None:
    function, args, kwargs = call.load(rows.decode)
    if not callable(function) or (must_be_activity and not isinstance(function, ActivityDefinition)):
        expected = "an @activity" if must_be_activity else "a function"
        problem = f"The run has stored a call of {call.function}, which is no longer {expected}."
        raise CodeMismatch(problem, "Restore it.", code="not_callable", subject=call.function)
    try:
        _get_signature(function.func if isinstance(function, ActivityDefinition) else function).bind(*args, **kwargs)
    except TypeError as error:
        problem = f"The run has stored a call of {call.function} that no longer matches its signature: {error}."
        hint = "Keep the existing parameters, and give new ones a default."
        raise CodeMismatch(problem, hint, code="signature_changed", subject=call.function) from None


@lru_cache
def _get_signature(function: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
