"""Datetime arithmetic for timers, sleeps and timeouts.

With ``USE_TZ = False``, the engine stores and compares naive local times. To keep them in order when daylight saving
time ends, it maps the two passes of the repeated hour to the first and the second half of that hour.
"""

from datetime import UTC, date, datetime, time, timedelta

from django.conf import settings
from django.utils import timezone

from sagas.definition.business_time import BusinessTime
from sagas.errors import UsageError

# Every supported database stores and returns this range, in every time zone.
MIN_DATETIME, MAX_DATETIME = datetime(1000, 1, 3, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
_DAY = timedelta(days=1)


def resolve_datetime(when: object, start: datetime, parameter: str) -> datetime:
    """Convert a duration from ``start``, a datetime or a date to an engine time."""
    if isinstance(when, timedelta):
        return add_duration(start, when)
    if isinstance(when, BusinessTime):
        return to_engine_time(when.add_to(to_utc(start)))
    if not isinstance(when, date):
        problem = f"{parameter} needs a timedelta or a datetime; got {when!r}."
        raise UsageError(problem, "Pass one, such as timedelta(hours=2).", code="invalid_datetime")
    return to_engine_time(when if isinstance(when, datetime) else datetime.combine(when, time()))


def add_duration(start: datetime, duration: timedelta) -> datetime:
    """Add elapsed time to an engine time, whatever the local clock does in between."""
    instant = to_utc(start)
    return to_engine_time(instant + min(max(duration, MIN_DATETIME - instant), MAX_DATETIME - instant))


def get_next_occurrence(first: datetime, every: timedelta | BusinessTime, now: datetime) -> datetime:
    """Return the first repetition of ``first`` after ``now``. Whole days keep the local time of day."""
    start, now = to_utc(first), to_utc(now)
    if isinstance(every, BusinessTime):
        while (start := every.add_to(start)) <= now:
            pass
        return to_engine_time(start)
    if every >= MAX_DATETIME - now:
        return to_engine_time(MAX_DATETIME)
    if every % _DAY:
        return to_engine_time(start + every * ((now - start) // every + 1))
    # Arithmetic on a local time keeps the time of day. A change of UTC offset may move it by one period.
    local_start = start.astimezone(timezone.get_default_timezone())
    count = max((now - start) // every, 1)
    while (occurrence := local_start + every * count) <= now:
        count += 1
    return to_engine_time(occurrence)


def to_engine_time(value: datetime) -> datetime:
    """Convert an aware or a local datetime, and limit it to the range that can be stored."""
    zone = timezone.get_default_timezone()
    aware = value if timezone.is_aware(value) else value.replace(tzinfo=zone)
    instant = min(max(aware, MIN_DATETIME), MAX_DATETIME).astimezone(UTC)
    if settings.USE_TZ:
        return instant
    local = instant.astimezone(zone)
    naive = local.replace(tzinfo=None, fold=0)
    if (repeated := _find_repeated_interval(naive)) is None:
        return naive
    start, length = repeated
    return start + (naive - start + length * local.fold) / 2


def to_utc(engine_time: datetime) -> datetime:
    if timezone.is_aware(engine_time):
        return engine_time.astimezone(UTC)
    zone = timezone.get_default_timezone()
    start, _ = _find_repeated_interval(engine_time) or (engine_time, None)
    return start.replace(tzinfo=zone, fold=0).astimezone(UTC) + (engine_time - start) * 2


def _find_repeated_interval(naive: datetime) -> tuple[datetime, timedelta] | None:
    """Return the start and the length of the interval of local time that occurs twice, if ``naive`` is in one."""
    zone = timezone.get_default_timezone()

    def get_overlap(value: datetime) -> timedelta:
        return zone.utcoffset(value.replace(fold=0)) - zone.utcoffset(value.replace(fold=1))  # type: ignore[operator]

    if (length := get_overlap(naive)) <= timedelta(0):
        return None
    start, minute = naive.replace(second=0, microsecond=0), timedelta(minutes=1)
    while get_overlap(start - minute) == length:
        start -= minute
    return start, length
