"""Events, finished legs and timers take effect in the order of their times, however late a worker is."""

from datetime import timedelta
from uuid import uuid4

import pytest
from django.utils import timezone

from sagas import (
    Event,
    EventNotAllowed,
    Failure,
    JoinTimeout,
    State,
    Success,
    Workflow,
    begin_saga,
    once,
    restart,
    retry,
    run,
    sleep,
    wait_for,
    when_all,
    when_any,
)
from sagas.context import AbortSignal
from sagas.engine.attempts import execute_attempt
from sagas.models import Job
from sagas.services import passes
from sagas.testing import RunStuck, settle
from tests.apps.replay_app.effects import call_service, revert_call
from tests.apps.services_app.models import Paper, Sheet
from tests.apps.services_app.workflows import PaperFlow, Review
from tests.management.tables import dump_tables
from tests.support.batching import create_batching_context
from tests.support.run_utils import get_history, reload_row, start_row

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)

# The deadline is on day 2.
for_each_order = pytest.mark.parametrize(("day", "expected_status"), [(1, "done"), (3, "expired")])


class Contract(Workflow):
    draft = State(initial=True)
    done = Success()
    expired = Failure()
    sign = Event(source=draft, target=done)
    poke = Event(source=draft)


def define_with_timer(start_handles=None):
    class Flow(Contract, Workflow[Sheet]):
        @Contract.draft.after(DAY / 2)
        def remind(self):
            self.item.count += 1

        @Contract.draft.after(2 * DAY)
        def expire(self):
            return self.expired

        if start_handles:

            @Contract.draft.enter
            async def work(self):
                await when_all(start_handles(self))
                return self.done

    return Flow


def define_with_join_timeout(start_handles):
    class Flow(Contract, Workflow[Sheet]):
        @Contract.draft.enter
        async def work(self):
            try:
                await when_all(start_handles(self), timeout=2 * DAY)
            except JoinTimeout:
                return self.expired
            return self.done

    return Flow


for_each_deadline = pytest.mark.parametrize("define_flow", [define_with_timer, define_with_join_timeout])


def start_papers(count, workflow=PaperFlow, status="review"):
    return [run("paper", once("create", Paper.objects.create, status=status), workflow=workflow) for _ in range(count)]


@for_each_deadline
@for_each_order
def test_children_against_deadline(define_flow, day, expected_status, drain, advance_clock):
    sheet = start_row(define_flow(lambda self: start_papers(2)))
    drain()
    advance_clock(days=day)
    for paper in Paper.objects.all():
        PaperFlow.approve.send(paper)

    advance_clock(days=5)
    drain(sheet)

    assert (sheet.status, Job.objects.count()) == (expected_status, 0)


@for_each_deadline
@for_each_order
def test_grandchild_with_overdue_sleep_against_deadline(define_flow, day, expected_status, drain, advance_clock):
    class Nested(Review[Paper]):
        @Review.draft.enter
        async def work(self):
            await (sleep(day * DAY) if self.run.depth == 2 else start_papers(1, Nested, "draft")[0])
            return self.approved

    sheet = start_row(define_flow(lambda self: start_papers(1, Nested, "draft")))
    drain()

    advance_clock(days=5)
    drain(sheet)

    assert (sheet.status, Job.objects.count()) == (expected_status, 0)


@for_each_deadline
@for_each_order
def test_sleep_against_deadline(define_flow, day, expected_status, drain, advance_clock):
    sheet = start_row(define_flow(lambda self: [sleep(day * DAY)]))
    drain()

    advance_clock(days=5)
    drain(sheet)

    assert sheet.status == expected_status


@for_each_deadline
@for_each_order
@pytest.mark.parametrize("create_context", [lambda: None, create_batching_context], ids=["single_run", "batched"])
def test_activity_against_deadline(define_flow, day, expected_status, create_context, advance_clock):
    flow, context = define_flow(lambda self: [call_service("sign")]), create_context()
    run_id = flow.run_for(sheet := start_row(flow)).id
    passes.advance_runs({run_id: []})
    Job.objects.filter(kind="activity").update(lease_token=uuid4().hex, due_at=timezone.now() + 99 * DAY)
    advance_clock(days=day)
    results = {run_id: [execute_attempt(Job.objects.get(kind="activity"), AbortSignal())]}

    advance_clock(days=5)
    while passes.advance_runs(results, context).busy_run_ids:
        pass
    settle(sheet)

    assert (sheet.status, flow.run_for(sheet).legs.get().status) == (expected_status, "succeeded")


@for_each_deadline
@for_each_order
def test_awaited_event_against_deadline(define_flow, day, expected_status, drain, advance_clock):
    flow = define_flow(lambda self: [wait_for(self.poke)])
    sheet = start_row(flow)
    drain()
    advance_clock(days=day)
    if expected_status == "done":
        flow.poke.send(sheet)
    else:
        with pytest.raises(EventNotAllowed):
            flow.poke.send(sheet)

    advance_clock(days=5)
    drain(sheet)

    assert sheet.status == expected_status


