"""Calls the project's code inside the engine's transaction: steps, undos, handlers, timers and ``save()``."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, cast
from uuid import UUID

from django.db.models import Model

from sagas import compat
from sagas.actors import Actor
from sagas.context import enter_context
from sagas.definition.declarations import State
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import messages
from sagas.engine.locked_run import LockedRun
from sagas.engine.unit_of_work import open_units
from sagas.enums import Disposition, LegKind
from sagas.errors import StatusIsTracked, UsageError
from sagas.models import Leg
from sagas.replay.work import BoundActivity
from sagas.rows import state, writer
from sagas.rows.state import FieldValues
from sagas.serialization.calls import StoredCall
from sagas.serialization.references import sanitize_text

type Effects = list[Callable[[], None]]

# As `actor`: self.actor is the user who started the run, and is read when it is first used.
RUN_ACTOR = sentinel("RUN_ACTOR")


class ActiveCall(NamedTuple):
    locked_run: LockedRun
    # The changes to the write buffer that are made if the function returns.
    effects: Effects


_active_call: ContextVar[ActiveCall | None] = ContextVar("sagas_active_call", default=None)


def find_active_call(run_id: UUID) -> ActiveCall | None:
    """Return the innermost call of the project's code, if the run that has this id made it."""
    call = _active_call.get()
    is_current = call is not None and call.locked_run.unit in open_units.stack[-1:]
    return call if call and is_current and call.locked_run.unit.active_run_id == run_id else None


def call_function[T](locked_run: LockedRun, function: Callable[[], T], actor_key: str = "") -> T:
    """If ``function`` raises, nothing that it wrote or enqueued remains."""
    unit, run = locked_run.unit, locked_run.run
    unit.monitor.backend.prepare_for_user_code()
    try:
        result, effects = unit.call_user_code(
            partial(_collect_calls, locked_run, function, actor_key), (run.workflow, run.state)
        )
    except Exception:
        unit.monitor.raise_if_failed()
        raise
    unit.monitor.raise_if_failed()
    for apply_effect in effects:
        apply_effect()
    return result


def _collect_calls[T](locked_run: LockedRun, function: Callable[[], T], actor_key: str) -> tuple[T, Effects]:
    effects: Effects = []
    with (
        locked_run.unit.activate_run(locked_run.run.id),
        enter_context(actor_key=actor_key) as collected,
        _active_call.set(ActiveCall(locked_run, effects)),
    ):
        result = copy_context().run(function)  # a replay would not repeat the activation of a language
    calls = cast("list[BoundActivity]", collected)
    for call in calls:
        if not call.is_enqueued:
            raise call.get_unawaited_error()
    return result, [*effects, *(partial(_enqueue_call, locked_run, call, call.encode(), actor_key) for call in calls)]


def _enqueue_call(locked_run: LockedRun, call: BoundActivity, stored: StoredCall, actor_key: str) -> None:
    values = {"label": call.name, "call_site": call.call_site, "actor_key": actor_key, **stored._asdict()}
    locked_run.start_activity(
        locked_run.journal.add(Leg, kind=LegKind.ACTIVITY, disposition=Disposition.DETACHED, **values)
    )


def call_method(
    locked_run: LockedRun,
    method: Callable[..., object],
    actor: Actor | None | RUN_ACTOR,
    *args: object,
    default_target: State | None = None,
) -> State | None:
    """Call a handler or a timer, and save what it assigned to ``self.item``. The caller enters the returned state."""
    row = require_row(locked_run, method.__name__)
    item = writer.copy_row(row)
    state.track_saved_expressions(item)
    compat.set_history_user(item, actor)
    previous_values = state.get_values(item)
    with locked_run.start_span("timer" if actor is RUN_ACTOR else "handler", method.__name__):
        result = call_function(locked_run, lambda: method(build_workflow_instance(locked_run, item, actor), *args))
    changes = state.get_changes(item, previous_values)
    if locked_run.definition.field.attname in changes:
        raise StatusIsTracked(f"{method.__name__} assigned the tracked status.", "Return the state instead.")
    target = validate_next_state(locked_run.definition, result, method) or default_target
    unsaved = state.exclude_saved_expressions(item, changes)
    if target is not None and writer.can_skip_save(row, unsaved, ""):
        locked_run.pass_state.final_assignments |= unsaved
    else:
        save_item(locked_run, unsaved, actor)
    locked_run.pass_state.saved_values.update(changes)
    locked_run.pass_state.ending_fields = [] if target is None else list(changes)
    return target


