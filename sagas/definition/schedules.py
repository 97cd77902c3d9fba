"""The schedule of a durable function."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from enum import StrEnum, auto
from functools import cached_property
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from django.conf import settings
from django.utils import timezone

from sagas.definition.datetimes import to_engine_time, to_utc

MAX_EXPRESSION_LENGTH = 255
_FIELD_COUNT = 5
_EVERY_HOUR = frozenset(range(24))


class Overlap(StrEnum):
    """What happens to an occurrence while the run of an earlier one is live."""

    SKIP = auto()
    QUEUE = auto()
    ALLOW = auto()


@dataclass(frozen=True)
class Cron:
    """The constructor accepts invalid arguments, so that the system checks can report them."""

    expression: str
    time_zone: str | ZoneInfo | None = None
    overlap: Overlap = Overlap.SKIP
    catch_up: timedelta = timedelta(days=1)

    @property
    def zone_name(self) -> str:
        return str(settings.TIME_ZONE if self.time_zone is None else self.time_zone)

    @property
    def zone(self) -> tzinfo:
        return ZoneInfo(self.zone_name)

    @cached_property
    def problems(self) -> list[tuple[str, str]]:
        """A description and a hint for each invalid argument."""
        problems = []
        if reason := self._get_expression_error():
            hint = 'Give the minute, hour, day of the month, month and day of the week, as in "0 3 * * *".'
            problems.append((f"The cron expression {self.expression!r} is invalid: {reason}.", hint))
        try:
            ZoneInfo(self.zone_name)
        except ZoneInfoNotFoundError, ValueError, OSError:
            problems.append((f"time_zone cannot be {self.time_zone!r}.", 'Use an IANA name, such as "Europe/Berlin".'))
        if not isinstance(self.overlap, str) or self.overlap not in Overlap:
            problems.append(
                (f"overlap cannot be {self.overlap!r}.", "Use Overlap.SKIP, Overlap.QUEUE or Overlap.ALLOW.")
            )
        if not (isinstance(self.catch_up, timedelta) and self.catch_up >= timedelta(0)):
            problems.append((f"catch_up cannot be {self.catch_up!r}.", "Use a non-negative timedelta."))
        return problems

    def _get_expression_error(self) -> str:
        if not isinstance(self.expression, str) or len(self.expression) > MAX_EXPRESSION_LENGTH:
            return f"it must be a string of at most {MAX_EXPRESSION_LENGTH} characters"
        if (count := len(self.expression.split())) != _FIELD_COUNT:
            return f"it must have {_FIELD_COUNT} fields, not {count}"
        try:
            return "" if next(CronSim(self.expression, datetime.now(UTC)), None) else "it matches no date"
        except CronSimError as error:
            return str(error).lower()

    @cached_property
    def _normalized_expression(self) -> str:
        """At a change of UTC offset, cronsim treats an expression as an interval if its minute or hour starts with *.

        That is right only if it matches every hour. Any other expression names local times, each of which fires once.
        """
        parsed, date_fields = CronSim(self.expression, datetime.now(UTC)), self.expression.split()[2:]
        hours = "*" if parsed.hours == _EVERY_HOUR else ",".join(map(str, parsed.hours))
        return " ".join([",".join(map(str, parsed.minutes)), hours, *date_fields])

    def iter_occurrences(self, after: datetime) -> Iterator[datetime]:
        """Yield the occurrences that are later than ``after``. All are engine times."""
        previous = to_utc(after)
        for occurrence in CronSim(self._normalized_expression, previous.astimezone(self.zone)):
            # From the second pass of a repeated hour, cronsim returns the times of its first pass.
            if (instant := occurrence.astimezone(UTC)) > previous:
                yield to_engine_time(previous := instant)

    def get_next_occurrence(self, after: datetime) -> datetime | None:
        return next(self.iter_occurrences(after), None)

    def to_argument(self, occurrence: datetime) -> datetime:
        """Convert an engine time to the ``scheduled_at`` that the function receives."""
        instant = to_utc(occurrence)
        if settings.USE_TZ:
            return instant.astimezone(self.zone)
        return timezone.make_naive(instant, timezone.get_default_timezone())
