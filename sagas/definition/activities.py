"""The options of an ``@activity``, and the policy for retrying it."""

import copy
import inspect
import json
import random
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import update_wrapper
from typing import NamedTuple, Self, cast

from sagas.definition.limits import Limit, limits_by_activity
from sagas.definition.priorities import PRIORITY_DESCRIPTION, is_valid_priority
from sagas.errors import UsageError
from sagas.serialization.references import import_object

type Duration = timedelta | float
type ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]

_MAX_BACKOFF_SECONDS = 3600.0
_MAX_QUEUE_LENGTH = 200


class RetryPolicy(NamedTuple):
    retries: int
    backoff_seconds: float

    def get_delay(self, failure_count: int) -> timedelta | None:
        """Return ``None`` if no retry remains. The jitter separates runs that failed together."""
        if failure_count > self.retries:
            return None
        seconds = min(self.backoff_seconds * 2 ** min(failure_count - 1, 30), _MAX_BACKOFF_SECONDS)
        return timedelta(seconds=seconds * random.uniform(0.5, 1))


class ActivityDefinition:
    __name__: str

    def __init__(
        self,
        func: Callable[..., object],
        retries: int,
        backoff: Duration,
        timeout: Duration | None,
        fails_on: ExceptionTypes,
        queue: str | None,
        limit: Limit | None = None,
    ) -> None:
        update_wrapper(cast(Callable[..., object], self), func)
        self.func = func
        self.replacement: Callable[..., object] | None = None  # set by replace_activity()
        self.retry_policy = RetryPolicy(retries, self._get_seconds("backoff", backoff))
        self.timeout = None if timeout is None else self._get_seconds("timeout", timeout)
        self.fails_on = (fails_on,) if isinstance(fails_on, type) else tuple(fails_on)
        self.queue = queue or ""
        self.limit = limit
        self.priority: int | None = None  # None means that of the run
        # using() returns a copy that has other `options`, and the same `original`.
        self.original = self
        self.options: dict[str, object] = {}
        self.signature = inspect.signature(func, annotation_format=Format.FORWARDREF)
        self._validate_options()
        if not all(isinstance(each, type) and issubclass(each, BaseException) for each in self.fails_on):
            raise self._build_option_error("fails_on", "a tuple of exception classes", fails_on)
        if limit is not None:
            if not isinstance(limit, Limit):
                raise self._build_option_error("limit", "a Limit", limit)
            limits_by_activity[f"{func.__module__}.{func.__qualname__}"] = limit

    def __repr__(self) -> str:
        return f"<activity {self.__name__}>"

    def using(
        self,
        *,
        queue: str | None = None,
        retries: int | None = None,
        timeout: Duration | None = None,
        priority: int | None = None,
    ) -> Self:
        """Return the same activity with other options. ``None`` leaves an option unchanged."""
        variant = copy.copy(self)
        seconds = None if timeout is None else self._get_seconds("timeout", timeout)
        options = {"queue": queue, "retries": retries, "timeout": seconds, "priority": priority}
        variant.options = self.options | {name: value for name, value in options.items() if value is not None}
        variant.queue = self.queue if queue is None else queue
        variant.retry_policy = self.retry_policy if retries is None else self.retry_policy._replace(retries=retries)
        variant.timeout = self.timeout if seconds is None else seconds
        variant.priority = self.priority if priority is None else priority
        variant._validate_options()
        return variant

    def apply_stored_options(self, options: str) -> Self:
        return self.using(**json.loads(options)) if options else self

    def _validate_options(self) -> None:
        if type(retries := self.retry_policy.retries) is not int or retries < 0:
            raise self._build_option_error("retries", "a non-negative integer", retries)
        if not (isinstance(self.queue, str) and self.queue.isprintable() and len(self.queue) <= _MAX_QUEUE_LENGTH):
            raise self._build_option_error("queue", f"a string of at most {_MAX_QUEUE_LENGTH} characters", self.queue)
        if self.priority is not None and not is_valid_priority(self.priority):
            raise self._build_option_error("priority", PRIORITY_DESCRIPTION, self.priority)

    def _get_seconds(self, option: str, duration: Duration) -> float:
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise self._build_option_error(option, "a non-negative timedelta or number of seconds", duration)
        return seconds

    def _build_option_error(self, option: str, expected: str, value: object) -> UsageError:
        return UsageError(f"{option} of the activity {self.__name__} must be {expected}; got {value!r}.")


def find_limit(function: str) -> Limit | None:
    """Return the limit of the activity with this import path. An import error is reported by its attempt."""
    with suppress(Exception):
        if isinstance(activity := import_object(function), ActivityDefinition):
            return activity.limit
    return None
