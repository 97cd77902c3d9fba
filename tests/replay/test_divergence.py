"""Values that differ between replays because their source is not recorded."""

from itertools import count

import pytest

from sagas import once, start_task, wait_for, when_all
from sagas.testing import settle
from tests.apps.replay_app.effects import call_service, external_calls, write_note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import get_body_error, get_body_result, get_notes, run_body, settle_until_stuck

pytestmark = pytest.mark.usefixtures("transaction_mode")


def test_drifted_argument_marks_run_stuck_without_revealing_values():
    numbers = count(1000)

    async def body(self):
        code = str(next(numbers))
        once("store", write_note, text=code)
        await wait_for(self.poke)
        await call_service(code)

    CaseFlow.poke.send(run_body(body))
    error = settle_until_stuck()

    assert "tests/replay/test_divergence.py:" in error
    assert "the argument text" in error
    assert "1000" not in error
    assert (get_notes(), external_calls) == (["1000"], [])


def test_value_assigned_to_item_is_recorded():
    numbers = count(1000)

    async def body(self):
        self.item.text = str(next(numbers))
        code = self.item.text
        await wait_for(self.poke)
        await call_service(code)

    case = run_body(body)
    CaseFlow.poke.send(case)
    settle(case)

    assert (case.text, external_calls) == ("1000", ["1000"])


@pytest.mark.parametrize(
    ("shared", "mutate"),
    [(list, lambda each: each.append(1)), (dict, lambda each: each.update(a=1)), (set, lambda each: each.add(1))],
    ids=["list", "dict", "set"],
)
def test_task_that_mutates_shared_object_marks_run_stuck(shared, mutate):
    async def body(self):
        container = shared()

        async def task():
            await call_service("a")
            mutate(container)

        await start_task(task())
        await wait_for(self.poke)

    assert "return the value" in get_body_error(body).lower()


def test_task_may_mutate_its_own_objects_and_read_shared_ones():
    async def body(self):
        names = ["a", "b"]

        async def task(index):
            results = []
            results.append(await call_service(names[index]))
            return results

        return await when_all(task(0), task(1))

    assert get_body_result(body) == (["a"], ["b"])
