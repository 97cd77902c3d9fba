"""The endpoints of published messages."""

from django.db.models import QuerySet
from django.utils.translation import gettext as _
from rest_framework import serializers as fields
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from sagas import access
from sagas.api import serializers as s
from sagas.api.base import StaffView, find_by_id, require_action_permission
from sagas.api.inputs import validate_input, validate_query
from sagas.api.parsers import get_body
from sagas.api.responses import build_page_response
from sagas.api.schedules import EMPTY_BODY
from sagas.api.schema import describe_list, describe_operation
from sagas.api.views import filter_by_status
from sagas.enums import MessageStatus
from sagas.models import Message
from sagas.queries.pagination import Keyset
from sagas.services.messages import republish_message

_NEWEST_FIRST = Keyset(Message, "-id")


class MessageSerializer(s.BaseSerializer):
    id = fields.UUIDField()
    workflow = fields.CharField()
    event = fields.CharField(source="name")
    value = fields.CharField()
    status = fields.CharField(help_text=", ".join(MessageStatus.values))
    reason = fields.CharField(help_text="Why the message was rejected.")
    published_at = fields.DateTimeField(source="created_at")
    expires_at = fields.DateTimeField()
    is_republished = fields.BooleanField()


def _get_visible_messages(request: Request) -> QuerySet[Message]:
    messages = Message.objects.exclude(value_digest="")
    return messages if access.has_action_permission(request.user, "view_messages") else messages.none()


class MessageList(StaffView):
    @describe_list("messages", MessageSerializer, s.StatusFilterSerializer)
    def get(self, request: Request, **path: str) -> Response:
        """Published messages, latest first. The list is empty without sagas.view_message."""
        query = validate_query(request, s.StatusFilterSerializer)
        messages = filter_by_status(_get_visible_messages(request).defer("data"), query, MessageStatus)
        page, cursor = _NEWEST_FIRST.fetch_page(messages, query["limit"], query.get("cursor"))
        return build_page_response(request, MessageSerializer(page, many=True).data, cursor)


class Republish(StaffView):
    @describe_operation({201: MessageSerializer}, name="republish_message", body=EMPTY_BODY)
    def post(self, request: Request, **path: str) -> Response:
        """Publish a copy of a rejected or expired message, at most once."""
        if (message := find_by_id(_get_visible_messages(request), path["id"])) is None:
            raise NotFound(_("There is no message with this id among those that you may see."))
        require_action_permission(request, "republish_messages")
        validate_query(request)
        validate_input(s.BaseSerializer, get_body(request))
        return Response(MessageSerializer(republish_message(message)).data, 201)
