"""A body is replayed once per join decision, and the query count is linear in the number of legs."""

from functools import partial

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from sagas import begin_saga, once, when_all
from sagas.testing import settle
from tests.apps.replay_app.effects import Declined, call_service, injected_errors, record_undo
from tests.apps.replay_app.models import Note, Part
from tests.support.body_utils import create_part, run_body, send_results, start_body, start_leg

pytestmark = pytest.mark.usefixtures("transaction_mode")


@pytest.mark.parametrize(
    "join",
    [
        lambda saga, names: when_all([start_leg(name, saga) for name in names]),
        lambda saga, names: saga.map("each", create_part, names, concurrency=3),
    ],
    ids=["when_all", "map"],
)
@pytest.mark.parametrize("leg_count", [4, 42])
def test_parent_replay_count_is_independent_of_leg_count(join, leg_count):
    passes, names = [], [str(number) for number in range(leg_count)]

    async def body(self):
        passes.append(None)
        async with begin_saga() as saga:
            await join(saga, names)
            saga.complete()
        return self.done

    case = run_body(body)
    for start in range(0, leg_count, 3):
        send_results(*names[start : start + 3])
        settle(case)
    assert case.status == "done"
    assert len(passes) <= 2  # one, if a worker has kept the coroutine


async def join_activity_legs(saga, names):
    await when_all([saga.run("each", call_service(name), undo=record_undo) for name in names])


async def map_activities(saga, names):
    await saga.map("each", call_service, names, undo=record_undo, concurrency=10)


async def join_tasks_with_rows(saga, names):
    async def task(name):
        await saga.run("each", call_service(once("make", Part.objects.create, name=name).name), undo=record_undo)

    await when_all([task(name) for name in names])


@pytest.mark.parametrize("fan_out", [join_activity_legs, map_activities, join_tasks_with_rows])
def test_query_count_grows_linearly_when_last_leg_fails(fan_out):
    async def body(names, self):
        async with begin_saga() as saga:
            await fan_out(saga, names)

    def count_queries(leg_count):
        injected_errors[str(leg_count)] = [Declined(1, reason="last")]
        Note.objects.all().delete()
        case = start_body(partial(body, [str(number + 1) for number in range(leg_count)]))
        with CaptureQueriesContext(connection) as captured:
            settle(case)
        assert (case.status, Note.objects.count()) == ("failed", leg_count - 1)
        return len(captured)

    assert count_queries(120) <= 4.2 * count_queries(30)
