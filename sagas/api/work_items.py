"""The endpoints of work items, for any signed-in user."""

# mypy: disable-error-code="assignment"

from collections.abc import Callable
from typing import Any

from django.http import FileResponse
from django.urls import reverse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy
from rest_framework import serializers as f
from rest_framework.exceptions import NotFound, PermissionDenied
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.permissions import BasePermission
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from sagas.access.work_items import VisibleItem, can_view_data, find_active_user, find_visible_item
from sagas.api import serializers as s
from sagas.api.base import StaffView, find_by_id, is_active_user
from sagas.api.errors import build_field_error
from sagas.api.events import build_unknown_event_error, find_event, send_requested_event
from sagas.api.idempotency import REPLAY_HEADER, execute_request
from sagas.api.inputs import validate_input, validate_query
from sagas.api.parsers import get_body
from sagas.api.responses import build_page_response
from sagas.api.schema import describe_event_operation, describe_list, describe_operation
from sagas.enums import WorkItemStatus
from sagas.errors import EventNotAllowed
from sagas.formatting import format_event_data
from sagas.models import WorkItem
from sagas.queries.pagination import ITEMS_BY_PRIORITY
from sagas.queries.runs import disable_jit
from sagas.services import assignments
from sagas.services.idempotency import RequestResult

_NO_BODY = {"application/json": {"type": "object", "additionalProperties": False}}


class WorkItemSummarySerializer(s.BaseSerializer):
    id = f.UUIDField()
    run = f.UUIDField(source="run_id")
    workflow = f.CharField()
    state = f.CharField()
    title = f.CharField()
    status = f.CharField(help_text=", ".join(WorkItemStatus.values))
    assignee = f.CharField(source="assignee.get_username", allow_null=True, help_text="A username.")
    priority = f.IntegerField()
    due_at = f.DateTimeField(allow_null=True)
    is_overdue = f.BooleanField()
    opened_at = f.DateTimeField()
    closed_at = f.DateTimeField(allow_null=True)


class WorkItemFieldSerializer(s.LabelledSerializer):
    name = f.CharField()
    text = f.CharField(help_text="For display.")
    value = f.CharField(allow_null=True, help_text="Null for a null, a relation or a file.")
    url = f.URLField(allow_null=True, help_text="The URL of a file.")


class DecisionSerializer(s.BaseSerializer):
    at = f.DateTimeField()
    name = f.CharField()
    actor = f.CharField(source="actor_name")
    on_behalf_of = f.CharField(source="on_behalf_of_name", help_text="Empty unless the actor was a delegate.")
    data = f.SerializerMethodField(help_text="For display only. Null without sagas.view_values, unless you sent it.")

    def get_data(self, entry: Any) -> str | None:
        return format_event_data(entry.data) if can_view_data(self.context["request"].user, entry) else None


class WorkItemSerializer(WorkItemSummarySerializer):
    """The lists are empty unless you may act on the item."""

    fields = WorkItemFieldSerializer(many=True, source="field_values")
    decisions = DecisionSerializer(many=True)
    events = s.EventSerializer(many=True)


class WorkItemFilterSerializer(s.PagingSerializer):
    workflow = f.CharField(max_length=200, required=False)
    state = f.CharField(max_length=100, required=False)


class NoInputSerializer(s.BaseSerializer):
    pass


class AssignSerializer(s.BaseSerializer):
    user = f.CharField(max_length=255, help_text="The username of the new assignee.")
    reason = f.CharField(max_length=2000, allow_blank=True, default="")


class IsActiveUser(BasePermission):
    message = gettext_lazy("These endpoints require an active user.")

    def has_permission(self, request: Request, view: APIView) -> bool:
        return is_active_user(request)


class WorkItemView(StaffView):
    permission_classes = (IsActiveUser,)

    def get_item(self) -> VisibleItem:
        """Another user's item gets the same response as a missing one."""
        item = find_by_id(WorkItem.objects.only("id"), self.kwargs["id"])
        if item is None or (visible := find_visible_item(self.http_request, item.id)) is None:
            raise NotFound(_("There is no work item with this id among those that you may see."))
        return visible

    def build_response(self, visible: VisibleItem, result: RequestResult | None = None) -> Response:
        """With the ``result`` of a change, read the item again. The user may no longer be able to act on it."""
        if result is not None:
            visible.item.refresh_from_db()
            visible = find_visible_item(self.http_request, visible.item.id) or visible._replace(row=None)
        item, name = visible.item, f"{getattr(self.request.resolver_match, 'namespace', '')}:work-item-file"
        field_values = [
            each._asdict()
            | {
                "url": self.request.build_absolute_uri(reverse(name, args=[item.id, each.name]))
                if each.is_file
                else None
            }
            for each in visible.get_fields()
        ]
        events = visible.get_events(self.request.user)
        vars(item).update(field_values=field_values, decisions=visible.get_decisions(), events=events)
        body = WorkItemSerializer(item, context={"request": self.request, "row": visible.row}).data
        headers = {REPLAY_HEADER: "true"} if result and result.is_replay else None
        return Response(body, result.status_code if result else 200, headers=headers)

    def change_assignee(self, visible: VisibleItem, action: str, body: object, change: Callable[[], None]) -> Response:
        run = visible.item.run

        def apply_change() -> RequestResult:
            change()
            return RequestResult(run)

        validate_query(self.request)
        targets = [[action, str(visible.item.id)]]
        result = execute_request(
            self.request,
            apply_change,
            definition=run.definition,
            object_id=run.object_id,
            targets=targets,
            payload=body,
        )
        return self.build_response(visible, result)


