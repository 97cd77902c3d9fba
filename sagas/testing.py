"""Executes workflows inside a test, with no worker and no broker."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from uuid import UUID, uuid4

from django.db import DatabaseError, transaction
from django.db.models import Model, Q, QuerySet

from sagas.context import AbortSignal, release_postponed_runs
from sagas.definition import registry
from sagas.definition.activities import ActivityDefinition
from sagas.engine.attempts import AttemptResult, NotStarted, Postponed, execute_attempt
from sagas.engine.job_handlers import RETRY_JOB_KINDS
from sagas.engine.locking import ResultsByRun
from sagas.engine.status_conflicts import find_conflicting_runs
from sagas.enums import ACTIVITY_CLASSES, PASS_CLASSES, HistoryKind, JobKind, RunStatus, UndoStatus
from sagas.models import HistoryEntry, Job, Run, get_database_alias
from sagas.queries.runs import get_run_state
from sagas.serialization.references import get_object_id
from sagas.services import assignments, messages, orphans, passes, schedules
from sagas.store import leases
from sagas.store.backends import Connection, get_connection
from sagas.store.clock import get_now

__all__ = ["RunStuck", "replace_activity", "settle", "undos_run", "waiting_for"]

_ACTIVITIES_PER_ROUND = 100
# An activity that has raised RetryAfter this many times in one call of settle() is left waiting.
_MAX_POSTPONEMENTS, _MIN_FINAL_DELAY = 20, timedelta(minutes=1)


class RunStuck(AssertionError):
    """A run became stuck during ``settle``. ``runs`` contains every run that did."""

    def __init__(self, runs: list[Run]) -> None:
        super().__init__("\n\n".join(f"{run} is stuck in {run.state}: {run.error_with_traceback}" for run in runs[:5]))
        self.runs = runs
        self.run = runs[0]


def settle(*rows: Model) -> None:
    """Execute all due work, replaying at every wait and skipping retry delays and limits. Then refresh ``rows``."""
    connection = get_connection(get_database_alias())
    last_entry_id = HistoryEntry.objects.order_by("-id").values_list("id", flat=True).first() or 0
    release_postponed_runs()
    orphans.schedule_orphaned_runs()
    assignments.schedule_outdated_runs()
    postponements: Counter[UUID] = Counter()
    scheduled_ids: set[tuple[UUID, UUID]] = set()
    while True:
        started_at = get_now()  # a retry may become due during the queries
        # Messages go first, because a TestCase executes no commit hook that would have matched them earlier.
        messages.sweep_all_messages(scheduled_ids)
        if not (
            _run_passes()
            or _run_activities(connection, postponements)
            or _skip_retry_delays(started_at, postponements)
            or schedules.advance_schedules()
        ):
            break
    for row in rows:
        all_rows: QuerySet[Model] = QuerySet(type(row), using=connection.alias)
        if all_rows.filter(pk=row.pk).exists():
            row.refresh_from_db(using=connection.alias, from_queryset=all_rows)
    stuck_ids = HistoryEntry.objects.filter(id__gt=last_entry_id, kind=HistoryKind.STUCK).values("run_id")
    if stuck_runs := list(Run.objects.filter(id__in=stuck_ids, status=RunStatus.STUCK)):
        raise RunStuck(stuck_runs)


def _get_jobs() -> QuerySet[Job]:
    return Job.objects.filter(workflow__in=list(registry.definitions))


def _run_passes() -> bool:
    due_jobs = _get_jobs().filter(scheduling_class__in=PASS_CLASSES, due_at__lte=get_now())
    results: ResultsByRun = {
        run_id: [] for run_id in due_jobs.order_by("-priority", "due_at", "id").values_list("run_id", flat=True)
    }
    return len(passes.advance_runs(results).busy_run_ids) < len(results)


def _run_activities(connection: Connection, postponements: Counter[UUID]) -> bool:
    """Attempts are sequential. One that does not complete is recorded immediately, as it would be on a worker."""
    now = get_now()
    if not _get_jobs().filter(scheduling_class__in=ACTIVITY_CLASSES, due_at__lte=now).exists():
        return False
    job_filter, limits = (
        leases.JobFilter(registry.definitions),
        [leases.ClaimLimit(ACTIVITY_CLASSES, _ACTIVITIES_PER_ROUND)],
    )
    jobs = leases.claim_jobs(
        connection, job_filter, limits, uuid4().hex, now, passes.get_lease_end(now), bypass_budgets=True
    )
    results: ResultsByRun = {}
    conflicting_ids = find_conflicting_runs(connection, jobs)
    for index, job in enumerate(jobs):
        result = NotStarted(job) if job.run_id in conflicting_ids else _execute_attempt(connection, job)
        if isinstance(result, Postponed):
            postponements[job.id] += 1
            if postponements[job.id] >= _MAX_POSTPONEMENTS:
                result.delay = max(result.delay, _MIN_FINAL_DELAY)
        results.setdefault(job.run_id, []).append(result)
        if not result.is_completed:
            leases.release_leases(connection, jobs[index + 1 :], now)
            break
    while results:
        results = {run_id: results[run_id] for run_id in passes.advance_runs(results).busy_run_ids}
    return bool(jobs)


def _execute_attempt(connection: Connection, job: Job) -> AttemptResult:
    if not connection.in_atomic_block:
        return execute_attempt(job, AbortSignal())
    # A database error in the activity must not break the test's transaction.
    with transaction.atomic(connection.alias):
        result = execute_attempt(job, AbortSignal())
        try:
            if not result.is_completed:
                _get_jobs().exists()
        except DatabaseError:
            transaction.set_rollback(True, connection.alias)
    return result


def _skip_retry_delays(now: datetime, postponements: Counter[UUID]) -> bool:
    waiting_ids = [job_id for job_id, count in postponements.items() if count >= _MAX_POSTPONEMENTS]
    delayed_jobs = _get_jobs().filter(
        Q(due_at__gt=now) | Q(is_throttled=True), kind__in=RETRY_JOB_KINDS, lease_token=""
    )
    delayed_jobs = delayed_jobs.exclude(id__in=waiting_ids)
    job_count = delayed_jobs.exclude(ready_at=None).update(due_at=now, ready_at=now)
    return bool(job_count + delayed_jobs.update(due_at=now, is_throttled=False))


@contextmanager
def replace_activity(activity: ActivityDefinition, replacement: Callable[..., object]) -> Iterator[None]:
    """Call ``replacement`` instead of the activity's function. Its retries and ``fails_on`` still apply."""
    activity = activity.original
    previous, activity.replacement = activity.replacement, replacement
    try:
        yield
    finally:
        activity.replacement = previous


