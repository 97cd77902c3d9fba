"""The changelists and detail pages of legs, joins and compensations."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from sagas import formatting
from sagas.admin.changelists import TableAdmin, get_visible_run
from sagas.admin.context import AdminContext, Link, get_url_prefix
from sagas.admin.filters import GroupFilter, JoinFilter, LateResultFilter, RunFilter, WorkflowFilter
from sagas.admin.redaction import format_call, format_value, redact_messages, render_error
from sagas.admin.repairs import build_repair_buttons
from sagas.admin.worker_warning import add_worker_warning
from sagas.enums import JoinKind, LegKind, LegStatus, RunStatus
from sagas.formatting import format_datetime, render_status_badge
from sagas.models import Compensation, Join, Leg
from sagas.queries.attempts import get_awaited_limits, get_idempotency_key, get_next_attempts

# The labels and values of a detail page. Empty values are omitted.
type Details = Iterator[tuple[object, object]]


class RecordAdmin(TableAdmin):
    def iter_details(self, context: AdminContext, record: Any) -> Details:
        raise NotImplementedError

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        record, visible = self.get_record_or_404(context := self.get_context(request), object_id)
        response = context.render_page(
            "sagas/record.html",
            f"{capfirst(self.opts.verbose_name)}: {record.label}",
            context.get_breadcrumbs(self.model),
            visible=visible,
            details=[(label, value) for label, value in self.iter_details(context, record) if value],
            buttons=build_repair_buttons(context, record, visible.run).values(),
        )
        return add_worker_warning(response)

    @admin.display(description=_("label"))
    def render_label(self, record: Leg | Join | Compensation) -> str:
        url = reverse(f"admin:{get_url_prefix(self.model)}_change", args=[record.id], current_app=self.admin_site.name)
        return str(Link(record.label, url))

    @admin.display(description=_("run"))
    def render_run(self, record: Leg | Join | Compensation) -> str:
        return str(get_visible_run(record).run_link)

    @admin.display(description=_("started"))
    def render_time(self, record: Leg | Join) -> str:
        return formatting.render_relative_time(record.created_at)


class LegAdmin(RecordAdmin):
    list_display = ("render_label", "render_run", "kind", "render_status", "render_time")
    list_filter = (RunFilter, JoinFilter, GroupFilter, LateResultFilter, "status", "kind", WorkflowFilter)
    deferred_fields = ("value", "arguments", "undo_arguments", "error", "traceback")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        legs = super().get_queryset(request)
        # Leg.status has no index, but the run of a stuck leg is stuck too.
        return legs.filter(run__status=RunStatus.STUCK) if request.GET.get("status__exact") == LegStatus.STUCK else legs

    def iter_details(self, context: AdminContext, record: Leg) -> Details:
        child = context.fetch_visible([record.child_id]).get(record.child_id)
        yield _("Status"), render_status_badge(record)
        yield _("Kind"), record.get_kind_display()
        yield (
            _("Disposition"),
            formatting.describe_disposition(record) if record.is_cancel_requested else record.get_disposition_display(),
        )
        yield _("Child run"), child and child.run_link
        yield _("Started"), format_datetime(record.created_at)
        yield _("Due"), format_datetime(record.due_at)
        yield _("Settled"), format_datetime(record.settled_at)
        yield from _iter_attempt_details(context, record)
        yield _("Line"), record.call_site
        yield _("Undo"), record.undo_function
        if record.kind != LegKind.CHILD or child:
            redact_messages(context, [record])
            yield _("Error"), render_error(context, record)
            yield _("Result"), record.status == LegStatus.SUCCEEDED and format_value(context, record.value, 100_000)


class JoinAdmin(RecordAdmin):
    list_display = ("render_label", "render_run", "render_progress", "render_decision", "render_time")
    list_filter = (RunFilter, "kind", "decision", WorkflowFilter)
    deferred_fields = ("winner_positions",)

    @admin.display(description=_("progress"))
    def render_progress(self, join: Join) -> str:
        return _("%(done)d of %(total)d") % {"done": formatting.get_join_progress(join), "total": join.required_count}

    @admin.display(description=_("decision"))
    def render_decision(self, join: Any) -> str:
        return formatting.render_badge(join.get_decision_display() or _("Waiting"), join.decision)

    def iter_details(self, context: AdminContext, record: Join) -> Details:
        filters = {"run": record.run_id, "group" if record.kind == JoinKind.GROUP else "join": record.id}
        yield _("Decision"), self.render_decision(record)
        yield _("Kind"), record.get_kind_display()
        yield _("Progress"), self.render_progress(record)
        yield _("Legs"), Link(str(record.total_count), context.get_url("sagas_leg_changelist", **filters))
        yield _("Failed"), record.failed_count
        yield _("Concurrency"), record.concurrency
        yield _("Started"), format_datetime(record.created_at)
        yield _("Deadline"), format_datetime(record.deadline)
        yield _("Decided"), format_datetime(record.decided_at)
        yield _("Line"), record.call_site


class CompensationAdmin(RecordAdmin):
    list_display = ("render_label", "render_run", "render_function", "render_status", "attempts")
    list_filter = (RunFilter, "status", WorkflowFilter)
    deferred_fields = ("arguments", "leg_result", "error", "error_details", "traceback")

    @admin.display(description=_("undo"))
    def render_function(self, undo: Compensation) -> str:
        return formatting.get_function_name(undo.function)

    def iter_details(self, context: AdminContext, record: Compensation) -> Details:
        yield _("Status"), render_status_badge(record)
        yield _("Undo"), record.function
        if Leg.objects.filter(id=record.id).exists():  # the undo of add_undo() has none
            yield _("Leg"), Link(record.label, context.get_url("sagas_leg_change", record.id))
        yield from _iter_attempt_details(context, record)
        yield _("Finished"), format_datetime(record.finished_at)
        yield _("Error"), render_error(context, record)


def _iter_attempt_details(context: AdminContext, record: Leg | Compensation) -> Details:
    yield _("Call"), format_call(context, record)
    yield _("Idempotency key"), get_idempotency_key(record)
    yield _("Attempts"), record.attempts
    yield _("Waiting for the limit"), get_awaited_limits([record]).get(record)
    yield _("Next attempt"), format_datetime(get_next_attempts([record]).get(record))
