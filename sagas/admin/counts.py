"""Counts of unfinished runs by status and state. If each run's row must be checked, waiting runs stop at MAX_COUNT."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.db.models import Count, Min, QuerySet

from sagas import access
from sagas.admin.context import AdminContext
from sagas.admin.filters import UNFINISHED
from sagas.definition import registry
from sagas.enums import BUSY_RUN_STATUSES, UNFINISHED_RUN_STATUSES, RunStatus
from sagas.formatting import format_count, get_state_label
from sagas.models import Run
from sagas.queries.runs import get_run_state

MAX_COUNT = 1_000


@dataclass
class RunCount:
    label: object
    url: str
    status: str | None = ""
    count: int = 0
    is_capped: bool = False
    stuck_count: int = 0
    oldest_entered_at: datetime | None = None

    @property
    def formatted_count(self) -> str:
        return format_count(self.count) + ("+" if self.is_capped else "")


class LiveCounts(NamedTuple):
    totals: dict[str, RunCount]
    # By workflow and state.
    states: defaultdict[str, dict[str, RunCount]]
    # The earliest entered_at, the workflow and the stored state name of each group of waiting runs.
    waits: list[tuple[datetime, str, str]]


def get_live_counts(context: AdminContext, only_workflow: str = "") -> LiveCounts:
    get_list_url = partial(context.get_url, "sagas_run_changelist")
    totals: dict[str, RunCount] = {
        status: RunCount(status.label, get_list_url(status__exact=status), status) for status in UNFINISHED_RUN_STATUSES
    }
    counts = LiveCounts(totals, defaultdict(dict), [])
    runs = Run.objects.filter(workflow=only_workflow) if only_workflow else Run.objects.all()
    visible_runs = access.get_visible_runs(context.request, context.site, for_counting=True)
    for status, workflow, stored_state, count, entered_at, is_capped in _iter_live_counts(context, runs):
        state = _get_current_name(visible_runs.filter(status=status), workflow, stored_state)
        url = get_list_url(workflow=workflow, state=state, status__exact=UNFINISHED)
        state_count = counts.states[workflow].setdefault(state, RunCount(get_state_label(state, workflow), url))
        for run_count in (state_count, totals[status]):
            run_count.count += count
            run_count.is_capped |= is_capped
        state_count.stuck_count += count if status == RunStatus.STUCK else 0
        state_count.oldest_entered_at = min(entered_at, state_count.oldest_entered_at or entered_at)
        if status == RunStatus.WAITING:
            counts.waits.append((entered_at, workflow, stored_state))
    for visibility in access.get_row_visibilities(context.request, context.site, for_counting=True):
        for status in totals.keys() & visibility.undercounted_statuses:
            for run_count in (totals[status], *counts.states.get(visibility.definition.name, {}).values()):
                run_count.is_capped = True
    return counts


def _iter_live_counts(
    context: AdminContext, runs: QuerySet[Run]
) -> Iterator[tuple[str, str, str, int, datetime, bool]]:
    """Yield the status, workflow, state, count, earliest ``entered_at``, and whether the count is capped."""
    request, site = context.request, context.site
    unlisted = [
        each for each in access.get_row_visibilities(request, site, for_counting=True) if each.exceeds_key_limit
    ]
    parts = [
        runs.filter(
            access.get_run_condition(request, site, without=unlisted, for_counting=True),
            status__in=UNFINISHED_RUN_STATUSES,
        )
    ]
    parts += [runs.filter(each.run_condition, status__in=BUSY_RUN_STATUSES) for each in unlisted]
    for part in parts:
        groups = part.values_list("status", "workflow", "state").annotate(count=Count("*"), at=Min("entered_at"))
        yield from ((status, workflow, state, count, at, False) for status, workflow, state, count, at in groups)
    for visibility in unlisted:
        waiting = runs.filter(status=RunStatus.WAITING, workflow=(name := visibility.definition.name))
        for state in waiting.values_list("state", flat=True).distinct():
            oldest = waiting.filter(visibility.run_condition, state=state).order_by("entered_at")[:MAX_COUNT]
            result = oldest.aggregate(count=Count("*"), at=Min("entered_at"))
            if result["count"]:
                yield RunStatus.WAITING, name, state, result["count"], result["at"], result["count"] == MAX_COUNT


def _get_current_name(runs: QuerySet[Run], workflow: str, stored_state: str) -> str:
    """If the workflow no longer declares ``stored_state``, derive the state from the row of one of its runs."""
    if (definition := registry.definitions.get(workflow)) is None:
        return stored_state
    state = definition.get_state(stored_state)
    if state is None and (run := runs.filter(workflow=workflow, state=stored_state).order_by("entered_at").first()):
        state = get_run_state(definition, run, run.item)
    return state.name if state else stored_state
