"""Starts what a body can wait for: legs, tasks, sleeps and waits for an event."""

import inspect
from collections.abc import Coroutine, Mapping
from datetime import datetime, timedelta
from functools import partial
from types import CodeType
from typing import Any, overload

from django.db.models import Model

from sagas.call_sites import get_call_site
from sagas.definition import registry
from sagas.definition.activities import ActivityDefinition
from sagas.definition.business_time import BusinessTime
from sagas.definition.datetimes import resolve_datetime
from sagas.definition.declarations import EventDefinition
from sagas.enums import LegKind, LegStatus
from sagas.errors import UsageError
from sagas.models import Leg
from sagas.primitives.handles import Handle
from sagas.replay.drift import CallArguments
from sagas.replay.driver import Replay, get_replay
from sagas.replay.identity import NO_ROWS, Identity, compute_identity
from sagas.replay.journal import MarkerKey
from sagas.replay.segments import EntryKind
from sagas.replay.source import CallSyntax, get_call_position, get_call_syntax
from sagas.replay.step_calls import StepAssignments, call_step, replay_assignments, replay_effects
from sagas.replay.tasks import LegState, Pending, ScopeState
from sagas.replay.work import BoundActivity, BoundCall, BoundFunction, encode_undo
from sagas.serialization import codec
from sagas.serialization.calls import StoredCall

type Work = Model | BoundCall | partial[object]
type Call[T] = ActivityWork[T] | FunctionWork[T] | partial[T]

# Sleeps and waits for an event are matched by their order in the task.
_ORDER_IDENTITY = Identity(NO_ROWS, "")


class ActivityWork[T](BoundActivity):
    """An activity call whose result has the type ``T``."""


class FunctionWork[T](BoundFunction):
    """A call of a durable function whose result has the type ``T``."""


@overload
def run[M: Model](label: str, work: M, workflow: type | None = None) -> Handle[M]: ...
@overload
def run[T](label: str, work: Call[T], workflow: None = None) -> Handle[T]: ...
def run(label: str, work: object, workflow: type | None = None) -> Handle[object]:
    """Start a leg on a row, a ``functools.partial``, or the call of an activity or durable function."""
    return start_leg(get_replay("run()"), label, work, None, workflow, None)


def start_leg(
    replay: Replay, label: str, work: object, undo: object, workflow: type | None, scope: ScopeState | None
) -> Handle[object]:
    label = replay.clean_label(label)
    work = clean_work(replay, label, work)
    kind = get_leg_kind(work)
    replay.prepare_wait()
    identity = compute_identity(work)
    arguments = _get_arguments(work)
    if (leg := replay.match_record(Leg, kind, label, identity, arguments)) is not None:
        replay_function_leg(replay, leg, work)
        return _create_handle(replay, leg, label, scope)
    with replay.engine:
        values = get_leg_values(label, work, encode_undo(undo, label), workflow)
        leg = replay.add_record(Leg, kind, label, identity, scope_depth=scope.depth if scope else 0, **values)
        if not isinstance(work, partial):
            replay.host.start_leg(leg)
    if isinstance(work, partial) and isinstance(arguments, CallArguments):
        replay.record_entry(EntryKind.ARGUMENTS, leg, arguments.encode_previews())
        call_function_leg(replay, leg, work)
    return _create_handle(replay, leg, label, scope)


def _get_arguments(work: Work) -> BoundCall | CallArguments | None:
    if isinstance(work, partial):
        return CallArguments(work.args, work.keywords, get_call_syntax(get_call_position(), "partial", 1))
    return work if isinstance(work, BoundCall) else None


