"""The pages of durable functions' schedules."""

from collections.abc import Callable
from datetime import datetime, tzinfo
from functools import cache
from typing import Any, NamedTuple
from uuid import uuid4

from django import forms
from django.conf import settings
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext
from django.views.decorators.http import require_http_methods, require_safe

from sagas.actors import find_user
from sagas.admin.base import PageAdmin
from sagas.admin.consequences import Consequence
from sagas.admin.context import AdminContext, Button, Link
from sagas.admin.events import render_confirmation
from sagas.admin.worker_warning import add_worker_warning
from sagas.definition import registry
from sagas.definition.schedules import Overlap
from sagas.enums import OccurrenceStatus
from sagas.errors import OperationRejected
from sagas.formatting import format_count
from sagas.models import Schedule
from sagas.queries.pagination import InvalidCursor
from sagas.queries.schedules import (
    LATEST_OCCURRENCE_FIRST,
    ScheduleSummary,
    find_schedule_summary,
    get_schedule_summaries,
)
from sagas.services import schedules

PAGE_SIZE = 50
_OVERLAP_LABELS = frozendict(
    {
        Overlap.SKIP: _("An occurrence is skipped while an earlier run is live"),
        Overlap.QUEUE: _("An occurrence waits until the earlier run has finished"),
        Overlap.ALLOW: _("Runs may overlap"),
    }
)


class BackfillForm(forms.Form):
    start = forms.DateTimeField(label=_("Start"), widget=forms.DateTimeInput({"type": "datetime-local"}))
    end = forms.DateTimeField(label=_("End"), widget=forms.DateTimeInput({"type": "datetime-local"}))


def _pause_schedule(context: AdminContext, summary: ScheduleSummary) -> object:
    is_changed = schedules.pause_schedule(summary.definition, context.user)
    return _("The schedule is paused.") if is_changed else _("The schedule was already paused.")


def _resume_schedule(context: AdminContext, summary: ScheduleSummary) -> object:
    is_changed = schedules.resume_schedule(summary.definition)
    return _("The schedule is active again.") if is_changed else _("The schedule was already active.")


def _run_schedule_now(context: AdminContext, summary: ScheduleSummary) -> object:
    key = context.request.POST.get("_key") or uuid4().hex
    occurrence, is_created = schedules.run_schedule_now(summary.definition, key, context.user)
    if not is_created:
        return _("A run had already been requested from that page.")
    return _("A run has started.") if occurrence.run_id else _("A run is queued behind the one that is live.")


def _backfill_schedule(context: AdminContext, summary: ScheduleSummary, start: datetime, end: datetime) -> object:
    queued, existing = schedules.backfill_schedule(summary.definition, start, end, context.user)
    texts = [
        ngettext("%s occurrence was queued.", "%s occurrences were queued.", queued) % format_count(queued),
        ngettext("%s had already been queued or started.", "%s had already been queued or started.", existing)
        % format_count(existing),
    ]
    return " ".join(text for text, count in zip(texts, (queued, existing), strict=True) if count)


def _skip_queued_occurrences(context: AdminContext, summary: ScheduleSummary) -> object:
    count = schedules.skip_queued_occurrences(summary.definition, context.user)
    text = ngettext("%s queued occurrence was skipped.", "%s queued occurrences were skipped.", count)
    return text % format_count(count) if count else _("No occurrence was queued.")


class ScheduleAction(NamedTuple):
    label: object
    description: object
    # Returns the message for the user.
    apply: Callable[..., object]
    is_offered: Callable[[ScheduleSummary], bool] = lambda summary: True
    form_class: type[forms.Form] = forms.Form
    css_class: str = ""


_ACTIONS = frozendict(
    {
        "pause": ScheduleAction(
            _("Pause"),
            _("Occurrences are skipped until the schedule is resumed, and queued ones wait. Live runs continue."),
            _pause_schedule,
            lambda summary: summary.paused_at is None,
        ),
        "resume": ScheduleAction(
            _("Resume"),
            _("Queued occurrences start. Those that were skipped during the pause start only if you backfill them."),
            _resume_schedule,
            lambda summary: summary.paused_at is not None,
            css_class="primary",
        ),
        "run": ScheduleAction(
            _("Run now"),
            _("An additional run starts, for the current time. The next occurrence is not moved."),
            _run_schedule_now,
        ),
        "backfill": ScheduleAction(
            _("Backfill"),
            _(
                "Each occurrence from the start to the end that has no run is queued, and they start in order. An "
                "occurrence whose run has been pruned is run again. Times are in %(zone)s."
            ),
            _backfill_schedule,
            form_class=BackfillForm,
        ),
        "skip-queued": ScheduleAction(
            _("Skip queued occurrences"),
            _("The occurrences that are waiting are marked as skipped. Live runs continue."),
            _skip_queued_occurrences,
            lambda summary: summary.queued_count > 0,
            css_class="destructive",
        ),
    }
)


