"""Decides who may act on a work item, and changes its assignee."""

from collections.abc import Callable, Collection
from functools import reduce
from operator import or_
from typing import NamedTuple
from uuid import UUID

from django.contrib.auth import get_user_model
from django.db.models import Model, Q
from django.utils.translation import gettext as _

from sagas.actors import Actor, find_user, get_user_key, is_active_user, select_active_users
from sagas.context import thread_state
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine import notifications, user_code, work_items
from sagas.engine.batch import begin_transaction
from sagas.engine.locked_run import LockedRun
from sagas.engine.unit_of_work import UnitOfWork, reject_own_run
from sagas.enums import (
    SENT_EVENT_KINDS,
    UNFINISHED_RUN_STATUSES,
    HistoryKind,
    JobKind,
    NotificationKind,
    ParticipantRole,
    RunStatus,
)
from sagas.errors import CannotAssign, UsageError
from sagas.models import Delegation, HistoryEntry, Job, Run, WorkItem
from sagas.serialization.references import sanitize_text
from sagas.store import reads
from sagas.store.clock import get_now
from sagas.store.selects import Lock


class _Change(NamedTuple):
    """A change of assignee that has been validated, and its history entry."""

    assignee_key: object
    kind: HistoryKind
    actor: Actor | None
    on_behalf_of: Actor | None = None
    name: str = ""
    reason: str = ""


def find_principal(item_id: UUID, user: Actor, excluded_keys: Collection[object] = ()) -> Actor | None:
    """Return ``user`` if they may act on the item, or else a user as whose delegate they may, or else ``None``."""
    if not is_active_user(user) or user.pk in excluded_keys:
        return None
    items = WorkItem.objects.filter(pk=item_id)
    # The instance may have been loaded before the user was deactivated.
    if not select_active_users().filter(pk=user.pk).exists():
        return None
    if items.for_principals(user, [user.pk]).exists():
        return user
    keys = (key for key in Delegation.get_delegator_keys(user) if key not in excluded_keys)
    return find_user(next((str(key) for key in keys if items.for_principals(user, [key]).exists()), ""))


def can_act(definition: WorkflowDefinition, run: Run | None, row: Model, user: Actor) -> bool:
    """Whether ``user`` may act on the run's open item. It takes no lock."""
    state = definition.get_state_by_value(getattr(row, definition.field.attname))
    if run is None or not run.has_work_item or state is None or state.assignment is None:
        return False
    excluded_keys = work_items.compute_excluded_keys(state.assignment, run, row)
    return find_principal(work_items.get_item_id(run), user, excluded_keys) is not None


def has_participated(run: Run, user: Actor) -> bool:
    """Whether ``user`` has been the assignee of one of the run's items, or has sent one of its events."""
    entries = HistoryEntry.objects.filter(run=run.id, kind__in=SENT_EVENT_KINDS, actor_key=get_user_key(user))
    return is_active_user(user) and (entries.exists() or WorkItem.objects.filter(run=run.id, assignee=user.pk).exists())


def claim_item(run: Run, user: Actor, visit: int | None = None) -> None:
    def validate(item: WorkItem) -> _Change:
        if is_assigned(item):
            raise CannotAssign(_("Cannot claim the work item of %(run)s: it already has an assignee.") % {"run": run})
        if (principal := find_principal(item.id, user)) is None:
            raise CannotAssign(
                _("Cannot claim the work item of %(run)s: %(user)s is not a candidate, or is excluded.")
                % {"run": run, "user": user}
            )
        return _Change(principal.pk, HistoryKind.CLAIMED, user, principal)

    _change_assignee(run, user, "claim", visit, validate)


def release_item(run: Run, user: Actor, visit: int | None = None) -> None:
    def validate(item: WorkItem) -> _Change:
        if not is_assigned(item) or (principal := find_principal(item.id, user)) is None:
            raise CannotAssign(
                _("Cannot release the work item of %(run)s: %(user)s is not its assignee.") % {"run": run, "user": user}
            )
        if not can_release(item):
            raise CannotAssign(
                _("Cannot release the work item of %(run)s: it has no candidate. Assign it instead.") % {"run": run}
            )
        return _Change(None, HistoryKind.RELEASED, user, principal)

    _change_assignee(run, user, "release", visit, validate)


def can_release(item: WorkItem) -> bool:
    return notifications.select_candidates(item).exists()


def assign_item(
    run: Run,
    user: Actor,
    actor: Actor | None = None,
    reason: str = "",
    visit: int | None = None,
    expected_assignee: Actor | None = None,
) -> None:
    def validate(item: WorkItem) -> _Change:
        prefix = _("Cannot assign the work item of %(run)s to %(user)s") % {"run": run, "user": user}
        if not select_active_users().filter(pk=user.pk).exists():
            raise CannotAssign(_("%(prefix)s: that user is not active.") % {"prefix": prefix})
        if item.participants.filter(role=ParticipantRole.EXCLUDED, user=user.pk).exists():  # type: ignore[misc]
            raise CannotAssign(_("%(prefix)s: that user is excluded from it.") % {"prefix": prefix})
        if expected_assignee is not None and item.assignee_id != expected_assignee.pk:
            raise CannotAssign(
                _("%(prefix)s: it is no longer assigned to %(expected_assignee)s.")
                % {"prefix": prefix, "expected_assignee": expected_assignee}
            )
        return _Change(user.pk, HistoryKind.ASSIGNED, actor, name=user.get_username(), reason=reason)

    _change_assignee(run, user, "assign", visit, validate)


