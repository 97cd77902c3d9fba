"""The changelist and detail page of runs."""

from copy import copy
from typing import Any

from django.contrib import admin
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.html import format_html
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from sagas import access, formatting
from sagas.admin.changelists import CURSOR_PARAMETER, KeysetChangeList, TableAdmin, get_visible_run
from sagas.admin.context import AdminContext, Link, VisibleRun
from sagas.admin.diagram import build_diagram
from sagas.admin.events import handle_event_request
from sagas.admin.failures import get_failure_details
from sagas.admin.filters import CauseFilter, RunStatusFilter, StateFilter, UndoneFilter, WorkflowFilter
from sagas.admin.history import get_history_page
from sagas.admin.late_results import get_late_result_rows
from sagas.admin.redaction import format_call, format_value
from sagas.admin.repairs import build_repair_buttons
from sagas.admin.summary import build_summary
from sagas.admin.timeline import build_timeline
from sagas.enums import LegStatus, RunStatus
from sagas.models import Compensation, FunctionCall, Join, Leg, Run, TaskAttempt
from sagas.queries.late_results import select_late_results
from sagas.queries.pagination import fetch_newest_by_status
from sagas.queries.stuck import find_stuck_descendants

_MAX_LISTED = 20


class RunChangeList(KeysetChangeList):
    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        stuck_descendants = find_stuck_descendants([run.id for run in self.result_list if run.is_live])
        for run in self.result_list:
            run.has_stuck_descendant = run.id in stuck_descendants

    def fetch_records(self, request: HttpRequest, limit: int) -> list[Any]:
        if self.query or not any(name.startswith("status") for name in self.params):
            return super().fetch_records(request, limit)
        # Filter without the visibility condition, which is too slow to evaluate for every match.
        unrestricted = copy(self)
        unrestricted.root_queryset = Run.objects.all()
        cursor = Q(id__lt=self.params[CURSOR_PARAMETER]) if CURSOR_PARAMETER in self.params else Q()
        is_visible = access.get_run_condition(request, self.model_admin.admin_site)
        return fetch_newest_by_status(unrestricted.get_queryset(request), is_visible, limit, cursor)


class RunAdmin(TableAdmin):
    list_display = ("render_row", "render_state", "render_status", "render_time")
    list_filter = (CauseFilter, RunStatusFilter, WorkflowFilter, StateFilter, UndoneFilter)

    @admin.display(description=_("row"))
    def render_row(self, run: Run) -> str:
        caption = f"{run.workflow} · {run.error_fingerprint}" if run.status == RunStatus.STUCK else run.workflow
        return format_html('{}<span class="sagas-caption">{}</span>', str(get_visible_run(run).run_link), caption)

    @admin.display(description=_("state"))
    def render_state(self, run: Run) -> str:
        return formatting.render_state_badge(run)

    @admin.display(description=_("status"))
    def render_status(self, record: Any) -> str:
        badge = formatting.render_status_badge(record)
        return format_html("{} {}", badge, formatting.render_blocked_badge()) if record.has_stuck_descendant else badge

    @admin.display(description=_("since"))
    def render_time(self, run: Run) -> str:
        return formatting.render_relative_time(run.entered_at)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[KeysetChangeList]:
        return RunChangeList

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """No view deletes a run. On ``False``, the delete page of a protected row would report a missing permission."""
        return obj is not None

    def get_urls(self) -> list[URLPattern]:
        send_view = require_http_methods(["GET", "HEAD", "POST"])(self.send_view)
        return [*super().get_urls(), self.build_route("<object_id>/send/<name>/", send_view, "send")]

    def send_view(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        _run, visible = self.get_record_or_404(context := self.get_context(request), object_id)
        return handle_event_request(context, visible, name, [*context.get_breadcrumbs(Run), visible.run_link])

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        run, visible = self.get_record_or_404(context := self.get_context(request), object_id)
        joins = list(Join.objects.filter(run=run).defer("winner_positions").order_by("-position")[: _MAX_LISTED + 1])
        undos = list(Compensation.objects.filter(run=run).defer("leg_result").order_by("-position")[: _MAX_LISTED + 1])
        leg_counts = dict(Leg.objects.filter(run=run).values_list("status").annotate(count=Count("*")))
        summary = build_summary(context, visible, "sagas_run_send", visible.run_url)
        failures = get_failure_details(context, run)
        failure_buttons = [button for failure in failures for button in failure.buttons]
        return context.render_page(
            # The page polls for the partial, which does not consume pending messages.
            "sagas/run.html#sections" if "fragment" in request.GET else "sagas/run.html",
            visible.name,
            context.get_breadcrumbs(Run),
            run=run,
            visible=visible,
            summary=summary,
            call_details=_get_call_details(context, visible),
            repairs=[each for each in build_repair_buttons(context, run, run).values() if each not in failure_buttons],
            failures=failures,
            late_results=get_late_result_rows(context, select_late_results().filter(run=run)),
            diagram=run.definition and build_diagram(run, run.definition),
            timeline=build_timeline(context, run, context.get_integer("from")),
            leg_counts=[(status, leg_counts[status]) for status in LegStatus if status in leg_counts],
            joins=joins[:_MAX_LISTED],
            has_more_joins=len(joins) > _MAX_LISTED,
            undos=undos[:_MAX_LISTED],
            has_more_undos=len(undos) > _MAX_LISTED,
            history=get_history_page(context, [run]),
        )


def _get_call_details(context: AdminContext, visible: VisibleRun) -> list[tuple[object, object]]:
    """Return the labels and values that describe the call of a durable function."""
    run, call = visible.run, visible.row
    if not isinstance(call, FunctionCall) or run.definition is None:
        return []
    cron, attempt = run.definition.schedule, None
    if run.outcome == RunStatus.FAILED and context.has_permission("view_traceback"):
        attempt = TaskAttempt.objects.filter(run=run).exclude(traceback="").first()
    details = [
        (_("Call"), format_call(context, call)),
        (_("Result"), run.outcome == RunStatus.SUCCEEDED and format_value(context, call.result, 10_000)),
        (_("Traceback"), attempt and format_html('<pre class="sagas-code" tabindex="0">{}</pre>', attempt.traceback)),
        (_("Schedule"), cron and Link(cron.expression, context.get_url("sagas_schedule_change", run.workflow))),
    ]
    return [(label, value) for label, value in details if value]
