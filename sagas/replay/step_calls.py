"""Calls the function of a step, and repeats on replay what it did to the body's instances."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from django.db.models import Model

from sagas.call_sites import get_call_site
from sagas.context import observe_queries
from sagas.errors import UsageError, WorkflowError
from sagas.models import VisitRecord
from sagas.replay.instances import StepEffects, apply_step_effects
from sagas.replay.segments import EntryKind
from sagas.replay.session import ReplaySession
from sagas.replay.work import encode_result
from sagas.rows import state
from sagas.rows.encoding import decode_values, encode_values
from sagas.rows.state import FieldValues
from sagas.serialization.exceptions import decode_error, encode_error


class StepAssignments(NamedTuple):
    """The fields of ``self.item`` that a step's function changed."""

    saved: FieldValues
    unsaved: FieldValues

    def encode(self, session: ReplaySession) -> str:
        with session.engine:
            return "\n".join(encode_values(session.item.instance, values) for values in self)


class StepResult(NamedTuple):
    value: str = ""
    error: WorkflowError | None = None
    assignments: StepAssignments | None = None
    effects: str = ""  # on the other instances that the step was given


def call_step(
    session: ReplaySession,
    label: str,
    function: Callable[[], object],
    instances: Sequence[Model],
    may_raise: bool = False,
) -> StepResult:
    """With ``may_raise``, an exception other than a ``WorkflowError`` reaches the body, unrecorded."""
    item = session.item.instance
    previous_values, expressions = state.get_values(item), state.get_saved_expressions(item)
    effects = StepEffects(session.returned_rows, item, instances)
    exception: Exception | None = None
    session.item.written_values.clear()
    with session.engine:
        if session.is_replaying:
            session.host.verify_replay()
        try:
            with effects.observe(), observe_queries(effects.before_query):
                value = session.host.call_step(
                    label, lambda: encode_result(f'"{label}"', function()), session.task.actor_key
                )
        except Exception as error:
            if isinstance(error, UsageError) or not (may_raise or isinstance(error, WorkflowError)):
                raise
            state.assign_values(item, previous_values)
            state.set_saved_expressions(item, expressions)
            effects.revert_values()
            exception = error
        encoded_effects = effects.encode() if exception is None else ""
    if isinstance(exception, WorkflowError):
        return StepResult(error=exception)
    if exception is not None:
        problem = (
            f'The step "{label}" at {get_call_site()} raised {type(exception).__name__}, which is not recorded, and '
            "the body caught it and then waits. A replay could take a different path."
        )
        hint = "Raise a WorkflowError from the step instead."
        session.unrecorded_writes.add_error(UsageError(problem, hint, code="unrecorded_error", subject=label))
        raise exception
    if encoded_effects:
        apply_step_effects(encoded_effects, instances, session.track_row)
    return StepResult(value, None, _get_assignments(session, previous_values), encoded_effects)


def _get_assignments(session: ReplaySession, previous_values: FieldValues) -> StepAssignments | None:
    item = session.item.instance
    changes, written = state.get_changes(item, previous_values), session.item.written_values
    # This includes what the body had assigned before the step. Saving it again would overwrite later writes.
    names = session.item.get_changes(session.task).keys() - state.get_changes(item, written).keys()
    kept = {name: written[name] for name in names & written.keys() if not hasattr(written[name], "resolve_expression")}
    if not changes:
        return StepAssignments(kept, {}) if kept else None
    with session.engine:
        row = session.host.get_current_row()
    stored = state.get_values(row) if row is not None else {}
    # An expression is assumed to have been saved, because only the database can evaluate it.
    saved = kept | {
        name: stored[name]
        for name, value in changes.items()
        if name in stored and (value == stored[name] or hasattr(value, "resolve_expression"))
    }
    unsaved = {name: value for name, value in changes.items() if name not in saved}
    unsaved.pop(item._meta.pk.attname, None)  # delete() clears the key
    state.assign_values(item, {**previous_values, **saved, **unsaved})
    return StepAssignments(saved, unsaved) if saved or unsaved else None


def replay_assignments(session: ReplaySession, encoded: str) -> None:
    """The body does not save again what the function saved, which could overwrite a later step's write."""
    item, task = session.item.instance, session.task
    with session.engine:
        saved, unsaved = (decode_values(type(item), text) for text in encoded.split("\n"))
    state.assign_values(item, {**saved, **unsaved})
    if task.leg is None:  # in a task they remain changes, and are rejected
        task.item_values = {**task.item_values, **saved}


def replay_effects(session: ReplaySession, record: VisitRecord, get_instances: Callable[[], Sequence[Model]]) -> None:
    if effects := session.log.pop(session.task.segment_key, EntryKind.STEP_EFFECTS, str(record.position)):
        with session.engine:
            apply_step_effects(effects, get_instances(), session.track_row)


def save_item(session: ReplaySession, save: Callable[[], object]) -> None:
    """Make the body's ``self.item.save()`` a step, so that it takes effect once even if a wait follows."""
    task, item = session.task, session.item.instance
    if (encoded := session.log.pop(task.segment_key, EntryKind.ITEM_SAVE, "")) is None:
        if not task.is_new:
            # The instance has the values of an earlier time, so only what the body assigned may be written.
            session.save_assignments()
            return
        if changes := session.item.get_changes(task):
            with session.engine:
                session.item.check_assignable(task, changes)
        if error := call_step(session, "self.item.save()", save, (), may_raise=True).error:
            session.log.append(task.segment_key, EntryKind.ITEM_SAVE, "", f"!{encode_error(error)}")
            raise error
        assignments = _get_assignments(session, task.item_values)
        state.set_saved_expressions(item, {})
        encoded = assignments.encode(session).replace("\n", "\t") if assignments else ""
        session.log.append(task.segment_key, EntryKind.ITEM_SAVE, "", encoded)
    if encoded.startswith("!"):
        with session.engine:
            error = decode_error(encoded[1:], session.host.transaction.rows.fetch)
        raise error
    if encoded:
        replay_assignments(session, encoded.replace("\t", "\n"))
