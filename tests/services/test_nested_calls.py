"""Steps, bodies, handlers, timers and undos that start, signal and cancel other runs."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.db.models.signals import post_save

from sagas import EventNotAllowed, UsageError, WorkflowError, begin_saga, cancel, once, run, run_as, sleep, when_all
from sagas.models import Job, Run
from sagas.testing import RunStuck, replace_activity, settle
from tests.apps.services_app import workflows
from tests.apps.services_app.models import Paper, Part, Sheet
from tests.apps.services_app.workflows import PaperFlow, PartFlow, Review, call_provider, define_assembly_workflow
from tests.support.run_utils import get_history, get_part, reload_row, start_row

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)


def define_workflow(body):
    class Flow(Review[Sheet]):
        work = Review.draft.enter(body)

    return Flow


def define_step_caller(action):
    async def body(self):
        once("act", action)
        await sleep(DAY)

    return define_workflow(body)


def define_body_caller(action):
    def body(self):
        action()

    return define_workflow(body)


def define_timer_caller(action):
    class Flow(Review[Sheet]):
        @Review.draft.after(timedelta(0))
        def on_timer(self):
            action()

    return Flow


for_each_caller = pytest.mark.parametrize(
    "define_caller", [define_step_caller, define_body_caller, define_timer_caller]
)


@for_each_caller
@pytest.mark.parametrize("first", ["caller", "paper"])
def test_nested_event_is_applied_to_run_due_in_same_batch(define_caller, first, drain):
    flow = define_caller(lambda: PaperFlow.approve.send(Paper.objects.get()))
    starts = [partial(start_row, flow), partial(start_row, PaperFlow, status="review")]
    for start in starts if first == "caller" else starts[::-1]:
        start()

    drain()

    assert Paper.objects.values_list("status", "count").get() == ("approved", 1)
    assert sorted(Run.objects.values_list("status", flat=True)) == ["succeeded", "waiting"]


@for_each_caller
def test_nested_start_creates_one_run_that_advances(define_caller, drain, advance_clock):
    flow = define_caller(lambda: start_row(PaperFlow, status="review"))
    for _ in range(3):
        start_row(flow)

    drain()
    advance_clock(days=2)
    drain()

    assert list(Paper.objects.values_list("count", flat=True)) == [1, 1, 1]


@for_each_caller
def test_nested_cancel_compensates_target_run(define_caller, drain):
    target_flow = define_assembly_workflow()
    sheet = start_row(target_flow)
    drain()
    PartFlow.fit.send(get_part(sheet, "first"))

    start_row(define_caller(lambda: cancel(target_flow.run_for(sheet))))
    drain()

    assert (target_flow.run_for(sheet).status, get_part(sheet, "first").count) == ("cancelled", 1)


def test_same_event_from_several_runs_is_accepted_once(drain):
    paper = start_row(PaperFlow)

    def body(self):
        try:
            PaperFlow.submit.send(paper)
        except EventNotAllowed:
            return self.rejected
        return self.approved

    flow = define_workflow(body)
    for _ in range(3):
        start_row(flow)
    drain(paper)

    assert sorted(Sheet.objects.values_list("status", flat=True)) == ["approved", "rejected", "rejected"]
    assert paper.count == 1


def test_failed_step_rolls_back_event_that_it_sent(drain):
    paper = start_row(PaperFlow)

    def send_and_fail():
        PaperFlow.submit.send(reload_row(paper))
        workflows.raise_workflow_error()

    def body(self):
        with suppress(WorkflowError):
            once("act", send_and_fail)
        return self.approved

    sheet = start_row(define_workflow(body))
    drain(sheet, paper)

    assert (sheet.status, paper.status, Job.objects.count()) == ("approved", "draft", 0)


def test_event_sent_outside_step_before_wait_is_rolled_back_and_marks_run_stuck(drain):
    paper = start_row(PaperFlow)

    async def body(self):
        PaperFlow.submit.send(reload_row(paper))
        await sleep(DAY)

    flow = define_workflow(body)
    sheet = start_row(flow)
    with suppress(RunStuck):
        drain()

    assert "test_nested_calls.py" in flow.run_for(sheet).error
    assert reload_row(paper).status == "draft"


def test_body_can_read_and_send_events_to_legs_started_in_same_pass(drain):
    async def body(self):
        parts = [once("make", Part.objects.create, title=title) for title in "ab"]
        legs = [run("part", each) for each in parts]
        self.item.title = once("read", lambda: PartFlow.run_for(parts[0]).parent == self.run and "mine")
        for each in parts:
            once("fit", PartFlow.fit.send, each)
        await when_all(legs)
        return self.approved

    sheet = start_row(define_workflow(body))
    drain(sheet)

    assert (sheet.status, sheet.title) == ("approved", "mine")


def test_leg_attaches_autostarted_run(drain):
    class Autostarted(Review[Paper]):
        autostart = True

        @Review.draft.enter
        def work(self):
            return self.approved

    async def body(self):
        await run("paper", once("make", Paper.objects.create), workflow=Autostarted)
        return self.approved

    sheet = start_row(define_workflow(body))
    drain(sheet)

    assert (sheet.status, Run.objects.count()) == ("approved", 2)


def test_child_that_sends_event_to_parent_is_cancelled(drain):
    class Child(Review[Paper]):
        @Review.draft.enter
        async def work(self):
            once("notify", lambda: parent.submit.send(self.run.parent.item))
            await sleep(DAY)

    async def body(self):
        await run("paper", once("make", Paper.objects.create), workflow=Child)

    parent = define_workflow(body)
    sheet = start_row(parent)
    drain(sheet)

    assert (sheet.status, sheet.count, Paper.objects.get().status) == ("review", 1, "withdrawn")


def test_events_sent_by_handler_share_its_transaction():
    paper = start_row(PaperFlow)

    class Flow(Review[Sheet]):
        @Review.reject.handler
        def forward_event(self, data):
            PaperFlow.submit.send(reload_row(paper))
            if data["reason"] == "fail":
                workflows.raise_workflow_error()

    sheet = start_row(Flow)
    with pytest.raises(WorkflowError):
        Flow.reject.send(sheet, data={"reason": "fail"})
    assert reload_row(paper).status == "draft"

    Flow.reject.send(sheet, data={"reason": "valid"})
    assert reload_row(paper).status == "review"


def test_undos_can_send_events_and_start_runs(drain):
    paper = start_row(PaperFlow)
    for undo in (partial(workflows.submit_paper, paper), workflows.start_paper):
        flow = define_assembly_workflow(undo)
        sheet = start_row(flow)
        drain()
        cancel(flow.run_for(sheet))
        drain(paper)
        assert flow.run_for(sheet).status == "cancelled"

    assert (paper.status, paper.count) == ("review", 1)
    assert PaperFlow.run_for(Paper.objects.get(title="from an undo")).is_live


@pytest.mark.parametrize("action", [lambda self: self.reject.send(self.item), lambda self: cancel(self.run)])
def test_sending_event_to_own_run_raises_usage_error(action):
    class Flow(Review[Sheet]):
        handle = Review.submit.handler(lambda self, data: action(self))

    with pytest.raises(UsageError, match="Return the next state"):
        Flow.submit.send(start_row(Flow))
    start_row(define_workflow(lambda self: action(self)))
    with pytest.raises(RunStuck, match="Return the next state"):
        settle()


def test_body_can_start_and_read_its_own_run(drain):
    def body(self):
        self.item.title = str(self.start(self.item) == self.run_for(self.item) == self.run)
        self.item.count = len(self.available_events(self.item))

    sheet = start_row(define_workflow(body))
    drain(sheet)

    assert (sheet.title, sheet.count) == ("True", 2)


def test_events_sent_by_steps_use_run_as_actor(drain, create_user):
    editor, other_user = create_user("change_paper"), create_user()
    papers = {each: start_row(PaperFlow) for each in (editor, other_user)}

    def body(self):
        with run_as(self.actor):
            once("submit", PaperFlow.submit.send, papers[self.actor])

    flow = define_workflow(body)
    runs = {each: flow.start(Sheet.objects.create(), actor=each) for each in papers}
    with suppress(RunStuck):
        drain()

    assert PaperFlow.run_for(papers[editor]).history.get(kind="event").actor == editor
    assert get_history(PaperFlow.run_for(papers[other_user])) == [("started", "")]
    assert "does not have permission" in reload_row(runs[other_user]).error


def test_post_save_receiver_can_enqueue_activity(connect_receiver):
    paper, calls = start_row(PaperFlow), []
    connect_receiver(post_save, lambda instance, **_: call_provider(instance.status).enqueue(), Paper)

    with replace_activity(call_provider, calls.append):
        PaperFlow.reject.send(paper, data={"reason": "incomplete"})
        settle()

    assert calls == ["draft", "rejected"]


@pytest.mark.parametrize("caller", ["timer_function", "post_save_receiver"])
def test_child_being_created_can_look_up_run_of_sibling(caller, drain, connect_receiver):
    first, second = (Paper.objects.create(status="") for _ in range(2))
    sibling_runs = []

    def look_up_sibling(instance, **kwargs):
        if instance == first:
            sibling_runs.append(Child.run_for(second))

    class Child(Review[Paper]):
        @Review.draft.after(look_up_sibling if caller == "timer_function" else DAY)
        def remind(self):
            pass

    async def body(self):
        async with begin_saga() as saga:
            await saga.map("paper", lambda row: row, [first, second], workflow=Child)

    if caller == "post_save_receiver":
        connect_receiver(post_save, look_up_sibling, Paper)
    start_row(define_workflow(body))
    drain()

    assert (sibling_runs, list(Run.objects.values_list("status", flat=True))) == ([None], ["waiting"] * 3)
