"""Waits for several handles: all of them, a quorum, or the first to finish."""

import inspect
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from datetime import timedelta
from enum import Enum
from functools import partial
from typing import cast
from uuid import UUID

from sagas.call_sites import get_call_site
from sagas.definition.business_time import BusinessTime
from sagas.definition.datetimes import resolve_datetime
from sagas.enums import Disposition, JoinDecision, JoinKind, LegKind, LegStatus
from sagas.errors import CodeMismatch, JoinError, JoinTimeout, UsageError, WorkflowError
from sagas.models import Join
from sagas.primitives.handles import Handle, consume_event, get_error, get_ready_time, reattach_leg, release_event
from sagas.primitives.legs import ActivityWork, FunctionWork, run, start_task
from sagas.replay.driver import Replay, Suspending, get_replay
from sagas.replay.identity import NO_ROWS, Identity, compute_digest
from sagas.replay.journal import EVENTS_ID
from sagas.replay.scheduling import ReadyTime
from sagas.replay.tasks import LegState, Pending

type Handles = list[Handle[object]]

_MAX_LISTED_LABELS = 20


class Losers(Enum):
    CANCEL = "cancel"
    CONTINUE = "continue"


class Wait[T](Pending):
    """A join or a group. It is recorded when it is awaited."""

    def __init__(self, replay: Replay, name: str) -> None:
        self._replay = replay
        self._name = name
        self._call_site = get_call_site()
        self._get_result: Callable[[], object] | None = None
        self.register(replay.task)

    def get_unawaited_error(self) -> UsageError:
        problem = f"{self._name}() at {self._call_site} was never awaited."
        return UsageError(problem, "Write `await` before it.", code="not_awaited", subject=self._call_site)

    def __await__(self) -> Generator[object, None, T]:
        self._replay.prepare_wait()
        self._replay.check_interruption()
        self.unregister()
        if self._get_result is None:
            self._get_result = yield from self._wait()
        return cast(T, self._get_result())

    def _wait(self) -> Suspending[Callable[[], object]]:
        """Return a function that gives the result, or raises the error, each time that the wait is awaited."""
        raise NotImplementedError

    def _get_results(self, handles: Handles) -> list[object]:
        for handle in handles:
            self._replay.host.transaction.rows.expect_value(handle.state.leg.value)
        return [handle.result for handle in handles]

    def _reject_argument(self, parameter: str, expected: str, value: object) -> BaseException:
        problem = f"{self._name}() at {self._call_site}: {parameter} must be {expected}; got {value!r}."
        return self._replay.fail(problem, code="invalid_argument")


