"""The rate and concurrency limits that activities share."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from hashlib import sha256
from uuid import UUID

from django.db.models import Model

from sagas.errors import UsageError
from sagas.serialization.references import get_object_id

type PartitionKey = str | int | UUID | Model | tuple[PartitionKey, ...] | None

MAX_NAME_LENGTH = 200
_MAX_COUNT = 2**31 - 1
_MAX_PERIOD = timedelta(days=366)

# By the activity's import path.
limits_by_activity: dict[str, Limit] = {}


@dataclass(frozen=True)
class Limit:
    """At most ``rate`` attempts begin in any ``per`` seconds, and at most ``concurrency`` are in flight."""

    name: str
    rate: int | None = None
    per: timedelta | float = 1
    concurrency: int | None = None
    partition: Callable[..., PartitionKey] | None = None

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
            raise self._build_option_error("name", f"a non-blank string of at most {MAX_NAME_LENGTH} characters")
        for option, count in (("rate", self.rate), ("concurrency", self.concurrency)):
            if count is not None and not (type(count) is int and 0 < count <= _MAX_COUNT):
                raise self._build_option_error(option, "a positive integer or None")
        if self.rate is None and self.concurrency is None:
            raise UsageError(f"The limit {name!r} limits nothing.", "Set rate or concurrency.", code="invalid_limit")
        if not 0 < self.period_seconds <= _MAX_PERIOD.total_seconds():
            raise self._build_option_error("per", "a positive timedelta or number of seconds, of at most 366 days")
        if self.partition is not None and not callable(self.partition):
            raise self._build_option_error("partition", "a function of the activity's arguments")

    @property
    def period_seconds(self) -> float:
        seconds = self.per.total_seconds() if isinstance(self.per, timedelta) else self.per
        return seconds if isinstance(seconds, int | float) else math.nan

    def compute_key(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
        """Return the key of the budget that a call uses. It is a digest, so no collation can merge two budgets."""
        partition = self._normalize_partition(self.partition(*args, **kwargs)) if self.partition else None
        return sha256(json.dumps([self.name, partition]).encode()).hexdigest()[:32]

    def _normalize_partition(self, key: object) -> object:
        if isinstance(key, tuple):
            return [self._normalize_partition(each) for each in key]
        if isinstance(key, Model):
            return get_object_id(key)
        if isinstance(key, str | int | UUID | None):
            return None if key is None else str(key)
        raise UsageError(
            f"partition of the limit {self.name!r} returned {type(key).__name__}.",
            "Return a string, an integer, a UUID, a row, None or a tuple of those.",
            code="invalid_partition",
        )

    def _build_option_error(self, option: str, expected: str) -> UsageError:
        problem = f"{option} of the limit {self.name!r} must be {expected}; got {getattr(self, option)!r}."
        return UsageError(problem, code="invalid_limit")
