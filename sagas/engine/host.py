"""Executes a visit's body: the engine's side of a replay."""

from collections.abc import Callable, Sequence
from functools import partial

from django.db import Error

from sagas.engine import compensation, dry_run, events, legs, lifecycle, replays, transitions, user_code, visits
from sagas.engine.locked_run import LockedRun, load_journals
from sagas.engine.unit_of_work import UnitOfWork
from sagas.enums import BodyStatus, HistoryKind, RunStatus
from sagas.models import Compensation, Join, Leg
from sagas.replay.cleanup import CleanupAbandoned, CleanupInfo
from sagas.replay.driver import Replay
from sagas.rows.state import FieldValues
from sagas.serialization.exceptions import encode_error
from sagas.serialization.failures import describe_exception


class EngineHost:
    """The ``ReplayHost`` of a pass."""

    def __init__(self, locked_run: LockedRun) -> None:
        self._locked_run = locked_run
        self.journal = locked_run.journal
        self.definition = locked_run.definition
        self.get_current_row = locked_run.get_current_row
        self.settle_leg = partial(legs.settle_leg, locked_run)
        self.cancel_legs = partial(legs.cancel_legs, locked_run)
        self.detach_leg = partial(legs.detach_leg, locked_run)
        self.attach_leg = partial(legs.attach_leg, locked_run)
        self.decide_join = partial(legs.decide_join, locked_run)
        self.schedule_timeout = partial(legs.schedule_timeout, locked_run)
        self.report_skipped_cleanup = partial(_report_skipped_cleanup, locked_run)
        self._verified_unit: UnitOfWork | None = None
        self.call_undos = partial(compensation.call_undos_early, locked_run)

    @property
    def transaction(self) -> UnitOfWork:
        return self._locked_run.unit

    def call_step(self, label: str, function: Callable[[], str], actor_key: str) -> str:
        with self._locked_run.start_span("step", label):
            return user_code.call_function(self._locked_run, function, actor_key)

    def save_item(self, values: FieldValues, is_final: bool) -> None:
        if is_final:
            self._locked_run.pass_state.final_assignments = values
        else:
            self.transaction.resume_flushing()
            user_code.save_item(self._locked_run, values)

    def start_leg(self, leg: Leg) -> None:
        locked_run = self._locked_run
        legs.start_leg(locked_run, leg)
        if locked_run.unit.has_savepoints and locked_run.pass_state.pending_children:
            flush_changes(locked_run)
            locked_run.unit.record_child_flush()

    def fill_group(self, group: Join) -> Leg | None:
        leg = legs.fill_group(self._locked_run, group)
        flush_children(self._locked_run)
        return leg

    def commit_legs(self, settled_legs: Sequence[Leg], keep: bool, /) -> None:
        legs.commit_legs(self._locked_run, settled_legs, keep)
        flush_changes(self._locked_run)

    def finish_undos(self, undos: Sequence[Compensation]) -> None:
        for undo in undos:
            undo.attempts += 1
            compensation.finish_undo(self._locked_run, undo)

    def decode_scalar(self, text: str) -> object:
        return self.transaction.rows.decode(text)

    def verify_replay(self) -> None:
        replay = self._locked_run.replay
        if replay is not None and self._verified_unit is not self.transaction:
            self._verified_unit = self.transaction
            dry_run.verify_stored_run(self._locked_run)


def flush_changes(locked_run: LockedRun) -> None:
    """Let the project's queries and calls see what the engine has done, where the transaction's mode allows."""
    unit, replay = locked_run.unit, locked_run.replay
    if unit.has_savepoints and not (replay and replay.unrecorded_writes.has_savepoint):
        for child in lifecycle.start_children(unit, [locked_run]):
            lifecycle.finalize_run(child)
            del unit.reserved_rows[child.run.subject, child.run.object_id]
        unit.flush_for_user_code()


def flush_children(locked_run: LockedRun) -> None:
    if locked_run.pass_state.pending_children:
        flush_changes(locked_run)


