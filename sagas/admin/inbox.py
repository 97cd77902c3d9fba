"""The page that lists the runs to which the user can send an event."""

from functools import partial
from itertools import zip_longest
from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.text import capfirst
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from sagas.access.inbox import Inbox, InboxEntry, InboxPage
from sagas.access.work_items import has_assignments
from sagas.admin.base import PageAdmin
from sagas.admin.context import AdminContext, Button, Link, VisibleRun
from sagas.admin.events import build_event_buttons
from sagas.admin.work_items import AdminSkin
from sagas.inbox.lists import render_list
from sagas.inbox.routes import ROUTES
from sagas.queries.pagination import BY_ENTRY_TIME, InvalidCursor
from sagas.queries.runs import disable_jit
from sagas.queries.stuck import find_stuck_descendants

PAGE_SIZE = 50
# Conditions and permissions are Python code, so counting an entry requires loading its run and row.
MAX_COUNT = 500
# On a site with assignments, this many entries follow the work items, and this tab lists them all.
_PREVIEW_SIZE, _UNASSIGNED_TAB = 5, "unassigned"


class InboxForm(forms.Form):
    q = forms.CharField(label=gettext_lazy("Search"), required=False, widget=forms.SearchInput)

    def __init__(self, context: AdminContext, inbox: Inbox) -> None:
        super().__init__(context.request.GET, label_suffix="")
        # Each value is the name of a workflow, a slash, and optionally the name of a state.
        choices: list[tuple[str, object]] = [("", _("Everything"))]
        for visibility, names in sorted(inbox.candidates, key=lambda each: each[0].definition.name):
            workflow, states = visibility.definition.name, visibility.definition.states
            model_name = capfirst(visibility.definition.model._meta.verbose_name_plural)
            options = [
                (f"{workflow}/{name}", f"{model_name}: {states[name].label}") for name in states if name in names
            ]
            choices.append((workflow, [(f"{workflow}/", _("%(name)s: any state") % {"name": model_name}), *options]))
        self.fields["show"] = forms.ChoiceField(label=_("Show"), required=False, choices=choices)


class InboxAdmin(PageAdmin):
    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        """A work item needs no permission on its model."""
        return has_assignments() or super().has_view_permission(request, obj)

    has_module_permission = has_view_permission

    def get_urls(self) -> list[URLPattern]:
        get_skin = partial(AdminSkin, site=self.admin_site)
        routes = [self.build_route(each.pattern, each.build_view(get_skin), each.name) for each in ROUTES]
        return [*super().get_urls(), *routes]

    @disable_jit()
    def render_page(self, context: AdminContext) -> HttpResponse:
        request, inbox = context.request, Inbox(context.request, context.site, has_work_items=False)
        if not has_assignments():
            return self._render_unassigned(context, inbox, {})
        if request.GET.get("tab") == _UNASSIGNED_TAB:
            return self._render_unassigned(context, inbox, {"tab": _UNASSIGNED_TAB})
        skin, entries = AdminSkin(request, context.site), inbox.fetch_page(None, _PREVIEW_SIZE).entries
        rows = _build_rows(context, entries, request.get_full_path())
        return render_list(skin, unassigned_entries=rows, unassigned_url=skin.get_url("list", tab=_UNASSIGNED_TAB))

    def _render_unassigned(self, context: AdminContext, inbox: Inbox, tab_query: dict[str, str]) -> HttpResponse:
        request, clear_url = context.request, context.get_url("sagas_inbox_changelist", **tab_query)
        if not (form := InboxForm(context, inbox)).is_valid():
            messages.warning(request, _("The search or filter in that link is invalid, so this is your whole inbox."))
            return HttpResponseRedirect(clear_url)
        filters = {name: value for name, value in form.cleaned_data.items() if value}
        workflow, _separator, state = filters.get("show", "").rpartition("/")
        inbox.apply_filters(workflow, state, filters.get("q", ""))

        def get_page_url(**cursors: str | None) -> str:
            query = tab_query | filters | {name: cursor for name, cursor in cursors.items() if cursor}
            return context.get_url("sagas_inbox_changelist", **query)

        cursor = request.GET.get("after")
        try:
            if last_cursor := request.GET.get("until"):
                return HttpResponseRedirect(get_page_url(after=inbox.find_start_cursor(last_cursor, PAGE_SIZE)))
            page = inbox.fetch_page(cursor, PAGE_SIZE) if cursor else None
        except InvalidCursor:
            messages.warning(request, _("That link to a later page is invalid, so this is the first page."))
            return HttpResponseRedirect(get_page_url())
        if page == InboxPage([], None):  # Its entries have been handled.
            return HttpResponseRedirect(get_page_url(until=cursor))
        counted = inbox.fetch_page(None, MAX_COUNT)
        if page is None:
            entries, next_cursor = BY_ENTRY_TIME.split_page([entry.run for entry in counted.entries], PAGE_SIZE)
            page = InboxPage(counted.entries[: len(entries)], next_cursor or counted.next_cursor)
        return context.render_page(
            "sagas/inbox.html",
            _("States with no assignment") if tab_query else _("Inbox"),
            context.get_breadcrumbs() + [Link(_("Inbox"), request.path)] * bool(tab_query),
            tab=tab_query.get("tab"),
            clear_url=clear_url,
            form=form,
            is_filtered=bool(filters),
            is_search_truncated=inbox.is_search_truncated,
            entries=_build_rows(context, page.entries, get_page_url(after=cursor)),
            blocked_run_ids=find_stuck_descendants([entry.run.id for entry in page.entries]),
            entry_count=len(counted.entries),
            is_count_capped=bool(counted.next_cursor),
            first_url=cursor and get_page_url(),
            previous_url=cursor and get_page_url(until=cursor),
            next_url=page.next_cursor and get_page_url(after=page.next_cursor),
        )


def _build_rows(context: AdminContext, entries: list[InboxEntry], url: str) -> list[tuple[VisibleRun, list[Button]]]:
    rows = []
    # An event usually removes its entry, so the browser returns to a neighbouring one.
    for (run, row, events), neighbour in zip_longest(entries, entries[1:] + entries[-2:-1]):
        next_url = f"{url}#run-{neighbour.run.id}" if neighbour else url
        buttons = build_event_buttons(context, run, events, "sagas_run_send", next_url)
        rows.append((context.describe_run(run, row), buttons))
    return rows
