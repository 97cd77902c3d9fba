from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from sagas import BusinessTime, JoinTimeout, State, Success, UsageError, Workflow, sleep, when_all
from sagas.definition.datetimes import resolve_datetime, to_engine_time
from sagas.testing import settle
from tests.apps.approvals.models import Claim

BERLIN = ZoneInfo("Europe/Berlin")
ALWAYS_OPEN = {"WEEKDAYS": list(range(7)), "HOURS": (0, 24)}


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(
    ("calendar", "start", "duration", "expected"),
    [
        ({}, "2027-01-08 15:30", BusinessTime(days=2), "2027-01-12 15:30"),  # from a Friday
        ({}, "2027-01-09 12:00", BusinessTime(days=1), "2027-01-12 09:00"),
        ({}, "2027-01-08 17:00", BusinessTime(), "2027-01-11 09:00"),
        ({}, "2027-01-08 07:00", BusinessTime(hours=8), "2027-01-08 17:00"),
        ({}, "2027-01-07 16:00", BusinessTime(days=1, hours=2.5), "2027-01-11 10:30"),
        ({"WEEKDAYS": [6, 0], "HOURS": (8.5, 12)}, "2027-01-08 10:00", BusinessTime(hours=4), "2027-01-11 09:00"),
        ({}, "2027-03-26 10:00", BusinessTime(days=1), "2027-03-29 10:00"),  # daylight saving time begins
        ({"COUNTRY": "DE"}, "2027-03-25 10:00", BusinessTime(days=1), "2027-03-30 10:00"),  # Easter
        ({"COUNTRY": "DE"}, "2027-01-05 16:00", BusinessTime(hours=2), "2027-01-06 10:00"),
        ({"COUNTRY": "DE", "SUBDIVISION": "BY"}, "2027-01-05 16:00", BusinessTime(hours=2), "2027-01-07 10:00"),
        (ALWAYS_OPEN, "2027-03-27 12:00", BusinessTime(hours=24), "2027-03-28 13:00"),
        (ALWAYS_OPEN, "2027-10-30 12:00", BusinessTime(hours=24), "2027-10-31 11:00"),
        (ALWAYS_OPEN, "2027-03-27 02:30", BusinessTime(days=1), "2027-03-28 03:30"),  # 02:30 does not exist
    ],
)
def test_business_time(settings, use_tz, calendar, start, duration, expected):
    settings.USE_TZ, settings.TIME_ZONE, settings.SAGAS = use_tz, "Europe/Berlin", {"CALENDAR": calendar}
    start, expected = (
        to_engine_time(datetime.fromisoformat(each).replace(tzinfo=BERLIN)) for each in (start, expected)
    )
    assert resolve_datetime(duration, start, "due") == expected


@pytest.mark.parametrize("arguments", [{"days": -1}, {"days": 1.5}, {"hours": "2"}, {"hours": float("nan")}])
def test_invalid_arguments(arguments):
    with pytest.raises(UsageError, match=next(iter(arguments))):
        BusinessTime(**arguments)


def test_timers_sleeps_and_timeouts_skip_the_weekend(db, time_machine):
    class WeekendFlow(Workflow[Claim]):
        review = State(initial=True)
        paid = Success()

        @review.after(BusinessTime(days=1), every=BusinessTime(days=1))
        def count_reminder(self):
            self.item.amount += 1

        @review.enter
        async def wait_for_days(self):
            await sleep(BusinessTime(days=2))
            try:
                await when_all(sleep(BusinessTime(days=9)), timeout=BusinessTime(days=1, hours=1))
            except JoinTimeout:
                return self.paid

    time_machine.move_to(datetime(2027, 1, 7, 10, tzinfo=UTC), tick=False)  # a Thursday
    row, results = Claim.objects.create(amount=0), []
    WeekendFlow.start(row)
    for day in range(7, 14):
        time_machine.move_to(datetime(2027, 1, day, 10, tzinfo=UTC), tick=False)
        settle(row)
        results.append((row.amount, row.status))
    assert results == [(count, "review") for count in (0, 1, 1, 1, 2, 3)] + [(3, "paid")]