class WorkItemList(WorkItemView):
    @describe_list("work_items", WorkItemSummarySerializer, WorkItemFilterSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """The open work items on which you may act, by priority and then due date."""
        query = validate_query(request, WorkItemFilterSerializer)
        filters = {name: query[name] for name in ("workflow", "state") if name in query}
        items = WorkItem.objects.for_user(request.user).filter(**filters).prefetch_related("assignee")
        with disable_jit():
            page, cursor = ITEMS_BY_PRIORITY.fetch_page(items, query["limit"], query.get("cursor"))
        return build_page_response(request, WorkItemSummarySerializer(page, many=True).data, cursor)


class WorkItemDetail(WorkItemView):
    @describe_operation({200: WorkItemSerializer}, name="get_work_item")
    def get(self, request: Request, **path: str) -> Response:
        """A work item, with its declared fields, the earlier decisions, and the events that you may send now."""
        validate_query(request)
        return self.build_response(self.get_item())


class ClaimWorkItem(WorkItemView):
    @describe_operation({200: WorkItemSerializer}, name="claim_work_item", body=_NO_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Become the assignee of a work item for which you are a candidate."""
        visible, body = self.get_item(), validate_input(NoInputSerializer, get_body(request))
        run, visit = visible.item.run, visible.item.visit
        return self.change_assignee(visible, "claim", body, lambda: assignments.claim_item(run, request.user, visit))


class ReleaseWorkItem(WorkItemView):
    @describe_operation({200: WorkItemSerializer}, name="release_work_item", body=_NO_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Return your work item to its candidates."""
        visible, body = self.get_item(), validate_input(NoInputSerializer, get_body(request))
        run, visit, user = visible.item.run, visible.item.visit, request.user
        return self.change_assignee(visible, "release", body, lambda: assignments.release_item(run, user, visit))


class AssignWorkItem(WorkItemView):
    @describe_operation({200: WorkItemSerializer}, name="assign_work_item", body=AssignSerializer)
    def post(self, request: Request, **path: str) -> Response:
        """Assign a work item to any active user who is not excluded. It requires sagas.assign_workitem."""
        visible = self.get_item()
        if not visible.can_assign:
            raise PermissionDenied(_("Assigning requires sagas.assign_workitem and an open work item."))
        item, body = visible.item, validate_input(AssignSerializer, get_body(request))
        if (user := find_active_user(body["user"])) is None:
            raise build_field_error({"user": [_("No active user has the username %r.") % body["user"]]})
        return self.change_assignee(
            visible,
            "assign",
            body,
            lambda: assignments.assign_item(item.run, user, request.user, body["reason"], item.visit),
        )


class SendWorkItemEvent(WorkItemView):
    @describe_event_operation("name", WorkItemSerializer, None, name="send_work_item_event")
    def post(self, request: Request, name: str, **path: str) -> Response:
        """Send an event of the work item's state: 200, or 202 if it is held."""
        visible = self.get_item()
        item, definition = visible.item, visible.definition
        events = [each for each in definition.events.values() if each.manual and item.state in each.source_names]
        if (event := find_event(events, name)) is None:
            raise build_unknown_event_error(name, events)
        if item.is_open and visible.row is None:
            raise PermissionDenied(_("You may not act on this work item."))
        if (row := item.run.item) is None:
            raise EventNotAllowed(_("The run's row has been deleted."))
        validate_query(request)
        result = send_requested_event(request, definition, event, row, {"visit": item.visit}, run_id=item.run_id)
        return self.build_response(visible, result)


class _AnyMediaType(DefaultContentNegotiation):
    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


class WorkItemFile(WorkItemView):
    content_negotiation_class = _AnyMediaType

    @describe_operation({(200, "*/*"): bytes}, name="get_work_item_file")
    def get(self, request: Request, name: str, **path: str) -> FileResponse:
        """The file in one of the work item's declared fields."""
        validate_query(request)
        return self.get_item().build_file_response(name)
