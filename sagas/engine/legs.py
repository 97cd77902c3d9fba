"""The lifecycle of a leg: starting, settling, cancelling, detaching and committing it."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from uuid import UUID

from sagas.engine import compensation
from sagas.engine.locked_run import LockedRun, get_child_definition
from sagas.enums import Disposition, JobKind, JoinDecision, JoinKind, LegKind, LegStatus, UndoStatus
from sagas.errors import WorkflowCancelled, WorkflowError
from sagas.models import Job, Join, Leg
from sagas.serialization.exceptions import encode_error
from sagas.serialization.references import sanitize_text
from sagas.store import reads
from sagas.store.selects import Lock


def start_leg(locked_run: LockedRun, leg: Leg) -> None:
    locked_run.journal.save(leg)
    leg.status = LegStatus.RUNNING
    if leg.kind == LegKind.ACTIVITY and locked_run.has_leaving_event():
        leg.status = LegStatus.QUEUED  # it starts only if that event does not end the visit
    elif leg.kind == LegKind.ACTIVITY:
        locked_run.start_activity(leg)
    elif leg.kind == LegKind.SLEEP:
        locked_run.add_job(JobKind.SLEEP, leg.due_at, id=leg.id, record_id=leg.id)
    else:
        locked_run.unit.reserved_rows.setdefault((get_child_definition(leg).subject, leg.row_key), None)
        locked_run.pass_state.pending_children.append(leg)


def fill_group(locked_run: LockedRun, group: Join) -> Leg | None:
    """Start branches while slots are free. Stop at a function branch and return it: only a replay can call it."""
    journal = locked_run.journal
    if group.decision or group.compute_decision():
        return None
    running_count = group.started_count - group.succeeded_count - group.failed_count
    count = min(group.total_count - group.started_count, (group.concurrency or group.total_count) - running_count)
    first_position = group.position + group.started_count + 1
    if count > 0 and not journal.is_fully_loaded:
        for leg in reads.fetch_legs_between(
            locked_run.unit.connection, locked_run.run, first_position, first_position + count - 1
        ):
            journal.load(leg)
    journal.save(group)
    for position in range(first_position, first_position + count):
        leg = journal.legs_by_position[position]
        if leg.kind == LegKind.FUNCTION:
            return leg
        group.started_count += 1
        start_leg(locked_run, leg)
    return None


def settle_leg(
    locked_run: LockedRun, leg: Leg, value: str = "", error: WorkflowError | None = None, at: datetime | None = None
) -> None:
    is_cancelled = isinstance(error, WorkflowCancelled)
    # A child that was cancelled after it started may have had effects. A function has no result to give to its undo.
    has_row = leg.kind == LegKind.CHILD and not leg.is_function_child
    is_partial = is_cancelled and has_row and leg.status != LegStatus.QUEUED and leg.is_cancel_requested
    leg.settled_at, leg.sequence_number = at or locked_run.unit.now, locked_run.next_sequence_number()
    leg.status = LegStatus.SUCCEEDED if error is None else LegStatus.CANCELLED if is_cancelled else LegStatus.FAILED
    leg.value = value or leg.value
    if leg.undo_function and not leg.is_detached and (error is None or is_partial):
        undo = compensation.push_undo(locked_run, leg)
        is_scheduled = is_partial or (leg.is_cancel_requested and leg.disposition != Disposition.SIBLING_FAILED)
        # During a cleanup, the leg's scope schedules the undo, after the `finally` blocks inside that scope.
        if is_scheduled and not (leg.disposition == Disposition.VISIT_ENDED and locked_run.run.cleanup_status):
            compensation.schedule_undo(locked_run, undo)
    leg.clear_failure("" if error is None else sanitize_text(error.message))
    if error is not None:
        leg.value = encode_error(error)
    locked_run.journal.save(leg)
    if leg.is_cancel_requested:
        locked_run.update_counts(cancelling=-1)
    _notify_waiters(locked_run, leg)


def _notify_waiters(locked_run: LockedRun, leg: Leg) -> None:
    journal = locked_run.journal
    journal.changed_ids.append(leg.id)
    if leg.position <= locked_run.run.visit_start_position:
        return
    if leg.is_awaited:
        locked_run.wake_body()
    join = journal.joins.get(leg.join_id) if leg.join_id else None
    if join is not None and not join.decision:
        join.succeeded_count += leg.status == LegStatus.SUCCEEDED
        join.failed_count += leg.status != LegStatus.SUCCEEDED
        journal.save(join)
        if join.compute_decision():
            notify_join(locked_run, join)
        elif join.kind == JoinKind.GROUP:
            locked_run.groups_to_fill[join] = None


def notify_join(locked_run: LockedRun, join: Join) -> None:
    locked_run.journal.changed_ids.append(join.id)
    locked_run.wake_body()


def schedule_timeout(locked_run: LockedRun, join: Join) -> None:
    locked_run.add_job(JobKind.JOIN_TIMEOUT, join.deadline, id=join.id, record_id=join.id)


def decide_join(locked_run: LockedRun, join: Join, decision: JoinDecision, winners: Sequence[Leg] = ()) -> None:
    join.decision, join.decided_at = decision, locked_run.unit.now
    join.winner_positions = [leg.position for leg in winners]
    locked_run.journal.save(join)
    if join.deadline is not None:
        locked_run.unit.changes.remove(Job, join.id)


def cancel_legs(locked_run: LockedRun, legs: Iterable[Leg], disposition: Disposition) -> None:
    """Cancel ``legs`` and their descendants. Schedule the undo of each that has succeeded, or that still does."""
    journal = locked_run.journal
    if not (dispositions := [(leg, disposition) for leg in legs]):
        return
    # A scope that unwinds selects among the legs of its finished tasks itself.
    tasks = [leg for leg, _ in dispositions if disposition != Disposition.SCOPE_UNWOUND or not leg.is_settled]
    dispositions += [(leg, Disposition.CANCELLED) for leg in journal.iter_descendants(tasks) if not is_independent(leg)]
    newly_cancelled: list[Leg] = []
    for leg, new_disposition in dispositions:
        undo = journal.get_registered_undo(leg)
        if not leg.is_settled and not leg.is_cancel_requested:
            locked_run.update_counts(cancelling=1)
            newly_cancelled.append(leg)
        elif undo is None and (leg.is_settled or leg.disposition != Disposition.SIBLING_FAILED):
            continue
        if undo is not None:
            compensation.schedule_undo(locked_run, undo)
        leg.disposition = new_disposition
        journal.save(leg)
    task_ids = {leg.id for leg in newly_cancelled if leg.kind == LegKind.TASK}
    for join in journal.joins.values() if task_ids else ():
        if not join.decision and join.task_id in task_ids:
            decide_join(locked_run, join, JoinDecision.ABANDONED)
    _stop_legs(locked_run, newly_cancelled)


def get_dependent_legs(locked_run: LockedRun) -> list[Leg]:
    """Return the visit's legs, apart from the detached children and activities, which continue without the body."""
    legs = locked_run.journal.get_visit_records(locked_run.journal.legs)
    return [leg for leg in legs if leg.kind in (LegKind.SLEEP, LegKind.EVENT) or not is_independent(leg)]


