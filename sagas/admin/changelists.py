"""Read-only changelists whose cost is independent of the table's size: no full count, offset or custom ordering."""

import copy
from typing import Any, Self
from uuid import UUID

from django.contrib.admin import ShowFacets, display
from django.contrib.admin.options import ActionLocation, IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import PermissionDenied
from django.db.models import Exists, Model, OuterRef, Q, QuerySet
from django.forms import Media
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods, require_safe

from sagas import access
from sagas.access.search import search_runs
from sagas.admin import bulk
from sagas.admin.base import SectionAdmin
from sagas.admin.context import AdminContext, VisibleRun
from sagas.admin.counts import MAX_COUNT
from sagas.admin.filters import DEPENDENT_PARAMETERS
from sagas.admin.repairs import Repairable, get_permitted_repairs, get_run, select_with_runs
from sagas.admin.themes import MEDIA
from sagas.admin.worker_warning import add_worker_warning
from sagas.formatting import format_count, render_status_badge
from sagas.models import Leg, Run
from sagas.queries.runs import disable_jit
from sagas.queries.undos import prefetch_undos

CURSOR_PARAMETER = "id__lt"


class KeysetChangeList(ChangeList):
    """Paginates by id, which increases with time, newest first."""

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Model]) -> list[Any]:
        return ["-id"]

    def get_query_string(self, new_params: Any = None, remove: Any = None) -> str:
        changed = [*(new_params or ()), *(remove or ())]
        dependent = [name for parameter in changed for name in DEPENDENT_PARAMETERS.get(parameter, ())]
        return super().get_query_string(new_params, [*(remove or ()), *dependent, CURSOR_PARAMETER])

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        if any("\0" in value for values in self.filter_params.values() for value in values):
            raise IncorrectLookupParameters
        return super().get_queryset(request, exclude_parameters)

    def fetch_records(self, request: HttpRequest, limit: int) -> list[Any]:
        return list(self.queryset[:limit])

    @disable_jit()
    def get_results(self, request: HttpRequest) -> None:
        records = self.fetch_records(request, self.list_per_page + 1)
        page = records[: self.list_per_page]
        visible_runs = AdminContext(request, self.model_admin.admin_site).filter_visible(map(get_run, page))
        prefetch_undos(record for record in page if isinstance(record, Leg))
        for record in page:
            record.visible_run = visible_runs.get(get_run(record).id)
        self.result_list = [record for record in page if record.visible_run]
        self.multi_page = len(records) > len(page)
        count, self.is_count_capped = (
            self._count_records(request) if self.multi_page else (len(self.result_list), False)
        )
        # Unless the two counts are equal, the search box shows one without saying that it is capped.
        self.result_count = self.full_result_count = count
        self.older_url = self.get_query_string({CURSOR_PARAMETER: page[-1].id}) if self.multi_page else ""
        self.newest_url = self.get_query_string() if CURSOR_PARAMETER in self.params else ""
        self.is_search_truncated = vars(request).get("_sagas_is_search_truncated", False)
        self.show_admin_actions = True
        self.show_full_result_count = self.can_show_all = False
        self.paginator = self.model_admin.get_paginator(request, self.result_list, self.list_per_page)

    def copy_with_count_label(self) -> Self:
        """For the admin's own template of the actions, which displays ``result_count``."""
        labelled = copy.copy(self)
        vars(labelled)["result_count"] = f"{format_count(self.result_count)}+"
        return labelled

    def _count_records(self, request: HttpRequest) -> tuple[int, bool]:
        """Return the count and whether it stopped at ``MAX_COUNT``. Each record may cost a check of its row."""
        site, records = self.model_admin.admin_site, self.queryset.order_by()[:MAX_COUNT]
        if not any(each.has_row_permission for each in access.get_row_visibilities(request, site)):
            return (count := records.values("id").count()), count == MAX_COUNT
        runs = [get_run(record) for record in records]
        rows = access.get_visible_rows(request, runs, site)
        return sum(run.id in rows for run in runs), len(runs) == MAX_COUNT


