from functools import partial

from django import forms

from sagas import (
    Cancelled,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    begin_saga,
    once,
    wait_for,
    when,
    when_all,
)
from tests.apps.worker_app import scenarios
from tests.apps.worker_app.effects import charge_item, record_effect, refund_charge, release_part, unreserve_order
from tests.apps.worker_app.models import Case, Crate, Order, Part, Payout

BASKETS = {"basket": ["tea", "jam", "oil", "rye"], "declined": ["tea", "jam", "stolen", "rye"]}
PARTS = {"pair": 2, "refused": 2, "quorum": 3, "parking": 1, "verdict": 1, "deadline": 1, "cancel": 1}


class PartFlow(Workflow[Part]):
    pending = State(initial=True)
    approved = Success()
    rejected = Failure(message="rejected")
    expired = Failure(message="expired")
    cancelled = Cancelled(message="no longer needed")

    approve = Event(source=pending, target=approved)
    reject = Event(source=pending, target=rejected)

    @approve.handler
    def on_approve(self, data):
        record_effect(self.item, "approved")

    @reject.handler
    def on_reject(self, data):
        record_effect(self.item, "rejected")

    @pending.after(lambda part: part.deadline)
    def expire_part(self):
        record_effect(self.item, "expired")
        return self.expired


def create_parts(order):
    return [Part.objects.create(order=order) for _ in range(PARTS[order.kind])]


class OrderFlow(Workflow[Order]):
    placing = State(initial=True)
    shipped = Success()
    failed = Failure(message="not shipped")
    cancelled = Cancelled(message="cancelled")

    proceed = Event(source=placing)

    @placing.enter
    async def place_order(self):
        order = self.item
        try:
            async with begin_saga() as saga:
                await saga.run("reserve", partial(record_effect, order, "reserved"), undo=unreserve_order)
                await saga.run("deposit", charge_item(order, "deposit"), undo=refund_charge)
                if order.kind in BASKETS:
                    await saga.map(
                        "item", partial(charge_item, order), BASKETS[order.kind], undo=refund_charge, concurrency=2
                    )
                else:
                    legs = [saga.run("part", part, undo=release_part) for part in once("parts", create_parts, order)]
                    if order.kind == "parking":
                        await wait_for(self.proceed)
                    await (when(2, legs) if order.kind == "quorum" else when_all(legs))
                once("joined", record_effect, order, "joined")
                saga.complete()
        except WorkflowError:
            return self.failed
        record_effect(order, "shipped")
        return self.shipped


class CaseFlow(Workflow[Case]):
    running = State(initial=True)
    succeeded = Success()
    failed = Failure(message="failed")

    @running.enter
    async def run_scenario(self):
        result = await getattr(scenarios, self.item.scenario)(self.item)
        self.item.result = str(result)
        return self.succeeded


# Deployment tests edit or remove the code below.
class CrateFlow(Workflow[Crate]):
    packing = State(initial=True)
    sent = Success()

    seal = Event(source=packing)

    @packing.enter
    async def pack_crate(self):
        once("fill", record_effect, self.item, "filled")
        await wait_for(self.seal)
        return self.sent


class ProgressForm(forms.Form):
    number = forms.IntegerField()


class PayoutFlow(Workflow[Payout]):
    paying = State(initial=True)
    paid = Success()

    progressed = Event(source=paying, form=ProgressForm, manual=False, correlation_field="provider_id")
    settled = Event(source=paying, target=paid, manual=False, correlation_field="provider_id")

    @progressed.handler
    def on_progress(self, data):
        record_effect(self.item, str(data["number"]))
