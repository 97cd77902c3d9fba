"""Starts the runs of durable functions."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256
from uuid import UUID

from django.db import IntegrityError

from sagas.actors import Actor
from sagas.context import current_actor
from sagas.definition.datetimes import resolve_datetime
from sagas.definition.priorities import validate_priority
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.batch import begin_transaction
from sagas.engine.lifecycle import create_function_run
from sagas.errors import UsageError
from sagas.models import FunctionCall, Run
from sagas.serialization.calls import encode_arguments
from sagas.serialization.references import sanitize_text
from sagas.store.clock import get_now

_MAX_DISPLAYED_KEY_LENGTH = 200


@dataclass(frozen=True)
class StartOptions:
    key: str | int | UUID | None = None
    priority: int | None = None
    run_after: datetime | timedelta | None = None
    # Displayed in place of a key.
    label: str = ""

    def __post_init__(self) -> None:
        key = self.key
        if key is not None and (isinstance(key, bool) or not isinstance(key, str | int | UUID) or not str(key).strip()):
            raise UsageError(f"key must be a non-blank string, an integer or a UUID; got {key!r}.", code="invalid_key")
        if self.priority is not None:
            validate_priority(self.priority)
        if self.run_after is not None:
            resolve_datetime(self.run_after, get_now(), "run_after")


def start_function(
    definition: WorkflowDefinition, args: tuple[object, ...], kwargs: Mapping[str, object], options: StartOptions
) -> Run:
    assert definition.function is not None
    if reason := definition.function.get_argument_error(args, kwargs):
        raise TypeError(f"{definition.name} cannot start with these arguments: {reason}.")
    arguments = encode_arguments(definition.name, args, kwargs)
    actor = current_actor()
    if options.key is None:
        return _create_run(definition, options, actor, arguments=arguments, key=options.label)
    digest = sha256(json.dumps([definition.name, str(options.key)]).encode()).hexdigest()
    runs = Run.objects.filter(id__in=FunctionCall.objects.filter(key_digest=digest).values("run"))
    if (run := runs.first()) is not None:
        return run
    with suppress(IntegrityError):  # another transaction has just used the key
        key = sanitize_text(options.key, _MAX_DISPLAYED_KEY_LENGTH)
        return _create_run(definition, options, actor, arguments=arguments, key=key, key_digest=digest)
    return runs.get()


def _create_run(definition: WorkflowDefinition, options: StartOptions, actor: Actor | None, **values: str) -> Run:
    with begin_transaction() as batch:
        now = batch.unit.now
        run_after = None if options.run_after is None else resolve_datetime(options.run_after, now, "run_after")
        return batch.add(create_function_run(batch.unit, definition, actor, run_after, options.priority, **values)).run
