"""Handles: what a body has while a leg, task, sleep or ``wait_for`` is in progress."""

from collections.abc import Collection, Generator
from typing import cast
from uuid import UUID

from sagas.enums import LegKind, LegStatus
from sagas.errors import WorkflowCancelled, WorkflowError
from sagas.models import Step
from sagas.replay.driver import Replay
from sagas.replay.identity import Identifiable
from sagas.replay.journal import EVENTS_ID
from sagas.replay.scheduling import ReadyTime, get_record_time
from sagas.replay.tasks import LegState

_NOT_DECODED = sentinel("_NOT_DECODED")


class Handle[T](Identifiable):
    def __init__(self, replay: Replay, state: LegState) -> None:
        self.label = state.label
        self.state = state
        self._replay = replay
        self._result: object = _NOT_DECODED

    def __repr__(self) -> str:
        return f"<Handle {self.label}>"

    def get_identity_parts(self) -> object:
        return self.state.leg.position

    @property
    def result(self) -> T:
        """The result of a handle that has been awaited or has won a join. Raises the error of one that failed."""
        replay, state = self._replay, self.state
        if not state.is_result_available:
            raise replay.fail(
                f'"{self.label}" has no result yet.', "Await it, or a join of it, first.", code="no_result"
            )
        if not state.has_succeeded:
            raise replay.prepare_raise(get_error(replay, state))
        if self._result is _NOT_DECODED:
            self._result = replay.decode_value(state.leg)
        return cast(T, self._result)

    def __await__(self) -> Generator[object, None, T]:
        replay, state, leg = self._replay, self.state, self.state.leg
        replay.prepare_wait()
        replay.check_interruption()
        state.unregister()
        yield from replay.wait(leg, self._poll, get_ready_time=lambda: get_ready_time(replay, state))
        replay.task.record_completions((leg,))
        state.is_result_available = True
        return self.result

    def _poll(self) -> Collection[UUID]:
        replay, leg = self._replay, self.state.leg
        if not leg.is_awaited:
            leg.is_awaited = True
            replay.journal.save(leg)
            reattach_leg(replay, self.state)
        if consume_event(replay, self.state) or leg.is_settled:
            return ()
        return (EVENTS_ID if leg.kind == LegKind.EVENT else leg.id,)


def get_error(replay: Replay, state: LegState) -> WorkflowError:
    if state.leg.status == LegStatus.SUCCEEDED:
        return WorkflowCancelled(f"{state.label} lost its join and was cancelled")
    return replay.decode_error(state.leg)


def reattach_leg(replay: Replay, state: LegState) -> None:
    """A detached loser that is awaited again belongs to its scope again."""
    if state.leg.is_detached and (state.scope is None or state.scope.is_open):
        with replay.engine:
            replay.host.attach_leg(state.leg)


def get_ready_time(replay: Replay, state: LegState) -> ReadyTime | None:
    """Return when the leg settled. For a ``wait_for``, that is when the event that it can consume arrived."""
    return get_record_time(_find_event(replay, state) or state.leg)


def _find_event(replay: Replay, state: LegState) -> Step | None:
    if state.leg.kind != LegKind.EVENT or state.leg.is_settled:
        return None
    renamed, events = replay.host.definition.renamed, replay.journal.iter_unconsumed_events()
    return next((each for each in events if renamed.get(each.label, each.label) == state.label), None)


def consume_event(replay: Replay, state: LegState) -> bool:
    """A ``wait_for`` consumes an event only while it is awaited, so an abandoned one consumes none."""
    journal, leg = replay.journal, state.leg
    if (event := _find_event(replay, state)) is None:
        return False
    event.is_consumed, leg.event_id = True, event.id
    journal.save(event)
    with replay.engine:
        replay.host.settle_leg(leg, event.value)
    leg.settled_at, leg.sequence_number = event.created_at, event.sequence_number
    return True


def release_event(replay: Replay, state: LegState) -> None:
    """Reverse ``consume_event`` for a ``wait_for`` that did not win its join."""
    journal, leg = replay.journal, state.leg
    assert leg.event_id is not None
    journal.release_event(journal.steps[leg.event_id])
    leg.status, leg.settled_at, leg.value, leg.event_id = LegStatus.RUNNING, None, "", None
    journal.save(leg)