@for_each_order
def test_child_against_sleep_in_race(day, expected_status, drain, advance_clock):
    class Flow(Contract, Workflow[Sheet]):
        @Contract.draft.enter
        async def work(self):
            winner = await when_any(*start_papers(1), sleep(2 * DAY))
            return self.done if winner.label == "paper" else self.expired

    sheet = start_row(Flow)
    drain()
    advance_clock(days=day)
    PaperFlow.approve.send(Paper.objects.get())

    advance_clock(days=5)
    drain(sheet)

    assert sheet.status == expected_status


def test_deadline_of_stuck_run_precedes_later_child_after_retry(advance_clock):
    divisors = [0]

    class Flow(define_with_timer(lambda self: start_papers(1))):
        @Contract.draft.after(DAY)
        def divide(self):
            self.item.count //= divisors[0]

    sheet = start_row(Flow)
    settle()
    advance_clock(days=1, hours=1)
    with pytest.raises(RunStuck):
        settle()
    advance_clock(days=2)
    PaperFlow.approve.send(Paper.objects.get())
    settle()

    divisors[0] = 1
    retry(Flow.run_for(sheet))
    settle(sheet)

    assert sheet.status == "expired"


def test_event_after_deadline_is_rejected_and_changes_nothing(drain, advance_clock):
    flow = define_with_timer()
    sheet = start_row(flow)
    advance_clock(days=3)
    tables = dump_tables()

    with pytest.raises(EventNotAllowed, match="a timer that is due leaves the state draft"):
        flow.sign.send(sheet)

    assert (dump_tables(), reload_row(sheet).count) == (tables, 0)
    drain(sheet)
    assert (sheet.status, sheet.count) == ("expired", 1)


def test_event_after_deadline_is_rejected_while_previous_visit_unwinds(drain, advance_clock):
    class Flow(define_with_timer()):
        @Contract.draft.enter
        async def work(self):
            async with begin_saga() as saga:
                await saga.run("call", call_service("call"), undo=revert_call)
                await wait_for(self.poke)
                saga.complete()
            return self.done

    sheet = start_row(Flow)
    drain()
    restart(Flow.run_for(sheet), force=True)
    advance_clock(days=3)

    with pytest.raises(EventNotAllowed):
        Flow.poke.send(sheet)

    drain(sheet)
    assert sheet.status == "expired"


def test_event_follows_due_timer_that_stays_in_state(drain, advance_clock):
    flow = define_with_timer()
    sheet = start_row(flow)
    advance_clock(days=1)

    flow.sign.send(sheet)

    assert (sheet.status, sheet.count) == ("done", 1)
    drain()
    assert get_history(flow.run_for(sheet))[1:] == [("timer", "remind"), ("event", "sign")]


@pytest.mark.parametrize(("old_days", "new_days", "is_accepted"), [(9, 1, False), (1, 9, True)])
def test_event_follows_due_date_that_no_worker_has_read(old_days, new_days, is_accepted, advance_clock):
    class Flow(Contract, Workflow[Sheet]):
        @Contract.draft.after(lambda row: row.due)
        def expire(self):
            return self.expired

    sheet = start_row(Flow, due=timezone.now() + old_days * DAY)
    sheet.due = timezone.now() + new_days * DAY
    sheet.save()
    advance_clock(days=2)

    if is_accepted:
        Flow.sign.send(sheet)
    else:
        with pytest.raises(EventNotAllowed):
            Flow.sign.send(sheet)
    settle(sheet)

    assert sheet.status == ("done" if is_accepted else "expired")


@pytest.mark.parametrize("wait", ["child", "event", "sleep"])
def test_event_does_not_overtake_body_whose_wait_is_decided(wait, drain, advance_clock):
    class Flow(Contract, Workflow[Sheet]):
        @Contract.draft.enter
        async def work(self):
            await when_any(*start_papers(1), wait_for(self.poke), sleep(DAY))
            return self.expired

    sheet = start_row(Flow)
    drain()
    paper = Paper.objects.get()
    {
        "child": lambda: PaperFlow.approve.send(paper),
        "event": lambda: Flow.poke.send(sheet),
        "sleep": lambda: advance_clock(days=2),
    }[wait]()

    with pytest.raises(EventNotAllowed):
        Flow.sign.send(sheet)

    drain(sheet)
    assert sheet.status == "expired"


def test_timer_does_not_overtake_body_that_must_cancel_loser(drain, advance_clock):
    async def race():
        await when_any(*start_papers(1), sleep(DAY))

    sheet = start_row(define_with_timer(lambda self: [race()]))
    drain()

    advance_clock(days=5)
    drain(sheet)

    assert (sheet.status, Paper.objects.get().status) == ("done", "withdrawn")
