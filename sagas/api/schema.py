"""OpenAPI annotations. The decorators do nothing unless drf-spectacular is installed."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

from rest_framework.serializers import CharField

from sagas.api.idempotency import KEY_HEADER, REPLAY_HEADER
from sagas.api.serializers import BaseSerializer, ProblemSerializer


def describe_operation[F: Callable[..., Any]](
    responses: dict[Any, type],
    *,
    name: str | None = None,
    query: Sequence[type[BaseSerializer]] = (),
    body: object = None,
    path_parameter: str | None = None,
) -> Callable[[F], F]:
    """The mixin's actions have no ``name``. An operation with a ``body`` is a POST."""
    if find_spec("drf_spectacular") is None:
        return lambda method: method
    from drf_spectacular.utils import OpenApiParameter, extend_schema

    error_statuses = [400, 401, 403, 404]
    parameters = [OpenApiParameter(path_parameter, str, "path")] if path_parameter else []
    if body is not None:
        error_statuses += [409, 411, 413, 415, 422]
        parameters += [
            OpenApiParameter(KEY_HEADER, str, "header"),
            OpenApiParameter(REPLAY_HEADER, str, "header", enum=["true"], response=list(responses)),
        ]
    return extend_schema(
        operation_id=name and f"sagas_{name}",
        tags=["sagas"] if name else None,
        parameters=[*query, *parameters],
        request=body,
        responses={**responses, **dict.fromkeys(error_statuses, ProblemSerializer)},
        filters=False,
    )


def describe_event_operation[F: Callable[..., Any]](
    path_parameter: str, response: type[BaseSerializer], query: type[BaseSerializer] | None, name: str | None = None
) -> Callable[[F], F]:
    form = {"type": "object", "additionalProperties": True, "description": "The data of the event's form, and visit."}
    body = dict.fromkeys(("application/json", "multipart/form-data"), form)
    responses = {200: response, 202: response}
    return describe_operation(
        responses, name=name, query=[query] if query else [], body=body, path_parameter=path_parameter
    )


def describe_list[F: Callable[..., Any]](
    name: str, serializer_class: type[BaseSerializer], *query: type[BaseSerializer]
) -> Callable[[F], F]:
    return describe_operation({200: _build_page_serializer(serializer_class)}, name=f"list_{name}", query=query)


@cache
def _build_page_serializer(serializer_class: type[BaseSerializer]) -> type[BaseSerializer]:
    fields = {"results": serializer_class(many=True), "next": CharField(allow_null=True)}
    return type(f"{serializer_class.__name__.removesuffix('Serializer')}Page", (BaseSerializer,), fields)
