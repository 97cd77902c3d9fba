"""The state of a run and what it waits for, as the row's panel and the run page show them."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from django.utils.translation import gettext as _

from sagas import access
from sagas.access.work_items import find_visible_item
from sagas.admin.causes import Cause, get_causes
from sagas.admin.context import AdminContext, Button, VisibleRun
from sagas.admin.events import build_event_buttons, describe_rejection
from sagas.definition.declarations import EventDefinition
from sagas.enums import (
    SCHEDULED_UNDO_STATUSES,
    UNSETTLED_LEG_STATUSES,
    Disposition,
    JobKind,
    LegKind,
    MessageStatus,
    RunStatus,
)
from sagas.formatting import get_event_label
from sagas.models import Compensation, Job, Join, Leg, WorkItem
from sagas.queries.attempts import get_awaited_limits, get_next_attempts
from sagas.queries.health import get_unattended_since
from sagas.queries.stuck import find_stuck_descendants
from sagas.queries.undos import get_undo
from sagas.services.events import is_permitted

_MAX_LISTED = 8
_FAST_POLL_MS = 1_500
_SLOW_POLL_MS = 4_000


@dataclass
class Summary:
    visible: VisibleRun
    buttons: list[Button]
    parent: VisibleRun | None = None
    causes: list[Cause] = field(default_factory=list)
    # The parent's compensation that undoes this run.
    parent_undo: Compensation | None = None
    # Each leg with its child run, if it has one that the user may see, and the time of its next attempt.
    legs: list[tuple[Leg, VisibleRun | None, datetime | None]] = field(default_factory=list)
    undos: list[tuple[Compensation, datetime | None]] = field(default_factory=list)
    # The reasons why events of the current state have no button, each with the labels of those events.
    unavailable_events: list[tuple[str, str]] = field(default_factory=list)
    awaited_limits: list[str] = field(default_factory=list)
    has_more_legs: bool = False
    work_item: WorkItem | None = None
    work_item_url: str = ""
    legs_url: str = ""
    joins: list[Join] = field(default_factory=list)
    timers: list[Job] = field(default_factory=list)
    # The labels of the events that the state accepts from any actor, and those of the held events.
    accepted_events: list[str] = field(default_factory=list)
    held_events: list[str] = field(default_factory=list)
    unattended_since: datetime | None = None
    has_stuck_descendant: bool = False
    # None if the user may not see it.
    stuck_descendant: VisibleRun | None = None

    @property
    def refresh_ms(self) -> int | None:
        """The polling interval. A run that has succeeded can still be undone while its parent is live."""
        run = self.visible.run
        if run.is_live:
            return _SLOW_POLL_MS if run.status == RunStatus.WAITING else _FAST_POLL_MS
        can_be_undone = run.status == RunStatus.SUCCEEDED and self.parent and self.parent.run.is_live
        return _SLOW_POLL_MS if can_be_undone else None


def build_summary(context: AdminContext, visible: VisibleRun, url_name: str, next_url: str) -> Summary:
    """The event buttons submit to the URL named ``url_name``, which redirects to ``next_url``."""
    run = visible.run
    sendable_events = access.get_sendable_events(context.user, run, visible.row)
    summary = Summary(visible, build_event_buttons(context, run, sendable_events, url_name, next_url))
    legs: list[Leg] = []
    undos: list[Compensation] = []
    if run.pending_undo_count:
        scheduled = Compensation.objects.filter(run=run, status__in=SCHEDULED_UNDO_STATUSES).order_by("-position")
        undos = list(scheduled.defer("arguments", "leg_result")[:_MAX_LISTED])
    if run.is_live:
        unsettled = Leg.objects.filter(run=run, status__in=UNSETTLED_LEG_STATUSES).order_by("position")
        outstanding = unsettled.exclude(kind=LegKind.TASK).exclude(disposition=Disposition.DETACHED)
        legs = list(outstanding.defer("value", "arguments", "undo_arguments")[: _MAX_LISTED + 1])
        joins = Join.objects.filter(run=run, position__gt=run.visit_start_position, decision="")
        summary.joins = list(joins.order_by("position")[:_MAX_LISTED])
        timers = Job.objects.filter(run=run, kind=JobKind.TIMER, visit=run.visit, ready_at__isnull=False)
        summary.timers = list(timers.order_by("ready_at")[:_MAX_LISTED])
        events = run.definition.events.values() if run.definition else ()
        summary.accepted_events = [str(event.label) for event in events if run.state in event.source_names]
        if run.has_work_item and (item := run.work_item):
            summary.work_item = item
            if find_visible_item(context.request, item.id, context.site):
                summary.work_item_url = context.get_url("sagas_inbox_detail", item.id)
        if run.held_event_count:
            summary.held_events = [
                get_event_label(event.name, run)
                for event in run.messages.filter(status=MessageStatus.PENDING).order_by("id")
            ]
    stuck_id = find_stuck_descendants([run.id] if run.is_live else []).get(run.id)
    related = context.fetch_visible([run.parent_id, stuck_id, *(leg.child_id for leg in legs)])
    summary.parent = related.get(run.parent_id)
    summary.has_stuck_descendant, summary.stuck_descendant = stuck_id is not None, related.get(stuck_id)
    next_attempts = get_next_attempts([*legs, *undos])
    summary.legs = [(leg, related.get(leg.child_id), next_attempts.get(leg)) for leg in legs[:_MAX_LISTED]]
    summary.undos = [(undo, next_attempts.get(undo)) for undo in undos]
    summary.awaited_limits = sorted(set(get_awaited_limits([*legs, *undos]).values()))
    summary.causes, summary.parent_undo = get_causes(context, visible, summary.parent), get_undo(run)
    summary.unavailable_events = _explain_unavailable(context, visible, sendable_events)
    summary.has_more_legs = len(legs) > _MAX_LISTED
    summary.legs_url = context.get_url("sagas_leg_changelist", run=run.id)
    # The parent of a finished run may be waiting for a worker to deliver its outcome.
    if run.is_live or run.parent_id:
        summary.unattended_since = get_unattended_since()
    return summary


def _explain_unavailable(
    context: AdminContext, visible: VisibleRun, sendable_events: list[EventDefinition]
) -> list[tuple[str, str]]:
    run, row, labels = visible.run, visible.row, defaultdict(list)
    if run.outcome or run.definition is None or row is None:
        return []
    for event in run.definition.events.values():
        if run.state not in event.source_names or event in sendable_events:
            continue
        if not event.manual:
            reason = _("Only the system can send it.")
        elif is_permitted(run.definition, event, row, context.user):
            reason = describe_rejection(run.definition, event, run, row)
        else:
            reason = ""
        labels[reason or _("You do not have permission.")].append(str(event.label))
    return [(reason, ", ".join(names)) for reason, names in labels.items()]
