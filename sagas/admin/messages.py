"""The list of published messages."""

from typing import Any

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _
from django.utils.translation import ngettext

from sagas import access
from sagas.admin.base import SectionAdmin
from sagas.definition import registry
from sagas.errors import CannotRepair
from sagas.models import Message
from sagas.services.messages import republish_message


class MessageAdmin(SectionAdmin):
    list_display = fields = ("value", "name", "workflow", "status", "reason", "created_at", "is_republished")
    list_filter = ("status", "is_republished")
    search_fields = ("value__exact",)
    ordering = ("-id",)
    show_full_result_count = False
    actions = ("republish_messages",)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Message]:
        return Message.objects.exclude(value_digest="").defer("data").order_by("-id")

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        is_used = any(definition.correlation_fields for definition in registry.definitions.values())
        return is_used and access.has_action_permission(request.user, "view_messages")

    has_module_permission = has_view_permission

    def has_republish_permission(self, request: HttpRequest) -> bool:
        return access.has_action_permission(request.user, "republish_messages")

    @admin.action(description=_("Publish the selected messages again"), permissions=["republish"])
    def republish_messages(self, request: HttpRequest, queryset: QuerySet[Message]) -> None:
        published_count, rejections = 0, set()
        for message in queryset.defer(None).order_by("created_at", "id"):
            try:
                republish_message(message)
            except CannotRepair as error:
                rejections.add(str(error))
            else:
                published_count += 1
                self.log_change(request, message, "Published again.")
        if published_count:
            text = ngettext("%s message was published again.", "%s messages were published again.", published_count)
            messages.success(request, text % published_count)
        for rejection in sorted(rejections):
            messages.warning(request, rejection)
