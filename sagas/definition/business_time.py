"""Durations that count only the working days and hours of ``SAGAS["CALENDAR"]``."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from itertools import count, islice

from django.utils import timezone
lazy import holidays

from sagas.conf import get_config
from sagas.errors import UsageError

_MAX_DAYS, _MAX_HOURS = 10_000, 100_000


@dataclass(frozen=True)
class Calendar:
    WEEKDAYS: Sequence[int] = (0, 1, 2, 3, 4)
    HOURS: Sequence[float] = (9, 17)
    COUNTRY: str | None = None
    SUBDIVISION: str | None = None

    def get_holidays(self) -> Container[date]:
        return _load_holidays(self.COUNTRY, self.SUBDIVISION) if self.COUNTRY else ()

    def iter_working_days(self, first: date) -> Iterator[date]:
        days, closed_days = (first + timedelta(days=offset) for offset in count()), self.get_holidays()
        return (day for day in days if day.weekday() in self.WEEKDAYS and day not in closed_days)

    def iter_periods(self, start: datetime) -> Iterator[tuple[datetime, datetime]]:
        """Yield the start and the end, in UTC, of each working period from ``start`` on."""
        zone = timezone.get_default_timezone()
        for day in self.iter_working_days(start.astimezone(zone).date()):
            midnight = datetime.combine(day, time(), zone)
            opening, closing = ((midnight + timedelta(hours=hour)).astimezone(UTC) for hour in self.HOURS)
            if start < closing:
                yield max(start, opening), closing


@cache
def _load_holidays(country: str, subdivision: str | None) -> Container[date]:
    return holidays.country_holidays(country, subdiv=subdivision)


@dataclass(frozen=True)
class BusinessTime:
    """``days`` keeps the local time of day, and ``hours`` counts working hours only."""

    days: int = 0
    hours: float = 0

    def __post_init__(self) -> None:
        if type(self.days) is not int or not 0 <= self.days <= _MAX_DAYS:
            problem = f"days of BusinessTime must be an integer from 0 to {_MAX_DAYS:,}; got {self.days!r}."
            raise UsageError(problem, "Give a part of a day as hours.", code="invalid_business_time")
        if type(self.hours) not in (int, float) or not 0 <= self.hours <= _MAX_HOURS:
            problem = f"hours of BusinessTime must be a number from 0 to {_MAX_HOURS:,}; got {self.hours!r}."
            raise UsageError(problem, "Pass one, as in BusinessTime(hours=4).", code="invalid_business_time")

    def add_to(self, start: datetime) -> datetime:
        """``start`` and the result are aware. A start outside working hours counts from the next opening."""
        calendar = Calendar(**get_config().CALENDAR)
        start, _ = next(calendar.iter_periods(start.astimezone(UTC)))
        if self.days:
            local = start.astimezone(timezone.get_default_timezone())
            day = next(islice(calendar.iter_working_days(local.date()), self.days, None))
            start = datetime.combine(day, local.time(), local.tzinfo).astimezone(UTC)
        remaining, periods = timedelta(hours=self.hours), calendar.iter_periods(start)
        while remaining:
            opening, closing = next(periods)
            elapsed = min(remaining, closing - opening)
            start, remaining = opening + elapsed, remaining - elapsed
        return start
