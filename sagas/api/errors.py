"""Every error response is ``{"detail": message, "code": stable identifier}``."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from itertools import islice
from typing import Any

from django.core.exceptions import BadRequest, PermissionDenied, RequestDataTooBig, SuspiciousOperation
from django.http import Http404
from django.utils.translation import gettext as _
from rest_framework import exceptions
from rest_framework.response import Response
from rest_framework.views import exception_handler

from sagas.errors import CannotRestart, EventForbidden, EventInvalid, OperationRejected, WorkflowError
from sagas.queries.pagination import InvalidCursor
from sagas.services.idempotency import IdempotencyKeyReused

_MAX_UNKNOWN_NAME_COUNT = 20


class RequestRejected(exceptions.APIException):
    def __init__(self, status_code: int, code: str, detail: str, **extra: object) -> None:
        super().__init__(detail, code)
        self.status_code = status_code
        self.extra = extra


def build_field_error(errors: Mapping[str, list[str]], code: str = "invalid") -> RequestRejected:
    detail = " ".join(f"{name}: {' '.join(messages)}" for name, messages in errors.items())
    return RequestRejected(400, code, detail, errors=errors)


def get_unknown_name_errors(names: Iterable[str], valid_names: Collection[str]) -> dict[str, list[str]]:
    errors = {}
    for name in islice((name[:100] for name in names if name not in valid_names), _MAX_UNKNOWN_NAME_COUNT):
        if nearest := get_close_matches(name.lower(), list(valid_names), n=1):
            errors[name] = [_("Unknown name. Did you mean %r?") % nearest[0]]
        else:
            errors[name] = [_("Unknown name. Valid names: %s.") % (", ".join(valid_names) or _("none"))]
    return errors


def build_error_response(error: Exception, context: dict[str, Any]) -> Response | None:
    """Return ``None`` for an unexpected exception, which Django then reports."""
    error = _convert_exception(error)
    response = exception_handler(error, context)
    if response is not None and isinstance(error, exceptions.APIException):
        detail = error.detail if isinstance(error.detail, str) else error.default_detail
        code = getattr(detail, "code", error.default_code)
        response.data = {"detail": str(detail), "code": code, **getattr(error, "extra", {})}
    return response


def _convert_exception(error: Exception) -> Exception:
    match error:
        case EventInvalid():
            return RequestRejected(400, error.code, str(error), errors=error.errors)
        case CannotRestart():
            return RequestRejected(409, error.code, str(error), steps=error.steps)
        case OperationRejected():
            return RequestRejected(403 if isinstance(error, EventForbidden) else 409, error.code, str(error))
        case WorkflowError():
            return RequestRejected(409, "workflow_error", error.message or _("The workflow rejected the request."))
        case IdempotencyKeyReused():
            detail = _("The Idempotency-Key was used for a request with different data. Use a new key.")
            return RequestRejected(422, "idempotency_key_reused", detail)
        case exceptions.ValidationError(detail=dict(errors)):
            return build_field_error({str(name): [*map(str, messages)] for name, messages in errors.items()})
        case InvalidCursor():
            return RequestRejected(400, "invalid_cursor", _("cursor is invalid. Omit it to get the first page."))
        case RequestDataTooBig():
            return RequestRejected(413, "too_large", _("The body is larger than DATA_UPLOAD_MAX_MEMORY_SIZE allows."))
        case SuspiciousOperation() | BadRequest():
            return exceptions.ParseError(str(error))
        case Http404():
            return exceptions.NotFound(*error.args[:1])
        case PermissionDenied():
            return exceptions.PermissionDenied(str(error) or None)
    return error
