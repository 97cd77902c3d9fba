"""Adds workflows to a ModelAdmin of the project."""

from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.contrib.admin.options import IS_POPUP_VAR, ActionLocation
from django.contrib.admin.utils import quote
from django.core import checks
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.forms import Media
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path
from django.utils.translation import gettext as _
from django.views.decorators.http import require_http_methods, require_safe

from sagas import access
from sagas.admin.bulk import handle_bulk_request
from sagas.admin.bulk_events import BulkEvent
from sagas.admin.columns import StatusColumn, attach_runs
from sagas.admin.context import AdminContext, Link, get_url_prefix
from sagas.admin.deletion import describe_protected
from sagas.admin.events import handle_event_request
from sagas.admin.history import get_history_page
from sagas.admin.offers import can_send_to_any_row
from sagas.admin.panel import Panels, build_panels
from sagas.admin.themes import MEDIA
from sagas.admin.worker_warning import add_worker_warning
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import OperationRejected, UsageError
from sagas.models import Run
from sagas.serialization.references import get_object_id
from sagas.services.starting import start_run

if TYPE_CHECKING:
    _Base = ModelAdmin[Any]
else:
    _Base = object


class WorkflowAdminMixin(_Base):
    """Adds the run's panel, event buttons, bulk actions, and a status badge and filter. List it before ModelAdmin."""

    @cached_property
    def _status_columns(self) -> list[StatusColumn]:
        by_subject = defaultdict(list)
        for definition in registry.get_definitions_for_model(self.model):
            by_subject[definition.subject].append(definition)
        # A workflow of another proxy of the model is used only if this model has no workflow for that field.
        return [
            StatusColumn([each for each in definitions if issubclass(self.model, each.model)] or definitions)
            for definitions in by_subject.values()
        ]

    @property
    def _definitions(self) -> dict[str, WorkflowDefinition]:
        return {definition.name: definition for column in self._status_columns for definition in column.definitions}

    @property
    def media(self) -> Media:
        return super().media + MEDIA

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        errors, name = list(super().check(**kwargs)), self.model.__name__
        try:
            field_names = {column.field.name for column in self._status_columns}
        except UsageError:  # The workflow's own check reports it.
            return errors
        if not field_names:
            hint = f"Declare a Workflow[{name}] in the workflows module of an installed app, or remove the mixin."
            errors.append(checks.Warning(f"No workflow tracks {name}.", hint, type(self), "sagas.admin.W001"))
        for field_name in field_names & set(self.list_editable):
            problem = f"list_editable contains {field_name!r}, but a workflow tracks {name}.{field_name}."
            errors.append(checks.Error(problem, "Remove it from list_editable.", type(self), "sagas.admin.E001"))
        return errors

    def get_urls(self) -> list[URLPattern]:
        wrap, prefix = self.admin_site.admin_view, f"{get_url_prefix(self.model)}_sagas"
        require_get_or_post = require_http_methods(["GET", "HEAD", "POST"])
        return [
            path("sagas/start/", wrap(require_get_or_post(self._start_view)), name=f"{prefix}_start"),
            path("sagas/panels/", wrap(require_safe(self._panels_view)), name=f"{prefix}_panels"),
            path(
                "sagas/send/<uuid:run_id>/<name>/", wrap(require_get_or_post(self._event_view)), name=f"{prefix}_send"
            ),
            path("sagas/bulk/<uuid:operation_id>/", wrap(require_get_or_post(self._bulk_view)), name=f"{prefix}_bulk"),
            *super().get_urls(),
        ]

    def get_list_display(self, request: HttpRequest) -> Any:
        entries: list[Any] = list(super().get_list_display(request))
        for column in self._status_columns:
            if (name := column.field.name) not in entries:
                entries.append(column)
            elif name not in (self.list_display_links or ()):
                entries[entries.index(name)] = column
        return entries

    def get_sortable_by(self, request: HttpRequest) -> Any:
        sortable: list[Any] = list(super().get_sortable_by(request))
        return sortable + [column for column in self._status_columns if column.field.name in sortable]

    def get_list_filter(self, request: HttpRequest) -> Any:
        filters: list[Any] = list(super().get_list_filter(request))
        for column in reversed(self._status_columns):
            if (name := column.field.name) in filters:
                filters[filters.index(name)] = column.build_list_filter()
            elif not any(isinstance(each, list | tuple) and each[0] == name for each in filters):
                filters.insert(0, column.build_list_filter())
        return filters

    def get_actions(self, request: HttpRequest, action_location: ActionLocation = ActionLocation.CHANGE_LIST) -> Any:
        actions = super().get_actions(request, action_location)
        if self.actions is None or IS_POPUP_VAR in request.GET:
            return actions
        for name, bulk_event in self._get_bulk_events(request).items():
            is_useful = can_send_to_any_row(self, request, bulk_event.definition, bulk_event.event)
            if is_useful and (action := self.get_action(bulk_event, action_location)):
                actions[name] = action
        return actions

    def _get_bulk_events(self, request: HttpRequest) -> dict[str, BulkEvent]:
        definitions = self._definitions.values()
        actions = [
            BulkEvent(each, event, len(definitions) > 1) for each in definitions for event in each.events.values()
        ]
        return {action.__name__: action for action in actions if action.is_offered_to(request.user)}

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        response = super().changelist_view(request, extra_context)
        if changelist := (getattr(response, "context_data", None) or {}).get("cl"):
            attach_runs(self._status_columns, changelist.result_list)
            add_worker_warning(response)
        return response

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        response = super().history_view(request, object_id, extra_context)
        row = (getattr(response, "context_data", None) or {}).get("object")
        if isinstance(response, TemplateResponse) and row is not None and access.is_shown_by_admin(self, request, row):
            subjects = [column.subject for column in self._status_columns]
            runs = list(Run.objects.filter(object_id=get_object_id(row), subject__in=subjects))
            history = get_history_page(AdminContext(request, self.admin_site), runs)
            _extend_template(response, "sagas/row_history.html", sagas_history=history)
        return response

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        deleted, counts, missing_permissions, protected = super().get_deleted_objects(objs, request)
        descriptions = describe_protected(AdminContext(request, self.admin_site), objs) if protected else []
        return deleted, counts, missing_permissions, descriptions or protected

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> Any:
        fields = list(super().get_readonly_fields(request, obj))
        excluded = [*fields, *(self.get_exclude(request, obj) or ())]
        return fields + [column.field.name for column in self._status_columns if column.field.name not in excluded]

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        for column in self._status_columns:
            # The form has no status field, so a column without a default gets the initial state's value.
            if not change and column.field.value_from_object(obj) is None and not column.field.null:
                vars(obj)[column.field.attname] = column.definitions[0].initial.value
        super().save_model(request, obj, form, change)

    def render_change_form(
        self,
        request: HttpRequest,
        context: dict[str, Any],
        add: bool = False,
        change: bool = False,
        form_url: str = "",
        obj: Any = None,
    ) -> HttpResponse:
        response = super().render_change_form(request, context, add, change, form_url, obj)
        if not add and obj is not None and isinstance(response, TemplateResponse) and not context.get("is_popup"):
            # An invalid form leaves its values on `obj`, and conditions must be evaluated for the stored row.
            row = (self.get_object(request, get_object_id(obj)) if request.method == "POST" else None) or obj
            if access.is_shown_by_admin(self, request, row):
                panels = self._build_panels(request, row, request.get_full_path(), is_poll=False)
                _extend_template(response, "sagas/row.html", sagas_panels=panels)
        return response

    def _build_panels(self, request: HttpRequest, row: Model, page_url: str, is_poll: bool) -> Panels:
        context = AdminContext(request, self.admin_site)
        return build_panels(context, self.model, self._status_columns, row, page_url, is_poll)

    def _panels_view(self, request: HttpRequest) -> HttpResponse:
        context, row = (
            AdminContext(request, self.admin_site),
            self._get_row_or_404(request, request.GET.get("object_id")),
        )
        panels = self._build_panels(
            request, row, context.get_next_url(self._get_row_link(context, row).url), is_poll=True
        )
        return context.render_page("sagas/row.html#panels", "", [], sagas_panels=panels, opts=self.opts)

    def _get_row_or_404(self, request: HttpRequest, object_id: str | None) -> Model:
        row: Model | None = None if object_id is None or "\0" in object_id else self.get_object(request, object_id)
        if row is None:
            raise Http404(_("The row does not exist, or you do not have permission to view it."))
        if not access.is_shown_by_admin(self, request, row):
            raise PermissionDenied
        return row

    def _get_row_link(self, context: AdminContext, row: Model) -> Link:
        return Link(str(row), context.get_url(f"{get_url_prefix(self.model)}_change", quote(row.pk)))

    def _start_view(self, request: HttpRequest) -> HttpResponse:
        context = AdminContext(request, self.admin_site)
        if request.method != "POST":  # The login page redirects here if the session had expired.
            messages.warning(request, _("Nothing was started. Click the button again."))
            return HttpResponseRedirect(context.get_next_url(context.get_breadcrumbs(self.model)[-1].url))
        row = self._get_row_or_404(request, request.POST.get("object_id"))
        if (definition := self._definitions.get(name := request.POST.get("workflow", ""))) is None:
            raise Http404(_("No workflow named %(name)r tracks this row.") % {"name": name})
        if not access.can_start_run(request, definition, row, self.admin_site):
            raise PermissionDenied
        try:
            if start_run(definition, row, request.user)[1]:
                messages.success(request, _("The workflow of %(row)s has started.") % {"row": row})
            else:
                messages.info(request, _("The workflow of %(row)s had already started.") % {"row": row})
        except OperationRejected as error:
            messages.error(request, str(error))
        return HttpResponseRedirect(context.get_next_url(self._get_row_link(context, row).url))

    def _event_view(self, request: HttpRequest, run_id: UUID, name: str) -> HttpResponse:
        context = AdminContext(request, self.admin_site)
        run = Run.objects.filter(id=run_id, subject__in=[column.subject for column in self._status_columns]).first()
        row = self._get_row_or_404(request, run.object_id if run else None)
        assert run is not None
        breadcrumbs = [*context.get_breadcrumbs(self.model), self._get_row_link(context, row)]
        return handle_event_request(context, context.describe_run(run, row), name, breadcrumbs)

    def _bulk_view(self, request: HttpRequest, operation_id: UUID) -> HttpResponse:
        context = AdminContext(request, self.admin_site)
        return handle_bulk_request(context, self, operation_id, self._get_bulk_events(request))


def _extend_template(response: TemplateResponse, name: str, **variables: object) -> None:
    """The template ``name`` extends the project's template, which keeps its customizations."""
    base_template = response.resolve_template(response.template_name)
    response.context_data = {**(response.context_data or {}), **variables, "sagas_base_template": base_template}
    response.template_name = name
