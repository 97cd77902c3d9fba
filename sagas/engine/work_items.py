"""Opens, refreshes and closes the work item of a visit. The caller has locked the run."""

import logging
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db.models import Model

from sagas.actors import Actor
from sagas.definition.assignments import Assignment
from sagas.definition.datetimes import MAX_DATETIME, resolve_datetime, to_engine_time
from sagas.engine import notifications, user_code
from sagas.engine.locked_run import LockedRun
from sagas.enums import SENT_EVENT_KINDS, HistoryKind, JobKind, NotificationKind, ParticipantRole, WorkItemStatus
from sagas.errors import UsageError
from sagas.models import HistoryEntry, Job, Participant, Run, WorkItem
from sagas.serialization.references import sanitize_text
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

type UserPk = Any  # its type depends on the user model

_MAX_TITLE_LENGTH = 500
_MAX_PRIORITY = 2**31 - 1


class _Member(NamedTuple):
    user_id: UserPk = None
    group_id: object = None
    group_name: str | None = None


class _Values(NamedTuple):
    """What an assignment gives for a row, apart from the assignee."""

    title: str
    priority: int
    due_at: datetime | None
    candidates: set[_Member]
    excluded_keys: set[UserPk]


def get_item_id(run: Run) -> UUID:
    return uuid5(run.id, f"work item {run.visit}")


def get_assignment(locked_run: LockedRun) -> Assignment | None:
    return None if locked_run.run.outcome else locked_run.definition.assignments.get(locked_run.run.state)


def begin_item(locked_run: LockedRun) -> None:
    """A bug in the assignment must not reject the event that entered the state. The next pass makes the run stuck."""
    if (assignment := get_assignment(locked_run)) is None:
        return
    try:
        assignee, values = _evaluate_new_item(locked_run, assignment, locked_run.run.entered_at)
    except Exception as error:
        if is_transient_error(error):
            raise
        locked_run.unit.monitor.raise_if_failed()
        logger.info("The assignment of run %s failed, and is evaluated again: %r", locked_run.run.id, error)
        locked_run.add_job(JobKind.RESCHEDULE_TIMERS)
    else:
        _create_item(locked_run, assignee, values, locked_run.run.entered_at)


def refresh_item(locked_run: LockedRun) -> WorkItem | None:
    """Evaluate the assignment again, and return the open item. A deploy may have added or removed the assignment."""
    run, now = locked_run.run, locked_run.unit.now
    if (assignment := get_assignment(locked_run)) is None or locked_run.get_current_row() is None:
        if run.has_work_item and not locked_run.has_newer_code():
            close_item(locked_run, WorkItemStatus.CANCELLED)
        return None
    if not run.has_work_item:
        return _create_item(locked_run, *_evaluate_new_item(locked_run, assignment, now), now)
    item: WorkItem = WorkItem.objects.get(pk=get_item_id(run))
    values = user_code.call_function(locked_run, lambda: _evaluate(locked_run, assignment, item.opened_at))
    # An item that stays overdue gets no second notification.
    if item.due_at != values.due_at and not all(each and each <= now for each in (item.due_at, values.due_at)):
        _schedule_due_job(locked_run, values.due_at)
    columns = _get_columns(run, values)
    if any(getattr(item, name) != value for name, value in columns.items()):
        vars(item).update(columns)
        item.save(update_fields=list(columns))
    stored = item.participants.exclude(role=ParticipantRole.ASSIGNEE)
    participants = _build_participants(item, values)
    names = ("role", *_Member._fields)
    if set(stored.values_list(*names)) != {tuple(getattr(each, name) for name in names) for each in participants}:
        stored.delete()
        Participant.objects.bulk_create(participants)
    if item.assignee_id in values.excluded_keys:
        locked_run.add_history(HistoryKind.RELEASED, reason="The assignee is excluded.")
        set_assignee(item, None)
        notifications.enqueue_notifications(locked_run, item, NotificationKind.OPENED)
    return item


def read_item(locked_run: LockedRun) -> WorkItem | None:
    """Like ``refresh_item()`` for the run's own code: it updates only the exclusions, and buffers nothing."""
    run, assignment, row = locked_run.run, get_assignment(locked_run), locked_run.get_current_row()
    if assignment is None or row is None or not run.has_work_item:
        return None
    item: WorkItem = WorkItem.objects.get(pk=get_item_id(run))
    keys = compute_excluded_keys(assignment, run, row, locked_run.unit.changes.added[HistoryEntry].values())
    item.participants.filter(role=ParticipantRole.EXCLUDED).delete()
    Participant.objects.bulk_create(Participant(item=item, role=ParticipantRole.EXCLUDED, user_id=key) for key in keys)
    return item


def close_item(locked_run: LockedRun, status: WorkItemStatus) -> None:
    if locked_run.run.has_work_item:
        item_id, locked_run.run.has_work_item = get_item_id(locked_run.run), False
        WorkItem.objects.filter(pk=item_id).update(status=status, closed_at=locked_run.unit.now)
        Participant.objects.filter(item=item_id).delete()
        locked_run.unit.changes.remove(Job, item_id)


def set_assignee(item: WorkItem, key: UserPk, *, is_claimed: bool = False) -> None:
    item.assignee_id, item.is_claimed = key, is_claimed
    item.save(update_fields=["assignee", "is_claimed"])
    item.participants.filter(role=ParticipantRole.ASSIGNEE).delete()
    if key is not None:
        Participant.objects.create(item=item, role=ParticipantRole.ASSIGNEE, user_id=key)


