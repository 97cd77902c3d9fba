"""The endpoints that list, read and start runs, and send events."""

from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet, TextChoices
from django.utils.translation import gettext as _
from rest_framework.exceptions import NotFound, PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response

from sagas import access
from sagas.access.inbox import READ_AHEAD, InboxEntry, get_inbox_page
from sagas.api import serializers as s
from sagas.api.base import StaffView
from sagas.api.errors import RequestRejected, build_field_error
from sagas.api.events import build_unknown_event_error, find_event, send_requested_event
from sagas.api.idempotency import execute_request
from sagas.api.inputs import find_definition, validate_input, validate_query
from sagas.api.parsers import get_body
from sagas.api.responses import (
    EMBEDDED_LISTS,
    RunContext,
    build_page_response,
    build_run_response,
    build_summaries_response,
)
from sagas.api.schema import describe_event_operation, describe_list, describe_operation
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import LegStatus, RunStatus, StepKind, UndoStatus
from sagas.errors import EventNotAllowed
from sagas.models import Compensation, HistoryEntry, Join, Leg, Run, Step
from sagas.queries import pagination
from sagas.queries.late_results import select_late_results
from sagas.serialization.references import get_object_id
from sagas.services.idempotency import RequestResult
from sagas.services.starting import start_run

_STEP_KINDS = (StepKind.ONCE, StepKind.ITEMS, StepKind.EVENT)


class Root(StaffView):
    @describe_operation({200: s.RootSerializer}, name="get_root")
    def get(self, request: Request, **path: str) -> Response:
        """The URLs of the lists."""
        validate_query(request)
        return Response({name: request.build_absolute_uri(f"./{name}/") for name in s.RootSerializer().fields})


