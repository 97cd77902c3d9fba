from contextvars import ContextVar

from django import forms

from sagas import Cancelled, Event, Failure, State, Success, Workflow, once
from tests.apps.differential_app.effects import log_effect
from tests.apps.differential_app.models import Approval, Order

CLOSING_TOTAL = 500

current_body = ContextVar("current_body")


class AmountForm(forms.Form):
    amount = forms.IntegerField()


class OrderFlow(Workflow[Order]):
    working = State(initial=True)
    closing = State()
    done = Success()
    closed = Success()
    failed = Failure()
    cancelled = Cancelled()

    notify = Event(source=working, form=AmountForm)
    repeat = Event(source=working, target=working)
    close = Event(source=working, target=closing)
    close_after_activities = Event(source=working, target=closing, hold=True)

    @working.enter
    def run_generated_body(self):
        return current_body.get()(self)

    @working.after(lambda order: order.deadline)
    def expire(self):
        return self.closing

    @close.handler
    def assign_total(self, data):
        self.item.total = CLOSING_TOTAL

    @closing.enter
    def log_closing(self):
        once("closing", log_effect, "closing", self.item)
        return self.closed


class ApprovalFlow(Workflow[Approval]):
    pending = State(initial=True)
    approved = Success()
    rejected = Failure()
    cancelled = Cancelled()

    approve = Event(source=pending, target=approved)
    reject = Event(source=pending, target=rejected)
