"""Leaves one state and enters the next."""

from functools import partial
from uuid import UUID, uuid5

from sagas import signals, telemetry
from sagas.actors import Actor
from sagas.conf import get_config
from sagas.definition.datetimes import resolve_datetime
from sagas.definition.declarations import State
from sagas.definition.workflows import Timer
from sagas.engine import failures, status_conflicts, user_code, visits, work_items
from sagas.engine.locked_run import LockedRun
from sagas.enums import (
    BodyStatus,
    HistoryKind,
    JobKind,
    RunStatus,
    WorkItemStatus,
)
from sagas.errors import UsageError
from sagas.models import Job
from sagas.serialization.references import sanitize_text


def apply_transition(
    locked_run: LockedRun,
    target: State | RunStatus,
    kind: HistoryKind,
    name: str = "",
    *,
    actor: Actor | None = None,
    reason: str = "",
    data: str = "",
) -> None:
    """End the visit and enter ``target``. An outcome means its default terminal; with none, the status is kept."""
    run, definition = locked_run.run, locked_run.definition
    state = target if isinstance(target, State) else definition.get_default_terminal(target)
    outcome = target.outcome if isinstance(target, State) else target
    if not outcome:
        user_code.require_row(locked_run, name)
    if kind in (HistoryKind.BODY, HistoryKind.TIMER, HistoryKind.EVENT):  # their own code may have executed raw SQL
        status_conflicts.raise_if_conflicting(locked_run, locked_run.get_current_row())
    _count_transition(locked_run, kind)
    event = definition.events.get(name) if kind == HistoryKind.EVENT else None
    is_completed = event is not None and definition.is_assigned_event(event, run.state)
    work_items.close_item(locked_run, WorkItemStatus.COMPLETED if is_completed else WorkItemStatus.CANCELLED)
    is_reentered = not outcome and state is not None and state.name == run.state
    _leave_state(locked_run, outcome, is_reentered, is_restart=kind == HistoryKind.RESTARTED)
    locked_run.add_history(kind, name, actor, reason, target=state.name if state else "", data=data)
    if state is None:
        user_code.save_final_assignments(locked_run)
    else:
        user_code.write_status(locked_run, state, name or kind.value, actor)
        change = {"run": run, "source": run.state, "target": state.name, "actor": actor}
        locked_run.unit.send_after_commit(signals.state_changed, definition.workflow, **change)
        if telemetry.is_metering():
            attributes = {"sagas.workflow": run.workflow, "sagas.source": run.state, "sagas.target": state.name}
            locked_run.unit.connection.on_commit(partial(telemetry.get_instruments().transitions.add, 1, attributes))
        run.state, run.entered_at = state.name, locked_run.unit.now
    run.visit += 1
    run.outcome, run.outcome_reason = outcome or "", sanitize_text(reason) if outcome and reason else ""
    if not outcome:
        begin_visit(locked_run)
    elif outcome != RunStatus.SUCCEEDED:
        # The parent receives this message, and its viewers may have no permission to read what an actor wrote.
        message = str(state.message if state else "") or (reason if actor is None else "")
        run.message = sanitize_text(message or f"{run} {outcome} at {run.state}")
    failures.update_run_error(locked_run)


def _count_transition(locked_run: LockedRun, kind: HistoryKind) -> None:
    run, limit = locked_run.run, get_config().MAX_STATE_CHANGES
    run.transition_count = run.transition_count + 1 if kind in (HistoryKind.BODY, HistoryKind.TIMER) else 0
    if run.transition_count > limit:
        problem = f"The run has exceeded MAX_STATE_CHANGES ({limit:,} consecutive state changes with no wait)."
        raise UsageError(problem, "Its states are probably in a loop: add a wait to one.", code="max_state_changes")


def _leave_state(locked_run: LockedRun, outcome: str | None, is_reentered: bool, is_restart: bool) -> None:
    run, definition = locked_run.run, locked_run.definition
    if run.is_body_stuck:
        run.is_body_stuck = False
        locked_run.add_job(JobKind.ADVANCE)  # for the suspended jobs, and the undos that were scheduled meanwhile
    # A timer's job keeps the name that it was created with, so `renamed` may list it.
    for name in (*definition.timers.get(run.state, ()), *definition.renamed):
        locked_run.unit.changes.remove(Job, _get_timer_id(locked_run, name))
    visits.end_visit(locked_run, outcome, is_reentered, is_restart)


def begin_visit(locked_run: LockedRun) -> None:
    run, definition = locked_run.run, locked_run.definition
    if run.state not in run.visited_states:
        run.visited_states = [*run.visited_states, run.state]
    run.body_status = BodyStatus.NOT_STARTED if run.state in definition.bodies else ""
    for timer in definition.timers.get(run.state, {}).values():
        job = locked_run.add_job(JobKind.TIMER, id=_get_timer_id(locked_run, timer.name), name=timer.name)
        schedule_timer(locked_run, job, timer)
    work_items.begin_item(locked_run)


def _get_timer_id(locked_run: LockedRun, name: str) -> UUID:
    return uuid5(locked_run.run.id, f"{locked_run.run.visit} {name}")


def schedule_timer(locked_run: LockedRun, job: Job, timer: Timer) -> None:
    """Evaluate ``timer.when``, and move the job if the result differs from ``job.timer_start_at``."""
    when = timer.when(locked_run.get_current_row()) if callable(timer.when) else timer.when
    start_at = None if when is None else resolve_datetime(when, locked_run.run.entered_at, f"The timer {timer.name}")
    if job.timer_start_at != start_at or (start_at is None and job.ready_at is not None):
        has_fired = start_at is not None and job.fired_at is not None and start_at <= job.fired_at
        job.timer_start_at = start_at
        job.ready_at = job.due_at = None if has_fired else start_at
        job.lease_token = ""
        locked_run.unit.changes.save(job)
