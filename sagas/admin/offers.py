"""Decides whether a changelist offers an event whose permission is a function of the row."""

from typing import Any

from django.contrib.admin import ModelAdmin
from django.db.models import FETCH_PEERS
from django.http import HttpRequest

from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.models import get_database_alias
from sagas.services.events import is_permitted

MAX_ROW_COUNT = 200


def can_send_to_any_row(
    admin: ModelAdmin[Any], request: HttpRequest, definition: WorkflowDefinition, event: EventDefinition
) -> bool:
    """Test the rows in the event's source states. If there are more than MAX_ROW_COUNT, assume that one passes."""
    if not callable(event.permission):
        return True
    # The admin asks for its actions several times in one request.
    cache: dict[object, bool] = vars(request).setdefault("_sagas_offers", {})
    if (key := (admin, definition.name, event.name)) not in cache:
        values = [definition.states[name].value for name in event.source_names]
        queryset = admin.get_queryset(request).using(get_database_alias()).fetch_mode(FETCH_PEERS)
        rows = list(queryset.filter(**{f"{definition.field.attname}__in": values}).order_by()[: MAX_ROW_COUNT + 1])
        cache[key] = len(rows) > MAX_ROW_COUNT or any(
            is_permitted(definition, event, row, request.user) for row in rows
        )
    return cache[key]
