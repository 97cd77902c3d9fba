"""Cancelling, retrying and restarting runs, and repairing stuck activities and undos."""

from datetime import timedelta
from functools import partial

import pytest

from sagas import (
    ActivityError,
    Cancelled,
    CannotCancel,
    CannotRepair,
    CannotRestart,
    Event,
    EventNotAllowed,
    Failure,
    State,
    Workflow,
    begin_saga,
    cancel,
    once,
    restart,
    retry,
    sleep,
    start_task,
)
from sagas.models import Compensation, Job, Leg
from sagas.services.repairs import REPAIRS
from sagas.testing import RunStuck, replace_activity, settle, undos_run
from tests.apps.services_app.models import Part, Sheet
from tests.apps.services_app.workflows import (
    PaperFlow,
    PartFlow,
    Review,
    call_provider,
    define_assembly_workflow,
    increment_count,
    increment_unless_broken,
    raise_workflow_error,
    return_value,
)
from tests.support.run_utils import get_history, get_part, reload_row, start_row

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)


def start_with_body(body):
    class Flow(Review[Sheet]):
        work = Review.draft.enter(body)

    sheet = start_row(Flow)
    return sheet, Flow.run_for(sheet)


def start_partial_assembly(undo=increment_count):
    flow = define_assembly_workflow(undo)
    sheet = start_row(flow)
    settle()
    PartFlow.fit.send(get_part(sheet, "first"))
    settle()
    return sheet, flow.run_for(sheet)


def test_cancel_updates_status_without_executing_body(admin_user):
    paper = start_row(PaperFlow, status="review")
    run = PaperFlow.run_for(paper)

    cancel(run, actor=admin_user)
    settle(paper)

    assert (paper.status, paper.count, run.status, run.error) == ("withdrawn", 0, "cancelled", "taken back")
    assert (run.history.last().actor, Job.objects.count()) == (admin_user, 0)


def test_cancel_compensates_first_and_is_idempotent(drain):
    sheet, run = start_partial_assembly()

    cancel(run)
    assert (reload_row(sheet).status, run.status) == ("dropped", "unwinding")
    cancel(run)
    drain()
    cancel(run)

    assert (run.status, undos_run(run)) == ("cancelled", ["second", "first"])
    assert list(Part.objects.order_by("pk").values_list("status", "count")) == [("fitted", 1), ("returned", 1)]
    assert get_history(run) == [("started", ""), ("cancelled", "")]


def test_cancelling_child_fails_parent(drain):
    sheet, run = start_partial_assembly()

    cancel(PartFlow.run_for(get_part(sheet, "second")))
    drain()

    assert (reload_row(run).status, undos_run(run)) == ("failed", ["first"])


def test_failed_run_cannot_be_cancelled_retried_or_restarted():
    paper = start_row(PaperFlow)
    stale = PaperFlow.run_for(paper)
    PaperFlow.reject.send(paper, data={"reason": "incomplete"})

    for action, expected_error in ((cancel, CannotCancel), (retry, CannotRepair), (restart, CannotRestart)):
        with pytest.raises(expected_error):
            action(stale)
        with pytest.raises(TypeError, match="run_for"):
            action(paper)


@pytest.mark.parametrize("outcome", ["cancelled", "failed"])
def test_run_finishes_with_status_unchanged_without_matching_terminal(outcome):
    class Flow(Workflow[Sheet]):
        draft = State(initial=True)
        poke = Event(source=draft)
        work = draft.enter(lambda self: raise_workflow_error())

    sheet = start_row(Flow)
    if outcome == "cancelled":
        cancel(Flow.run_for(sheet))
    settle(sheet)

    assert (Flow.run_for(sheet).status, sheet.status) == (outcome, "draft")
    with pytest.raises(EventNotAllowed):
        Flow.poke.send(sheet)
    assert Flow.start(sheet).is_live


def test_default_terminal_is_selected_among_several():
    class Flow(Review[Sheet]):
        broken = Failure(default=True)
        dropped = Cancelled(default=True)
        work = Review.draft.enter(lambda self: raise_workflow_error())

    failing, cancelled = start_row(Flow), start_row(Flow)
    cancel(Flow.run_for(cancelled))
    settle(failing, cancelled)

    assert (failing.status, cancelled.status, Flow.run_for(failing).error) == ("broken", "dropped", "no")


def test_retry_resumes_from_last_wait(advance_clock):
    async def body(self):
        once("increment", increment_count, self.item)
        await sleep(DAY)
        return {"fixed": self.approved}[self.item.title]

    sheet, run = start_with_body(body)
    settle()
    advance_clock(days=2)
    for _ in range(2):
        with pytest.raises(RunStuck, match="KeyError"):
            settle()
        assert "Traceback" in reload_row(run).traceback
        retry(run)
    Sheet.objects.update(title="fixed")
    settle(sheet)

    assert (sheet.status, sheet.count, reload_row(run).error) == ("approved", 1, "")


def test_stuck_run_can_be_cancelled():
    _, run = start_with_body(lambda self: 1 / 0)
    with pytest.raises(RunStuck):
        settle()

    assert (cancel(run).status, run.error) == ("cancelled", "taken back")