def add_undo(replay: Replay, label: str, undo: object, scope: ScopeState) -> None:
    """Record a leg that has no work, so that its undo is ordered and unwound like any other."""
    label = replay.clean_label(label)
    replay.check_can_wait()
    identity = compute_identity(undo)
    if (leg := replay.match_record(Leg, LegKind.UNDO, label, identity)) is None:
        with replay.engine:
            if not (call := encode_undo(undo, label)).function:
                raise UsageError(
                    f"saga.add_undo() at {get_call_site()}: undo must be a function or an activity; got None."
                )
            values = {**call.get_undo_values(), "scope_depth": scope.depth}
            leg = replay.add_record(Leg, LegKind.UNDO, label, identity, is_awaited=True, **values)
            replay.host.settle_leg(leg)
    scope.legs.append(LegState(leg, label, scope))


def clean_work(replay: Replay, label: str, work: object) -> Work:
    if isinstance(work, partial) and isinstance(work.func, ActivityDefinition):
        work = work.func(*work.args, **work.keywords)
    if isinstance(work, BoundCall):
        work.unregister()
    if isinstance(work, (Model, BoundCall, partial)):
        return work
    hint = "Pass a saved row, an activity call such as charge(order), or functools.partial(function, …)."
    if inspect.iscoroutine(work):
        work.close()
        hint = "Start an async function with start_task(), or make it an @activity."
    problem = f'The leg "{label}" at {get_call_site()} was given {type(work).__name__} as its work.'
    raise replay.fail(problem, hint, code="invalid_work")


def get_leg_kind(work: Work) -> LegKind:
    if isinstance(work, (Model, BoundFunction)):
        return LegKind.CHILD
    return LegKind.ACTIVITY if isinstance(work, BoundActivity) else LegKind.FUNCTION


def get_leg_values(label: str, work: Work, undo: StoredCall, workflow: type | None) -> dict[str, str]:
    """Return the fields of a new leg, from which the engine can start and undo it without the body."""
    values = {"status": LegStatus.QUEUED, **undo.get_undo_values()}
    if isinstance(work, BoundCall):
        values.update(work.encode()._asdict())
    if isinstance(work, BoundFunction):
        values.update(child_workflow=work.definition.name)
    elif isinstance(work, Model):
        definition = (
            getattr(workflow, "workflow_definition", None) if workflow else registry.get_definition_for_row(work)
        )
        if definition is None or not definition.tracks_row(work):
            problem = f'The leg "{label}" was given a {type(work).__name__}, which {workflow!r} does not track.'
            raise UsageError(problem, code="invalid_work", subject=label)
        values.update(child_workflow=definition.name, value=codec.encode(work))
    return values


def call_function_leg(replay: Replay, leg: Leg, work: partial[object]) -> None:
    value, error, assignments, effects = call_step(replay, leg.label, work, compute_identity(work).instances)
    replay.record_entry(EntryKind.STEP_EFFECTS, leg, effects)
    with replay.engine:
        if assignments:
            changes = assignments.saved | assignments.unsaved
            replay.item.check_assignable(replay.task, changes)
            replay.host.save_item(assignments.unsaved, is_final=False)
            replay.journal.set_marker(
                MarkerKey.for_function_assignments(leg), StepAssignments(changes, {}).encode(replay)
            )
            replay_function_leg(replay, leg, work)
        replay.host.settle_leg(leg, value, error)


def replay_function_leg(replay: Replay, leg: Leg, work: Work) -> None:
    if leg.kind == LegKind.FUNCTION:
        replay_effects(replay, leg, lambda: compute_identity(work).instances)
        if marker := replay.journal.markers.get(MarkerKey.for_function_assignments(leg)):
            replay_assignments(replay, marker.value)


