"""The permissions that actions and events require."""

from collections.abc import Iterable
from uuid import UUID

from django.db.models import Model

from sagas.actors import Actor
from sagas.definition.declarations import EventDefinition
from sagas.models import Run, WorkItem
from sagas.services.events import get_available_events
from sagas.services.repairs import REPAIRS

ACTION_PERMISSIONS: frozendict[str, str] = frozendict(
    {action.value: repair.permission for action, repair in REPAIRS.items()},
    view_values="sagas.view_values",
    view_traceback="sagas.view_traceback",
    view_function_runs="sagas.view_function_runs",
    manage_schedules="sagas.manage_schedules",
    view_messages="sagas.view_message",
    republish_messages="sagas.change_message",
)


def has_action_permission(user: Actor, action: str) -> bool:
    return user.has_perm(ACTION_PERMISSIONS[action])


def get_actionable_run_ids(user: Actor, runs: Iterable[Run]) -> set[UUID]:
    """Return the ids of those of ``runs`` on whose work item ``user`` may act, in a constant number of queries."""
    if not (run_ids := [run.id for run in runs if run.has_work_item]):
        return set()
    return set(WorkItem.objects.for_user(user).filter(run__in=run_ids).order_by().values_list("run", flat=True))


def get_sendable_events(
    user: Actor, run: Run, row: Model | None, is_assignee: bool | None = None
) -> list[EventDefinition]:
    """Return the manual events that ``user`` may send now."""
    return get_available_events(run.definition, run, row, user, is_assignee) if run.definition else []
