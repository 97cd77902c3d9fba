"""``sleep()`` and ``wait_for()``."""

import pytest

from sagas import (
    once,
    restart,
    sleep,
    wait_for,
    when_all,
    when_any,
)
from sagas.models import Job
from sagas.testing import settle
from tests.apps.replay_app.effects import write_note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import (
    DAY,
    force_replay,
    get_notes,
    get_run,
    run_body,
    send_and_settle,
    settle_until_stuck,
    start_body,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def test_sleep_is_measured_from_first_pass(clock):
    async def body(self):
        await sleep(2 * DAY)
        return self.done

    case = run_body(body)
    clock.shift(DAY)
    force_replay(case)
    assert case.status == "working"
    clock.shift(DAY)
    settle(case)
    assert case.status == "done"


def test_shorter_sleep_wins_after_downtime(clock):
    async def body(self):
        long, short = sleep(2 * DAY), sleep(DAY)
        write_note(str(await when_any(long, short) is short))

    run_body(body)
    clock.shift(3 * DAY)
    settle()
    assert get_notes() == ["True"]


def test_wait_for_consumes_buffered_events_once_in_order():
    async def body(self):
        await start_leg("gate")
        words = [(await wait_for(self.poke))["word"] for _ in range(3)]
        write_note(" ".join(words))

    case = run_body(body)
    for word in ("one", "two"):
        CaseFlow.poke.send(case, data={"word": word})
    send_and_settle(case, "gate")
    assert get_notes() == []
    CaseFlow.poke.send(case, data={"word": "three"})
    settle()
    assert get_notes() == ["one two three"]


def test_cancelled_wait_for_consumes_no_event(clock):
    async def body(self):
        while (await when_any(wait_for(self.poke), sleep(DAY))).label == "sleep":
            once("remind", write_note, "reminder")
        return self.done

    case = run_body(body)
    for _ in range(2):
        clock.shift(DAY)
        settle()
    CaseFlow.poke.send(case)
    settle(case)
    assert (case.status, get_notes()) == ("done", ["reminder", "reminder"])
    assert not Job.objects.exists()


def test_wait_for_ignores_event_of_earlier_visit():
    async def first(self):
        await start_leg("gate")
        return self.later

    async def later_body(self):
        await wait_for(self.poke)
        return self.done

    case = run_body(first, later_body)
    CaseFlow.poke.send(case)
    send_and_settle(case, "gate")
    assert case.status == "later"


def test_wait_for_event_with_target_marks_run_stuck():
    async def body(self):
        await wait_for(self.move_on)

    assert "would never end" in settle_until_stuck(start_body(body))


def test_first_buffered_event_wins_join_and_second_stays_buffered():
    async def body(self):
        await start_leg("gate")
        first = await when_any(wait_for(self.poke), wait_for(self.prod))
        write_note(f"{first.label} {(await wait_for(self.poke))['word']}")

    case = run_body(body)
    CaseFlow.prod.send(case)
    CaseFlow.poke.send(case, data={"word": "kept"})
    send_and_settle(case, "gate")
    assert get_notes() == ["prod kept"]


def test_event_that_body_has_received_is_not_carried_over_from_later_join():
    async def body(self):
        handle = wait_for(self.poke)
        once("record", write_note, (await handle)["word"])
        await when_all(handle, sleep(DAY))

    case = run_body(body)
    CaseFlow.poke.send(case, data={"word": "received"})
    settle()
    restart(get_run(case), force=True)
    settle()
    assert get_notes() == ["received"]
