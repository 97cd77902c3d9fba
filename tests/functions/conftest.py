from datetime import UTC, datetime, timedelta

import pytest

from sagas import Cron, durable, sleep
from sagas.definition import registry
from tests.apps.functions_app.workflows import calls, record_call
from tests.management.conftest import run_command  # noqa: F401

MIDNIGHT = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def clear_calls(db):
    calls.clear()


@pytest.fixture
def move_clock(time_machine):
    """Stops the clock at 00:30. The function moves it to a duration after midnight."""

    def move_to(**duration):
        time_machine.move_to((MIDNIGHT + timedelta(**duration)).timestamp(), tick=False)

    move_to(minutes=30)
    return move_to


@pytest.fixture
def define_schedule(move_clock):
    """Defines, or replaces, a scheduled function that records its argument and then sleeps for `duration`."""

    def define_function(expression="0 * * * *", duration=timedelta(0), **options):
        async def reconcile(scheduled_at):
            await record_call(scheduled_at)
            await sleep(duration)

        registry.definitions.pop("tests.reconcile", None)
        return durable(schedule=Cron(expression, **options))(reconcile).workflow_definition

    return define_function
