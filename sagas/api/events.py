"""The lookup and sending of an event, for the staff endpoints and the viewset mixin."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any
from uuid import UUID

from django.db.models import Model
from django.forms import BaseForm
from django.utils.translation import gettext as _
from rest_framework.request import Request

from sagas.api.errors import RequestRejected, build_field_error, get_unknown_name_errors
from sagas.api.forms import bind_body, stringify_body
from sagas.api.idempotency import execute_request, get_key_header
from sagas.api.inputs import get_visit, omit_fields
from sagas.api.parsers import get_body
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import EventInvalid
from sagas.serialization.references import get_object_id
from sagas.services.events import SendResult, find_send_by_key, get_key_scopes, send_event
from sagas.services.idempotency import IdempotencyKeyReused, RequestResult


def find_event(events: Iterable[EventDefinition], name: str) -> EventDefinition | None:
    """Return the event named ``name``, ignoring case if that is unambiguous."""
    matches = {event.name: event for event in events if event.name.casefold() == name.strip().casefold()}
    return matches.get(name) or (matches.popitem()[1] if len(matches) == 1 else None)


def build_unknown_event_error(name: str, disclosed: Iterable[EventDefinition]) -> RequestRejected:
    names = ", ".join(sorted({event.name for event in disclosed})) or _("none")
    message = _("There is no event named %(name)r. Valid names: %(names)s.")
    return RequestRejected(404, "unknown_event", message % {"name": name[:100], "names": names})


def send_requested_event(
    request: Request,
    definition: WorkflowDefinition,
    event: EventDefinition,
    row: Model,
    query: Mapping[str, Any],
    *,
    run_id: UUID | None = None,
    restrict_form: Callable[[BaseForm], None] | None = None,
) -> RequestResult:
    body = get_body(request)
    # A form's own field named `visit` takes precedence.
    data = body if "visit" in getattr(event.form, "base_fields", ()) else omit_fields(body, ["visit"])
    visit = get_visit(query, {} if data is body else body)

    def prepare_form(form: BaseForm) -> None:
        bind_body(form, data)
        if restrict_form is not None:
            restrict_form(form)

    def send() -> RequestResult:
        key = get_key_header(request)
        if key and (earlier := find_send_by_key(definition, event, row, request.user, key)):
            return _convert_result(earlier)
        if event.form is None and (errors := get_unknown_name_errors(data, ["visit"])):
            raise build_field_error(errors, EventInvalid.code)
        options: dict[str, Any] = {"manual": True, "run_id": run_id, "visit": visit, "prepare_form": prepare_form}
        return _convert_result(send_event(definition, event.name, row, request.user, stringify_body(data), **options))

    object_id = get_object_id(row)
    targets = [["event", *scope] for scope in get_key_scopes(definition, object_id, event)]
    result = execute_request(
        request, send, definition=definition, object_id=object_id, targets=targets, payload=[data, visit]
    )
    if run_id not in (None, result.run.id):
        raise IdempotencyKeyReused
    return result


def _convert_result(result: SendResult) -> RequestResult:
    return RequestResult(result.run, 202 if result.held else 200, result.repeated)