def get_visible_run(record: Model) -> VisibleRun:
    """Return the run that ``KeysetChangeList`` attached to ``record``."""
    visible: VisibleRun = vars(record)["visible_run"]
    return visible


class TableAdmin(SectionAdmin):
    """The changelist, detail page and repairs of runs, or of one type of their records."""

    change_list_template = "sagas/list.html"
    list_per_page = 50
    list_display_links = None
    sortable_by = ()
    show_facets = ShowFacets.NEVER
    search_fields = ("id",)
    search_help_text = _("Search by a row's name, key or search fields, or by a run's id.")
    deferred_fields: tuple[str, ...] = ()

    @property
    def media(self) -> Media:
        return super().media + MEDIA

    @display(description=_("status"))
    def render_status(self, record: Repairable) -> str:
        return render_status_badge(record)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[ChangeList]:
        return KeysetChangeList

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        runs = Run.objects.filter(condition := access.get_run_condition(request, self.admin_site))
        if self.model is Run:
            return runs
        records = select_with_runs(self.model).defer(*self.deferred_fields)
        return records.filter(Exists(runs.filter(id=OuterRef("run_id")))) if condition else records

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only the lookups of the filters. Any other could be used to infer values and tracebacks."""
        names = [getattr(each, "parameter_name", f"{each}__exact") for each in self.list_filter]
        return lookup in (CURSOR_PARAMETER, *names)

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        if not (term := search_term.strip()):
            return queryset, False
        visibilities = access.get_row_visibilities(request, self.admin_site)
        scopes = [
            (each, Q()) for each in visibilities if request.GET.get("workflow") in (None, "", each.definition.name)
        ]
        condition, vars(request)["_sagas_is_search_truncated"] = search_runs(term, scopes)
        # With a subquery, the database would scan every run in order of id.
        run_ids = list(Run.objects.filter(condition).values_list("id", flat=True))
        return queryset.filter(**{"id__in" if self.model is Run else "run__in": run_ids}), False

    def get_actions(self, request: HttpRequest, action_location: ActionLocation = ActionLocation.CHANGE_LIST) -> Any:
        repairs = get_permitted_repairs(self.get_context(request), self.model)
        return {name: self.get_action(repair) for name, repair in repairs.items()}

    def get_urls(self) -> list[URLPattern]:
        require_get_or_post = require_http_methods(["GET", "HEAD", "POST"])
        return [
            self.build_route("", self.changelist_view, "changelist"),
            self.build_route("bulk/<uuid:operation_id>/", require_get_or_post(self.bulk_view), "sagas_bulk"),
            self.build_route("<object_id>/change/", require_safe(self.detail_view), "change"),
            self.build_route("<object_id>/repair/<name>/", require_get_or_post(self.repair_view), "repair"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        title = capfirst(self.opts.verbose_name_plural)
        return add_worker_warning(super().changelist_view(request, {"title": title, **(extra_context or {})}))

    def get_record_or_404(self, context: AdminContext, object_id: str) -> tuple[Any, VisibleRun]:
        try:
            record = select_with_runs(self.model).filter(id=UUID(object_id)).first()
        except ValueError:
            record = None
        return record, context.get_visible_or_404(record and get_run(record))

    def detail_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        raise NotImplementedError

    def repair_view(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        record, visible = self.get_record_or_404(context := self.get_context(request), object_id)
        if (repair := get_permitted_repairs(context, self.model).get(name)) is None:
            raise PermissionDenied
        return repair.handle_request(context, record, visible)

    def bulk_view(self, request: HttpRequest, operation_id: UUID) -> HttpResponse:
        context = self.get_context(request)
        return bulk.handle_bulk_request(context, self, operation_id, get_permitted_repairs(context, self.model))
