"""Request parsers. They reject values that a database or a form cannot accept."""

import copy
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import IO, Any, NoReturn, Self

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import QueryDict
from django.utils.translation import gettext as _
from rest_framework import parsers, renderers
from rest_framework.exceptions import ParseError
from rest_framework.request import Request

from sagas.api.errors import RequestRejected

MAX_DEPTH = 32
UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")


class ExactFloat(float):
    """A JSON number that keeps its source text, so that a ``DecimalField`` receives every digit."""

    digits: str

    def __new__(cls, digits: str) -> Self:
        number = super().__new__(cls, digits)
        number.digits = digits
        return number

    def __str__(self) -> str:
        return self.digits


class JSONParser(parsers.JSONParser):
    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        limit = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
        content = stream.read() if limit is None else stream.read(limit + 1)
        if limit is not None and len(content) > limit:
            raise RequestDataTooBig
        try:
            return json.loads(
                content, parse_float=ExactFloat, parse_constant=_reject_constant, object_pairs_hook=_build_object
            )
        except RecursionError:
            raise _build_depth_error() from None
        except ValueError as error:
            raise ParseError(_("The body is not valid JSON: %s.") % error) from None


class FormParser(parsers.FormParser):
    def parse(self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None) -> Any:
        # This media type is always UTF-8, regardless of the request's charset parameter.
        return super().parse(stream, media_type, {**parser_context, "encoding": "utf-8"})


class JSONRenderer(renderers.JSONRenderer):
    # A message from the project's code may contain a lone surrogate, which UTF-8 cannot encode.
    ensure_ascii = True


PARSERS = (JSONParser, FormParser, parsers.MultiPartParser)


def get_body(request: Request) -> Mapping[str, Any]:
    if "Transfer-Encoding" in request.headers and not request.headers.get("Content-Length"):
        # REST framework would treat the body as empty.
        raise RequestRejected(411, "length_required", _("Send the body with a Content-Length header."))
    body = request.data
    if not isinstance(body, dict):
        raise ParseError(_("The body must be a JSON object of field names and values."))
    if not isinstance(body, QueryDict):
        _validate_value(body, MAX_DEPTH)
        return body
    if any(name.lstrip().startswith(("{", "[")) for name in body):
        raise ParseError(_("The body is JSON, but its Content-Type is that of a form. Use application/json."))
    _validate_value(dict(body.lists()), MAX_DEPTH)
    fields = copy.copy(body)
    fields.pop("csrfmiddlewaretoken", None)
    return fields


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _count),) = Counter(name for name, _value in pairs).most_common(1)
        raise ValueError(f"the name {name[:100]!r} is repeated")
    return members


def _validate_value(value: object, remaining_depth: int) -> None:
    if isinstance(value, str) and UNSTORABLE_CHARACTER.search(value):
        raise ParseError(_("The body contains a NUL character or a lone surrogate. Remove it."))
    if isinstance(value, dict | list):
        if remaining_depth == 0:
            raise _build_depth_error()
        for element in [*value, *value.values()] if isinstance(value, dict) else value:
            _validate_value(element, remaining_depth - 1)


def _build_depth_error() -> ParseError:
    return ParseError(_("The body is nested more than %d levels deep. Flatten it.") % MAX_DEPTH)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
