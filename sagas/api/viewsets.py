"""Runs and events on the project's viewsets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from django.db.models import Model, ProtectedError
from django.utils.translation import gettext as _
from rest_framework.decorators import action
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import HiddenField, ListSerializer, Serializer
from rest_framework.views import set_rollback

from sagas import access
from sagas.actors import has_view_permission
from sagas.api import errors, parsers, serializers
from sagas.api.base import is_active_user
from sagas.api.events import build_unknown_event_error, find_event, send_requested_event
from sagas.api.inputs import build_workflow_error, find_definition, validate_query
from sagas.api.responses import build_run_response
from sagas.api.schema import describe_event_operation, describe_operation
from sagas.definition import registry
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import EventForbidden, EventInvalid, EventNotAllowed, OperationRejected
from sagas.models import Run
from sagas.services.idempotency import RequestResult
from sagas.services.transactions import begin_write_transaction

if TYPE_CHECKING:
    from rest_framework.viewsets import GenericViewSet

    Base = GenericViewSet[Any]
else:
    Base = object

_ACTIONS = ("workflow_run", "workflow_event")
_RENDERERS = (parsers.JSONRenderer,)


# No docstring: drf-spectacular would show it as the description of each of the project's operations.
class WorkflowViewSetMixin(Base):
    # The query parameters that the viewset itself reads, for example in get_queryset(). Others are rejected.
    workflow_query_params: Sequence[str] = ()

    @describe_operation({200: serializers.RowRunSerializer}, query=[serializers.WorkflowChoiceSerializer])
    @action(detail=True, url_path="run", url_name="run", renderer_classes=_RENDERERS)
    def workflow_run(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        """The row's latest run, with the events that you may send now."""
        row = self._get_tracked_row()
        query = validate_query(request, serializers.WorkflowChoiceSerializer, self.workflow_query_params)
        runs = _get_latest_runs(row, _get_definitions(row, query.get("workflow")))
        if not runs:
            raise errors.RequestRejected(404, "no_run", _("This row has no run."))
        definition = _get_single_definition(list(runs))
        has_details = _can_view_details(request, definition, row)
        result = RequestResult(runs[definition])
        return build_run_response(request, result, has_details=has_details, queryset=self.get_queryset())

    @describe_event_operation("event_name", serializers.RowRunSerializer, serializers.RowEventQuerySerializer)
    @action(
        detail=True,
        methods=["post"],
        url_path="events/(?P<event_name>[^/]+)",
        url_name="event",
        parser_classes=parsers.PARSERS,
        renderer_classes=_RENDERERS,
    )
    def workflow_event(self, request: Request, *args: Any, event_name: str, **kwargs: Any) -> Response:
        """Send an event to the row's run: 200, or 202 if it is held until the run reaches its state."""
        row = self._get_tracked_row()
        query = validate_query(request, serializers.RowEventQuerySerializer, self.workflow_query_params)
        definition, event = _find_row_event(request, row, _get_definitions(row, query.get("workflow")), event_name)
        has_details = _can_view_details(request, definition, row)
        try:
            result = send_requested_event(request, definition, event, row, query)
        except OperationRejected as error:
            if has_details or isinstance(error, EventInvalid):
                raise
            # The original message names conditions, workflows and source files.
            if isinstance(error, EventForbidden):
                raise EventForbidden(_("You do not have permission to send “%s”.") % event.label) from error
            raise EventNotAllowed(_("“%s” is not available now.") % event.label) from error
        return build_run_response(request, result, has_details=has_details, queryset=self.get_queryset())

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if self.action == "create":
            # A worker must not start the new row's body before the serializer has saved its related rows. The bound
            # handler is wrapped, since defining create() would add the route to read-only viewsets.
            method = str(request.method).lower()
            setattr(self, method, begin_write_transaction()(getattr(self, method)))

    def check_permissions(self, request: Request) -> None:
        if self.action in _ACTIONS and not is_active_user(request):
            self.permission_denied(request)
        super().check_permissions(request)

    def get_exception_handler(self) -> Any:
        return errors.build_error_response if self.action in _ACTIONS else super().get_exception_handler()

    def handle_exception(self, exc: Exception) -> Response:
        if self.action == "destroy" and isinstance(exc, ProtectedError):
            set_rollback()
            is_staff = getattr(self.request.user, "is_staff", False)
            detail = exc.args[0] if is_staff else _("This object is in use, so it cannot be deleted.")
            return Response({"detail": detail, "code": "protected"}, 409)
        return super().handle_exception(exc)

    def get_serializer(self, *args: Any, **kwargs: Any) -> Any:
        serializer: Any = super().get_serializer(*args, **kwargs)
        row_serializer = serializer.child if isinstance(serializer, ListSerializer) else serializer
        model = getattr(getattr(row_serializer, "Meta", None), "model", None)
        if isinstance(serializer.instance, Model):
            model = type(serializer.instance)
        if model is None and self.action == "create":
            model = getattr(self.get_queryset(), "model", None)
        if model is not None and isinstance(row_serializer, Serializer):
            _protect_status(row_serializer, model, is_new=serializer.instance is None)
        return serializer

    def _get_tracked_row(self) -> Any:
        if any(parsers.UNSTORABLE_CHARACTER.search(str(value)) for value in self.kwargs.values()):
            raise NotFound(_("The path contains a NUL character, which is invalid in a key."))
        return self.get_object()


