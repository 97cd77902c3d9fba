"""The actions that an operator can take on a run. Each is recorded in the history; the caller checks the permission."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from uuid import UUID

from django.db.models import Model, QuerySet
from django.utils.translation import gettext as _

from sagas.actors import Actor
from sagas.engine import activities, compensation, failures, transitions
from sagas.engine.async_attempts import AttemptTimeoutError
from sagas.engine.attempts import build_in_doubt_result
from sagas.engine.batch import begin_transaction
from sagas.engine.dry_run import ReplayInconclusive, verify_stored_run
from sagas.engine.locked_run import LockedRun, get_run_state, load_journals
from sagas.engine.unit_of_work import reject_own_run
from sagas.enums import (
    ACTIVITY_JOB_KINDS,
    BodyStatus,
    Disposition,
    HistoryKind,
    JobKind,
    LegKind,
    LegStatus,
    RepairAction,
    RunStatus,
    StepKind,
    UndoStatus,
)
from sagas.errors import ActivityError, CannotCancel, CannotRepair, CannotRestart, CodeMismatch, OperationRejected
from sagas.models import Compensation, Job, Join, JournalRecord, LateResult, Leg, Run, Step, get_database_alias
from sagas.queries.late_results import can_have_late_result
from sagas.replay.segments import discard_database_reads
from sagas.serialization.failures import describe_exception
from sagas.store import reads
from sagas.store.backends import get_connection
from sagas.store.selects import Lock
from sagas.store.transactions import is_transient_error

type RepairTarget = Run | Leg | Compensation

_MAX_LISTED_STEPS = 20


@dataclass(frozen=True)
class Repair:
    action: RepairAction
    model: type[RepairTarget]
    permission: str
    # Called with the locked run, the stored target, the actor, the reason and the action's options.
    function: Callable[..., None]
    error_type: type[OperationRejected] = CannotRepair

    def get_rejection(self, target: RepairTarget) -> OperationRejected | None:
        """Return why the action does not apply to ``target`` in its current status, or ``None`` if it does."""
        if not isinstance(target, Run):
            return (
                None
                if target.status == LegStatus.STUCK
                else CannotRepair(_('"%(label)s" is not stuck.') % {"label": target.label})
            )
        if self.action == RepairAction.RETRY:
            is_stuck = target.status == RunStatus.STUCK
            return (
                None
                if is_stuck
                else CannotRepair(
                    _("Cannot retry %(run)s: its status is %(status)s, not stuck.")
                    % {"run": target, "status": target.status}
                )
            )
        return (
            self.error_type(
                _("Cannot %(action)s %(run)s: it has already ended (%(outcome)s).")
                % {"action": self.action, "run": target, "outcome": target.outcome}
            )
            if target.outcome
            else None
        )

    def apply(
        self,
        target: RepairTarget,
        actor: Actor | None = None,
        reason: str = "",
        visit: int | None = None,
        **options: bool,
    ) -> Run:
        """If ``target`` is a run, it is updated in place."""
        if not isinstance(target, self.model):
            hint = " Get it with Flow.run_for(row)." if self.model is Run else ""
            raise TypeError(f"{self.action}() takes a {self.model.__name__}; got {type(target).__name__}.{hint}")
        run = target if isinstance(target, Run) else Run.objects.get(pk=target.run_id)
        with self._lock_run(run, visit) as locked_run:
            stored = locked_run.run if isinstance(target, Run) else self._load_record(locked_run, target)
            # Code may cancel a run twice.
            if not (self.action == RepairAction.CANCEL and locked_run.run.outcome == RunStatus.CANCELLED):
                if rejection := self.get_rejection(stored):
                    raise rejection
                self.function(locked_run, stored, actor, reason, **options)
        vars(run).update({field.attname: vars(locked_run.run)[field.attname] for field in Run._meta.concrete_fields})
        return run

    def _load_record(self, locked_run: LockedRun, target: Leg | Compensation) -> Leg | Compensation:
        if target not in (stuck_records := failures.get_stuck_records(locked_run)):
            raise CannotRepair(_('"%(label)s" is not stuck.') % {"label": target.label})
        return stuck_records[stuck_records.index(target)]

    @contextmanager
    def _lock_run(self, run: Run, visit: int | None) -> Iterator[LockedRun]:
        if (definition := run.definition) is None:
            raise self.error_type(
                _("The workflow %(workflow)s no longer exists. Restore it, or give its successor that name.")
                % {"workflow": run.workflow}
            )
        reject_own_run(run.subject, run.object_id, self.action)
        with begin_transaction() as batch:
            row = reads.fetch_rows(batch.unit.connection, definition.model, [run.object_id], Lock.WAIT).get(
                run.object_id
            )
            stored = next(iter(reads.fetch_by_id(batch.unit.connection, Run, [run.id], Lock.WAIT)), None)
            if stored is None:
                raise self.error_type(
                    _("Cannot %(action)s %(run)s: the run has been deleted.") % {"action": self.action, "run": run}
                )
            if visit not in (None, stored.visit):
                problem = _("expected visit=%(visit)s, but the run is in visit=%(visit2)s") % {
                    "visit": visit,
                    "visit2": stored.visit,
                }
                raise self.error_type(
                    _("Cannot %(action)s %(run)s: %(problem)s. Reload the run.")
                    % {"action": self.action, "run": run, "problem": problem}
                )
            yield batch.add_run(stored, definition, row)


class AttemptRepair(Repair):
    """An action on a leg or compensation whose activity is being executed."""

    def get_rejection(self, target: RepairTarget) -> OperationRejected | None:
        assert not isinstance(target, Run)
        is_running = target.status == LegStatus.RUNNING and _select_leased_job(target).exists()
        return None if is_running else _build_no_attempt_error(target)

    def _load_record(self, locked_run: LockedRun, target: Leg | Compensation) -> Leg | Compensation:
        if not (records := reads.fetch_by_id(locked_run.unit.connection, type(target), [target.id])):
            raise _build_no_attempt_error(target)
        locked_run.journal.load(records[0])
        return records[0]


class LateResultRepair(Repair):
    """An action on the leg of a ``LateResult``."""

    def get_rejection(self, target: RepairTarget) -> OperationRejected | None:
        assert isinstance(target, Leg)
        if can_have_late_result(target) and LateResult.objects.filter(id=target.id).exists():
            return None
        return CannotRepair(_('"%(label)s" has no late result to acknowledge.') % {"label": target.label})

    def _load_record(self, locked_run: LockedRun, target: Leg | Compensation) -> Leg | Compensation:
        return target  # a settled leg does not change


def _acknowledge_result(locked_run: LockedRun, leg: Leg, actor: Actor | None, reason: str) -> None:
    locked_run.add_history(HistoryKind.ACKNOWLEDGED, leg.label, actor, reason)
    locked_run.unit.changes.remove(LateResult, leg.id)


def _select_leased_job(record: Leg | Compensation) -> QuerySet[Job]:
    lookup = {"id" if isinstance(record, Leg) else "record_id": record.id}
    return Job.objects.filter(run_id=record.run_id, kind__in=ACTIVITY_JOB_KINDS, **lookup).exclude(lease_token="")


def _build_no_attempt_error(record: Leg | Compensation) -> CannotRepair:
    return CannotRepair(_('"%(label)s" has no running attempt.') % {"label": record.label})


def _abandon_attempt(locked_run: LockedRun, record: Leg | Compensation, actor: Actor | None, reason: str) -> None:
    """Clearing the job's lease token fences the attempt. Its worker notices that, and replaces the thread."""
    if (job := _select_leased_job(record).select_for_update().first()) is None:
        raise _build_no_attempt_error(record)
    locked_run.add_history(HistoryKind.ABANDONED, record.label, actor, reason, is_undo=isinstance(record, Compensation))
    error = AttemptTimeoutError("The attempt was abandoned by an operator.")
    activities.record_attempt(locked_run, job, build_in_doubt_result(job, error))