class JoinWait[T](Wait[T]):
    def __init__(
        self,
        name: str,
        kind: JoinKind,
        arguments: Sequence[object],
        required_count: int | None = None,
        losers: Losers = Losers.CANCEL,
        timeout: timedelta | BusinessTime | None = None,
        returns_list: bool = False,
    ) -> None:
        replay = get_replay(f"{name}()")
        if len(arguments) == 1 and isinstance(arguments[0], Iterable) and not inspect.iscoroutine(arguments[0]):
            self._handles = _start_all(replay, name, arguments[0])
            returns_list |= kind == JoinKind.ALL
        else:
            self._handles = _start_all(replay, name, arguments)
        super().__init__(replay, name)
        self._kind = kind
        self._handles_by_state = {handle.state: handle for handle in self._handles}
        self._states = list(self._handles_by_state)
        self._required_count = len(self._states) if required_count is None else required_count
        self._losers = losers
        self._timeout = timeout
        self._returns_list = returns_list
        self._event_states = [state for state in self._states if state.leg.kind == LegKind.EVENT]
        # The legs that another undecided join counts. None until the legs have been attached.
        self._shared_ids: list[UUID] | None = None
        self._poll_unwinding: Callable[[], Collection[UUID]] | None = None
        if type(self._required_count) is not int or not 0 <= self._required_count <= len(self._states):
            expected = f"an integer from 0 to {len(self._states)}, the number of handles"
            raise self._reject_argument("n", expected, required_count)
        if not isinstance(losers, Losers):
            raise self._reject_argument("losers", "Losers.CANCEL or Losers.CONTINUE", losers)

    def _wait(self) -> Suspending[Callable[[], object]]:
        replay = self._replay
        join = self._get_record()
        for state in self._states:
            state.unregister()
        yield from replay.wait(join, partial(self._poll, join), get_ready_time=partial(self._get_ready_time, join))
        winners = self._get_winners(join)
        losers = self._get_losers(join, winners)
        for state in losers if self._losers is Losers.CANCEL else ():
            state.has_lost = True
        is_all_met = join.decision == JoinDecision.MET and self._kind == JoinKind.ALL
        available = self._states if is_all_met or join.decision == JoinDecision.FAILED else winners
        for state in available:
            state.is_result_available = True
        has_timed_out = join.decision == JoinDecision.TIMED_OUT
        replay.task.record_completions(state.leg for state in (losers if has_timed_out else available))
        return lambda: self._build_result(join, winners, losers)

    def _get_record(self) -> Join:
        replay = self._replay
        positions = sorted(state.leg.position for state in self._states)
        identity = Identity(NO_ROWS, compute_digest(f"{self._kind} {self._required_count} {positions}"))
        join = replay.match_record(Join, self._kind, self._name, identity)
        if join is None:
            join = replay.add_record(Join, self._kind, self._name, identity, call_site=self._call_site)
            if self._timeout is not None:
                with replay.engine:
                    join.deadline = resolve_datetime(self._timeout, replay.journal.now, f"timeout at {self._call_site}")
                    replay.host.schedule_timeout(join)
        elif join.arguments_digest != identity.arguments:
            if join.decision:
                problem = (
                    f"The join {join.label} (created at {join.call_site}) was decided over {join.total_count} legs, "
                    f"but the replay passed different legs to {self._name}() at {self._call_site}."
                )
                hint = 'Restore the old legs for parked runs, guard the edit with patched("name"), and retry the run.'
                raise replay.guard.abort(CodeMismatch(problem, hint, code="join_changed"))
            join.kind, join.label, join.arguments_digest = self._kind, self._name, identity.arguments
        return join

    def _get_ready_time(self, join: Join) -> ReadyTime | None:
        """Return when the join could be decided or, if it cannot be yet, when it could consume an event."""
        if join.decision:
            return None
        states = self._states if self._may_be_decidable(join) else self._event_states
        times = {state: time for state in states if (time := get_ready_time(self._replay, state))}
        counted_times = sorted(
            time
            for state, time in times.items()
            if self._kind == JoinKind.FIRST or state.has_succeeded or not state.leg.is_settled
        )
        if 0 < self._required_count <= len(counted_times):
            return counted_times[self._required_count - 1]
        if len(times) == len(self._states):
            return max(times.values(), default=None)
        if join.expired and join.deadline is not None:
            return join.deadline.timestamp(), sys.maxsize
        return min((time for state, time in times.items() if not state.leg.is_settled), default=None)

    def _may_be_decidable(self, join: Join) -> bool:
        """This takes constant time, because each task of a wide join asks for the ready time when it finishes."""
        if self._shared_ids != []:  # the engine's counts omit some legs
            return True
        max_succeeded_count = join.succeeded_count + len(self._event_states)
        max_settled_count = max_succeeded_count + join.failed_count
        eligible_count = max_settled_count if self._kind == JoinKind.FIRST else max_succeeded_count
        return eligible_count >= self._required_count or max_settled_count >= len(self._states)

    def _poll(self, join: Join) -> Collection[UUID]:
        replay = self._replay
        if not join.decision:
            must_count = self._shared_ids is None or bool(self._shared_ids)
            self._shared_ids = self._attach_legs(join) if self._shared_ids is None else self._shared_ids
            consumers = [state for state in self._event_states if consume_event(replay, state)]
            # The engine's counts may include a leg that this replay no longer passes to the join.
            if must_count or join.compute_decision():
                self._update_counts(join)
            if not join.compute_decision():
                return [join.id, *self._shared_ids, *[EVENTS_ID] * bool(self._event_states)]
            self._decide(join, consumers)
        if self._poll_unwinding is None:
            losers = self._get_losers(join, self._get_winners(join)) if self._losers is Losers.CANCEL else []
            legs = [state.leg for state in losers]
            legs += [leg for leg in replay.journal.iter_descendants(legs) if leg.is_cancel_requested]
            self._poll_unwinding = replay.get_unwinding_poll(legs)
        return self._poll_unwinding()

    def _attach_legs(self, join: Join) -> list[UUID]:
        """Make the engine count the legs in ``join``. Return the ids of those that another undecided join counts."""
        journal, shared_ids = self._replay.journal, []
        for state in self._states:
            leg = state.leg
            # The body has already received the event of a settled wait_for(), so it is not consumed for this join.
            if leg.join_id == join.id or (leg.kind == LegKind.EVENT and leg.is_settled):
                continue
            if leg.join_id in journal.joins and not journal.joins[leg.join_id].decision:
                leg.is_awaited = True
                shared_ids.append(leg.id)
            else:
                leg.join_id = join.id
            reattach_leg(self._replay, state)
            journal.save(leg)
        join.total_count, join.required_count = len(self._states), self._required_count
        return shared_ids

    def _get_winners(self, join: Join) -> list[LegState]:
        states_by_position = {state.leg.position: state for state in self._states}
        return [states_by_position[position] for position in join.winner_positions]

    def _update_counts(self, join: Join) -> None:
        settled = [state for state in self._states if state.leg.is_settled]
        join.succeeded_count = sum(state.has_succeeded for state in settled)
        join.failed_count = len(settled) - join.succeeded_count
        self._replay.journal.save(join)

    def _decide(self, join: Join, consumers: list[LegState]) -> None:
        replay, decision = self._replay, join.compute_decision()
        assert decision is not None
        settled = [state for state in self._states if state.leg.is_settled]
        settled.sort(key=lambda state: (state.leg.settled_at, state.leg.sequence_number))
        winners = settled if decision == JoinDecision.TIMED_OUT else []
        if decision == JoinDecision.MET and self._kind != JoinKind.ALL:
            eligible = [state for state in settled if self._kind == JoinKind.FIRST or state.has_succeeded]
            winners = eligible[: self._required_count]
            for state in consumers:
                if state not in winners:
                    release_event(replay, state)
        with replay.engine:
            replay.host.decide_join(join, decision, [state.leg for state in winners])
            losers = [state.leg for state in self._get_losers(join, winners)]
            if self._losers is Losers.CANCEL:
                replay.host.cancel_legs(losers, Disposition.CANCELLED)
            else:
                for leg in losers:
                    replay.host.detach_leg(leg)

    def _get_losers(self, join: Join, winners: list[LegState]) -> list[LegState]:
        is_quorum_met = join.decision == JoinDecision.MET and self._kind == JoinKind.QUORUM
        if not is_quorum_met and join.decision != JoinDecision.TIMED_OUT:
            return []
        winner_set = set(winners)
        others = [state for state in self._states if state not in winner_set]
        return [
            state for state in others if state.leg.status != LegStatus.FAILED or state.leg.disposition or join.expired
        ]

    def _build_result(self, join: Join, winners: list[LegState], losers: list[LegState]) -> object:
        if join.decision == JoinDecision.TIMED_OUT:
            labels = _format_labels([state.label for state in losers])
            raise self._replay.prepare_raise(JoinTimeout(f"{self._name} timed out waiting for {labels}"))
        if join.decision == JoinDecision.FAILED:
            raise self._replay.prepare_raise(build_join_error(self._replay, self._states))
        if self._kind == JoinKind.ALL:
            results = self._get_results(self._handles)
            return results if self._returns_list else tuple(results)
        handles = [self._handles_by_state[state] for state in winners]
        return handles if self._returns_list else handles[0]