def report_overdue_item(locked_run: LockedRun, job: Job) -> None:
    item = WorkItem.objects.filter_open().filter(pk=job.id).first()
    if item is not None and item.due_at is not None and item.due_at <= locked_run.unit.now:
        notifications.enqueue_notifications(locked_run, item, NotificationKind.OVERDUE)
    elif item is not None:  # the date was moved earlier in this pass
        _schedule_due_job(locked_run, item.due_at)


def compute_excluded_keys(
    assignment: Assignment, run: Run, row: Model, unwritten_entries: Collection[HistoryEntry] = ()
) -> set[UserPk]:
    """Return the primary keys of the users that ``exclude`` gives, and of those who acted for them on ``run``."""
    results = _to_list(assignment.exclude(row)) if assignment.exclude else []
    if not (keys := {_get_user_pk(each, "exclude", run) for each in results}):
        return keys
    texts = {str(key) for key in keys}
    entries = HistoryEntry.objects.filter(run=run.id, kind__in=SENT_EVENT_KINDS, on_behalf_of_key__in=texts)
    actor_keys = [*entries.values_list("actor_key", flat=True)]
    for entry in unwritten_entries:
        if entry.run_id == run.id and entry.kind in SENT_EVENT_KINDS and entry.on_behalf_of_key in texts:
            actor_keys.append(entry.actor_key)
    return keys | {get_user_model()._meta.pk.to_python(key) for key in actor_keys}


def _evaluate_new_item(locked_run: LockedRun, assignment: Assignment, opened_at: datetime) -> tuple[UserPk, _Values]:
    def evaluate() -> tuple[UserPk, _Values]:
        user = assignment.assignee(locked_run.get_current_row()) if assignment.assignee else None
        key = None if user is None else _get_user_pk(user, "assignee", locked_run.run)
        values = _evaluate(locked_run, assignment, opened_at)
        return None if key in values.excluded_keys else key, values

    return user_code.call_function(locked_run, evaluate)


def _evaluate(locked_run: LockedRun, assignment: Assignment, opened_at: datetime) -> _Values:
    run, row = locked_run.run, user_code.require_row(locked_run, "The assignment")
    candidates, priority, due = (
        each(row) if callable(each) else each for each in (assignment.candidates, assignment.priority, assignment.due)
    )
    if not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY:
        raise _build_result_error("priority", run, priority, "a 32-bit integer")
    return _Values(
        sanitize_text(row, _MAX_TITLE_LENGTH),
        int(priority),
        None if due is None else resolve_datetime(due, opened_at, f"due of the assignment of {run.state}"),
        {_to_member(each, run) for each in _to_list(candidates)},
        compute_excluded_keys(assignment, run, row, locked_run.unit.changes.added[HistoryEntry].values()),
    )


def _create_item(locked_run: LockedRun, assignee_key: UserPk, values: _Values, opened_at: datetime) -> WorkItem:
    run = locked_run.run
    item = WorkItem(get_item_id(run), run_id=run.id, visit=run.visit, opened_at=opened_at, **_get_columns(run, values))
    item.status, item.assignee_id = WorkItemStatus.OPEN.value, assignee_key
    item.save()  # an update, if an earlier deploy removed the assignment during this visit
    participants = _build_participants(item, values)
    if assignee_key is not None:
        participants.append(Participant(item=item, role=ParticipantRole.ASSIGNEE, user_id=assignee_key))
    Participant.objects.bulk_create(participants)
    run.has_work_item = True
    if values.due_at is not None:
        _schedule_due_job(locked_run, values.due_at)
    notifications.enqueue_notifications(locked_run, item, NotificationKind.OPENED)
    return item


def _get_columns(run: Run, values: _Values) -> dict[str, Any]:
    columns = {"workflow": run.workflow, "state": run.state, "title": values.title, "priority": values.priority}
    return columns | {"due_at": values.due_at, "sort_at": values.due_at or to_engine_time(MAX_DATETIME)}


def _build_participants(item: WorkItem, values: _Values) -> list[Participant]:
    return [
        *(Participant(item=item, role=ParticipantRole.CANDIDATE, **each._asdict()) for each in values.candidates),
        *(Participant(item=item, role=ParticipantRole.EXCLUDED, user_id=key) for key in values.excluded_keys),
    ]


def _schedule_due_job(locked_run: LockedRun, due_at: datetime | None) -> None:
    item_id, assignment = get_item_id(locked_run.run), get_assignment(locked_run)
    locked_run.unit.changes.remove(Job, item_id)
    if due_at is not None and assignment is not None and assignment.notify:
        locked_run.add_job(JobKind.WORK_ITEM_DUE, due_at, id=item_id)


def _to_list(value: object) -> list[object]:
    """A nullable foreign key gives ``None``, which means nobody."""
    values = value if isinstance(value, Iterable) and not isinstance(value, str | Model) else [value]
    return [each for each in values if each is not None]


def _to_member(value: object, run: Run) -> _Member:
    if isinstance(value, str):
        return _Member(group_name=value)
    if isinstance(value, apps.get_model("auth", "Group")):
        return _Member(group_id=value.pk)
    return _Member(user_id=_get_user_pk(value, "candidates", run))


def _get_user_pk(value: object, parameter: str, run: Run) -> UserPk:
    user: Actor | None = value if isinstance(value, get_user_model()) else None
    if user is None or user.pk is None:
        raise _build_result_error(parameter, run, value, "saved users" + " and groups" * (parameter == "candidates"))
    return user.pk


def _build_result_error(parameter: str, run: Run, value: object, expected: str) -> UsageError:
    problem = f"{parameter} of the assignment of {run.state} gave {sanitize_text(repr(value), 100)}."
    return UsageError(problem, f"It must give only {expected}.", code="invalid_assignment", subject=run.state)
