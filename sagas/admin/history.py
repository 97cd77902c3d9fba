"""The history of runs, as table rows."""

from collections.abc import Collection
from typing import NamedTuple

from django.utils.text import Truncator
from django.utils.translation import gettext as _

from sagas.admin.causes import describe_parent_cancellation
from sagas.admin.context import AdminContext
from sagas.admin.redaction import format_event_data, format_value, redact_messages
from sagas.enums import HistoryKind
from sagas.formatting import get_event_label, humanize_name
from sagas.models import HistoryEntry, Run

PAGE_SIZE = 50


class HistoryRow(NamedTuple):
    entry: HistoryEntry
    run: Run
    name: str
    reason: str
    data: str


class HistoryPage(NamedTuple):
    rows: list[HistoryRow]
    # The value of the `before` parameter for the next page.
    next_cursor: int | None


def get_history_page(context: AdminContext, runs: Collection[Run], size: int | None = None) -> HistoryPage:
    """Return the entries that precede the ``before`` parameter, newest first."""
    size, runs_by_id = size or PAGE_SIZE, {run.id: run for run in runs}
    queryset = HistoryEntry.objects.filter(run__in=runs_by_id).order_by("-id")
    if before_id := context.get_integer("before"):
        queryset = queryset.filter(id__lt=before_id)
    entries = list(queryset[: size + 1])
    redact_messages(context, entries)
    rows = [_build_row(context, entry, runs_by_id[entry.run_id]) for entry in entries[:size]]
    return HistoryPage(rows, entries[size - 1].id if len(entries) > size else None)


def _build_row(context: AdminContext, entry: HistoryEntry, run: Run) -> HistoryRow:
    if entry.kind in (HistoryKind.EVENT, HistoryKind.HELD, HistoryKind.DROPPED):
        name = get_event_label(entry.name, run)
    elif entry.kind in (HistoryKind.BODY, HistoryKind.TIMER):
        name = humanize_name(entry.name)
    elif entry.is_undo and entry.kind != HistoryKind.UNDO_SKIPPED:
        name = _("undo of %(label)s") % {"label": entry.name}
    else:
        name = entry.name
    reason = Truncator(entry.reason).chars(2_000)
    if entry.kind == HistoryKind.CANCELLED and not entry.actor_key and run.parent_id:
        reason = describe_parent_cancellation(run, context.fetch_visible([run.parent_id]).get(run.parent_id)) or reason
    format_data = format_value if entry.kind == HistoryKind.LATE_RESULT else format_event_data
    return HistoryRow(entry, run, name, reason, format_data(context, entry.data))