def _cancel_run(locked_run: LockedRun, run: Run, actor: Actor | None, reason: str) -> None:
    transitions.apply_transition(locked_run, RunStatus.CANCELLED, HistoryKind.CANCELLED, actor=actor, reason=reason)


def _retry_run(locked_run: LockedRun, run: Run, actor: Actor | None, reason: str, reread: bool = False) -> None:
    if reread:
        _discard_reads(locked_run)
    locked_run.add_history(HistoryKind.RETRIED, actor=actor, reason=reason)
    if run.is_body_stuck:
        run.is_body_stuck, run.transition_count = False, 0
        locked_run.wake_body()
        locked_run.add_job(JobKind.ADVANCE)
        locked_run.pass_state.has_advance_job = True
    for record in failures.get_stuck_records(locked_run):
        _reschedule_record(locked_run, record)
    failures.update_run_error(locked_run)


def _discard_reads(locked_run: LockedRun) -> None:
    run = locked_run.run
    if not run.cleanup_status and run.body_status not in (BodyStatus.PARKED, BodyStatus.RUNNABLE):
        return
    # An argument that is computed in the call, such as uuid4(), differs whatever is read.
    unstable: set[tuple[int, str]] = set()
    with suppress(CodeMismatch, ReplayInconclusive):
        unstable = {
            (drift.record.position, drift.argument)
            for drift in verify_stored_run(locked_run, collects_drifts=True)
            if drift.is_computed
        }
    try:
        drifts = verify_stored_run(locked_run, discards_reads=True, collects_drifts=True)
    except Exception as error:
        if is_transient_error(error):
            raise
        problem = _("Cannot retry %(run)s with reread=True: with current data, the replay fails.") % {"run": run}
        raise CannotRepair(f"{problem} {describe_exception(error).text}") from error
    for drift in drifts:
        if (drift.record.position, drift.argument) not in unstable:
            raise CannotRepair(
                _(
                    "Cannot retry %(run)s with reread=True: with current data, the recorded call "
                    '"%(label)s" at %(call_site)s would get different arguments. '
                    "Retry without reread, or restart the run."
                )
                % {"run": run, "label": drift.record.label, "call_site": drift.record.call_site}
            )
    load_journals([locked_run])
    discard_database_reads(locked_run.journal)


