"""Events with ``hold=True`` that are sent before the run enters their source state."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db.models.signals import pre_save

from sagas import (
    Cancelled,
    Event,
    EventForbidden,
    EventInvalid,
    EventNotAllowed,
    State,
    Success,
    Workflow,
    WorkflowError,
    cancel,
    retry,
    wait_for,
)
from sagas.testing import RunStuck, replace_activity, settle
from tests.apps.services_app.models import Sheet
from tests.apps.services_app.workflows import ReasonForm, call_provider
from tests.support.run_utils import get_history, start_row

pytestmark = pytest.mark.django_db


@pytest.fixture
def flow():
    class Payment(Workflow[Sheet]):
        draft = State(initial=True)
        awaiting = State()
        paid = Success()
        dropped = Cancelled()

        ask = Event(source=draft, target=awaiting)
        back = Event(source=awaiting, target=draft)
        confirm = Event(source=awaiting, target=paid, form=ReasonForm, hold=True)

        @awaiting.enter
        def count_visit(self):
            self.item.count += 1

        @awaiting.after(timedelta(days=1))
        def expire(self):
            return self.dropped

        @confirm.handler
        def record_reason(self, data):
            if data["reason"] == "wrong":
                raise WorkflowError("wrong amount")
            self.item.title = f"{data['reason']} {self.actor}"

    return Payment


def test_held_event_is_applied_after_body_of_source_state(flow, drain, admin_user):
    sheet = start_row(flow)
    run = flow.confirm.send(sheet, actor=admin_user, data={"reason": "early"})
    drain(sheet)
    assert (sheet.status, sheet.title) == ("draft", "")

    flow.ask.send(sheet)
    drain(sheet)

    assert (sheet.status, sheet.title, sheet.count) == ("paid", "early admin", 1)
    assert get_history(run) == [("started", ""), ("held", "confirm"), ("event", "ask"), ("event", "confirm")]


def test_held_event_is_validated_when_sent(flow, create_user):
    sheet = start_row(flow)

    with pytest.raises(EventInvalid):
        flow.confirm.send(sheet)
    with pytest.raises(EventForbidden):
        flow.confirm.send(sheet, actor=create_user(), data={"reason": "x"})
    flow.ask.send(sheet)
    settle(sheet)

    assert sheet.status == "awaiting"


def test_second_held_event_is_deduplicated_or_rejected(flow):
    sheet = start_row(flow)
    flow.confirm.send(sheet, data={"reason": "first"}, key="a")
    flow.confirm.send(sheet, data={"reason": "again"}, key="a")
    with pytest.raises(EventNotAllowed, match="already held"):
        flow.confirm.send(sheet, data={"reason": "other"}, key="b")

    flow.ask.send(sheet)
    settle(sheet)

    assert sheet.title == "first None"


def test_event_is_not_held_after_source_state_was_visited(flow):
    sheet = start_row(flow)
    flow.ask.send(sheet)
    flow.back.send(sheet)

    with pytest.raises(EventNotAllowed):
        flow.confirm.send(sheet, data={"reason": "late"})


def test_held_event_precedes_later_event_and_timer(flow, drain, advance_clock):
    sheet = start_row(flow)
    flow.confirm.send(sheet, data={"reason": "early"})
    flow.ask.send(sheet)

    with pytest.raises(EventNotAllowed):
        flow.back.send(sheet)
    advance_clock(days=2)
    drain(sheet)

    assert sheet.status == "paid"


def test_history_records_dropped_held_event(flow):
    run = flow.confirm.send(start_row(flow), data={"reason": "early"})

    cancel(run)

    assert get_history(run)[-1] == ("dropped", "confirm")


def test_held_event_rejected_by_handler_is_dropped_with_reason(flow, drain):
    sheet = start_row(flow)
    flow.confirm.send(sheet, data={"reason": "wrong"})
    flow.ask.send(sheet)
    drain(sheet)

    run = flow.run_for(sheet)
    assert (run.status, sheet.count, run.history.get(kind="dropped").reason) == ("waiting", 1, "wrong amount")
    assert flow.confirm.send(sheet, data={"reason": "right"}).status == "succeeded"


@pytest.mark.parametrize("is_sent_before_start", [False, True], ids=["during_activity", "before_first_pass"])
@pytest.mark.django_db(transaction=True)
def test_webhook_received_before_activity_returns_is_consumed_once(drain, is_sent_before_start):
    class Flow(Workflow[Sheet]):
        draft = State(initial=True)
        awaiting = State()
        paid = Success()
        hook = Event(source=awaiting, hold=True, form=ReasonForm)

        @draft.enter
        async def request_payment(self):
            await call_provider(self.item)
            return self.awaiting

        @awaiting.enter
        async def await_webhook(self):
            self.item.title += (await wait_for(self.hook))["reason"]
            return self.paid

    def provider(row):
        Flow.hook.send(row, data={"reason": "ok"}, key="1")

    sheet = start_row(Flow)
    if is_sent_before_start:
        provider(sheet)
    with replace_activity(call_provider, provider):
        drain(sheet)

    assert (sheet.status, sheet.title) == ("paid", "ok")


@pytest.mark.parametrize("has_second_activity", [False, True])
def test_held_event_waits_for_started_activity_and_precedes_what_follows(has_second_activity):
    calls = []

    class Payout(Workflow[Sheet]):
        draft = State(initial=True)
        paid = Success()
        dropped = Cancelled()
        confirm = Event(source=draft, target=paid, hold=True)

        @draft.enter
        async def pay(self):
            self.item.title = await call_provider(self.item)
            if has_second_activity:
                await call_provider(self.item)
            return self.dropped

    def send_webhook(sheet):
        calls.append(Payout.confirm.send(sheet).state)
        return "reference"

    sheet = start_row(Payout)
    with replace_activity(call_provider, send_webhook):
        settle(sheet)

    assert (sheet.status, sheet.title, calls) == ("paid", "reference", ["draft"])


def test_held_event_whose_status_cannot_be_saved_makes_run_stuck_and_remains_held(flow, connect_receiver):
    def reject_paid(instance, **kwargs):
        if instance.status == "paid" and is_rejecting:
            raise ValidationError("The ledger is closed.")

    is_rejecting, sheet = True, start_row(flow)
    connect_receiver(pre_save, reject_paid, Sheet)
    flow.confirm.send(sheet, data={"reason": "early"})
    flow.ask.send(sheet)
    with pytest.raises(RunStuck, match="The ledger is closed"):
        settle(sheet)

    is_rejecting = False
    retry(flow.run_for(sheet))
    settle(sheet)

    assert sheet.status == "paid"
