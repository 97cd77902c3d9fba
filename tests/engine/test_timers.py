"""Deadlines, reminders and dates read from the row."""

from datetime import timedelta

import pytest
from django.utils import timezone

from sagas import Event, EventNotAllowed, Failure, State, Success, Workflow, WorkflowError, cancel, retry, sleep
from sagas.models import Job
from sagas.services.passes import advance_runs
from sagas.testing import RunStuck, settle
from tests.apps.services_app.models import Paper, Sheet, Thesis
from tests.apps.services_app.workflows import PaperFlow, Review, call_provider, increment_count
from tests.support.run_utils import get_history, reload_row, start_row

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)


class Base(Workflow):
    draft = State(initial=True)
    done = Success()
    expired = Failure()
    finish = Event(source=draft, target=done)
    again = Event(source=draft, target=draft)
    poke = Event(source=draft)


def define_with_timer(when, method, every=None, body=None):
    class Flow(Base, Workflow[Sheet]):
        on_timer = Base.draft.after(when, every)(method)
        if body:
            work = Base.draft.enter(body)

    return Flow


def define_expiring_workflow():
    return define_with_timer(lambda row: row.due, lambda self: self.expired)


def define_counting_workflow(when=DAY, every=None):
    def remind(self):
        self.item.count += 1

    return define_with_timer(when, remind, every)


@pytest.fixture
def escalation_flow():
    class Escalation(Base, Workflow[Sheet]):
        @Base.draft.after(lambda row: row.due)
        def expire(self):
            return self.expired

        @Base.draft.after(5 * DAY)
        def escalate(self):
            self.item.title += "E"

        @Base.draft.after(2 * DAY)
        def remind(self):
            self.item.title += "R"

    return Escalation


def test_each_timer_fires_once_and_none_fires_after_state_exit(escalation_flow, drain, advance_clock):
    sheet, approved = (start_row(escalation_flow, due=timezone.now() + 8 * DAY) for _ in range(2))
    escalation_flow.finish.send(approved)
    observations = []
    for _ in range(4):
        advance_clock(days=2, hours=1)
        drain(sheet, approved)
        observations.append((sheet.title, sheet.status))

    assert observations == [("R", "draft"), ("R", "draft"), ("RE", "draft"), ("RE", "expired")]
    assert (approved.title, approved.status, Job.objects.count()) == ("", "done", 0)


def test_overdue_timers_fire_in_order_until_state_exit(escalation_flow, drain, advance_clock):
    sheet = start_row(escalation_flow, due=timezone.now() + 3 * DAY)

    advance_clock(days=30)
    drain(sheet)

    assert (sheet.title, sheet.status, Job.objects.count()) == ("R", "expired", 0)


@pytest.mark.parametrize(("days", "expected_status"), [(7, "expired"), (1, "done")])
def test_overdue_timer_and_sleep_take_effect_in_due_order(drain, advance_clock, days, expected_status):
    async def body(self):
        await sleep(days * DAY)
        return self.done

    sheet = start_row(define_with_timer(2 * DAY, lambda self: self.expired, body=body))
    drain()

    advance_clock(days=8)
    drain(sheet)

    assert sheet.status == expected_status


def test_repeating_timer_fires_once_after_downtime_and_keeps_schedule(drain, advance_clock):
    sheet, counts = start_row(define_counting_workflow(every=DAY)), []
    for hours in (23, 2, 24, 240, 22, 2):
        advance_clock(hours=hours)
        drain(sheet)
        counts.append(sheet.count)

    assert counts == [0, 1, 2, 3, 3, 4]


def test_timer_is_reset_by_new_visit_but_not_by_event_without_target(drain, advance_clock):
    flow = define_counting_workflow(2 * DAY)
    renewed, poked = start_row(flow), start_row(flow)
    advance_clock(days=1)
    flow.again.send(renewed)
    flow.poke.send(poked)

    advance_clock(days=1, hours=1)
    drain(renewed, poked)
    assert (renewed.count, poked.count) == (0, 1)
    advance_clock(days=1)
    drain(renewed, poked)
    assert (renewed.count, poked.count) == (1, 1)


def test_timer_executes_pending_body_first(drain, advance_clock):
    paper = start_row(PaperFlow, status="review")

    advance_clock(days=31)
    drain(paper)

    run = PaperFlow.run_for(paper)
    assert (paper.count, run.status, run.error) == (1, "failed", "not good enough")
    assert get_history(run)[-1] == ("timer", "lapse")


def test_timer_does_not_replay_parked_body_and_its_write_is_visible_after_wait(drain, advance_clock):
    passes = []

    async def body(self):
        passes.append(self.item.count)
        await sleep(30 * DAY)
        self.item.title = str(self.item.count)

    sheet = start_row(define_with_timer(DAY, lambda self: increment_count(self.item), body=body))
    for days in (0, 2, 20):
        advance_clock(days=days)
        drain()
    assert passes == [0]

    advance_clock(days=10)
    drain(sheet)
    assert (passes, sheet.title) == ([0, 0], "1")


