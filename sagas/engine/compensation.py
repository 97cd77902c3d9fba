"""The compensation stack. Undos start last-started-first, and only after every cancelled leg has settled."""

from collections.abc import Callable, Sequence
from typing import cast

from sagas.conf import get_config
from sagas.definition.activities import ActivityDefinition, RetryPolicy
from sagas.definition.datetimes import add_duration
from sagas.engine import failures, user_code
from sagas.engine.locked_run import LockedRun
from sagas.enums import JobKind, UndoStatus
from sagas.models import Compensation, Leg
from sagas.serialization.failures import FailureCode, FailureInfo, describe_exception
from sagas.serialization.references import import_object
from sagas.store import reads

# Keeps a pass's transaction short.
_MAX_UNDOS_PER_PASS = 100
_BACKOFF_SECONDS = 1.0


def push_undo(locked_run: LockedRun, leg: Leg) -> Compensation:
    journal = locked_run.journal
    undo = journal.changes.add(
        Compensation,
        id=leg.id,
        run_id=leg.run_id,
        position=leg.position,
        label=leg.label,
        status=UndoStatus.REGISTERED,
        function=leg.undo_function,
        arguments=leg.undo_arguments,
        options=leg.undo_options,
        leg_result=leg.value,
        group_id=leg.group_id,
        concurrency=journal.joins[leg.group_id].concurrency if leg.group_id else None,
    )
    journal.load(undo)
    journal.save(undo)
    return undo


def schedule_undo(locked_run: LockedRun, undo: Compensation) -> None:
    reschedule_undo(locked_run, undo)
    locked_run.update_counts(pending_undos=1)


def reschedule_undo(locked_run: LockedRun, undo: Compensation) -> None:
    undo.status = UndoStatus.PENDING
    locked_run.journal.save(undo)
    locked_run.pass_state.has_undos_to_start = True


def finish_undo(locked_run: LockedRun, undo: Compensation, status: UndoStatus = UndoStatus.DONE) -> None:
    undo.status, undo.finished_at, undo.sequence_number = status, locked_run.unit.now, locked_run.next_sequence_number()
    if status == UndoStatus.DONE:
        undo.clear_failure()
    locked_run.journal.save(undo)
    locked_run.update_counts(pending_undos=-1)


def mark_undo_stuck(locked_run: LockedRun, undo: Compensation, failure: FailureInfo) -> None:
    failure = failure.summarize(FailureCode.UNDO_FAILED, undo.label, undo.function)
    failures.mark_record_stuck(locked_run, undo, failure)


def start_pending_undos(locked_run: LockedRun) -> None:
    run, journal, pass_state = locked_run.run, locked_run.journal, locked_run.pass_state
    pass_state.has_undos_to_start = False
    if not run.pending_undo_count or run.cancelling_count or run.is_body_stuck:
        return
    if not journal.is_fully_loaded:
        for undo in reads.fetch_next_undos(locked_run.unit.connection, run, _MAX_UNDOS_PER_PASS):
            journal.load(undo)
    started = [undo for undo in journal.undos.values() if undo.status in (UndoStatus.RUNNING, UndoStatus.STUCK)]
    pending = [undo for undo in journal.undos.values() if undo.status == UndoStatus.PENDING]
    pending = sorted(pending, key=lambda undo: -undo.position)[:_MAX_UNDOS_PER_PASS]
    for undo in pending:
        locked_run.unit.rows.expect_value(undo.leg_result)
    for undo in pending:
        if started and not _can_start_concurrently(undo, started):
            pass_state.has_undos_to_start = False
            return
        _start_undo(locked_run, undo)
        if undo.status != UndoStatus.DONE:
            started.append(undo)
    pass_state.has_undos_to_start = run.pending_undo_count > len(started)


def _can_start_concurrently(undo: Compensation, started: list[Compensation]) -> bool:
    if undo.group_id is None or any(other.group_id != undo.group_id for other in started):
        return False
    running_count = sum(other.status == UndoStatus.RUNNING for other in started)
    return running_count < min(undo.concurrency or _MAX_UNDOS_PER_PASS, _MAX_UNDOS_PER_PASS)


def _start_undo(locked_run: LockedRun, undo: Compensation) -> None:
    undo.status = UndoStatus.RUNNING
    locked_run.journal.save(undo)
    if isinstance(import_object(undo.function), ActivityDefinition):
        job = locked_run.add_activity_job(JobKind.UNDO, undo.call, id=undo.job_id, record_id=undo.id, name=undo.label)
        job.attempt_count = job.attempt_offset = undo.attempts
        return
    locked_run.unit.flush_for_user_code()
    undo.attempts += 1
    locked_run.journal.save(undo)
    if (error := _call_undo(locked_run, undo)) is None:
        finish_undo(locked_run, undo)
        return
    policy = RetryPolicy(get_config().UNDO_RETRIES, _BACKOFF_SECONDS)
    # Each manual retry starts another round of attempts.
    if (delay := policy.get_delay((undo.attempts - 1) % (policy.retries + 1) + 1)) is None:
        mark_undo_stuck(locked_run, undo, describe_exception(error))
    else:
        undo.set_failure(describe_exception(error))
        locked_run.add_job(JobKind.UNDO_RETRY, add_duration(locked_run.unit.now, delay), record_id=undo.id)


def call_undos_early(locked_run: LockedRun, undos: Sequence[Compensation]) -> bool:
    """Call undos and leave them pending, for a body that may roll them back. Return false if any cannot be done."""
    if any(isinstance(import_object(undo.function), ActivityDefinition) for undo in undos):
        return False
    return all(_call_undo(locked_run, undo) is None for undo in undos)


def _call_undo(locked_run: LockedRun, undo: Compensation) -> Exception | None:
    unit = locked_run.unit
    unit.active_undo_id = undo.id
    try:
        function, args, kwargs = undo.call.load(unit.rows.decode)
        with locked_run.start_span("undo", undo.label):
            user_code.call_function(locked_run, lambda: cast("Callable[..., object]", function)(*args, **kwargs))
    except Exception as error:
        unit.monitor.raise_if_failed()
        return error
    finally:
        unit.active_undo_id = None
    return None
