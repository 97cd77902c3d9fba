"""Applies events to a run, including those that it holds."""

from django.core.exceptions import ValidationError

from sagas.actors import Actor
from sagas.definition.declarations import EventDefinition, State
from sagas.engine import messages, transitions, user_code
from sagas.engine.locked_run import LockedRun, load_journals
from sagas.enums import BodyStatus, HistoryKind, LegKind, LegStatus, MessageStatus, StepKind
from sagas.errors import WorkflowError
from sagas.models import Leg, Step
from sagas.replay.journal import EVENTS_ID


def apply_event(
    locked_run: LockedRun, event: EventDefinition, data: dict[str, object], recorded_data: str, actor: Actor | None
) -> None:
    _record_event(locked_run, event, _call_handler(locked_run, event, data, actor), bool(data), recorded_data, actor)


def _call_handler(
    locked_run: LockedRun, event: EventDefinition, data: dict[str, object], actor: Actor | None
) -> State | None:
    if (handler := locked_run.definition.handlers.get(event.name)) is None:
        return event.target
    return user_code.call_method(locked_run, handler, actor, data, default_target=event.target)


def _record_event(
    locked_run: LockedRun,
    event: EventDefinition,
    target: State | None,
    has_data: bool,
    recorded_data: str,
    actor: Actor | None,
) -> None:
    history_data = recorded_data if has_data else ""
    if target is not None:
        transitions.apply_transition(locked_run, target, HistoryKind.EVENT, event.name, actor=actor, data=history_data)
        return
    locked_run.add_history(HistoryKind.EVENT, event.name, actor, data=history_data)
    if locked_run.run.body_status:
        sequence_number = locked_run.next_sequence_number()
        locked_run.journal.add(
            Step, kind=StepKind.EVENT, label=event.name, value=recorded_data, sequence_number=sequence_number
        )
        locked_run.journal.changed_ids.append(EVENTS_ID)
        locked_run.wake_body()


def apply_held_events(locked_run: LockedRun) -> None:
    run = locked_run.run
    visit = locked_run.pass_state.held_events_checked_visit = run.visit
    for held, event in locked_run.get_deliverable_events():
        if run.visit != visit or not locked_run.are_conditions_met(event):
            continue
        if locked_run.definition.can_leave_state(event) and _get_started_activities(locked_run):
            return
        if held.is_published and not messages.verify_recipient(locked_run, held, event):
            continue
        locked_run.remove_held_event(held, MessageStatus.DELIVERED)
        actor = locked_run.get_user(held.actor_key)
        data = locked_run.unit.rows.decode(held.data)
        try:
            target = _call_handler(locked_run, event, data, actor)
        except (WorkflowError, ValidationError) as rejection:  # there is no sender to raise it to
            locked_run.add_history(HistoryKind.DROPPED, event.name, actor, rejection)
            locked_run.set_message_status(held, MessageStatus.REJECTED, str(rejection))
        else:  # the transition cannot be rolled back alone, so its errors fail the pass
            _record_event(locked_run, event, target, bool(data), held.data, actor)
    if run.visit == visit and run.body_status:
        _start_suspended_activities(locked_run)


def is_awaiting_activities(locked_run: LockedRun) -> bool:
    """Return whether the body has yet to receive the result of an activity that has started."""
    run, journal = locked_run.run, locked_run.journal
    if run.body_status != BodyStatus.RUNNABLE:
        return run.body_status == BodyStatus.PARKED and bool(_get_started_activities(locked_run))
    load_journals([locked_run])
    return any(leg.kind == LegKind.ACTIVITY and not leg.disposition for leg in journal.get_visit_records(journal.legs))


def _get_started_activities(locked_run: LockedRun) -> list[Leg]:
    if not locked_run.run.activity_count or not locked_run.run.body_status:
        return []
    load_journals([locked_run])
    activities = (
        leg for leg in locked_run.journal.legs.values() if leg.kind == LegKind.ACTIVITY and not leg.disposition
    )
    return [leg for leg in activities if leg.status in (LegStatus.RUNNING, LegStatus.STUCK)]


def _start_suspended_activities(locked_run: LockedRun) -> None:
    """Start the activities that were kept from starting by a held event which, in the end, did not leave the state."""
    load_journals([locked_run])
    journal = locked_run.journal
    for leg in journal.get_visit_records(journal.legs):
        if leg.kind == LegKind.ACTIVITY and leg.status == LegStatus.QUEUED:
            group = journal.joins[leg.group_id] if leg.group_id else None
            if group is None or leg.position <= group.position + group.started_count:
                locked_run.start_activity(leg)
                journal.save(leg)
