"""What entering, completing and leaving a saga scope does to its legs."""

from sagas.call_sites import get_call_site
from sagas.enums import Disposition, LegKind
from sagas.errors import CodeMismatch
from sagas.models import Leg
from sagas.replay.driver import Replay, Suspending, get_replay
from sagas.replay.journal import Journal, MarkerKey
from sagas.replay.source import get_call_position
from sagas.replay.tasks import ScopeState


def check_scope_open(scope: ScopeState, name: str) -> Replay:
    replay = get_replay(f"{name}()")
    if not scope.is_open:
        hint = "Call it inside `async with begin_saga() as saga:`, before saga.complete()."
        raise replay.fail(f"{name}() at {get_call_site()} is outside its scope.", hint, code="scope_closed")
    return replay


def enter_scope(replay: Replay, scope: ScopeState) -> None:
    scope.task, scope.code = replay.task, get_call_position()[0]
    scope.outer = next((each for each in reversed(scope.task.scopes) if each.is_open), None)
    scope.depth, scope.is_open = len(scope.task.scopes) + 1, True
    scope.task.scopes.append(scope)


def complete_scope(replay: Replay, scope: ScopeState, keep: bool) -> None:
    if scope.is_interrupted:
        return  # cleanup cannot complete a scope of the visit that has ended
    journal = replay.journal
    replay.check_awaited(state for state in scope.legs if state.scope and state.is_registered)
    legs = [state.leg for state in scope.legs] if journal.markers else []
    for leg in [*legs, *journal.iter_descendants(legs)]:
        if leg.is_cancel_requested and MarkerKey.for_scope_exit(leg, scope.depth, False) in journal.markers:
            raise _abort_mismatch(replay, scope, leg, "was unwound by an earlier pass, but the replay completes it")
    scope.is_open, scope.is_complete, scope.keep = False, True, keep
    replay.commit_scope(scope)
    for outer in scope.task.scopes:
        if outer.task is not scope.task:
            outer.completed_in_tasks.append(scope)


def exit_scope(replay: Replay, scope: ScopeState) -> Suspending:
    journal = replay.journal
    for inner in scope.completed_in_tasks if scope.is_open else ():
        replay.commit_scope(inner)  # its task may have been detached since it completed
    replay.task.scopes.remove(scope)
    scope.is_open = False
    if scope.is_complete:
        replay.commit_scope(scope)
    else:
        _commit_detached_legs(replay, scope)
    own_legs, descendants = _get_legs_to_cancel(journal, scope)
    legs = [*own_legs, *descendants]
    # A scope in a task transfers nothing, because the task itself is a leg of the outer scope.
    if scope.outer is not None and scope.outer.task is scope.task:
        transfers_all = scope.is_complete and not scope.keep
        scope.outer.legs += [state for state in scope.legs if transfers_all or state.leg.kind == LegKind.TASK]
    if not legs:
        return
    first_leg = min(legs, key=lambda leg: leg.position)
    key = MarkerKey.for_scope_exit(first_leg, scope.depth, scope.is_complete)
    if key not in journal.markers:
        with replay.engine:
            journal.set_marker(key, "0")
    if replay.unrecorded_writes.has_any():
        yield from _exit_after_unrecorded_writes(replay, scope, own_legs, descendants)
        return
    _cancel_legs(replay, scope, own_legs, descendants)
    if journal.markers[key].value == "0" and not all(map(journal.is_unwound, legs)):
        replay.prepare_wait()
    replay.save_assignments()
    yield from replay.wait(first_leg, replay.get_unwinding_poll(legs), key)


def _exit_after_unrecorded_writes(
    replay: Replay, scope: ScopeState, own_legs: list[Leg], descendants: list[Leg]
) -> Suspending:
    """The writes must happen once. If the unwinding has to wait, they are rolled back for the next replay to repeat."""
    journal, writes = replay.journal, replay.unrecorded_writes
    remaining = [leg for leg in (*own_legs, *descendants) if not _is_compensated(journal, leg)]
    is_idle = not journal.run.cancelling_count and journal.run.pending_undo_count == len(writes.undos)
    must_wait = any(not leg.is_settled and leg.kind in (LegKind.CHILD, LegKind.ACTIVITY) for leg in remaining)
    with replay.engine:
        is_unwound = not remaining
        if remaining and is_idle and not must_wait:
            _cancel_legs(replay, scope, own_legs, descendants)
            is_unwound = writes.call_pending_undos()
        if is_unwound:
            replay.item.refresh_without_snapshot(replay.task)
            replay.expire_rows_at(own_legs[0] if own_legs else descendants[0])
            return
        writes.roll_back()
    _cancel_legs(replay, scope, own_legs, descendants)
    yield from replay.restart_replay()


def _get_legs_to_cancel(journal: Journal, scope: ScopeState) -> tuple[list[Leg], list[Leg]]:
    """Return the scope's own legs and those of its tasks. Every replay finds the same ones."""

    def must_unwind(leg: Leg, depth: int) -> bool:
        is_on_stack = leg.scope_depth >= depth and journal.get_registered_undo(leg) is not None
        return leg.is_cancel_requested or leg.is_outstanding or is_on_stack

    states = [state for state in scope.legs if not state.leg.is_detached]
    if scope.is_complete:
        legs = [state.leg for state in states if state.scope or state.leg.kind == LegKind.TASK]
        legs = [leg for leg in legs if not leg.is_settled or leg.disposition == Disposition.SCOPE_COMPLETED]
        return legs, [leg for leg in journal.iter_descendants(legs) if must_unwind(leg, 0)]
    for state in states:
        state.unregister()
    legs = [state.leg for state in states]
    descendants = [leg for leg in journal.iter_descendants(legs) if must_unwind(leg, scope.depth)]
    return [leg for leg in legs if must_unwind(leg, scope.depth)], descendants


def _is_compensated(journal: Journal, leg: Leg) -> bool:
    return leg.is_cancel_requested and journal.is_unwound(leg) and journal.get_registered_undo(leg) is None


def _cancel_legs(replay: Replay, scope: ScopeState, own_legs: list[Leg], descendants: list[Leg]) -> None:
    with replay.engine:
        replay.host.cancel_legs(
            own_legs, Disposition.SCOPE_COMPLETED if scope.is_complete else Disposition.SCOPE_UNWOUND
        )
        replay.host.cancel_legs(descendants, Disposition.CANCELLED)


def _commit_detached_legs(replay: Replay, scope: ScopeState) -> None:
    for state in scope.legs:
        if state.scope and state.leg.disposition == Disposition.COMMITTED:
            raise _abort_mismatch(
                replay, scope, state.leg, "was completed by an earlier pass, but the replay unwinds it"
            )
    if settled := list(replay.journal.iter_settled(state.leg for state in scope.legs if state.leg.is_detached)):
        with replay.engine:
            replay.host.commit_legs(settled, False)


def _abort_mismatch(replay: Replay, scope: ScopeState, leg: Leg, difference: str) -> BaseException:
    problem = (
        f'The scope at {scope.call_site}, with its leg "{leg.label}", {difference}. The body took a different path.'
    )
    hint = 'Record what it branches on, as in once("label", function), and retry the run.'
    return replay.guard.abort(CodeMismatch(problem, hint, code="scope_changed", subject=leg.label))
