"""Executes one attempt of an activity or an undo, with no transaction open."""

import inspect
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sagas import telemetry
from sagas.context import AbortSignal, ActivityInfo, activity_info, in_default_context
from sagas.definition.activities import ActivityDefinition, RetryPolicy
from sagas.engine.async_attempts import AttemptTimeoutError, call_async_activity
from sagas.enums import JobKind
from sagas.errors import AbortError, ActivityError, CodeMismatch, RetryAfter, WorkflowError
from sagas.models import Job
from sagas.replay.work import encode_approximation, encode_result
from sagas.serialization.failures import FailureCode, FailureInfo, describe_exception
from sagas.serialization.references import import_object, sanitize_text
from sagas.store.clock import get_now
from sagas.store.row_cache import RowCache
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

MAX_CRASH_COUNT = 5

type AttemptResult = (
    Completed
    | Unrecorded
    | ApplicationFailed
    | Failed
    | InDoubt
    | NonRetryable
    | CodeMismatched
    | NotStarted
    | Postponed
)


@dataclass
class _Result:
    job: Job
    # Both are None if the function was not called.
    retry_policy: RetryPolicy | None = field(default=None, kw_only=True)
    finished_at: datetime | None = field(default=None, kw_only=True)

    @property
    def is_completed(self) -> bool:
        return isinstance(self, Completed)


@dataclass
class NotStarted(_Result):
    """The function was not called, and nothing is counted against the job."""

    budget_key: str = ""  # set if the job lacks the key that its activity's limit requires


@dataclass
class Completed(_Result):
    value: str


@dataclass
class _Unsuccessful(_Result):
    failure: FailureInfo


@dataclass
class Unrecorded(_Unsuccessful):
    """The function returned a value that cannot be recorded. ``value`` is the nearest one that can."""

    value: str


@dataclass
class ApplicationFailed(_Unsuccessful):
    """The function raised a ``WorkflowError``."""

    error: WorkflowError


@dataclass
class Failed(_Unsuccessful):
    """The function raised an exception in ``fails_on``."""

    error: ActivityError


@dataclass
class Postponed(_Unsuccessful):
    """The function raised ``RetryAfter``."""

    delay: timedelta


class InDoubt(_Unsuccessful):
    """The function raised any other exception, and may have taken effect."""


class NonRetryable(_Unsuccessful):
    """Another attempt would end in the same way."""


class CodeMismatched(_Unsuccessful):
    """This process cannot load the call."""


def should_abort(job: Job) -> bool:
    """An activity in doubt is not aborted, because only its result can resolve the earlier attempt."""
    return job.cancel_requested and not job.in_doubt


@in_default_context
def execute_attempt(job: Job, signal: AbortSignal) -> AttemptResult:
    try:
        return _load_and_call(job, signal)
    finally:
        if job.permit is not None:
            job.permit.finished_at = get_now()


def _load_and_call(job: Job, signal: AbortSignal) -> AttemptResult:
    if job.crash_count >= MAX_CRASH_COUNT:
        message = f"Its worker crashed {job.crash_count} times."
        return NonRetryable(job, FailureInfo(code=FailureCode.WORKER_CRASHED, message=message))
    if signal.is_set() or should_abort(job):
        return NotStarted(job)
    try:
        activity, args, kwargs = job.call.load(RowCache().decode)
        if not isinstance(activity, ActivityDefinition):
            raise CodeMismatch(
                f"{job.function} is no longer an @activity.", "Restore the decorator.", code="not_activity"
            )
        activity = activity.apply_stored_options(job.options)
        if activity.limit is not None and not job.budget_key:
            return NotStarted(job, activity.limit.compute_key(args, kwargs))
    except Exception as error:
        return NotStarted(job) if is_transient_error(error) else CodeMismatched(job, describe_exception(error))
    if job.permit is not None and not job.permit.begin_attempt(get_now()):
        return NotStarted(job)
    if activity.timeout is not None:
        signal.set_after(activity.timeout)
    info = ActivityInfo(str(job.id), _get_attempt_number(job), signal, job.actor_key)
    kind, started_at = "undo" if job.kind == JobKind.UNDO else "activity", time.monotonic()
    with activity_info.set(info), telemetry.start_span(kind, job.name, job.trace_context, job.run_id, job.workflow):
        result = _call_activity(job, info, activity, args, kwargs)
        if isinstance(result, _Unsuccessful):
            telemetry.mark_span_failed(result.failure.exception_type or result.failure.code)
    if telemetry.is_metering():
        attributes = {"sagas.workflow": job.workflow, "sagas.function": job.function}
        attributes["sagas.outcome"] = "succeeded" if result.is_completed else "failed"
        telemetry.get_instruments().attempts.add(1, attributes)
        telemetry.get_instruments().attempt_duration.record(time.monotonic() - started_at, attributes)
    result.retry_policy, result.finished_at = activity.retry_policy, get_now()
    return result


def build_in_doubt_result(job: Job, error: BaseException) -> InDoubt:
    """Return the result of an attempt that produced none, such as an abandoned one."""
    _log_failure(job, error)
    result = InDoubt(job, describe_exception(error), finished_at=get_now())
    with suppress(Exception):  # without a retry policy, the record becomes stuck
        if isinstance(activity := import_object(job.function), ActivityDefinition):
            result.retry_policy = activity.apply_stored_options(job.options).retry_policy
    return result


def _get_attempt_number(job: Job) -> int:
    return job.attempt_count + job.crash_count + 1


def _log_failure(job: Job, error: BaseException) -> None:
    extra = {"run": str(job.run_id), "workflow": job.workflow, "step": job.name}
    logger.warning("Attempt %s at %s failed.", _get_attempt_number(job), job.name, exc_info=error, extra=extra)


def _call_activity(
    job: Job, info: ActivityInfo, activity: ActivityDefinition, args: tuple[object, ...], kwargs: dict[str, object]
) -> AttemptResult:
    call: Callable[[], Any] = partial(activity.original.replacement or activity.func, *args, **kwargs)
    try:
        value = call_async_activity(call, info.signal) if inspect.iscoroutinefunction(call) else call()
    except RetryAfter as error:
        return Postponed(job, describe_exception(error), timedelta(seconds=error.seconds))
    except WorkflowError as error:
        if isinstance(error, AbortError) and job.in_doubt:
            return InDoubt(job, describe_exception(error))
        return ApplicationFailed(job, describe_exception(error), error)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        _log_failure(job, error)
        if isinstance(error, AttemptTimeoutError) or not isinstance(error, activity.fails_on):
            return InDoubt(job, describe_exception(error))
        message = f"{job.name} failed: {type(error).__name__}: {sanitize_text(error, 4000)}"
        return Failed(job, describe_exception(error), ActivityError(message))
    try:
        return Completed(job, encode_result(f"the activity {job.name}", value) if job.kind == JobKind.ACTIVITY else "")
    except Exception as error:  # a queryset is evaluated only now
        if is_transient_error(error):
            return InDoubt(job, describe_exception(error))
        return Unrecorded(job, describe_exception(error), encode_approximation(value))
