"""Which clock the engine follows."""

from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connections
from django.utils import timezone

from sagas.runners.worker import Worker
from sagas.store import clock
from sagas.testing import settle
from tests.apps.worker_app.workflows import PartFlow
from tests.support.worker_utils import start_part

pytestmark = pytest.mark.usefixtures("external_state_directory", "transactional_db")


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("offset_minutes", [-10, 10])
def test_database_clock_corrects_skew_only_in_its_scope(settings, time_machine, offset_minutes, use_tz):
    settings.USE_TZ, settings.TIME_ZONE = use_tz, "Asia/Kolkata"
    started_at, offset = timezone.now(), timedelta(minutes=offset_minutes)
    time_machine.move_to((started_at + offset).timestamp())

    with clock.use_database_clock():
        clock.synchronize_clock(connections["default"])
        assert abs(clock.get_now() - started_at) < timedelta(minutes=1)
    assert abs(clock.get_now() - started_at - offset) < timedelta(minutes=1)


def test_clock_is_read_again_only_after_local_clock_steps(time_machine, django_assert_num_queries):
    time_machine.move_to(timezone.now())
    with clock.use_database_clock():
        clock.synchronize_clock(connections["default"])
        with django_assert_num_queries(0):
            clock.synchronize_clock(connections["default"])
        time_machine.shift(3600)
        with django_assert_num_queries(1):
            clock.synchronize_clock(connections["default"])


@pytest.mark.parametrize("advance_runs", [settle, lambda: Worker().run(until_idle=True)], ids=["settle", "Worker"])
def test_command_follows_database_clock_and_test_drivers_follow_local_clock(time_machine, advance_runs):
    part = start_part(deadline=timezone.now() + timedelta(minutes=5))
    time_machine.move_to(timezone.now() + timedelta(minutes=10))

    call_command("sagas", "worker", "--until-idle")
    assert PartFlow.run_for(part).state == "pending"

    advance_runs()
    assert PartFlow.run_for(part).state == "expired"
