"""The cause, source location and suggested fix of each failure that keeps a run stuck."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django.utils.translation import gettext as _

from sagas.admin.context import AdminContext, Button
from sagas.admin.redaction import format_call, get_cause
from sagas.admin.repairs import Repairable, build_repair_buttons
from sagas.enums import LegStatus, RepairAction, RunStatus, UndoStatus
from sagas.formatting import humanize_name
from sagas.models import Compensation, Leg, Run
from sagas.queries.attempts import get_idempotency_key

_MAX_LISTED = 5


class FailureDetail(NamedTuple):
    title: str
    cause: str
    location: str
    hint: str
    traceback: str
    buttons: Iterable[Button]
    idempotency_key: str = ""
    call: str = ""
    # Labels and recorded values.
    values: Iterable[tuple[str, str]] = ()


def get_failure_details(context: AdminContext, run: Run) -> list[FailureDetail]:
    if run.status != RunStatus.STUCK:
        return []

    def build_detail(record: Repairable, title: str, hint: str, call_site: str = "") -> FailureDetail:
        buttons = build_repair_buttons(context, record, run)
        offered = [button for name, button in buttons.items() if record is not run or name == RepairAction.RETRY]
        location = (record.failure and record.failure.location) or call_site
        traceback = record.traceback if context.has_permission("view_traceback") else ""
        detail = FailureDetail(title, get_cause(record), location, hint, traceback, offered)
        if isinstance(record, Run):
            return detail._replace(values=list(_iter_values(context, record)))
        return detail._replace(idempotency_key=get_idempotency_key(record), call=format_call(context, record))

    details = []
    for leg in Leg.objects.filter(run=run, status=LegStatus.STUCK).order_by("position")[:_MAX_LISTED]:
        title = _("The outcome of the activity “%(label)s” is unknown") % {"label": leg.label}
        hint = _("Find out whether it took effect. Retry it to ask again, or fail it if you are sure that it did not.")
        if leg.has_unrecordable_result:
            title = _("The result of the activity “%(label)s” cannot be recorded") % {"label": leg.label}
            hint = _("It succeeded. Retry it to continue without calling it again, and fix what it returns.")
        details.append(build_detail(leg, title, hint, leg.call_site))
    for undo in Compensation.objects.filter(run=run, status=UndoStatus.STUCK).order_by("-position")[:_MAX_LISTED]:
        title = _("The undo of “%(label)s” keeps failing") % {"label": undo.label}
        hint = _("Fix the cause and retry it, or reverse the work manually and skip it. The remaining undos wait.")
        details.append(build_detail(undo, title, hint))
    if run.is_body_stuck or not details:
        hint = _("Nothing has been undone. Fix the code or the data, then retry: finished steps are not repeated.")
        details.insert(0, build_detail(run, _("The workflow's code stopped with an error"), hint))
    return details


def _iter_values(context: AdminContext, run: Run) -> Iterator[tuple[str, str]]:
    if (failure := run.failure) and context.has_permission("view_values"):
        labels = {"recorded": _("Recorded value"), "replayed": _("Replayed value")}
        yield from ((labels.get(name) or humanize_name(name), value) for name, value in sorted(failure.values.items()))