def test_restart_compensates_visit_and_reenters_state(drain):
    entries = []

    async def body(self):
        entries.append(self.item.count)
        async with begin_saga() as saga:
            await saga.run("kept", partial(return_value, self.item), undo=increment_count)
            saga.complete(keep=True)
        async with begin_saga() as saga:
            await saga.run("open", partial(return_value, self.item), undo=increment_count)
            await sleep(DAY)
            saga.complete()

    _, run = start_with_body(body)
    drain()

    assert restart(run).status == "unwinding"
    drain()

    assert (entries, undos_run(run), reload_row(run).status) == ([0, 2], ["open", "kept"], "waiting")


def test_restart_that_would_repeat_steps_lists_them_and_requires_force():
    async def body(self):
        once("increment", increment_count, self.item)
        await call_provider(self.item)
        async with begin_saga() as saga:
            await saga.run("final", partial(return_value, self.item), undo=increment_count)
            saga.complete()
        await sleep(DAY)

    sheet, run = start_with_body(body)
    settle()

    with pytest.raises(CannotRestart, match="increment, call_provider, final") as exc_info:
        restart(run)
    assert (len(exc_info.value.steps), reload_row(run).visit) == (3, 1)
    restart(run, force=True)
    settle(sheet)
    assert sheet.count == 2


def test_restart_lists_steps_after_body_returned():
    _, run = start_with_body(lambda self: once("increment", increment_count, self.item))
    settle()

    with pytest.raises(CannotRestart, match="increment"):
        restart(run)


def test_restart_lists_steps_of_finished_task():
    async def increment_in_task(row):
        once("increment", increment_count, row)

    async def body(self):
        await start_task(increment_in_task(self.item))
        await sleep(DAY)

    _, run = start_with_body(body)
    settle()

    with pytest.raises(CannotRestart, match="increment"):
        restart(run)


def test_restart_reschedules_timers(advance_clock):
    paper = start_row(PaperFlow, status="review")
    advance_clock(days=20)
    restart(PaperFlow.run_for(paper))

    advance_clock(days=20)
    settle(paper)

    assert paper.status == "review"


@pytest.fixture
def stuck_undo():
    sheet, run = start_partial_assembly(increment_unless_broken)
    Part.objects.filter(title="second").update(title="broken")
    cancel(run)
    with pytest.raises(RunStuck, match="broken"):
        settle()
    assert get_part(sheet, "first").count == 0
    return run, Compensation.objects.get(status="stuck")


@pytest.mark.parametrize("retries_run", [True, False], ids=["run", "undo"])
def test_retrying_stuck_undo_resumes_compensation(stuck_undo, retries_run):
    run, undo = stuck_undo
    Part.objects.update(title="")

    retry(run) if retries_run else REPAIRS["retry_undo"].apply(undo)
    settle()

    assert (reload_row(run).status, undos_run(run)) == ("cancelled", ["second", "first"])


def test_skip_undo_requires_reason_and_stuck_undo(stuck_undo, admin_user):
    run, undo = stuck_undo
    with pytest.raises(CannotRepair, match="Give a reason"):
        REPAIRS["skip_undo"].apply(undo, admin_user, " ")

    REPAIRS["skip_undo"].apply(undo, admin_user, "done by phone")
    settle()

    assert (reload_row(run).status, undos_run(run)) == ("cancelled", ["first"])
    assert run.history.get(kind="undo_skipped").reason == "done by phone"
    with pytest.raises(CannotRepair, match="not stuck"):
        REPAIRS["skip_undo"].apply(undo, admin_user, "again")


@pytest.fixture
def stuck_activity():
    async def body(self):
        try:
            async with begin_saga() as saga:
                await saga.run("charge", call_provider(self.item), undo=return_value)
                saga.complete()
        except ActivityError as error:
            self.item.title = error.message
            return self.rejected
        return self.approved

    sheet, run = start_with_body(body)
    with replace_activity(call_provider, lambda row: 1 / 0), pytest.raises(RunStuck):
        settle()
    return sheet, run, Leg.objects.get(status="stuck")


def test_stuck_activity_can_be_retried(stuck_activity):
    sheet, _, leg = stuck_activity

    REPAIRS["retry_activity"].apply(leg)
    settle(sheet)

    assert sheet.status == "approved"


def test_stuck_activity_declared_failed_raises_in_body(stuck_activity):
    sheet, _, leg = stuck_activity

    REPAIRS["fail_activity"].apply(leg, reason="the bank has no record")
    settle(sheet)

    assert (sheet.status, sheet.title) == ("rejected", "charge was declared failed: the bank has no record")


@pytest.mark.parametrize(
    ("repair", "expected_undos"), [(REPAIRS["retry_activity"].apply, ["charge"]), (REPAIRS["fail_activity"].apply, [])]
)
def test_cancellation_waits_until_stuck_activity_is_resolved(stuck_activity, repair, expected_undos):
    _, run, leg = stuck_activity
    cancel(run)
    settle()
    assert reload_row(run).status == "stuck"

    repair(leg)
    settle()

    assert (reload_row(run).status, undos_run(run), Job.objects.count()) == ("cancelled", expected_undos, 0)