def refresh_item(run: Run) -> None:
    """Evaluate the run's assignment again, because something other than its row may have changed."""
    with begin_transaction() as batch:
        work_items.refresh_item(batch.add(_lock_run(batch.unit, run, "refresh")))


def is_assigned(item: WorkItem) -> bool:
    return item.assignee_id is not None and WorkItem.objects.filter(pk=item.id).filter_assigned().exists()


def _change_assignee(
    run: Run, user: Actor, action: str, visit: int | None, validate: Callable[[WorkItem], _Change]
) -> None:
    if not isinstance(run, Run):
        raise TypeError(f"{action}() takes a Run; got {type(run).__name__}. Get it with Flow.run_for(row).")
    if not isinstance(user, get_user_model()):
        raise CannotAssign(
            _("Cannot %(action)s the work item of %(run)s: user must be a user; got %(user)r.")
            % {"action": action, "run": run, "user": user}
        )
    if thread_state.replay is not None:
        problem = _("%(action)s() was called directly in a body, so each replay would repeat it.") % {"action": action}
        raise UsageError(problem, f'Write once("{action}", lambda: {action}(...)).', code="unrecorded_assignment")

    def save_change(locked_run: LockedRun, item: WorkItem | None) -> Callable[[], None]:
        """Return a function that adds the history entry and the notification."""
        if item is None or visit not in (None, item.visit):
            problem = (
                _("it has no open work item") if item is None else _("its visit %(visit)s has ended") % {"visit": visit}
            )
            raise CannotAssign(
                _("Cannot %(action)s the work item of %(run)s: %(problem)s.")
                % {"action": action, "run": run, "problem": problem}
            )
        change = validate(item)
        is_new_assignee = item.assignee_id != change.assignee_key
        work_items.set_assignee(item, change.assignee_key, is_claimed=change.kind == HistoryKind.CLAIMED)

        def record_change() -> None:
            with locked_run.act_on_behalf_of(change.on_behalf_of):
                locked_run.add_history(change.kind, sanitize_text(change.name, 200), change.actor, change.reason)
            if change.kind == HistoryKind.ASSIGNED and is_new_assignee:
                notifications.enqueue_notifications(locked_run, item, NotificationKind.ASSIGNED)

        return record_change

    if (call := user_code.find_active_call(run.id)) is not None:
        # The run's own timer, handler or step may still raise, and the write buffer has no savepoint.
        call.effects.append(save_change(call.locked_run, work_items.read_item(call.locked_run)))
        return
    with begin_transaction() as batch:
        locked_run = batch.add(_lock_run(batch.unit, run, action))
        save_change(locked_run, work_items.refresh_item(locked_run))()


def _lock_run(unit: UnitOfWork, run: Run, action: str) -> LockedRun:
    if (definition := run.definition) is None:
        raise CannotAssign(
            _("Cannot %(action)s the work item of %(run)s: the workflow %(workflow)s no longer exists.")
            % {"action": action, "run": run, "workflow": run.workflow}
        )
    reject_own_run(run.subject, run.object_id, f"{action} the work item of")
    row = reads.fetch_rows(unit.connection, definition.model, [run.object_id], Lock.WAIT).get(run.object_id)
    for stored in reads.fetch_by_id(unit.connection, Run, [run.id], Lock.WAIT):
        return LockedRun(unit, stored, definition, row)
    raise CannotAssign(
        _("Cannot %(action)s the work item of %(run)s: the run has been deleted.") % {"action": action, "run": run}
    )


def schedule_outdated_runs() -> None:
    """Give a pass to each parked run whose state gained, lost or renamed its assignment in a deploy."""
    current, missing = [], []
    for definition in registry.definitions.values():
        if names := list(definition.assignments):
            current.append(Q(workflow=definition.name, state__in=names))
            former_names = [old for old, new in definition.renamed.items() if new in names]
            missing.append(Q(workflow=definition.name, state__in=[*names, *former_names]))
    outdated = WorkItem.objects.filter_open().filter(workflow__in=list(registry.definitions))
    keys = set(outdated.exclude(reduce(or_, current, Q(pk__in=[]))).values_list("run", "workflow"))
    statuses = [status for status in UNFINISHED_RUN_STATUSES if status != RunStatus.STUCK]
    runs = Run.objects.filter(reduce(or_, missing, Q(pk__in=[])), status__in=statuses, outcome="", has_work_item=False)
    keys.update(runs.values_list("id", "workflow"))
    now = get_now()
    values = {"kind": JobKind.RESCHEDULE_TIMERS, "due_at": now, "ready_at": now}
    Job.objects.bulk_create([Job(run_id=run_id, workflow=workflow, **values) for run_id, workflow in keys], 1000)
