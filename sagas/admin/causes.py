"""Why a run failed or was cancelled: the failures that led to it, with their actors and reasons."""

from collections.abc import Iterator
from typing import NamedTuple

from django.utils.html import format_html
from django.utils.translation import gettext as _

from sagas.admin.context import AdminContext, VisibleRun
from sagas.admin.redaction import format_event_data, redact_messages
from sagas.enums import Disposition, HistoryKind, JoinDecision, LegKind, LegStatus, RunStatus
from sagas.formatting import get_event_label, get_join_progress, get_state_label, humanize_name
from sagas.models import HistoryEntry, Join, Leg, Run

_MAX_DEPTH = 2
_MAX_LISTED = 3
_ENDING_KINDS = (HistoryKind.EVENT, HistoryKind.BODY, HistoryKind.TIMER, HistoryKind.CANCELLED)


class Cause(NamedTuple):
    text: str
    # The event, timer or repair, and its actor.
    origin: str = ""
    reason: str = ""
    depth: int = 0


def get_causes(context: AdminContext, visible: VisibleRun, parent: VisibleRun | None) -> list[Cause]:
    run = visible.run
    if run.outcome not in (RunStatus.FAILED, RunStatus.CANCELLED) or (entry := _get_ending(context, run)) is None:
        return []
    if (
        entry.kind == HistoryKind.CANCELLED
        and not entry.actor_key
        and (text := describe_parent_cancellation(run, parent))
    ):
        return [Cause(text)]
    own_cause = _build_cause(context, run, entry, _get_message(run))
    causes = list(_iter_failures(context, run, 0)) if entry.kind == HistoryKind.BODY else []
    # A message such as "trip abandoned" only repeats the names of the model and the state.
    known_words = f"{visible.model_name} {get_state_label(run.state, run.workflow)}".casefold().split()
    is_redundant = set(own_cause.text.casefold().split()) <= set(known_words)
    if is_redundant and (causes or own_cause.origin):
        own_cause = own_cause._replace(text="")
    return [*causes, own_cause] if any(own_cause) else causes


def _get_ending(context: AdminContext, run: Run) -> HistoryEntry | None:
    entries = list(HistoryEntry.objects.filter(run=run, kind__in=_ENDING_KINDS).order_by("-id")[:1])
    redact_messages(context, entries)
    return entries[0] if entries else None


def _get_message(run: Run) -> str:
    state = run.definition.get_state(run.state) if run.definition else None
    return str(state.message) if state else ""


def _build_cause(context: AdminContext, run: Run, entry: HistoryEntry, text: str, depth: int = 0) -> Cause:
    labels = {"event": get_event_label(entry.name, run), "timer": humanize_name(entry.name), "actor": entry.actor_name}
    match entry.kind:
        case HistoryKind.EVENT:
            origin = _("“%(event)s” by %(actor)s") if entry.actor_name else _("“%(event)s” by the system")
        case HistoryKind.CANCELLED:
            origin = _("Cancelled by %(actor)s") if entry.actor_name else _("Cancelled by the system")
        case HistoryKind.ACTIVITY_FAILED:
            origin = _("Declared failed by %(actor)s")
        case HistoryKind.TIMER:
            origin = _("The deadline “%(timer)s” passed")
        case _:
            origin = ""
    return Cause(text, origin % labels, entry.reason or format_event_data(context, entry.data), depth)


def describe_parent_cancellation(run: Run, parent: VisibleRun | None) -> str:
    """Return an empty string unless the parent cancelled ``run``."""
    leg = Leg.objects.filter(id=run.parent_leg).only("disposition").first() if run.parent_leg else None
    if leg is None or not leg.is_cancel_requested:
        return ""
    if parent is None:
        return _("Cancelled by the run that it is part of")
    if leg.disposition == Disposition.SIBLING_FAILED:
        return format_html(_("Cancelled because another part of {parent} failed"), parent=str(parent.row_link))
    if parent.run.outcome in (RunStatus.FAILED, RunStatus.CANCELLED):
        return format_html(_("Cancelled because {cause}"), cause=_describe_outcome(parent))
    return format_html(_("Cancelled because {parent} no longer needed it"), parent=str(parent.row_link))


def _describe_outcome(visible: VisibleRun) -> str:
    """Return safe HTML such as "Hotel in Rome was refused"."""
    run = visible.run
    state = run.definition.get_state(run.state) if run.definition else None
    has_terminal = state is not None and state.outcome
    label = str(state.label if state and has_terminal else RunStatus(run.outcome).label)
    text = _("{name} failed") if label == str(RunStatus.FAILED.label) else _("{name} was {state}")
    return format_html(text, name=str(visible.row_link), state=label[:1].lower() + label[1:])


def _iter_failures(context: AdminContext, run: Run, depth: int) -> Iterator[Cause]:
    """Yield the failures of the visit that ended ``run``, each followed by its own causes."""
    filters = {"run": run, "visit": run.visit - 1}
    failed = Leg.objects.filter(status__in=(LegStatus.FAILED, LegStatus.CANCELLED), disposition="", **filters)
    failed = failed.defer("value", "arguments", "undo_arguments").order_by("settled_at", "sequence_number")
    # A task usually fails with the error of one of its legs.
    legs = list(failed.exclude(kind=LegKind.TASK)[:_MAX_LISTED] or failed[:_MAX_LISTED])
    redact_messages(context, [leg for leg in legs if leg.kind != LegKind.CHILD])
    children = context.fetch_visible(leg.child_id for leg in legs)
    for leg in legs:
        text = _("“%(label)s” failed") if leg.status == LegStatus.FAILED else _("“%(label)s” was cancelled")
        text %= {"label": leg.label}
        if (child := children.get(leg.child_id)) and (entry := _get_ending(context, child.run)):
            outcome, message = _describe_outcome(child), _get_message(child.run)
            text = format_html("{}: {}", outcome, message) if message else outcome
            yield _build_cause(context, child.run, entry, text, depth)
            if entry.kind == HistoryKind.BODY and depth < _MAX_DEPTH:
                yield from _iter_failures(context, child.run, depth + 1)
        elif leg.kind == LegKind.ACTIVITY and (entry := _find_declared_failure(leg)):
            yield _build_cause(context, run, entry, text, depth)
        else:
            yield Cause(text if leg.child_id else f"{text}: {leg.error}", depth=depth)
    for join in Join.objects.filter(decision=JoinDecision.TIMED_OUT, **filters).order_by("position")[:_MAX_LISTED]:
        counts = {"done": get_join_progress(join), "required": join.required_count}
        yield Cause(_("Time ran out with %(done)d of %(required)d done") % counts, depth=depth)


def _find_declared_failure(leg: Leg) -> HistoryEntry | None:
    entries = HistoryEntry.objects.filter(run=leg.run_id, kind=HistoryKind.ACTIVITY_FAILED, name=leg.label)
    return entries.filter(at=leg.settled_at).exclude(actor_name="").first() if leg.settled_at else None
