"""Badges, labels, datetimes and durations, as the admin shows them."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from django.utils import formats, timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.text import capfirst
from django.utils.timesince import timesince
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from sagas.definition import registry
from sagas.definition.declarations import State
from sagas.enums import Disposition, JoinDecision, JoinKind, LegStatus, RunStatus, UndoStatus
from sagas.errors import CannotRestart
from sagas.models import Compensation, HistoryEntry, Join, Leg, Run
from sagas.queries.undos import get_undo
from sagas.serialization import codec
from sagas.serialization.references import sanitize_text


class DisplayStatus(NamedTuple):
    label: object
    # The argument for get_badge_class().
    status: str | None


_MAX_LABEL_COUNT = 10
_UNDO_STATUSES = frozendict(
    {
        UndoStatus.PENDING: DisplayStatus(gettext_lazy("Undo pending"), UndoStatus.PENDING),
        UndoStatus.RUNNING: DisplayStatus(gettext_lazy("Being undone"), UndoStatus.RUNNING),
        UndoStatus.STUCK: DisplayStatus(gettext_lazy("Undo stuck"), UndoStatus.STUCK),
        UndoStatus.DONE: DisplayStatus(gettext_lazy("Undone"), None),
        UndoStatus.SKIPPED: DisplayStatus(gettext_lazy("Undo skipped"), RunStatus.FAILED),
    }
)
# The enums are strings, so each entry also covers the equal members of the other enums.
_BADGE_CLASSES = frozendict(
    {
        "sagas-success": (RunStatus.SUCCEEDED, JoinDecision.MET, UndoStatus.DONE),
        "sagas-danger": (RunStatus.FAILED, JoinDecision.TIMED_OUT),
        "sagas-critical": (RunStatus.STUCK,),
        "sagas-warning": (RunStatus.RUNNING, RunStatus.UNWINDING, UndoStatus.PENDING),
        "sagas-info": (RunStatus.WAITING, UndoStatus.REGISTERED, UndoStatus.RETAINED, ""),
    }
)


def get_badge_class(status: str | None) -> str:
    """Return the CSS class of a status, a join's decision or a state's outcome. ``None`` means unknown."""
    return next((name for name, statuses in _BADGE_CLASSES.items() if status in statuses), "sagas-neutral")


def render_badge(text: object, status: str | None) -> SafeString:
    return format_html('<span class="sagas-badge {}">{}</span>', get_badge_class(status), text)


def get_display_status(record: Run | Leg | Compensation) -> DisplayStatus:
    """Return the record's status, or the status of its undo once that is scheduled."""
    if not isinstance(record, Compensation) and (undo := get_undo(record)):
        return _UNDO_STATUSES[UndoStatus(undo.status)]
    if isinstance(record, Leg) and record.status == LegStatus.STUCK:
        label = _("Result not recordable") if record.has_unrecordable_result else _("Outcome unknown")
        return DisplayStatus(label, record.status)
    return DisplayStatus(record.get_status_display(), record.status)


def render_status_badge(record: Run | Leg | Compensation) -> SafeString:
    return render_badge(*get_display_status(record))


def render_blocked_badge() -> SafeString:
    """The badge of a run that has a stuck descendant."""
    return render_badge(_("A part is stuck"), RunStatus.FAILED)


def render_state_badge(run: Run) -> SafeString:
    state = _find_state(run.workflow, run.state)
    if state is None:
        return render_badge(run.state, None)
    return render_badge(state.label, None if get_undo(run) else state.outcome or "")


def describe_disposition(leg: Leg) -> str:
    """Return what became of the request to cancel ``leg``, unless its status already says so."""
    if not leg.is_cancel_requested or leg.status == LegStatus.FAILED:
        return ""
    if not leg.is_settled:
        return _("Cancellation pending")
    if leg.status == LegStatus.SUCCEEDED:
        return "" if leg.undo_function else _("Finished before it could be cancelled, and has no undo")
    return (
        _("Cancelled with its scope") if leg.disposition == Disposition.SCOPE_UNWOUND else leg.get_disposition_display()
    )


def format_undone_label(state_label: object) -> str:
    return _("%(state)s, then undone") % {"state": state_label}


def format_labels(labels: Sequence[str]) -> str:
    text = ", ".join(_("“%s”") % label for label in labels[:_MAX_LABEL_COUNT])
    more = {"labels": text, "count": len(labels) - _MAX_LABEL_COUNT}
    return _("%(labels)s and %(count)d more") % more if len(labels) > _MAX_LABEL_COUNT else text


def get_state_label(name: str, workflow: str) -> str:
    state = _find_state(workflow, name)
    return str(state.label) if state else name


def _find_state(workflow: str, name: str) -> State | None:
    definition = registry.definitions.get(workflow)
    return definition.get_state(name) if definition else None


def get_event_label(name: str, run: Run) -> str:
    event = run.definition.events.get(name) if run.definition else None
    return str(event.label) if event else humanize_name(name)


def format_event_data(encoded_data: str) -> str:
    items = codec.format_items(encoded_data) if encoded_data else []
    return sanitize_text("\n".join(f"{humanize_name(name)}: {value}" for name, value in items), 1_000)


def format_actor(entry: HistoryEntry) -> str:
    names = {"actor": entry.actor_name, "principal": entry.on_behalf_of_name}
    return _("%(actor)s on behalf of %(principal)s") % names if entry.on_behalf_of_name else entry.actor_name


def humanize_name(name: str) -> str:
    return str(capfirst(name.partition("#")[0].replace("_", " ").strip()))


def format_duration(duration: timedelta) -> str:
    seconds = max(duration.total_seconds(), 0)
    parts = {"d": duration.days, "h": duration.seconds // 3600, "min": duration.seconds // 60 % 60, "s": seconds}
    if seconds < 1:
        return _("%(ms)d ms") % {"ms": seconds * 1000}
    if seconds < 60:
        return _("%(s)d s") % parts
    if seconds < 3600:
        return _("%(min)d min") % parts
    return (_("%(d)d d %(h)d h") if duration.days else _("%(h)d h %(min)d min")) % parts


def render_relative_time(value: datetime | None) -> str:
    """Return the time until or since ``value``, with the datetime as a tooltip."""
    if value is None:
        return ""
    now = timezone.now()
    is_near = abs(now - value) < timedelta(minutes=1)
    if value > now:
        text = _("within a minute") if is_near else _("in %(duration)s") % {"duration": timesince(now, value)}
    else:
        text = _("just now") if is_near else _("%(duration)s ago") % {"duration": timesince(value, now, depth=1)}
    return format_html('<time datetime="{}" title="{}">{}</time>', value.isoformat(), format_datetime(value), text)


def format_datetime(value: datetime | None) -> str:
    local = timezone.localtime(value) if value and timezone.is_aware(value) else value
    return formats.date_format(local, "DATETIME_FORMAT") if local else ""


def format_count(count: int) -> str:
    return formats.number_format(count, force_grouping=True)


def get_join_progress(join: Join) -> int:
    """Return the number of legs that count towards ``join.required_count``."""
    return min(join.succeeded_count + (join.failed_count if join.kind == JoinKind.FIRST else 0), join.required_count)


def get_function_name(import_path: str) -> str:
    return import_path.rpartition(":")[2]


def describe_repetition(error: CannotRestart) -> str:
    return _("These finished steps have no undo, and would be repeated: %s.") % format_labels(error.steps)


def describe_restart_error(error: CannotRestart) -> str:
    hint = _("Select “Repeat finished steps” to restart it anyway.")
    return f"{describe_repetition(error)} {hint}" if error.steps else str(error)
