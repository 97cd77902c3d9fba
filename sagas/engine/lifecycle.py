"""Creates runs, including the children of legs, and finalizes them at the end of a transaction."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime

from django.db.models import Model
from django.dispatch import Signal
from django.utils.translation import gettext as _

from sagas import signals
from sagas.actors import Actor, get_user_key
from sagas.conf import get_config
from sagas.definition import registry
from sagas.definition.declarations import State
from sagas.definition.functions import FunctionState
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import legs, messages, transitions, user_code
from sagas.engine.locked_run import LockedRun, get_child_definition
from sagas.engine.unit_of_work import UnitOfWork, reject_own_run
from sagas.enums import PASS_CLASSES, BodyStatus, HistoryKind, JobKind, MessageStatus, RunStatus
from sagas.errors import CannotStart, UsageError
from sagas.models import FunctionCall, Leg, Run
from sagas.store import reads

_MAX_KEY_LENGTH = 255

# Sent with `definition` after the commit that finished a run of a function that has a schedule.
scheduled_run_finished = Signal()


def create_run(
    unit: UnitOfWork,
    definition: WorkflowDefinition,
    key: str,
    row: Model | None,
    previous: Run | None,
    actor: Actor | None,
    priority: int | None = None,
) -> LockedRun:
    """The caller has locked the row, and has found no live run."""
    model_name = definition.model.__name__
    if row is None:
        raise CannotStart(
            _("There is no %(model_name)s with the key %(key)s. It may have been deleted.")
            % {"model_name": model_name, "key": key}
        )
    if len(key) > _MAX_KEY_LENGTH:
        raise CannotStart(
            _("The key of this %(model_name)s is longer than %(limit)s characters. Use a shorter one.")
            % {"model_name": model_name, "limit": _MAX_KEY_LENGTH}
        )
    state = _get_starting_state(definition, row)
    run = unit.changes.add(
        Run,
        workflow=definition.name,
        subject=definition.subject,
        object_id=key,
        generation=previous.generation + 1 if previous else 1,
        code_version=definition.code_version,
        priority=definition.priority if priority is None else priority,
        state=state.name,
        actor_key=get_user_key(actor),
        started_at=unit.now,
        entered_at=unit.now,
    )
    locked_run = LockedRun(unit, run, definition, row)
    if vars(row)[definition.field.attname] != state.value:
        user_code.write_status(locked_run, state, "start", actor)
    locked_run.add_history(HistoryKind.STARTED, actor=actor, source="", target=state.name)
    unit.send_after_commit(
        signals.state_changed, definition.workflow, run=run, source=None, target=state.name, actor=actor
    )
    transitions.begin_visit(locked_run)
    messages.observe_values(locked_run, vars(row))
    return locked_run


def create_function_run(
    unit: UnitOfWork,
    definition: WorkflowDefinition,
    actor: Actor | None,
    run_after: datetime | None = None,
    priority: int | None = None,
    **values: object,
) -> LockedRun:
    """Create the run of a durable function, and its row, which has the fields in ``values``."""
    state = FunctionState.SCHEDULED if run_after is not None and run_after > unit.now else FunctionState.RUNNING
    call = unit.changes.add(FunctionCall, workflow=definition.name, status=state.value, run_after=run_after, **values)
    locked_run = create_run(unit, definition, str(call.id), call, None, actor, priority)
    call.run_id = locked_run.run.id
    return locked_run


def _get_starting_state(definition: WorkflowDefinition, row: Model) -> State:
    value, row_name = vars(row)[definition.field.attname], f"{definition.model.__name__} {row.pk}"
    state = definition.get_starting_state(value)
    if state is None:
        values = ", ".join(repr(each.value) for each in definition.states.values() if not each.outcome)
        problem = _("%(row_name)s has the %(name)s %(value)r, which is not a state of %(name2)s.") % {
            "row_name": row_name,
            "name": definition.field.name,
            "value": value,
            "name2": definition.name,
        }
        raise CannotStart(_("%(problem)s Give it one of %(values)s.") % {"problem": problem, "values": values})
    if state.outcome:
        raise CannotStart(
            _("%(row_name)s has already finished, at %(name)s. Start %(name2)s on a new row.")
            % {"row_name": row_name, "name": state.name, "name2": definition.name}
        )
    return state


def start_children(unit: UnitOfWork, locked_runs: Collection[LockedRun]) -> list[LockedRun]:
    """Give each pending child leg its run: a new one, or the row's live one. Return the runs that this locks."""
    legs_by_workflow: dict[str, list[tuple[LockedRun, Leg]]] = defaultdict(list)
    for parent in locked_runs:
        for leg in parent.pass_state.pending_children:
            legs_by_workflow[leg.child_workflow].append((parent, leg))
        parent.pass_state.pending_children.clear()
    if not legs_by_workflow:
        return []
    by_row = {(each.run.subject, each.run.object_id): each for each in locked_runs}
    children: list[LockedRun] = []
    targets = [
        (get_child_definition(pairs[0][1]), [leg.row_key for _, leg in pairs]) for pairs in legs_by_workflow.values()
    ]
    for definition, keys in targets:
        unit.release_rows((definition.subject, key) for key in keys)
    stored = reads.lock_many_rows_and_latest_runs(
        unit.connection, [(each.model, each.subject, [] if each.function else keys) for each, keys in targets]
    )
    for pairs, (definition, keys), (rows, runs) in zip(legs_by_workflow.values(), targets, stored, strict=True):
        for (parent, leg), key in zip(pairs, keys, strict=True):
            reject_own_run(definition.subject, key, "make a leg of", excluded=unit)
            try:
                if (child := by_row.get((definition.subject, key))) is None:
                    if (run := runs.get(key)) and run.is_live:
                        child = LockedRun(unit, run, registry.definitions.get(run.workflow, definition), rows.get(key))
                    elif leg.is_function_child:
                        actor = parent.get_user(leg.actor_key)
                        child = create_function_run(unit, definition, actor, id=leg.id, arguments=leg.arguments)
                    else:
                        child = create_run(unit, definition, key, rows.get(key), run, parent.get_user(leg.actor_key))
                    children.append(by_row.setdefault((definition.subject, key), child))
                _link_child(parent, leg, child)
            except CannotStart as error:
                problem = f'The leg "{leg.label}" (started at {leg.call_site}) cannot start. {error}'
                raise UsageError(problem, code="child_cannot_start", subject=leg.call_site) from None
    return children


