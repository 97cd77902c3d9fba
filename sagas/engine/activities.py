"""Records the result of an attempt in its run."""

from datetime import datetime

from sagas.definition.datetimes import add_duration
from sagas.engine import compensation, failures, legs, notifications, status_conflicts
from sagas.engine.attempts import (
    ApplicationFailed,
    AttemptResult,
    CodeMismatched,
    Completed,
    Failed,
    InDoubt,
    NonRetryable,
    NotStarted,
    Postponed,
    Unrecorded,
    should_abort,
)
from sagas.engine.locked_run import DEFERRAL_DELAY, LockedRun
from sagas.enums import HistoryKind, JobKind
from sagas.errors import WorkflowError
from sagas.models import Compensation, Job, LateResult, Leg
from sagas.serialization.failures import FailureCode


def record_attempt(locked_run: LockedRun, job: Job, result: AttemptResult) -> None:
    """``job`` is the stored row. It is locked, and its lease token is this attempt's."""
    journal, now = locked_run.journal, locked_run.unit.now
    job.lease_token, job.due_at = "", now
    journal.changes.save(job)
    if isinstance(result, NotStarted):
        job.budget_key = result.budget_key or job.budget_key
    if isinstance(result, CodeMismatched) and locked_run.can_defer(job.deferral_count):
        job.deferral_count, job.due_at = job.deferral_count + 1, now + DEFERRAL_DELAY
        return
    is_unstarted = isinstance(result, NotStarted) and not should_abort(job)
    if is_unstarted and status_conflicts.mark_stuck_if_conflicting(locked_run):
        status_conflicts.suspend_activity(locked_run, job)
        return
    if job.kind == JobKind.NOTIFICATION:
        notifications.record_attempt(locked_run, job, result)
        return
    record: Leg | Compensation = journal.undos[job.record_id] if job.record_id else journal.legs[job.id]
    if result.finished_at is not None:
        job.attempt_count += 1
        job.in_doubt |= isinstance(result, InDoubt | NonRetryable)
        record.attempts = job.attempt_count + job.crash_count
        journal.save(record)
    if isinstance(record, Leg):
        _record_leg_result(locked_run, job, record, result)
    elif isinstance(result, Completed):
        journal.changes.remove(Job, job.id)
        compensation.finish_undo(locked_run, record)
    elif not isinstance(result, NotStarted) and not _schedule_retry(job, record, result, now):
        journal.changes.remove(Job, job.id)
        compensation.mark_undo_stuck(locked_run, record, result.failure)


def _record_leg_result(locked_run: LockedRun, job: Job, leg: Leg, result: AttemptResult) -> None:
    if isinstance(result, Completed):
        finish_activity(locked_run, leg, result.value, at=result.finished_at)
    elif isinstance(result, ApplicationFailed):
        finish_activity(locked_run, leg, error=result.error, at=result.finished_at)
    elif isinstance(result, Unrecorded):
        job.due_at, leg.value = None, result.value
        failure = result.failure.summarize(FailureCode.RESULT_UNRECORDABLE, leg.label, job.function)
        failures.mark_record_stuck(locked_run, leg, failure)
    elif should_abort(job):
        finish_activity(locked_run, leg, error=legs.build_cancellation(leg))
    elif isinstance(result, NotStarted) or _schedule_retry(job, leg, result, locked_run.unit.now):
        return
    elif isinstance(result, Failed) and not job.in_doubt:
        finish_activity(locked_run, leg, error=result.error, at=result.finished_at)
    else:
        job.due_at = None
        code = (
            FailureCode.ACTIVITY_NOT_CALLABLE if isinstance(result, CodeMismatched) else FailureCode.ACTIVITY_IN_DOUBT
        )
        failures.mark_record_stuck(locked_run, leg, result.failure.summarize(code, leg.label, job.function))


def _schedule_retry(job: Job, record: Leg | Compensation, result: AttemptResult, now: datetime) -> bool:
    if isinstance(result, Postponed):
        job.attempt_offset += 1
        job.due_at = add_duration(result.finished_at or now, result.delay)
        record.set_failure(result.failure)
        return True
    if not isinstance(result, Failed | InDoubt) or result.retry_policy is None:
        return False
    if (delay := result.retry_policy.get_delay(job.attempt_count - job.attempt_offset)) is not None:
        job.due_at = add_duration(now, delay)
        record.set_failure(result.failure)
    return delay is not None


def finish_activity(
    locked_run: LockedRun, leg: Leg, value: str = "", error: WorkflowError | None = None, at: datetime | None = None
) -> None:
    locked_run.unit.changes.remove(Job, leg.id)
    locked_run.update_counts(activities=-1)
    legs.settle_leg(locked_run, leg, value, error, at)
    if error is None and leg.is_cancel_requested and not leg.undo_function and leg.visit != locked_run.run.visit:
        # No code will use or undo the effect, so an operator must look at it.
        locked_run.add_history(HistoryKind.LATE_RESULT, leg.label, data=value)
        locked_run.unit.changes.add(
            LateResult, id=leg.id, run_id=leg.run_id, label=leg.label, finished_at=leg.settled_at
        )
    if error is not None and leg.is_detached:  # nothing awaits it, so only the history shows the failure
        locked_run.add_history(HistoryKind.ACTIVITY_FAILED, leg.label, reason=error.message)
