"""The steps and legs of a run, with the legs of its child runs, as a tree on one time axis."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import NamedTuple
from uuid import UUID

from django.db.models import QuerySet
from django.db.models.functions import Left
from django.utils import timezone
from django.utils.translation import gettext as _

from sagas.admin.context import AdminContext, VisibleRun
from sagas.admin.redaction import format_value, get_cause, redact_messages
from sagas.enums import LegKind, LegStatus, RunStatus, StepKind
from sagas.formatting import get_display_status, get_state_label
from sagas.models import HistoryEntry, Leg, Run, Step
from sagas.queries.undos import prefetch_undos

PAGE_SIZE = 50
# A page includes this many levels of child runs, and the legs of each up to this position.
_MAX_CHILD_DEPTH = 2
_MAX_CHILD_POSITION = 20
_MAX_VALUE_LENGTH = 2_000
_MAX_INDENT = 6
_EXPANDED_BRANCH_COUNT = 3
_MIN_BAR_PERCENT = 0.8


@dataclass
class TimelineRow:
    record: Step | Leg
    depth: int
    status: str | None
    status_label: object
    value: str = ""
    url: str = ""
    child: VisibleRun | None = None
    error: str = ""
    duration: timedelta | None = None
    # The run's state, on the first row of each visit.
    heading: str = ""
    # The number of following branches of the same group that succeeded and are omitted.
    collapsed_count: int = 0
    # Percentages. They are strings, because a float would be localized with a decimal comma.
    bar_offset: str = ""
    bar_width: str = ""


class Timeline(NamedTuple):
    rows: list[TimelineRow]
    start: datetime
    duration: timedelta
    # The first positions of other pages; 0 if the page does not exist.
    previous_position: int
    next_position: int
    last_position: int


def build_timeline(context: AdminContext, run: Run, first_position: int) -> Timeline:
    first_position = min(first_position, run.last_position)
    filters, limit = {"run": run, "position__gte": first_position}, PAGE_SIZE + 1
    legs = _truncate_values(Leg.objects.defer("arguments", "undo_arguments"))
    steps = _truncate_values(Step.objects.defer("assignments")).filter(kind__in=(StepKind.ONCE, StepKind.ITEMS))
    own_records: list[Step | Leg] = [each for query in (legs, steps) for each in query.filter(**filters)[:limit]]
    own_records.sort(key=lambda record: record.position)
    records = level = own_records[:PAGE_SIZE]
    children: dict[UUID | None, VisibleRun] = {}
    for depth in range(_MAX_CHILD_DEPTH + 1):
        children |= (visible := context.fetch_visible(record.child_id for record in level if isinstance(record, Leg)))
        run_ids = [child.run.id for child in visible.values() if child.run.last_position and depth < _MAX_CHILD_DEPTH]
        level = list(legs.filter(run__in=run_ids, position__lte=_MAX_CHILD_POSITION)[: PAGE_SIZE * 2])
        records = records + level
    prefetch_undos(record for record in records if isinstance(record, Leg))
    redact_messages(context, [each for each in records if isinstance(each, Leg) and each.child_id in (None, *children)])
    now = timezone.now()
    rows = [_build_row(context, record, depth, children, now) for record, depth in _iter_tree(run, records)]
    rows = _collapse_groups(rows)
    _set_visit_headings(run, rows)
    start = min((row.record.created_at for row in rows), default=now)
    duration = max((row.record.created_at + (row.duration or timedelta()) for row in rows), default=now) - start
    percent = (duration or timedelta(microseconds=1)).total_seconds() / 100
    for row in rows:
        width = max((row.duration or timedelta()).total_seconds() / percent, _MIN_BAR_PERCENT)
        offset = min((row.record.created_at - start).total_seconds() / percent, 100 - width)
        row.bar_offset, row.bar_width = f"{offset:.1f}", f"{width:.1f}"
    previous_position = max(first_position - PAGE_SIZE, 1) if first_position > 1 else 0
    next_position = own_records[PAGE_SIZE].position if len(own_records) > PAGE_SIZE else 0
    last_position = next_position and max(next_position, run.last_position - PAGE_SIZE + 1)
    return Timeline(rows, start, duration, previous_position, next_position, last_position)


def _truncate_values[M: (Step, Leg)](records: QuerySet[M]) -> QuerySet[M]:
    return records.order_by("position").defer("value").annotate(value_prefix=Left("value", _MAX_VALUE_LENGTH))


def _iter_tree(run: Run, records: list[Step | Leg]) -> Iterator[tuple[Step | Leg, int]]:
    """Yield each record and its depth. Its parent is its task if that is in ``records``, and otherwise its run."""
    records_by_id = {record.id: record for record in records}
    records_by_parent = defaultdict(list)
    for record in records_by_id.values():
        records_by_parent[record.task_id if record.task_id in records_by_id else record.run_id].append(record)
    stack = [(record, 0) for record in reversed(records_by_parent.pop(run.id, []))]
    while stack:
        record, depth = stack.pop()
        yield record, min(depth, _MAX_INDENT)
        nested = records_by_parent.pop(getattr(record, "child_id", None) or record.id, [])
        stack += [(each, depth + 1) for each in reversed(nested)]


def _build_row(
    context: AdminContext, record: Step | Leg, depth: int, children: dict[UUID | None, VisibleRun], now: datetime
) -> TimelineRow:
    if isinstance(record, Step):
        if record.failed:
            return TimelineRow(record, depth, LegStatus.FAILED, _("Failed"))
        return TimelineRow(record, depth, LegStatus.SUCCEEDED, _("Done"), _format_value(context, record))
    label, status = get_display_status(record)
    row = TimelineRow(record, depth, status, label)
    row.url, row.duration = (
        context.get_url("sagas_leg_change", record.id),
        (record.settled_at or now) - record.created_at,
    )
    row.child = child = children.get(record.child_id)
    if record.status == LegStatus.RUNNING and child and child.run.is_live:
        row.status, row.status_label = child.run.status, child.run.get_status_display()
    elif record.status == LegStatus.RUNNING and record.kind not in (LegKind.ACTIVITY, LegKind.FUNCTION):
        row.status, row.status_label = RunStatus.WAITING, RunStatus.WAITING.label
    if record.is_function_child and child and record.status == LegStatus.SUCCEEDED:
        row.value = _format_value(context, record)
    elif record.kind != LegKind.CHILD:
        row.value = _format_value(context, record) if record.status == LegStatus.SUCCEEDED else ""
        row.error = get_cause(record) if record.status != LegStatus.CANCELLED else ""
    elif (
        child
        and not record.is_cancel_requested
        and record.error.casefold() != get_state_label(child.run.state, child.run.workflow).casefold()
    ):
        row.error = record.error
    return row


def _collapse_groups(rows: list[TimelineRow]) -> list[TimelineRow]:
    """Omit most of each long sequence of branches that succeeded at the first attempt."""
    result: list[TimelineRow] = []
    for group_id, group_rows in groupby(rows, _get_collapsible_group_id):
        branches = list(group_rows)
        if group_id and len(branches) > _EXPANDED_BRANCH_COUNT + 1:
            branches[_EXPANDED_BRANCH_COUNT - 1].collapsed_count = len(branches) - _EXPANDED_BRANCH_COUNT
            del branches[_EXPANDED_BRANCH_COUNT:]
        result += branches
    return result


def _get_collapsible_group_id(row: TimelineRow) -> UUID | None:
    if not isinstance(row.record, Leg) or row.status != LegStatus.SUCCEEDED or row.record.attempts > 1:
        return None
    return None if row.child and row.child.run.last_position else row.record.group_id


def _set_visit_headings(run: Run, rows: list[TimelineRow]) -> None:
    """Visit n begins with transition n of the history."""
    if first_rows := {row.record.visit: row for row in reversed(rows) if row.record.run_id == run.id}:
        transitions = HistoryEntry.objects.filter(run=run).exclude(target="").order_by("id")
        states = transitions.values_list("target", flat=True)[min(first_rows) - 1 : max(first_rows)]
        for visit, state in enumerate(states, min(first_rows)):
            if visit in first_rows:
                first_rows[visit].heading = state


def _format_value(context: AdminContext, record: Step | Leg) -> str:
    if len(value_prefix := vars(record)["value_prefix"]) < _MAX_VALUE_LENGTH:
        return format_value(context, value_prefix)
    return _("(a large value)") if context.has_permission("view_values") else ""
