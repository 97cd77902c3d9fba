"""Ends a visit: cancels its legs, schedules its cleanup and its undos, and disposes of its unconsumed events."""

from sagas.definition import graph
from sagas.engine import compensation, legs
from sagas.engine.locked_run import LockedRun, load_journals
from sagas.enums import BodyStatus, Disposition, HistoryKind, JoinDecision, LegKind, RunStatus, StepKind, UndoStatus
from sagas.models import Step
from sagas.replay.cleanup import CleanupInfo

_TEMPORARY_STEP_KINDS = frozenset((StepKind.SNAPSHOT, StepKind.MARKER, StepKind.READS))


def end_visit(locked_run: LockedRun, outcome: str | None, is_reentered: bool, is_restart: bool) -> None:
    """If the body is parked in a ``try`` or ``with`` block, its journal stays current until its cleanup has ended."""
    run, journal = locked_run.run, locked_run.journal
    locked_run.discard_replay()
    load_journals([locked_run])
    _dispose_of_events(locked_run, is_reentered)
    assigned_fields, locked_run.pass_state.ending_fields = locked_run.pass_state.ending_fields, []
    if cleanup := CleanupInfo.load(journal):
        cleanup._replace(protected_fields=[*cleanup.protected_fields, *assigned_fields]).save(journal)
    elif run.needs_cleanup and run.body_status in (BodyStatus.PARKED, BodyStatus.RUNNABLE):
        _abandon_joins(locked_run)
        # Tasks clean up, and scopes schedule their undos, as the cleanup reaches them.
        open_legs = [
            leg for leg in legs.get_dependent_legs(locked_run) if not leg.is_settled and leg.kind != LegKind.TASK
        ]
        legs.cancel_legs(locked_run, open_legs, Disposition.VISIT_ENDED)
        CleanupInfo(run.state, run.visit, run.last_position, assigned_fields, is_restart).save(journal)
        run.cleanup_status, locked_run.pass_state.has_started_cleanup = BodyStatus.NOT_STARTED, True
    else:
        close_journal(locked_run, outcome, run.visit + 1, is_restart)
    run.body_status, run.needs_cleanup = "", False


def close_journal(locked_run: LockedRun, outcome: str | None, next_visit: int, is_restart: bool) -> None:
    """Unwind whatever remains of the journal, and start an empty one. A restart also undoes what the visit retained."""
    run, journal = locked_run.run, locked_run.journal
    end_body(locked_run)
    for undo in [undo for undo in journal.undos.values() if undo.status == UndoStatus.RETAINED]:
        if outcome == RunStatus.SUCCEEDED:
            journal.delete(undo)
        elif outcome or (is_restart and undo.position > run.visit_start_position):
            compensation.schedule_undo(locked_run, undo)
    events = [event for event in journal.iter_unconsumed_events() if event.visit == next_visit]
    run.visit_start_position, run.changed_positions = run.last_position, []
    for event in events:
        run.last_position = event.position = run.last_position + 1
        journal.save(event)


def end_body(locked_run: LockedRun) -> None:
    """Cancel the legs that the body left running, and unwind the scopes that it left open."""
    journal = locked_run.journal
    locked_run.discard_replay()
    if locked_run.run.last_position == locked_run.run.visit_start_position:
        return
    _abandon_joins(locked_run)
    dependent = legs.get_dependent_legs(locked_run)
    legs.cancel_legs(locked_run, [leg for leg in dependent if leg.kind != LegKind.TASK], Disposition.SCOPE_UNWOUND)
    legs.cancel_legs(locked_run, [leg for leg in dependent if leg.kind == LegKind.TASK], Disposition.SCOPE_UNWOUND)
    for step in journal.get_visit_records(journal.steps):
        if step.kind in _TEMPORARY_STEP_KINDS:
            journal.delete(step)


def _abandon_joins(locked_run: LockedRun) -> None:
    for join in locked_run.journal.get_visit_records(locked_run.journal.joins):
        if not join.decision:
            legs.decide_join(locked_run, join, JoinDecision.ABANDONED)


def _dispose_of_events(locked_run: LockedRun, is_reentered: bool) -> None:
    """Carry the unconsumed events over to the next visit of the same state, or else mark each as dropped."""
    run, journal = locked_run.run, locked_run.journal
    for leg in journal.get_visit_records(journal.legs):
        # The body has not received an event that was consumed for a join which is still undecided.
        if leg.event_id in journal.steps and leg.join_id and not journal.joins[leg.join_id].decision:
            journal.release_event(journal.steps[leg.event_id])
    for event in [event for event in journal.iter_unconsumed_events() if event.visit == run.visit]:
        if is_reentered and _is_awaitable(locked_run, event):
            event.visit += 1
            journal.save(event)
        elif _is_awaitable(locked_run, event):
            locked_run.add_history(
                HistoryKind.DROPPED, event.label, reason="no wait_for() consumed it", data=event.value
            )


def _is_awaitable(locked_run: LockedRun, step: Step) -> bool:
    """An event that only its handler uses has had its whole effect."""
    definition, event = locked_run.definition, locked_run.definition.get_event(step.label)
    if event is None or event.name not in definition.handlers:
        return True
    body = definition.bodies.get(locked_run.run.state)
    has_wait = any(leg.kind == LegKind.EVENT and leg.label == step.label for leg in locked_run.journal.legs.values())
    return has_wait or (body is not None and event.name in graph.get_referenced_names(definition, body))