def is_independent(leg: Leg) -> bool:
    """A task cannot outlive the task that started it, and nothing else would start a branch that is still queued."""
    return leg.is_detached and leg.kind != LegKind.TASK and leg.status != LegStatus.QUEUED


def _stop_legs(locked_run: LockedRun, legs: list[Leg]) -> None:
    changes = locked_run.unit.changes
    running_ids = {leg.id for leg in legs if leg.status == LegStatus.RUNNING}
    jobs = _lock_jobs(locked_run, [leg.id for leg in legs if leg.kind == LegKind.ACTIVITY and leg.id in running_ids])
    for leg in legs:
        if leg.status == LegStatus.STUCK:
            continue  # its outcome is unknown, so the cancellation waits for an operator
        if leg.id in running_ids and leg.kind == LegKind.CHILD:
            if leg.child_id is not None:  # otherwise it is cancelled when its run is created
                cancel_child(locked_run, leg)
        elif (job := jobs.get(leg.id)) and (job.lease_token or job.in_doubt):
            job.cancel_requested = True
            changes.save(job)
        else:
            if leg.id in running_ids and leg.kind in (LegKind.ACTIVITY, LegKind.SLEEP):
                changes.remove(Job, leg.id)
                locked_run.update_counts(activities=-(leg.id in jobs))
            settle_leg(locked_run, leg, error=build_cancellation(leg))


def _lock_jobs(locked_run: LockedRun, job_ids: list[UUID]) -> dict[UUID, Job]:
    unit = locked_run.unit
    jobs = {job_id: job for job_id in job_ids if (job := unit.changes.get_pending(Job, job_id))}
    stored = reads.fetch_by_id(unit.connection, Job, [job_id for job_id in job_ids if job_id not in jobs], Lock.WAIT)
    return jobs | {job.id: job for job in stored}


def build_cancellation(leg: Leg) -> WorkflowCancelled:
    return WorkflowCancelled(f"{leg.label} was cancelled")


def cancel_child(locked_run: LockedRun, leg: Leg) -> None:
    locked_run.add_job(JobKind.CANCEL, run_id=leg.child_id, workflow=leg.child_workflow)


def detach_leg(locked_run: LockedRun, leg: Leg) -> None:
    """Let a loser continue. Nothing will undo it."""
    journal = locked_run.journal
    for each in [leg, *journal.iter_descendants([leg])]:
        # A saga inside a task is completed by that task, or is unwound if the task never finishes.
        if not each.is_cancel_requested and (each is leg or not each.undo_function):
            each.disposition = Disposition.DETACHED
            journal.save(each)
            if undo := journal.get_registered_undo(each):
                journal.delete(undo)


def attach_leg(locked_run: LockedRun, leg: Leg) -> None:
    for each in [leg, *locked_run.journal.iter_descendants([leg])]:
        if each.is_detached and each.rows_digest:
            each.disposition = ""
            locked_run.journal.save(each)
            if each.undo_function and each.status == LegStatus.SUCCEEDED:
                compensation.push_undo(locked_run, each)


def commit_legs(locked_run: LockedRun, legs: Sequence[Leg], keep: bool) -> None:
    journal = locked_run.journal
    for leg in legs:
        if undo := journal.get_registered_undo(leg):
            leg.disposition = Disposition.COMMITTED
            journal.save(leg)
            if keep:
                undo.status = UndoStatus.RETAINED
                journal.save(undo)
            else:
                journal.delete(undo)