def _protect_status(serializer: Serializer[Any], model: type[Model], is_new: bool) -> None:
    """Make the status read-only, so that a client can neither choose the initial value nor restore a stale one."""
    for definition in registry.get_definitions_for_model(model):
        column = definition.field
        for field in list(serializer.fields.values()):
            if field.source not in (column.name, column.attname) or field.read_only or isinstance(field, HiddenField):
                continue
            field.read_only, field.required = True, False
            if is_new and not column.null and column.get_default() is None:
                serializer.fields[f"_sagas_{column.name}"] = HiddenField(
                    source=column.name, default=definition.initial.value
                )


def _can_view_details(request: Request, definition: WorkflowDefinition, row: Model) -> bool:
    return getattr(request.user, "is_staff", False) and has_view_permission(request.user, definition.model, row)


def _get_definitions(row: Model, name: str | None) -> list[WorkflowDefinition]:
    definitions = registry.get_definitions_for_model(type(row))
    if not name:
        return definitions
    if (definition := find_definition(name, definitions)) not in definitions:
        raise build_workflow_error(name, definitions)
    return [definition]


def _find_row_event(
    request: Request, row: Model, definitions: Sequence[WorkflowDefinition], name: str
) -> tuple[WorkflowDefinition, EventDefinition]:
    matches = {}
    for definition in definitions:
        event = find_event(definition.events.values(), name)
        if event and (event.manual or _can_view_details(request, definition, row)):
            matches[definition] = event
    if not matches:
        runs = _get_latest_runs(row, definitions).values()
        sendable = [event for run in runs for event in access.get_sendable_events(request.user, run, row)]
        raise build_unknown_event_error(name, sendable)
    candidates = list(matches)
    if len(candidates) > 1:
        candidates = [each for each in _get_latest_runs(row, candidates) if each in matches] or candidates
    definition = _get_single_definition(candidates)
    return definition, matches[definition]


def _get_latest_runs(row: Model, definitions: Sequence[WorkflowDefinition]) -> dict[WorkflowDefinition, Run]:
    """Return the latest run of ``row`` for each status column that ``definitions`` track."""
    runs = filter(None, (definition.workflow.run_for(row) for definition in definitions))
    latest = {run.subject: run for run in sorted(runs, key=lambda run: run.generation)}
    return {registry.definitions[run.workflow]: run for run in latest.values()}


def _get_single_definition(definitions: Sequence[WorkflowDefinition]) -> WorkflowDefinition:
    if len(definitions) > 1:
        names = " or ".join(sorted(definition.name for definition in definitions))
        raise errors.RequestRejected(
            400, "ambiguous_workflow", _("The request matches %s. Select one with ?workflow=.") % names
        )
    return definitions[0]
