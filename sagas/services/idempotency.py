"""Requests that take effect once for each user, target and idempotency key."""

import json
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

from django.db import IntegrityError

from sagas.actors import Actor, get_user_key
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.batch import begin_transaction
from sagas.models import IdempotencyKey, Run
from sagas.store import reads
from sagas.store.selects import Lock


class IdempotencyKeyReused(Exception):
    """The key was used before with a different payload."""


class KeyedRequest(NamedTuple):
    actor: Actor
    key: str
    # The operation and what it applies to, followed by its former names. Keys of different targets are unrelated.
    targets: list[list[str]]
    payload: object


class RequestResult(NamedTuple):
    run: Run
    status_code: int = 200
    is_replay: bool = False


def execute_once(
    request: KeyedRequest, definition: WorkflowDefinition, object_id: str, operation: Callable[[], RequestResult]
) -> RequestResult:
    """Call ``operation``, which changes the row ``object_id``, unless it has succeeded before for ``request``."""
    key_ids = [_compute_digest([get_user_key(request.actor), request.key, target]) for target in request.targets]
    # The key is not stored, so including it prevents guessing the payload from its digest.
    payload_digest = _compute_digest([request.key, request.payload])
    try:
        with begin_transaction() as batch:
            # A concurrent duplicate waits for this lock, and then finds the key.
            reads.fetch_rows(batch.unit.connection, definition.model, [object_id], Lock.WAIT)
            if replay := _find_replay(key_ids, payload_digest):
                return replay
            result = operation()
            IdempotencyKey.objects.create(
                id=key_ids[0], run_id=result.run.id, payload_digest=payload_digest, status_code=result.status_code
            )
            return result
    except IntegrityError:
        # A concurrent request used the key for another row, or there is no row to lock.
        if replay := _find_replay(key_ids, payload_digest):
            return replay
        raise


def _find_replay(key_ids: list[str], payload_digest: str) -> RequestResult | None:
    stored = IdempotencyKey.objects.select_related("run").filter(id__in=key_ids).first()
    if stored is None:
        return None
    if stored.payload_digest != payload_digest:
        raise IdempotencyKeyReused
    return RequestResult(stored.run, stored.status_code, is_replay=True)


def _compute_digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