def test_saving_row_reschedules_timer_earlier_or_later(drain, advance_clock):
    flow, now = define_expiring_workflow(), timezone.now()
    sooner, extended, unset, dated = (start_row(flow, due=due) for due in (now + 9 * DAY, now + DAY, now + DAY, None))
    for row, due in ((sooner, now + DAY), (extended, now + 4 * DAY), (unset, None), (dated, now + DAY)):
        row.due = due
        row.save()
    rows = sooner, extended, unset, dated

    advance_clock(days=2)
    drain(*rows)
    assert [row.status for row in rows] == ["expired", "draft", "draft", "expired"]
    advance_clock(days=3)
    drain(*rows)
    assert [row.status for row in rows] == ["expired", "expired", "draft", "expired"]


def test_due_date_postponed_without_save_is_rechecked_before_firing(drain, advance_clock):
    sheet = start_row(define_expiring_workflow(), due=timezone.now() + DAY)
    Sheet.objects.update(due=timezone.now() + 3 * DAY)

    advance_clock(days=2)
    drain(sheet)
    assert sheet.status == "draft"
    advance_clock(days=2)
    drain(sheet)
    assert sheet.status == "expired"


@pytest.mark.parametrize("handler_owner", ["same_workflow", "other_workflow"])
def test_handler_that_changes_due_date_reschedules_timer(drain, handler_owner):
    def set_due_now(self, data):
        self.item.due = timezone.now()

    class Own(define_expiring_workflow()):
        handle = Base.poke.handler(set_due_now)

    class Billing(Workflow[Sheet]):
        tracks = "payment"
        unpaid = State(initial=True)
        poke = Event(source=unpaid)
        handle = poke.handler(set_due_now)

    sheet = start_row(Own, due=timezone.now() + DAY)
    Billing.start(sheet)

    (Own if handler_owner == "same_workflow" else Billing).poke.send(sheet)
    drain(sheet)

    assert sheet.status == "expired"


def test_save_through_parent_model_reschedules_timer_of_child_model(drain):
    class Flow(Review[Thesis]):
        @Review.draft.after(lambda row: row.due)
        def expire(self):
            return self.rejected

    thesis = start_row(Flow)
    paper = Paper.objects.get()
    paper.due = timezone.now()
    paper.save()
    drain(thesis)

    assert thesis.status == "rejected"


def test_due_date_assigned_by_body_schedules_timers_of_both_workflows(drain):
    class Billing(Workflow[Sheet]):
        tracks = "payment"
        unpaid = State(initial=True)
        invoiced = State()
        overdue = Failure()

        @unpaid.enter
        def bill(self):
            self.item.due = timezone.now()
            return self.invoiced

        @invoiced.after(lambda row: row.due)
        def mark_overdue(self):
            return self.overdue

    sheet = start_row(define_expiring_workflow())
    Billing.start(sheet)
    drain(sheet)

    assert (sheet.status, sheet.payment) == ("expired", "overdue")


def test_save_does_not_reset_repeating_timer(drain, advance_clock):
    sheet = start_row(define_counting_workflow(lambda row: row.due, every=DAY), due=timezone.now())
    drain(sheet)

    sheet.save()
    drain(sheet)

    assert sheet.count == 1


def test_workflow_error_in_timer_fails_run_and_rolls_back_writes(drain, advance_clock):
    def increment_and_fail(self):
        increment_count(self.item)
        raise WorkflowError("too late")

    flow = define_with_timer(DAY, increment_and_fail)
    sheet = start_row(flow)
    advance_clock(days=2)
    drain(sheet)

    assert (sheet.status, sheet.count) == ("expired", 0)
    assert "too late" in flow.run_for(sheet).error


def test_exception_in_timer_marks_run_stuck_until_retry(advance_clock):
    flow = define_with_timer(DAY, lambda self: 1 / self.item.count and self.expired)
    sheet, abandoned = start_row(flow), start_row(flow)
    advance_clock(days=2)
    with pytest.raises(RunStuck, match="ZeroDivisionError"):
        settle()

    increment_count(sheet)
    retry(flow.run_for(sheet))
    cancel(flow.run_for(abandoned))
    settle()

    assert (reload_row(sheet).status, Job.objects.count()) == ("expired", 0)


def test_timer_loop_exceeding_max_state_changes_marks_run_stuck(settings):
    settings.SAGAS = {"MAX_STATE_CHANGES": 5}
    start_row(define_with_timer(lambda row: row.due, lambda self: self.draft), due=timezone.now())

    with pytest.raises(RunStuck, match="MAX_STATE_CHANGES"):
        settle()


def test_overdue_timer_precedes_event_that_starts_body_after_cleanup(advance_clock):
    async def body(self):
        try:
            await sleep(9 * DAY)
        finally:
            self.item.count += 1

    flow = define_with_timer(DAY, lambda self: self.expired, body=body)
    sheet = start_row(flow)
    settle()
    flow.again.send(sheet)
    advance_clock(days=2)

    with pytest.raises(EventNotAllowed, match="timer"):
        flow.finish.send(sheet)


def test_overdue_timer_precedes_event_that_would_be_held_for_activity(advance_clock):
    async def body(self):
        await call_provider(self.item)

    class Flow(define_with_timer(DAY, lambda self: self.expired, body=body)):
        confirm = Event(source=Base.draft, target=Base.done, hold=True)

    sheet = start_row(Flow)
    advance_runs({Flow.run_for(sheet).id: []})
    advance_clock(days=2)

    with pytest.raises(EventNotAllowed, match="timer"):
        Flow.confirm.send(sheet)