class ScheduleAdmin(PageAdmin):
    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        is_used = bool(registry.get_scheduled_definitions())
        return is_used and self.get_context(request).has_permission("view_function_runs")

    has_module_permission = has_view_permission

    def get_urls(self) -> list[URLPattern]:
        action_view = require_http_methods(["GET", "HEAD", "POST"])(self.action_view)
        return [
            *super().get_urls(),
            self.build_route("<path:name>/actions/<action_name>/", action_view, "action"),
            self.build_route("<path:name>/change/", require_safe(self.detail_view), "change"),
        ]

    def render_page(self, context: AdminContext) -> HttpResponse:
        rows = [(summary, _get_zone(summary)) for summary in get_schedule_summaries()]
        return context.render_page("sagas/schedules.html", _("Schedules"), context.get_breadcrumbs(), rows=rows)

    def detail_view(self, request: HttpRequest, name: str) -> HttpResponse:
        context, summary = self.get_context(request), self._get_summary(request, name)
        status, cursor = request.GET.get("status", ""), request.GET.get("after")
        occurrences = summary.occurrences.filter(status=status) if status in OccurrenceStatus else summary.occurrences
        try:
            page, next_cursor = LATEST_OCCURRENCE_FIRST.fetch_page(occurrences, PAGE_SIZE, cursor)
        except InvalidCursor:
            messages.warning(request, _("That link to a later page is invalid, so this is the first page."))
            return HttpResponseRedirect(request.path)
        get_user = cache(find_user)
        buttons = [
            Button(action.label, "get", context.get_url("sagas_schedule_action", name, key), {}, action.css_class)
            for key, action in _ACTIONS.items()
            if context.has_permission("manage_schedules") and action.is_offered(summary)
        ]
        response = context.render_page(
            "sagas/schedule.html",
            name,
            context.get_breadcrumbs(Schedule),
            summary=summary,
            zone=_get_zone(summary),
            overlap_label=_OVERLAP_LABELS[summary.cron.overlap],
            buttons=buttons,
            occurrences=[(each, user and user.get_username()) for each in page for user in [get_user(each.actor_key)]],
            statuses=OccurrenceStatus.choices,
            selected_status=status if status in OccurrenceStatus else "",
            cursor=cursor,
            next_cursor=next_cursor,
        )
        return add_worker_warning(response)

    def action_view(self, request: HttpRequest, name: str, action_name: str) -> HttpResponse:
        context, summary = self.get_context(request), self._get_summary(request, name)
        if (action := _ACTIONS.get(action_name)) is None:
            raise Http404
        if not context.has_permission("manage_schedules"):
            raise PermissionDenied
        url, zone, rejection = context.get_url("sagas_schedule_change", name), _get_zone(summary), ""
        form = action.form_class(request.POST if request.method == "POST" else None)
        with timezone.override(zone):
            is_valid = form.is_valid()
        if is_valid:
            try:
                messages.success(request, str(action.apply(context, summary, **form.cleaned_data)))
                return HttpResponseRedirect(url)
            except OperationRejected as error:
                rejection = _("Nothing was changed. %s") % error
        title = _("%(action)s: %(name)s") % {"action": action.label, "name": name}
        breadcrumbs = [*context.get_breadcrumbs(Schedule), Link(name, url)]
        consequences = [Consequence(str(action.description) % {"zone": zone})]
        variables = {"next_url": url, "rejection": rejection, "consequences": consequences}
        return render_confirmation(
            context, title, breadcrumbs, form, action=action._replace(description=""), **variables
        )

    def _get_summary(self, request: HttpRequest, name: str) -> ScheduleSummary:
        if not self.has_view_permission(request):
            raise PermissionDenied
        if (summary := find_schedule_summary(name)) is None:
            raise Http404(_("The project's code declares no schedule with this name."))
        return summary


def _get_zone(summary: ScheduleSummary) -> tzinfo:
    """Return the time zone in which the schedule's times are shown and entered."""
    return summary.cron.zone if settings.USE_TZ else timezone.get_default_timezone()
