"""The ``Idempotency-Key`` header, as in draft-ietf-httpapi-idempotency-key-header."""

import re
from collections.abc import Callable
from hashlib import sha256

from django.core.files import File
from django.http import QueryDict
from rest_framework.request import Request

from sagas.api.parsers import ExactFloat
from sagas.definition.workflows import WorkflowDefinition
from sagas.services.idempotency import KeyedRequest, RequestResult, execute_once

KEY_HEADER = "Idempotency-Key"
REPLAY_HEADER = "Idempotent-Replayed"


def get_key_header(request: Request) -> str:
    return request.headers.get(KEY_HEADER, "").strip()


def execute_request(
    request: Request,
    operation: Callable[[], RequestResult],
    *,
    definition: WorkflowDefinition | None,
    object_id: str,
    targets: list[list[str]],
    payload: object,
) -> RequestResult:
    """Call ``operation``, unless the request repeats an earlier one. Without a ``definition``, it can only fail."""
    if not (key := get_key_header(request)) or definition is None:
        return operation()
    # The draft specifies a quoted string, and most clients send a bare one.
    key = re.sub(r'^"(.*)"$', r"\1", key)
    return execute_once(KeyedRequest(request.user, key, targets, _normalize(payload)), definition, object_id, operation)


def _normalize(value: object) -> object:
    """Return a JSON value that does not depend on the multipart boundary, whitespace or the order of fields."""
    match value:
        case QueryDict():
            return {name: _normalize(values if len(values) > 1 else values[0]) for name, values in value.lists()}
        case dict():
            return {name: _normalize(element) for name, element in value.items()}
        case list():
            return [_normalize(element) for element in value]
        case File():
            digest = sha256()
            for chunk in value.chunks():
                digest.update(chunk)
            return [value.name, digest.hexdigest()]
        case ExactFloat():
            return value.digits
    return value