def start_task[T](coroutine: Coroutine[Any, Any, T]) -> Handle[T]:
    """Start a call of an ``async def`` as a task with its own record, and return its handle."""
    try:
        replay = get_replay("start_task()")
        if not inspect.iscoroutine(coroutine) or inspect.getcoroutinestate(coroutine) != inspect.CORO_CREATED:
            raise replay.fail(
                f"start_task() at {get_call_site()} was given {type(coroutine).__name__}.",
                "Pass a new call of an async def, as in start_task(collect(row)). Start an activity with run().",
                code="invalid_task",
            )
        replay.prepare_wait()
        label = coroutine.cr_code.co_name[:200]
        variables = inspect.getcoroutinelocals(coroutine)
        arguments = list(variables.values())
        for argument in arguments:
            # The task must await it, and a finished task is not replayed.
            if isinstance(pending := argument.state if isinstance(argument, Handle) else argument, Pending):
                pending.unregister()
        identity = compute_identity(arguments)
        call_arguments = _get_task_arguments(coroutine.cr_code, variables)
        recorded_leg = replay.match_record(Leg, LegKind.TASK, label, identity, call_arguments)
        leg = recorded_leg or replay.add_record(Leg, LegKind.TASK, label, identity, status=LegStatus.RUNNING)
        if recorded_leg is None:
            replay.record_entry(EntryKind.ARGUMENTS, leg, call_arguments.encode_previews())
    except BaseException:
        if inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
            coroutine.close()
        raise
    handle: Handle[T] = _create_handle(replay, leg, label, None)
    handle.state.unregister()
    if leg.is_settled:
        coroutine.close()
    else:
        replay.spawn(coroutine, leg, is_new=recorded_leg is None)
    replay.expire_rows_at(leg)
    return handle


def _get_task_arguments(code: CodeType, variables: Mapping[str, object]) -> CallArguments:
    """The arguments are known by parameter only, so they are exempt from the drift check together or not at all."""
    syntax = get_call_syntax(get_call_position(), code.co_name)
    parameters = {name: value for name, value in variables.items() if name not in code.co_freevars}
    return CallArguments((), parameters, CallSyntax(frozenset() if syntax.computed == frozenset() else None))


def sleep(until: timedelta | BusinessTime | datetime) -> Handle[None]:
    """Return a handle for a durable timer that ends after a duration or at a datetime."""
    replay = get_replay("sleep()")
    leg = replay.match_record(Leg, LegKind.SLEEP, "sleep", _ORDER_IDENTITY)
    replay.prepare_wait()
    if leg is None:
        with replay.engine:
            due_at = resolve_datetime(until, replay.journal.now, f"sleep() at {get_call_site()}")
            leg = replay.add_record(Leg, LegKind.SLEEP, "sleep", _ORDER_IDENTITY, due_at=due_at)
            replay.host.start_leg(leg)
    return _create_handle(replay, leg, "sleep", None)


def wait_for(event: EventDefinition) -> Handle[dict[str, Any]]:
    """Return a handle for the data of the next ``event`` that is accepted in this visit and stays in the state."""
    replay = get_replay("wait_for()")
    definition, state_name = replay.host.definition, replay.state_name
    name = getattr(event, "name", "")
    declared = definition.events.get(name) if isinstance(event, EventDefinition) else None
    if (
        declared is None
        or state_name not in declared.source_names
        or (declared.target and name not in definition.handlers)
    ):
        raise replay.fail(
            f"wait_for({event!r}) at {get_call_site()} would never end.",
            f"Pass an event of this workflow that has {state_name} as a source and no target.",
            code="invalid_event",
        )
    if replay.task.is_interrupted or (
        replay.cleanup and replay.task.leg and replay.task.leg.position > replay.cleanup.position
    ):
        replay.reject_wait_for()
    replay.prepare_wait()
    leg = replay.match_record(Leg, LegKind.EVENT, name, _ORDER_IDENTITY)
    leg = leg or replay.add_record(Leg, LegKind.EVENT, name, _ORDER_IDENTITY, status=LegStatus.RUNNING)
    return _create_handle(replay, leg, name, None)


def _create_handle[T](replay: Replay, leg: Leg, label: str, scope: ScopeState | None) -> Handle[T]:
    state, open_scopes = LegState(leg, label, scope), replay.task.scopes
    state.register(replay.task)
    if owner := scope or (open_scopes[-1] if open_scopes else None):
        owner.legs.append(state)
    return Handle(replay, state)