def _link_child(parent: LockedRun, leg: Leg, child: LockedRun) -> None:
    run, max_depth = child.run, get_config().MAX_CHILD_DEPTH
    if not run.is_live:
        raise CannotStart(f"{run} has already finished. Give the leg a new row.")
    if run.parent_id is not None:
        raise CannotStart(f"{run} is already a leg of the run {run.parent_id}. Give this leg a row of its own.")
    if child is parent or (
        run.last_position and run.id in reads.fetch_ancestor_ids(parent.unit.connection, parent.run)
    ):
        raise CannotStart(f"{run} would be waiting for itself. Give the leg another row.")
    if parent.run.depth >= max_depth:
        raise CannotStart(f"It would exceed MAX_CHILD_DEPTH ({max_depth} levels of child runs).")
    run.parent_id, run.parent_workflow, run.parent_leg = parent.run.id, parent.run.workflow, leg.id
    run.depth, run.priority = parent.run.depth + 1, run.priority or parent.run.priority
    child.pass_state.is_bulk, child.pass_state.trace_context = parent.count_new_job(), parent.pass_state.trace_context
    leg.child_id, leg.child_workflow = run.id, run.workflow
    parent.journal.save(leg)
    if leg.is_cancel_requested:
        legs.cancel_child(parent, leg)


def finalize_run(locked_run: LockedRun) -> None:
    """Derive the run's status, add the jobs that it needs next, and save it."""
    run, pass_state = locked_run.run, locked_run.pass_state
    if run.outcome and run.is_live and not locked_run.is_unwinding:
        _finish_run(locked_run)
    if pass_state.saved_values and locked_run.definition.has_row_timers and not run.outcome:
        locked_run.add_job(JobKind.RESCHEDULE_TIMERS)
    needs_pass = _needs_pass(locked_run)
    if needs_pass and not pass_state.has_advance_job:
        locked_run.add_job(JobKind.ADVANCE, scheduling_class=PASS_CLASSES[pass_state.is_bulk])
    if run.is_body_stuck or run.stuck_count:
        run.status = RunStatus.STUCK.value
    elif not run.is_live:
        run.status = str(run.outcome)
    elif locked_run.is_unwinding:
        run.status = RunStatus.UNWINDING.value
    else:
        run.status = (RunStatus.RUNNING if needs_pass or run.activity_count else RunStatus.WAITING).value
    run.version += 1
    locked_run.journal.publish_changes()
    if not locked_run.has_newer_code():
        run.code_version = locked_run.definition.code_version
    locked_run.unit.changes.save(run)


def _needs_pass(locked_run: LockedRun) -> bool:
    run = locked_run.run
    can_undo = locked_run.pass_state.has_undos_to_start and run.pending_undo_count > 0 and not run.cancelling_count
    return not run.is_body_stuck and (can_undo or can_run_body(locked_run) or locked_run.has_unchecked_events())


def can_run_body(locked_run: LockedRun) -> bool:
    status = locked_run.run.cleanup_status or locked_run.run.body_status
    return status == BodyStatus.RUNNABLE or (status == BodyStatus.NOT_STARTED and not locked_run.is_compensating)


def _finish_run(locked_run: LockedRun) -> None:
    run = locked_run.run
    run.finished_at = locked_run.unit.now
    for held in list(locked_run.get_held_events()):
        if not held.is_published:
            locked_run.add_history(HistoryKind.DROPPED, held.name)
        locked_run.remove_held_event(held, MessageStatus.PENDING)
    if run.parent_id is not None:
        parent = {"run_id": run.parent_id, "workflow": run.parent_workflow, "record_id": run.parent_leg}
        result = locked_run.row.result if isinstance(locked_run.row, FunctionCall) else ""
        locked_run.add_job(
            JobKind.CHILD_FINISHED, None, name=run.outcome, message=run.message, arguments=result, **parent
        )
    if locked_run.definition.schedule is not None:
        locked_run.unit.send_after_commit(scheduled_run_finished, Run, definition=locked_run.definition)
    locked_run.unit.send_after_commit(signals.run_finished, locked_run.definition.workflow, run=run)
