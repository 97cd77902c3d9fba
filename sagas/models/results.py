"""The result of a run, for code outside the engine."""

import time
from collections import defaultdict
from datetime import timedelta
from typing import TYPE_CHECKING

from django.db import connections, router
from django.db.models import Model, QuerySet

from sagas.context import release_postponed_runs, thread_state
from sagas.enums import RunStatus
from sagas.errors import UsageError, WorkflowCancelled, WorkflowError
from sagas.models.base import get_database_alias
from sagas.models.functions import FunctionCall
from sagas.serialization import codec
from sagas.serialization.exceptions import decode_error
from sagas.serialization.references import get_object_id
from sagas.serialization.renames import get_model

if TYPE_CHECKING:
    from sagas.models.runs import Run

_MIN_POLL_DELAY, _MAX_POLL_DELAY = 0.005, 0.25


def fetch_result(run: Run) -> object:
    run = type(run).objects.get(pk=run.pk) if run.is_live else run
    if run.is_live:
        problem = f"{run} has no result yet: its status is {run.status}."
        raise UsageError(problem, "Call run.wait(timeout) first, or settle() in a test.", code="no_result")
    call = FunctionCall.objects.filter(pk=run.object_id).defer("arguments").first() if run.is_function else None
    text = call.result if call else ""
    if run.outcome == RunStatus.CANCELLED:
        raise WorkflowCancelled(run.message)
    if run.outcome == RunStatus.FAILED:
        raise decode_error(text, build_row_fetcher(text)) if text else WorkflowError(run.message)
    if not run.is_function:
        return run.item
    if not text:
        raise UsageError(f"The result of {run} has been erased by `sagas prune`.", code="result_erased")
    return codec.decode(text, build_row_fetcher(text))


def build_row_fetcher(recorded_value: str) -> codec.FetchRow:
    """Read the rows of ``recorded_value`` with one query per model. A deleted row has only its key."""
    keys_by_label = defaultdict(list)
    for label, key in codec.find_row_references(recorded_value):
        keys_by_label[label].append(key)
    rows: dict[codec.RowReference, Model] = {}
    for label, keys in keys_by_label.items():
        model = get_model(label)
        alias, field = router.db_for_write(model), model._meta.pk
        rows |= {(label, key): model.from_db(alias, [field.attname], [field.to_python(key)]) for key in keys}
        stored: QuerySet[Model] = QuerySet(model, using=alias)
        rows |= {(label, get_object_id(row)): row for row in stored.in_bulk(keys).values()}
    return lambda label, key: rows[label, key]


def wait_until_finished(run: Run, timeout: timedelta | float) -> None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise UsageError(f"timeout must be a non-negative timedelta or number of seconds; got {timeout!r}.")
    if thread_state.replay is not None or thread_state.activity_calls is not None:
        problem = "run.wait() was called inside a body, step, handler or timer, where it would block the worker."
        raise UsageError(problem, "In a body, await the function's call, or run(label, row).", code="blocking_wait")
    release_postponed_runs()  # all of them, since the run may wait for another one
    alias, deadline, delay = get_database_alias(), time.monotonic() + seconds, _MIN_POLL_DELAY
    live_run = type(run).objects.filter(pk=run.pk, finished_at=None)
    while live_run.exists() and (remaining := deadline - time.monotonic()) > 0:
        time.sleep(min(delay, remaining))
        delay = min(delay * 1.5, _MAX_POLL_DELAY)
    run.refresh_from_db(using=alias)
    if run.is_live:
        is_atomic = connections[alias].in_atomic_block
        hint = " wait() was called inside a transaction, and no worker sees a run until it is committed." * is_atomic
        raise TimeoutError(f"{run} did not finish within timeout={seconds:g} seconds: it is {run.status}.{hint}")
