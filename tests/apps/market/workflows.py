"""A marketplace order: pay, reserve every line, find a carrier while fraud is reviewed, and take the money."""

from datetime import timedelta

from django import forms

from sagas import (
    Cancelled,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    activity,
    begin_saga,
    current_activity,
    first_finished,
    once,
    start_task,
    when_any,
)

from . import fake_services
from .models import FraudReview, Pickup, Purchase

CARRIERS = ("air", "rail", "road")


class SoldOut(WorkflowError):
    pass


@activity
def authorise_payment(purchase):
    key = current_activity().idempotency_key
    fake_services.external_state.payments.setdefault(key, "authorised")
    return key


@activity
def void_payment(payment):
    fake_services.external_state.payments[payment] = "void"


@activity
def capture_payment(payment):
    fake_services.external_state.payments[payment] = "captured"


@activity
def reserve_line(line):
    if line.sku in fake_services.external_state.sold_out:
        raise SoldOut(f"{line.sku} is sold out")
    key = current_activity().idempotency_key
    fake_services.external_state.reserved[key] = line.sku
    return key


@activity
def release_line(reservation):
    fake_services.external_state.released.append(fake_services.external_state.reserved[reservation])


@activity
def cancel_pickup(pickup):
    fake_services.external_state.cancelled_pickups.append(pickup.carrier)


class PickupFlow(Workflow[Pickup]):
    offered = State(initial=True)
    accepted = Success()
    declined = Failure(message="the carrier declined")
    withdrawn = Cancelled()

    accept = Event(source=offered, target=accepted)
    decline = Event(source=offered, target=declined)


class FraudReviewFlow(Workflow[FraudReview]):
    open = State(initial=True)
    cleared = Success()
    fraudulent = Failure(message="the order looks fraudulent", default=True)
    lapsed = Failure(message="nobody reviewed the order in time")
    dropped = Cancelled()

    clear = Event(source=open, target=cleared)
    flag = Event(source=open, target=fraudulent)

    @open.after(timedelta(hours=48))
    def lapse(self):
        return self.lapsed


class ConfirmationForm(forms.Form):
    reference = forms.CharField(max_length=40)


class PurchaseFlow(Workflow[Purchase]):
    authorising = State(initial=True)
    unconfirmed = State()
    fulfilling = State()
    dispatched = Success()
    failed = Failure(message="the order could not be fulfilled")
    cancelled = Cancelled()

    confirm_payment = Event(source=unconfirmed, target=fulfilling, form=ConfirmationForm, hold=True, manual=False)
    withdraw = Event(source=[unconfirmed, fulfilling], target=cancelled)

    @authorising.enter
    async def take_payment(self):
        async with begin_saga() as saga:
            self.item.payment = await saga.run("payment", authorise_payment(self.item), undo=void_payment)
            saga.complete(keep=True)
        return self.unconfirmed

    @confirm_payment.handler
    def save_reference(self, data):
        self.item.payment_reference = data["reference"]

    @fulfilling.enter
    async def fulfil(self):
        async with begin_saga() as saga:
            await saga.map(
                "reserve", reserve_line, self.item.lines.all(), undo=release_line, concurrency=10, fail_fast=True
            )
            review = saga.run("review", once("make-review", FraudReview.objects.create, purchase=self.item))
            search = start_task(self.find_carrier(saga))
            await (await first_finished(search, review))  # if either fails, do not wait for the other
            pickup = await search
            await review
            await capture_payment(self.item.payment)
            saga.complete()
        self.item.carrier = pickup.carrier
        return self.dispatched

    async def find_carrier(self, saga):
        offers = [
            saga.run(carrier, once("offer", self.item.pickups.create, carrier=carrier), undo=cancel_pickup)
            for carrier in CARRIERS
        ]
        return (await when_any(offers)).result