def undos_run(row: Model | Run) -> list[str]:
    """Return the labels of the legs that the row's latest run has undone, in the order of their undos."""
    undos = _get_run(row).compensations.filter(status=UndoStatus.DONE)
    return list(undos.order_by("sequence_number").values_list("label", flat=True))


def waiting_for(row: Model | Run) -> str:
    """Describe what the row's latest run and its legs wait for, as a message for an assertion."""
    return "\n".join(_describe_run(_get_run(row), ""))


def _describe_run(run: Run, indent: str) -> Iterator[str]:
    yield f"{indent}{run} is {run.status} in {run.state}" + (f": {run.error}" if run.error else "")
    state = get_run_state(run.definition, run, run.item) if run.definition and not run.outcome else None
    events = run.definition.events.values() if run.definition else ()
    if names := [event.name for event in events if state and state.name in event.source_names]:
        yield f"{indent}  events: {', '.join(names)}"
    for job in run.jobs.filter(kind=JobKind.TIMER, visit=run.visit).exclude(fired_at__isnull=False, ready_at=None):
        yield f"{indent}  timer {job.name}: {job.ready_at}"
    for leg in run.legs.filter(settled_at=None).order_by("position")[:20]:
        yield f"{indent}  {leg.kind} {leg.label}: {leg.status}" + (f" until {leg.due_at}" if leg.due_at else "")
        if leg.child is not None:
            yield from _describe_run(leg.child, indent + "    ")


def _get_run(row: Model | Run) -> Run:
    if isinstance(row, Run):
        return Run.objects.get(pk=row.pk)
    subjects = {definition.subject for definition in registry.get_definitions_for_model(type(row))}
    run = Run.objects.filter(object_id=get_object_id(row), subject__in=subjects).order_by("id").last()
    if run is None:
        raise AssertionError(f"{type(row).__name__} {row.pk} has no run. Start one with Flow.start(row).")
    return run