def run_body(locked_run: LockedRun, defers_undos: bool = False) -> bool:
    """Advance the body as far as possible. With ``defers_undos``, stop and return true when it waits for undos."""
    run = locked_run.run
    if (body := replays.get_body(locked_run)) is None:
        run.body_status = ""
        return False
    load_journals([locked_run])
    while run.body_status in (BodyStatus.NOT_STARTED, BodyStatus.RUNNABLE):
        replay = _run_replay(locked_run, body)
        if replay.is_finished:
            _finish_body(locked_run, replay, body)
            return False
        run.body_status, run.needs_cleanup = BodyStatus.PARKED, replay.needs_cleanup
        _park(locked_run, replay, body)
        if defers_undos and run.pending_undo_count and not run.cancelling_count:
            return True
        compensation.start_pending_undos(locked_run)
    run.transition_count = 0
    return False


def run_cleanup(locked_run: LockedRun) -> None:
    """Advance the ``finally`` blocks and scopes of the body whose visit has ended."""
    run, journal = locked_run.run, locked_run.journal
    load_journals([locked_run])
    cleanup = CleanupInfo.load(journal)
    journal.cleanup_visit = cleanup.visit if cleanup else 0
    try:
        body = replays.get_body(locked_run)
        while body is not None and not (replay := _run_replay(locked_run, body)).is_finished:
            run.cleanup_status = BodyStatus.PARKED
            _park(locked_run, replay, body)
            compensation.start_pending_undos(locked_run)
            if run.cleanup_status == BodyStatus.PARKED:
                return
        user_code.save_final_assignments(locked_run)
    except Exception as error:
        # A bug in the cleanup itself makes the run stuck, as any other does.
        failed_replay = locked_run.replay
        locked_run.unit.monitor.raise_if_failed()
        if isinstance(error, Error) or not (
            failed_replay is None or failed_replay.is_replaying or isinstance(error, CleanupAbandoned)
        ):
            raise
        if failed_replay is not None and failed_replay.unrecorded_writes.has_any():
            failed_replay.unrecorded_writes.roll_back()
        locked_run.pass_state.final_assignments = {}
        _report_skipped_cleanup(
            locked_run, str(error) if isinstance(error, CleanupAbandoned) else describe_exception(error).text
        )
    finally:
        journal.cleanup_visit = 0
    run.cleanup_status = ""
    visits.close_journal(locked_run, run.outcome, run.visit, cleanup is not None and cleanup.is_restart)
    compensation.start_pending_undos(locked_run)


def _report_skipped_cleanup(locked_run: LockedRun, reason: str) -> None:
    locked_run.add_history(HistoryKind.CLEANUP_SKIPPED, reason=reason)


def _run_replay(locked_run: LockedRun, body: Callable[..., object]) -> Replay:
    flush_changes(locked_run)
    replay = locked_run.replay = locked_run.replay or replays.create_replay(locked_run, EngineHost(locked_run), body)
    with locked_run.unit.activate_run(locked_run.run.id):
        replay.run()
    return replay


def _park(locked_run: LockedRun, replay: Replay, body: Callable[..., object]) -> None:
    user_code.require_row(locked_run, body.__name__)
    if replay.must_restart:
        locked_run.discard_replay()
        if not locked_run.is_compensating:
            locked_run.wake_body()


def _finish_body(locked_run: LockedRun, replay: Replay, body: Callable[..., object]) -> None:
    run, name = locked_run.run, body.__name__
    run.needs_cleanup = False
    if replay.error is not None:
        if locked_run.definition.function:
            locked_run.pass_state.final_assignments = {"result": encode_error(replay.error)}
        transitions.apply_transition(locked_run, RunStatus.FAILED, HistoryKind.BODY, name, reason=replay.error.message)
        return
    target, visit = user_code.validate_next_state(locked_run.definition, replay.result, body), run.visit
    if target is None or (locked_run.get_current_row() is not None and locked_run.has_leaving_event()):
        user_code.require_row(locked_run, name)
        user_code.save_final_assignments(locked_run)
        visits.end_body(locked_run)
        run.body_status = ""
        if target is not None:
            events.apply_held_events(locked_run)
    if target is not None and run.visit == visit:
        transitions.apply_transition(locked_run, target, HistoryKind.BODY, name)