def _restart_run(locked_run: LockedRun, run: Run, actor: Actor | None, reason: str, force: bool = False) -> None:
    load_journals([locked_run])
    journal = locked_run.journal
    records: list[JournalRecord] = [*journal.steps.values(), *journal.legs.values(), *journal.undos.values()]
    if error := _get_restart_rejection(run, locked_run.row, [] if force else records):
        raise error
    transitions.apply_transition(locked_run, locked_run.get_state(), HistoryKind.RESTARTED, actor=actor, reason=reason)


def get_restart_rejections(runs: Collection[Run]) -> dict[UUID, CannotRestart]:
    """Return the error that a restart without ``force`` would raise now, for each of ``runs`` that has one."""
    connection, records, rejections = get_connection(get_database_alias()), defaultdict(list), {}
    for record in reads.fetch_journals(connection, runs) if runs else ():
        records[record.run_id].append(record)
    for definition in filter(None, {run.definition for run in runs}):
        group = [run for run in runs if run.definition is definition]
        rows = reads.fetch_rows(connection, definition.model, [run.object_id for run in group])
        for run in group:
            if error := _get_restart_rejection(run, rows.get(run.object_id), records[run.id]):
                rejections[run.id] = error
    return rejections


def _get_restart_rejection(run: Run, row: Model | None, records: list[JournalRecord]) -> CannotRestart | None:
    if run.cleanup_status:
        return CannotRestart(
            _("Cannot restart %(run)s: it is still unwinding the previous state. Try again shortly.") % {"run": run}
        )
    if row is None:
        return CannotRestart(_("Cannot restart %(run)s: its row has been deleted.") % {"run": run})
    if run.definition is None or get_run_state(run.definition, run, row) is None:
        hint = _('Restore the state, or add renamed = {"%(state)s": "new_name"}.') % {"state": run.state}
        return CannotRestart(
            _("Cannot restart %(run)s: %(workflow)s no longer has its state %(state)s. %(hint)s")
            % {"run": run, "workflow": run.workflow, "state": run.state, "hint": hint}
        )
    undo_ids = {record.id for record in records if isinstance(record, Compensation)}
    current = sorted((each for each in records if each.position > run.visit_start_position), key=attrgetter("position"))
    if not (labels := [record.label for record in current if _is_repeated(record, undo_ids)]):
        return None
    omitted = (
        _(" and %(count)s more") % {"count": len(labels) - _MAX_LISTED_STEPS} if len(labels) > _MAX_LISTED_STEPS else ""
    )
    problem = _("Restarting %(run)s would repeat finished steps that have no undo: %(labels)s") % {
        "run": run,
        "labels": ", ".join(labels[:_MAX_LISTED_STEPS]),
    }
    return CannotRestart(
        _("%(problem)s%(omitted)s. Force the restart if they may happen again.")
        % {"problem": problem, "omitted": omitted},
        labels,
    )