def build_workflow_instance(locked_run: LockedRun, item: Model, actor: Actor | None | RUN_ACTOR) -> object:
    instance = locked_run.definition.workflow()
    vars(instance).update(item=item, run=locked_run.run, **{} if actor is RUN_ACTOR else {"actor": actor})
    return instance


def validate_next_state(definition: WorkflowDefinition, result: object, method: Callable[..., object]) -> State | None:
    if result is None or (isinstance(result, State) and definition.states.get(result.name) is result):
        return result
    problem = f"{method.__qualname__} returned {sanitize_text(repr(result), 100)}."
    hint = f"Return a state of {definition.name}, such as self.{next(reversed(definition.states))}, or None to stay."
    raise UsageError(problem, hint, code="invalid_next_state", subject=method.__qualname__)


def require_row(locked_run: LockedRun, method_name: str) -> Model:
    if (row := locked_run.get_current_row()) is None:
        problem = f"{method_name} deleted the run's row and did not end the run."
        raise UsageError(
            problem, "Delete it last, and return a terminal state.", code="row_deleted", subject=method_name
        )
    return row


def save_item(locked_run: LockedRun, values: FieldValues, actor: object = None) -> None:
    if values:
        _write_row(locked_run, values, lambda row: writer.save_columns(row, values, locked_run.unit.connection), actor)


def save_final_assignments(locked_run: LockedRun) -> None:
    values, locked_run.pass_state.final_assignments = locked_run.pass_state.final_assignments, {}
    save_item(locked_run, values)


def write_status(locked_run: LockedRun, target: State, cause: str, actor: Actor | None) -> None:
    values, locked_run.pass_state.final_assignments = locked_run.pass_state.final_assignments, {}
    definition, connection = locked_run.definition, locked_run.unit.connection

    def save_with_override(row: Model) -> FieldValues:
        workflow: Any = build_workflow_instance(locked_run, row, actor)
        return writer.write_status_with(definition, row, target.value, partial(workflow.save_status, target.value))

    def save(row: Model) -> FieldValues:
        return writer.write_status(definition, row, target.value, cause, actor, connection, values)

    if definition.overrides_save_status:
        save_item(locked_run, values, actor)
        _write_row(locked_run, {}, save_with_override, actor)
    else:
        _write_row(locked_run, values, save, actor)


def _write_row(locked_run: LockedRun, values: FieldValues, save: Callable[[Model], FieldValues], actor: object) -> None:
    if (row := locked_run.get_current_row()) is None:
        return
    state.assign_values(row, values)
    compat.set_history_user(row, actor)
    rows, backend = locked_run.unit.rows, locked_run.unit.monitor.backend
    generation, deferred_count = rows.generation, backend.deferred_count
    derived_values, effects = _collect_calls(locked_run, partial(save, row), "")
    if rows.generation - generation + backend.deferred_count - deferred_count == 1:
        rows.record_own_write(generation, locked_run.definition.base_model, locked_run.run.object_id)
    for apply_effect in effects:
        apply_effect()
    locked_run.pass_state.has_unread_values |= bool(writer.get_generated_attnames(type(row)))
    if values or derived_values:
        locked_run.pass_state.saved_values.update(values | derived_values)
        locked_run.pass_state.has_unread_values = True
        messages.observe_values(locked_run, values | derived_values)
