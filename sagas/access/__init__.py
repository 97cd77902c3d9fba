"""The authorization rules that the admin and the REST API share."""

from sagas.access.choices import restrict_choices
from sagas.access.failures import get_runs_with_hidden_failures
from sagas.access.permissions import (
    ACTION_PERMISSIONS,
    get_actionable_run_ids,
    get_sendable_events,
    has_action_permission,
)
from sagas.access.visibility import (
    RowVisibility,
    can_start_run,
    can_view_run,
    find_visible_row,
    get_row_visibilities,
    get_row_visibility,
    get_run_condition,
    get_visible_definitions,
    get_visible_rows,
    get_visible_runs,
    is_shown_by_admin,
    refresh_state_name,
)

__all__ = [
    "ACTION_PERMISSIONS",
    "RowVisibility",
    "can_start_run",
    "can_view_run",
    "find_visible_row",
    "get_actionable_run_ids",
    "get_row_visibilities",
    "get_row_visibility",
    "get_run_condition",
    "get_runs_with_hidden_failures",
    "get_sendable_events",
    "get_visible_definitions",
    "get_visible_rows",
    "get_visible_runs",
    "has_action_permission",
    "is_shown_by_admin",
    "refresh_state_name",
    "restrict_choices",
]
