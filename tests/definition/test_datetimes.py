"""Timers, sleeps and timeouts at the limits of `datetime`, and across changes of daylight saving time."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
import time_machine

from sagas import cancel
from sagas.definition.datetimes import add_duration, to_engine_time
from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source, build_workflow_source, load_module  # noqa: F401
from tests.apps.commands_app.models import Document

pytestmark = pytest.mark.django_db

BERLIN = ZoneInfo("Europe/Berlin")
# The local clock goes from 02:00 to 03:00, and from 03:00 back to 02:00.
SPRING, AUTUMN = datetime(2027, 3, 28, 1, tzinfo=UTC), datetime(2027, 10, 31, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)


@pytest.fixture
def start_run(load_module):  # noqa: F811
    effects.calls.clear()

    def start_workflow(source, **names):
        run = load_module(source, **names).Flow.start(Document.objects.create())
        settle()
        return run

    return start_workflow


def build_timer_source(arguments):
    return build_workflow_source(
        f"open = State(initial=True)\n@open.after({arguments})\ndef fire(self): effects.calls.append(1)"
    )


def travel_to(instant):
    return time_machine.travel(instant.timestamp(), tick=False)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Los_Angeles"])
@pytest.mark.parametrize("use_tz", [True, False])
class TestExtremeValues:
    @pytest.fixture(autouse=True)
    def set_time_zone(self, settings, zone, use_tz):
        settings.TIME_ZONE, settings.USE_TZ = zone, use_tz

    @pytest.mark.parametrize(("when", "call_count"), [(date.min, 1), (datetime.min, 1), (datetime.max, 0)])
    @pytest.mark.parametrize("every", ["None", "timedelta(days=1)", "timedelta.max"])
    def test_timer_fires_only_if_it_is_in_the_past(self, start_run, when, call_count, every):
        run = start_run(build_timer_source(f"lambda row: start_at, every={every}"), start_at=when)

        assert len(effects.calls) == call_count
        cancel(run)
        settle()
        run.refresh_from_db()
        assert run.status == "cancelled"

    @pytest.mark.parametrize(
        ("body", "status"),
        [
            ("await sleep(datetime.max)", "waiting"),
            ("await sleep(timedelta.max)", "waiting"),
            ("await when_all(wait_for(self.ping), timeout=timedelta.max)", "waiting"),
            ("await sleep(datetime.min)", "succeeded"),
            ("await sleep(timedelta.min)", "succeeded"),
        ],
    )
    def test_wait_is_stored_and_can_be_cancelled(self, start_run, body, status):
        run = start_run(build_body_source(body))

        run.refresh_from_db()
        assert run.status == status
        assert list(run.legs.all())
        if run.is_live:
            cancel(run)
            settle()
            run.refresh_from_db()
            assert run.status == "cancelled"


@pytest.mark.parametrize("use_tz", [True, False])
class TestDaylightSavingTime:
    @pytest.fixture(autouse=True)
    def set_time_zone(self, settings, use_tz):
        settings.TIME_ZONE, settings.USE_TZ = "Europe/Berlin", use_tz

    @pytest.mark.parametrize(
        ("change", "hour", "expected"),
        [
            (SPRING, 9, ["09:30"] * 3),
            (AUTUMN, 9, ["09:30"] * 3),
            (SPRING, 2, ["02:30", "03:30", "02:30"]),
            (AUTUMN, 2, ["02:30"] * 3),
        ],
    )
    def test_daily_timer_keeps_its_local_time(self, start_run, change, hour, expected):
        first = datetime.combine(change.date() - timedelta(days=1), datetime.min.time()).replace(hour=hour, minute=30)
        start = first.replace(tzinfo=BERLIN).astimezone(UTC)
        with travel_to(start - MINUTE):
            start_run(build_timer_source("lambda row: first, every=timedelta(days=1)"), first=first)
        fired_at = []

        for instant in (start + timedelta(days=day, hours=offset) for day in range(3) for offset in (-1, 0, 1)):
            with travel_to(max(instant, start - MINUTE)):
                settle()
            fired_at += [f"{instant.astimezone(BERLIN):%H:%M}"] * (len(effects.calls) - len(fired_at))

        assert fired_at == expected

    @pytest.mark.parametrize("start", [SPRING - 30 * MINUTE, *(AUTUMN + n * MINUTE for n in (-80, -30, 10, 30))])
    @pytest.mark.parametrize(
        "source",
        [
            build_timer_source("timedelta(minutes=45)"),
            build_body_source("await sleep(timedelta(minutes=45))\neffects.calls.append(1)"),
        ],
        ids=["timer", "sleep"],
    )
    def test_duration_is_elapsed_time(self, start_run, source, start):
        with travel_to(start):
            start_run(source)

        for minutes in (0, 20, 29, 31, 44, 45):
            with travel_to(start + minutes * MINUTE):
                settle()
            assert len(effects.calls) == (minutes == 45)

    def test_engine_time_increases_and_adds_exactly(self):
        for change in (SPRING, AUTUMN):
            times = [to_engine_time(change + minutes * MINUTE) for minutes in range(-90, 90)]

            assert all(earlier < later == add_duration(earlier, MINUTE) for earlier, later in pairwise(times))