class RunList(StaffView):
    @describe_list("runs", s.RunSummarySerializer, s.RunFilterSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """The runs that you may see, newest first."""
        query = validate_query(request, s.RunFilterSerializer)
        runs, visible = Run.objects.all(), access.get_run_condition(self.http_request)
        if name := query.get("workflow"):
            is_removed = name not in registry.definitions and runs.filter(visible, workflow=name).exists()
            runs = runs.filter(workflow=name if is_removed else self._find_definition(name).name)
        if raw_id := query.get("object_id"):
            runs = runs.filter(_build_object_id_condition(raw_id))
        if (has_late_results := query.get("has_late_results")) is not None:
            condition = Q(id__in=select_late_results().values("run"))
            runs = runs.filter(condition if has_late_results else ~condition)
        runs, limit, keyset = filter_by_status(runs, query, RunStatus), query["limit"], pagination.NEWEST_FIRST
        cursor, entries = query.get("cursor"), list[InboxEntry]()
        # The second batch replaces the runs that has_view_permission() hides, so that a page does not reveal them.
        for batch_size in (limit + 1, READ_AHEAD):
            if query.get("status") and not raw_id:
                batch = pagination.fetch_newest_by_status(runs, visible, batch_size, keyset.parse_cursor(cursor))
            else:
                batch = list(runs.filter(visible, keyset.parse_cursor(cursor)).order_by("-id")[:batch_size])
            rows = access.get_visible_rows(self.http_request, batch)
            visible_runs = [run for run in batch if run.id in rows][: limit + 1 - len(entries)]
            actionable_ids = access.get_actionable_run_ids(request.user, visible_runs)
            for run in visible_runs:
                if len(entries) == limit:
                    return build_summaries_response(request, entries, keyset.build_cursor(entries[-1].run))
                events = access.get_sendable_events(request.user, run, rows[run.id], run.id in actionable_ids)
                entries.append(InboxEntry(run, rows[run.id], events))
            if len(batch) < batch_size:
                return build_summaries_response(request, entries, None)
            cursor = keyset.build_cursor(batch[-1])
        return build_summaries_response(request, entries, cursor)

    @describe_operation({200: s.RunSerializer, 201: s.RunSerializer}, name="start_run", body=s.StartSerializer)
    def post(self, request: Request, **path: str) -> Response:
        """Start a run: 201, or 200 if the row already has a live one."""
        validate_query(request)
        body = validate_input(s.StartSerializer, get_body(request))
        definition = self._find_definition(body["workflow"])
        forbidden = PermissionDenied(_("Starting a run requires the change permission on its row."))
        if definition not in access.get_visible_definitions(self.http_request):
            raise forbidden
        row = access.find_visible_row(self.http_request, definition, _parse_keys(definition, body["object_id"]))
        if row is None:
            message = _("There is no %(model)s with the key %(key)r among those that you may see.")
            raise NotFound(message % {"model": definition.model._meta.verbose_name, "key": body["object_id"]})
        if not access.can_start_run(self.http_request, definition, row):
            raise forbidden

        def start() -> RequestResult:
            run, created = start_run(definition, row, request.user)
            return RequestResult(run, 201 if created else 200)

        object_id = get_object_id(row)
        payload = [definition.name, object_id]
        result = execute_request(
            request, start, definition=definition, object_id=object_id, targets=[["start"]], payload=payload
        )
        return build_run_response(request, result, has_details=access.can_view_run(self.http_request, result.run))

    def _find_definition(self, name: str) -> WorkflowDefinition:
        return find_definition(name, access.get_visible_definitions(self.http_request))


class RunDetail(StaffView):
    @describe_operation({200: s.RunSerializer}, name="get_run")
    def get(self, request: Request, **path: str) -> Response:
        """A run, with its legs, joins and compensations, and the events that you may send now."""
        validate_query(request)
        return build_run_response(request, RequestResult(self.get_run()))


class SendEvent(StaffView):
    @describe_event_operation("name", s.RunSerializer, s.VisitSerializer, name="send_event")
    def post(self, request: Request, name: str, **path: str) -> Response:
        """Send an event: 200, or 202 if it is held until the run reaches its state."""
        run = self.get_run()
        if run.definition is None:
            raise RequestRejected(409, EventNotAllowed.code, _("The workflow %s no longer exists.") % run.workflow)
        if (event := find_event(run.definition.events.values(), name)) is None:
            raise build_unknown_event_error(name, run.definition.events.values())
        if (row := run.item) is None:
            raise RequestRejected(409, EventNotAllowed.code, _("The run's row has been deleted."))
        query = validate_query(request, s.VisitSerializer)
        restrict = partial(access.restrict_choices, request=self.http_request)
        result = send_requested_event(request, run.definition, event, row, query, run_id=run.id, restrict_form=restrict)
        return build_run_response(request, result)


class Inbox(StaffView):
    @describe_list("inbox", s.RunSummarySerializer, s.PagingSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """The runs on which you may send an event, longest in their state first."""
        query = validate_query(request, s.PagingSerializer)
        entries, cursor = get_inbox_page(self.http_request, query.get("cursor"), query["limit"])
        return build_summaries_response(request, entries, cursor)


class WorkflowList(StaffView):
    @describe_list("workflows", s.WorkflowSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """The definitions of the workflows whose rows you may see."""
        validate_query(request)
        definitions = sorted(access.get_visible_definitions(self.http_request), key=lambda definition: definition.name)
        return build_page_response(
            request, RunContext(request, []).serialize(s.WorkflowSerializer, definitions, many=True)
        )


def build_record_list_view(
    name: str,
    summary: str,
    serializer_class: type[s.BaseSerializer],
    model: type[HistoryEntry | Step | Leg | Join | Compensation],
    ordering: str,
    statuses: type[TextChoices] | None = None,
    **filters: Any,
) -> type[StaffView]:
    parameters = s.StatusFilterSerializer if statuses else s.PagingSerializer

    class RecordList(StaffView):
        __doc__ = summary

        @describe_list(name, serializer_class, parameters)
        def get(self, request: Request, **path: str) -> Response:
            run = self.get_run()
            records = model.objects.filter(run_id=run.id, **filters)
            query = validate_query(request, parameters)
            records = filter_by_status(records, query, statuses) if statuses else records
            page, cursor = pagination.Keyset(model, ordering).fetch_page(records, query["limit"], query.get("cursor"))
            results = RunContext(request, [run], page).serialize(serializer_class, page, many=True)
            return build_page_response(request, results, cursor)

    return RecordList


History = build_record_list_view(
    "history", "A run's history, oldest first.", s.HistoryEntrySerializer, HistoryEntry, "id"
)
Legs = build_record_list_view(
    "legs", "A run's legs, in start order.", s.LegSerializer, *EMBEDDED_LISTS["legs"], LegStatus
)
Joins = build_record_list_view("joins", "A run's joins, in start order.", s.JoinSerializer, *EMBEDDED_LISTS["joins"])
Compensations = build_record_list_view(
    "compensations",
    "A run's undos, in unwind order.",
    s.CompensationSerializer,
    *EMBEDDED_LISTS["compensations"],
    UndoStatus,
)
Steps = build_record_list_view(
    "steps", "A run's recorded steps.", s.StepSerializer, Step, "position", kind__in=_STEP_KINDS
)


def filter_by_status(rows: QuerySet[Any], query: dict[str, Any], statuses: type[TextChoices]) -> QuerySet[Any]:
    status = query.get("status", "").lower()
    if status and status not in statuses.values:
        raise build_field_error({"status": [_("Expected one of %s.") % ", ".join(statuses.values)]})
    return rows.filter(status=status) if status else rows


def _parse_keys(definition: WorkflowDefinition, raw_id: str) -> list[Any]:
    """Return the primary keys that ``raw_id`` may denote, the most likely first."""
    try:
        return [definition.model._meta.pk.to_python(text) for text in dict.fromkeys([raw_id, raw_id.strip()])]
    except ValidationError, ValueError:
        return _parse_keys(definition, raw_id.strip()) if raw_id != raw_id.strip() else []


def _build_object_id_condition(raw_id: str) -> Q:
    condition = Q(object_id=raw_id)
    for definition in registry.definitions.values():
        if object_ids := {str(key) for key in _parse_keys(definition, raw_id)} - {raw_id}:
            condition |= Q(workflow=definition.name, object_id__in=object_ids)
    return condition