def _is_repeated(record: JournalRecord, undo_ids: set[UUID]) -> bool:
    """Whether nothing will undo the record's effect. A running activity counts, because it may still finish."""
    if isinstance(record, Step):
        return record.kind == StepKind.ONCE and not record.failed
    if not isinstance(record, Leg) or record.kind not in (LegKind.CHILD, LegKind.ACTIVITY, LegKind.FUNCTION):
        return False
    may_finish = record.kind == LegKind.ACTIVITY and record.status in (LegStatus.RUNNING, LegStatus.STUCK)
    was_dropped = record.disposition == Disposition.COMMITTED and record.id not in undo_ids
    has_no_undo = not record.undo_function or record.is_detached or was_dropped
    return (record.status == LegStatus.SUCCEEDED or may_finish) and has_no_undo


def _retry_record(locked_run: LockedRun, record: Leg | Compensation, actor: Actor | None, reason: str) -> None:
    locked_run.add_history(HistoryKind.RETRIED, record.label, actor, reason, is_undo=isinstance(record, Compensation))
    _reschedule_record(locked_run, record)
    failures.update_run_error(locked_run)


def _reschedule_record(locked_run: LockedRun, record: Leg | Compensation) -> None:
    locked_run.update_counts(stuck=-1)
    if isinstance(record, Compensation):  # it becomes pending, so that its group's concurrency still applies
        compensation.reschedule_undo(locked_run, record)
        return
    if record.has_unrecordable_result:
        _finish_stuck_activity(locked_run, record)
        return
    (job,) = reads.fetch_by_id(locked_run.unit.connection, Job, [record.id], Lock.WAIT)
    job.attempt_count = job.attempt_offset = job.attempt_count + job.crash_count
    job.due_at, job.crash_count, job.deferral_count = locked_run.unit.now, 0, 0
    job.cancel_requested |= record.is_cancel_requested
    record.status = LegStatus.RUNNING
    locked_run.unit.changes.save(job)
    locked_run.journal.save(record)


def _fail_activity(locked_run: LockedRun, leg: Leg, actor: Actor | None, reason: str) -> None:
    """Declare that a stuck activity did not take effect."""
    locked_run.add_history(HistoryKind.ACTIVITY_FAILED, leg.label, actor, reason)
    locked_run.update_counts(stuck=-1)
    message = f"{leg.label} was declared failed" + (f": {reason}" if reason else "")
    _finish_stuck_activity(locked_run, leg, ActivityError(message))
    failures.update_run_error(locked_run)


def _finish_stuck_activity(locked_run: LockedRun, leg: Leg, error: ActivityError | None = None) -> None:
    for join in reads.fetch_by_id(locked_run.unit.connection, Join, {leg.join_id, leg.group_id} - {None}):
        locked_run.journal.load(join)
    activities.finish_activity(locked_run, leg, leg.value, error)
    if locked_run.groups_to_fill:
        locked_run.wake_body()


def _skip_undo(locked_run: LockedRun, undo: Compensation, actor: Actor | None, reason: str) -> None:
    if not reason.strip():
        raise CannotRepair(_("Skipping an undo leaves the leg's effect in place. Give a reason."))
    locked_run.add_history(HistoryKind.UNDO_SKIPPED, undo.label, actor, reason, is_undo=True)
    locked_run.update_counts(stuck=-1)
    compensation.finish_undo(locked_run, undo, UndoStatus.SKIPPED)
    failures.update_run_error(locked_run)


REPAIRS = frozendict(
    (repair.action, repair)
    for repair in (
        Repair(RepairAction.CANCEL, Run, "sagas.cancel_run", _cancel_run, CannotCancel),
        Repair(RepairAction.RETRY, Run, "sagas.retry_run", _retry_run),
        Repair(RepairAction.RESTART, Run, "sagas.restart_run", _restart_run, CannotRestart),
        Repair(RepairAction.RETRY_ACTIVITY, Leg, "sagas.retry_run", _retry_record),
        Repair(RepairAction.FAIL_ACTIVITY, Leg, "sagas.fail_activity", _fail_activity),
        Repair(RepairAction.RETRY_UNDO, Compensation, "sagas.retry_run", _retry_record),
        Repair(RepairAction.SKIP_UNDO, Compensation, "sagas.skip_undo", _skip_undo),
        AttemptRepair(RepairAction.ABANDON_ACTIVITY, Leg, "sagas.retry_run", _abandon_attempt),
        AttemptRepair(RepairAction.ABANDON_UNDO, Compensation, "sagas.retry_run", _abandon_attempt),
        LateResultRepair(RepairAction.ACKNOWLEDGE_RESULT, Leg, "sagas.retry_run", _acknowledge_result),
    )
)
