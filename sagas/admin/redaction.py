"""Recorded values, tracebacks and the messages of child runs. Each is shown only to users who may see it."""

from collections.abc import Iterable
from functools import partial
from uuid import UUID

from django.utils.html import format_html
from django.utils.translation import gettext as _

from sagas import access, formatting
from sagas.admin.context import AdminContext
from sagas.enums import HistoryKind, LegKind
from sagas.formatting import get_function_name
from sagas.models import Compensation, FunctionCall, HistoryEntry, Leg
from sagas.models.base import FailureMixin
from sagas.serialization import codec
from sagas.serialization.references import sanitize_text

_EMPTY_VALUES = ("", codec.encode(None), codec.encode({}))


def get_cause(record: FailureMixin) -> str:
    failure = record.failure
    return (
        f"{failure.exception_type}: {failure.message}"
        if failure and failure.exception_type
        else record.translated_error
    )


def render_error(context: AdminContext, record: FailureMixin) -> str:
    traceback = record.traceback if context.has_permission("view_traceback") else ""
    text = "\n\n".join(filter(None, (record.translated_error, traceback)))
    return text and format_html('<pre class="sagas-code" tabindex="0">{}</pre>', text)


def format_value(context: AdminContext, encoded_value: str, max_length: int = 200) -> str:
    if encoded_value in _EMPTY_VALUES or not context.has_permission("view_values"):
        return ""
    return sanitize_text(codec.format_value(encoded_value), max_length)


def format_event_data(context: AdminContext, encoded_data: str) -> str:
    if encoded_data in _EMPTY_VALUES or not context.has_permission("view_values"):
        return ""
    return formatting.format_event_data(encoded_data)


def format_call(context: AdminContext, record: Leg | Compensation | FunctionCall) -> str:
    if not record.arguments or not context.has_permission("view_values"):
        return ""
    arguments = sanitize_text(codec.format_arguments(record.call.arguments), 2_000)
    return f"{get_function_name(record.call.function)}({arguments})"


def redact_messages(context: AdminContext, records: Iterable[Leg | HistoryEntry]) -> None:
    """Replace the errors that may quote the message of a hidden child run. This changes only the instances."""
    source_ids = {record: run_id for record in records if (run_id := _get_message_source(record))}
    get_visible_ids = partial(access.get_visible_rows, context.request, site=context.site)
    affected_ids = access.get_runs_with_hidden_failures(set(source_ids.values()), get_visible_ids)
    for record, run_id in source_ids.items():
        if run_id in affected_ids:
            text = _("The message is hidden, because it may come from a run that you cannot view.")
            vars(record)["error" if isinstance(record, Leg) else "reason"] = text


def _get_message_source(record: Leg | HistoryEntry) -> UUID | None:
    """Return the id of the run from whose children the record's message may have propagated."""
    if isinstance(record, HistoryEntry):
        return record.run_id if record.kind == HistoryKind.BODY and record.reason else None
    if not record.error or record.is_cancel_requested:
        return None
    return record.run_id if record.kind == LegKind.TASK else record.child_id