def build_join_error(replay: Replay, states: list[LegState]) -> WorkflowError:
    failed = [state for state in states if not state.has_succeeded]
    if all(state.leg.kind == LegKind.TASK for state in states):
        return get_error(replay, failed[0])
    failed.sort(key=lambda state: state.leg.position)
    errors = [get_error(replay, state) for state in failed]
    reasons = _format_labels([f"{state.label} ({error.message})" for state, error in zip(failed, errors, strict=True)])
    return JoinError(f"{len(failed)} of {len(states)} failed: {reasons}", errors)


def _format_labels(labels: list[str]) -> str:
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return ", ".join(labels[:_MAX_LISTED_LABELS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _start_all(replay: Replay, name: str, arguments: Iterable[object]) -> Handles:
    remaining = iter(arguments)
    try:
        return [_start(replay, name, argument) for argument in remaining]
    finally:
        if isinstance(arguments, (list, tuple)):  # a generator has not created the remaining coroutines
            for coroutine in filter(inspect.iscoroutine, remaining):
                coroutine.close()  # otherwise Python warns that it was never awaited


def _start(replay: Replay, name: str, argument: object) -> Handle[object]:
    if isinstance(argument, Handle):
        return argument
    if isinstance(argument, ActivityWork | FunctionWork):
        return run(argument.name, argument)
    if inspect.iscoroutine(argument):
        return start_task(argument)
    hint = "Pass handles from run(), start_task(), sleep() or wait_for(), separately or as one list."
    if isinstance(argument, Wait):
        hint = "To nest a join or group, await it in an async def and pass a call of that function."
    raise replay.fail(
        f"{name}() at {get_call_site()} was given {type(argument).__name__}.", hint, code="invalid_argument"
    )
