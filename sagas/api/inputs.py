"""Validation of query parameters and request bodies. Nothing that a client sends is ignored."""

import copy
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from django.http import QueryDict
from django.utils.translation import gettext as _
from rest_framework.request import Request
from rest_framework.settings import api_settings

from sagas.api.errors import build_field_error, get_unknown_name_errors
from sagas.api.serializers import BaseSerializer, VisitSerializer
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition


def validate_input(serializer_class: type[BaseSerializer], data: Mapping[str, Any]) -> dict[str, Any]:
    serializer = serializer_class(data=data)
    errors = get_unknown_name_errors(data, serializer.fields)
    for name, values in data.lists() if isinstance(data, QueryDict) else ():
        if len(values) > 1:
            errors.setdefault(name, [_("Expected one value, but got %d.") % len(values)])
    if not serializer.is_valid():
        errors = {name: [*map(str, messages)] for name, messages in serializer.errors.items()} | errors
    if errors:
        raise build_field_error(errors)
    return dict(serializer.validated_data)


def validate_query(
    request: Request, serializer_class: type[BaseSerializer] = BaseSerializer, ignored_names: Iterable[str] = ()
) -> dict[str, Any]:
    """``ignored_names`` are the parameters that the project's code reads."""
    names = {api_settings.URL_FORMAT_OVERRIDE or "", *ignored_names} - {"", *serializer_class().fields}
    return validate_input(serializer_class, omit_fields(request.query_params, names))


def omit_fields(data: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    # QueryDict.copy() would make deep copies of uploads.
    remaining: dict[str, Any] = copy.copy(data) if isinstance(data, dict) else dict(data)
    for name in names:
        remaining.pop(name, None)
    return remaining


def get_visit(query: Mapping[str, Any], body: Mapping[str, Any]) -> int | None:
    """Return the visit that the validated ``query`` or the raw ``body`` specifies."""
    body_visit = validate_input(VisitSerializer, omit_fields(body, body.keys() - {"visit"})).get("visit")
    visits: set[int] = {visit for visit in (query.get("visit"), body_visit) if visit is not None}
    if len(visits) > 1:
        message = _("The query has %(query)d and the body has %(body)d. Send one of them.")
        raise build_field_error({"visit": [message % {"query": query["visit"], "body": body_visit}]})
    return next(iter(visits), None)


def find_definition(name: str, disclosed: Collection[WorkflowDefinition]) -> WorkflowDefinition:
    """Return the workflow ``name``. The error mentions only the ``disclosed`` workflows."""
    try:
        return registry.find_definition(name)
    except registry.UnknownWorkflow:
        raise build_workflow_error(name, disclosed) from None


def build_workflow_error(name: str, disclosed: Collection[WorkflowDefinition]) -> Exception:
    names = sorted(definition.name for definition in disclosed)
    message = _("%(name)r does not identify a workflow. Valid names include: %(names)s.")
    parameters = {"name": name[:100], "names": ", ".join(get_close_matches(name, names) or names) or _("none")}
    return build_field_error({"workflow": [message % parameters]}, "unknown_workflow")
