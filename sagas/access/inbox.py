"""The runs on which a user may send an event."""

from functools import cached_property, reduce
from itertools import batched
from operator import or_
from typing import Any, NamedTuple

from django.contrib.admin import AdminSite
from django.contrib.auth import get_backends
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest

from sagas.access.permissions import get_actionable_run_ids, get_sendable_events
from sagas.access.search import search_runs
from sagas.access.states import build_state_conditions, get_former_state_names
from sagas.access.visibility import get_row_visibilities, get_visible_rows
from sagas.actors import Actor
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import BUSY_RUN_STATUSES, UNFINISHED_RUN_STATUSES, RunStatus
from sagas.models import Run, WorkItem
from sagas.queries.pagination import BY_ENTRY_TIME, BY_ENTRY_TIME_DESCENDING, Keyset, fetch_longest_waiting
from sagas.services.events import is_permitted

# Conditions are Python functions, so runs must be loaded to be excluded. A page loads at most this many extra runs.
READ_AHEAD = 10_000
_BATCH_SIZE = 1_000


class InboxEntry(NamedTuple):
    run: Run
    row: Model | None
    events: list[EventDefinition]


class InboxPage(NamedTuple):
    """A short or empty page may still have a ``next_cursor``."""

    entries: list[InboxEntry]
    next_cursor: str | None


class Inbox:
    """The entries of one user, in the order in which their runs entered their state."""

    def __init__(self, request: HttpRequest, site: AdminSite | None = None, *, has_work_items: bool = True) -> None:
        """With ``has_work_items=False``, omit the events that a work item decides, which the admin lists apart."""
        self._has_work_items = has_work_items
        self._request, self._site, self._search_condition = request, site, Q()
        self.is_search_truncated = False
        # Each workflow with the states in which the user may be permitted to send an event.
        self.candidates = [
            (visibility, states)
            for visibility in get_row_visibilities(request, site)
            if (states := _get_candidate_states(visibility.definition, request.user))
        ]

    def apply_filters(self, workflow: str, state: str, search_term: str) -> None:
        """Call this before fetching a page. An empty argument does not filter."""
        self.candidates = [
            (visibility, states & {state} if state else states)
            for visibility, states in self.candidates
            if workflow in ("", visibility.definition.name)
        ]
        if search_term:
            scopes = [(each, _build_status_condition(each.definition, states)) for each, states in self.candidates]
            self._search_condition, self.is_search_truncated = search_runs(search_term, scopes)

    def fetch_page(self, cursor: str | None, limit: int) -> InboxPage:
        """Raise ``InvalidCursor`` for a bad ``cursor``."""
        return self._scan_runs(BY_ENTRY_TIME, BY_ENTRY_TIME.parse_cursor(cursor), limit)

    def find_start_cursor(self, last_cursor: str, limit: int) -> str | None:
        """Return the cursor of the page that ends at ``last_cursor``, or ``None`` if that is the first page."""
        position = BY_ENTRY_TIME_DESCENDING.parse_cursor(last_cursor, is_inclusive=True)
        entries, cursor = self._scan_runs(BY_ENTRY_TIME_DESCENDING, position, limit + 1)
        return BY_ENTRY_TIME.build_cursor(entries[limit].run) if len(entries) > limit else cursor

    def _scan_runs(self, keyset: Keyset, position: Q, limit: int) -> InboxPage:
        entries: list[InboxEntry] = []
        for batch_size in (limit + 1, *map(len, batched(range(READ_AHEAD), _BATCH_SIZE, strict=False))):
            runs = fetch_longest_waiting([each.filter(position) for each in self._querysets], batch_size, keyset)
            rows = get_visible_rows(self._request, runs, self._site)
            actionable_ids = get_actionable_run_ids(self._request.user, runs if self._has_work_items else ())
            for run in runs:
                row = rows.get(run.id)
                if events := get_sendable_events(self._request.user, run, row, run.id in actionable_ids):
                    if len(entries) == limit:
                        return InboxPage(entries, keyset.build_cursor(entries[-1].run))
                    entries.append(InboxEntry(run, row, events))
            if len(runs) < batch_size:
                return InboxPage(entries, None)
            cursor = keyset.build_cursor(runs[-1])
            position = keyset.parse_cursor(cursor)
        return InboxPage(entries, cursor)

    def _build_assigned_condition(self) -> Q:
        visibilities = [each for each in get_row_visibilities(self._request, self._site) if each.definition.assignments]
        if not visibilities:
            return Q()
        items = WorkItem.objects.for_user(self._request.user).order_by()
        return reduce(or_, [each.run_condition for each in visibilities]) & Q(id__in=items.values("run"))

    @cached_property
    def _querysets(self) -> list[QuerySet[Run]]:
        """One queryset for each state's waiting runs, which an index orders, and one for the few other runs."""
        former_names = get_former_state_names([visibility.definition for visibility, _states in self.candidates])
        runs, querysets, in_any_state = Run.objects.all(), [], Q()
        for visibility, states in self.candidates:
            conditions = build_state_conditions(visibility.definition, states, former_names[visibility.definition.name])
            waiting = runs.filter(visibility.run_condition, status=RunStatus.WAITING)
            querysets += [waiting.filter(condition) for condition in conditions]
            in_any_state |= visibility.run_condition & reduce(or_, conditions)
        if self._has_work_items and (assigned := self._build_assigned_condition()):
            # A run that is also in one of those states is selected there.
            querysets.append(runs.filter(assigned).exclude(in_any_state))
        if not in_any_state:
            return querysets
        if self._search_condition:
            return [runs.filter(in_any_state, self._search_condition, status__in=UNFINISHED_RUN_STATUSES)]
        return [*querysets, runs.filter(in_any_state, status__in=BUSY_RUN_STATUSES)]


def get_inbox_page(
    request: HttpRequest, cursor: str | None = None, limit: int = 50, site: AdminSite | None = None
) -> InboxPage:
    return Inbox(request, site).fetch_page(cursor, limit)


def _build_status_condition(definition: WorkflowDefinition, states: set[str]) -> Q:
    return Q(**{f"{definition.field.attname}__in": [definition.states[name].value for name in states]})


def _get_candidate_states(definition: WorkflowDefinition, user: Actor) -> set[str]:
    """Return the source states of the events that ``user`` may be permitted to send on some row."""
    per_row = _has_object_permissions()
    no_row: Any = None
    return {
        name
        for event in definition.events.values()
        if event.manual and (per_row or callable(event.permission) or is_permitted(definition, event, no_row, user))
        for name in event.source_names
        if not definition.is_assigned_event(event, name)
    }


def _has_object_permissions() -> bool:
    """Whether an authentication backend may grant a permission on a row that it denies on the model."""
    names = ("has_perm", "get_all_permissions")
    methods = [getattr(backend, name) for backend in get_backends() for name in names if hasattr(backend, name)]
    return any(method.__module__ != "django.contrib.auth.backends" for method in methods)
