"""Fires the timers of a visit."""

from sagas.context import in_default_context
from sagas.definition.datetimes import get_next_occurrence
from sagas.definition.workflows import Timer, WorkflowDefinition
from sagas.engine import transitions, user_code, work_items
from sagas.engine.locked_run import LockedRun
from sagas.enums import BodyStatus, HistoryKind, RunStatus
from sagas.errors import CodeMismatch, WorkflowError
from sagas.models import Job
from sagas.store import reads


def get_timer(definition: WorkflowDefinition, state_name: str, name: str) -> Timer | None:
    """Return ``None`` for a timer that the workflow's ``renamed`` lists as removed."""
    timers = definition.timers.get(state_name, {})
    current_name = name if name in timers else definition.renamed.get(name, name)
    if current_name is not None and current_name not in timers:
        problem = f"The run has a timer {name}, which the state {state_name} no longer has."
        hint = f'Declare its new name, as in renamed = {{"{name}": "new_name"}}, or None if it was removed.'
        raise CodeMismatch(problem, hint, code="timer_missing", subject=name)
    return timers[current_name] if current_name else None


def reschedule_timers(locked_run: LockedRun) -> None:
    """The row was saved, so the datetimes that timers read from it, and its work item, may have changed."""
    for job in () if locked_run.run.outcome else reads.fetch_timers(locked_run.unit.connection, locked_run.run):
        job = locked_run.unit.changes.get_pending(Job, job.id) or job
        try:
            timer = get_timer(locked_run.definition, locked_run.get_state().name, job.name)
        except CodeMismatch:
            if not job.is_expended_timer:
                raise
        else:
            if timer is not None and callable(timer.when):
                transitions.schedule_timer(locked_run, job, timer)
    work_items.refresh_item(locked_run)


@in_default_context
def fire_timer(locked_run: LockedRun, job: Job) -> None:
    run, changes, now = locked_run.run, locked_run.unit.changes, locked_run.unit.now
    job = changes.get_pending(Job, job.id) or job
    timer = get_timer(locked_run.definition, locked_run.get_state().name, job.name) if job.visit == run.visit else None
    if timer is None:
        changes.remove(Job, job.id)
        return
    if run.is_body_stuck or run.body_status == BodyStatus.NOT_STARTED:
        suspend_job(locked_run, job)
        return
    if callable(timer.when):
        transitions.schedule_timer(locked_run, job, timer)
    if job.ready_at is None or job.ready_at > now:
        return
    locked_run.pass_state.effective_at = min(max(job.ready_at, run.entered_at), now)
    if job.ready_at > run.entered_at:
        run.transition_count = 0
    if timer.every:
        # Periods that were missed during downtime are skipped.
        job.ready_at = get_next_occurrence(job.timer_start_at or job.ready_at, timer.every, now)
        job.due_at, job.lease_token, job.crash_count = job.ready_at, "", 0
        changes.save(job)
    elif callable(timer.when):
        job.fired_at, job.ready_at, job.due_at, job.lease_token, job.crash_count = now, None, None, "", 0
        changes.save(job)
    else:
        changes.remove(Job, job.id)
    name = timer.method.__name__
    try:
        target = user_code.call_method(locked_run, timer.method, user_code.RUN_ACTOR)
    except WorkflowError as error:
        transitions.apply_transition(locked_run, RunStatus.FAILED, HistoryKind.TIMER, name, reason=error.message)
        return
    if target is None:
        user_code.require_row(locked_run, name)
        locked_run.add_history(HistoryKind.TIMER, name)
    else:
        transitions.apply_transition(locked_run, target, HistoryKind.TIMER, name)


def suspend_job(locked_run: LockedRun, job: Job) -> None:
    """No worker claims a suspended job, but the run's next pass still handles it."""
    job.due_at, job.lease_token, job.crash_count = None, "", 0
    locked_run.unit.changes.save(job)
