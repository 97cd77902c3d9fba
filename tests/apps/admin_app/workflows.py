from datetime import timedelta

from django import forms
from django.core.exceptions import ValidationError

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
    condition,
    current_activity,
    once,
    run,
    sleep,
    start_task,
    when,
    when_all,
)
from tests.apps.admin_app.models import (
    Booking,
    Claim,
    Convoy,
    Directory,
    Excursion,
    Invoice,
    Meter,
    Parcel,
    Tour,
    Voucher,
)


class ReasonForm(forms.Form):
    reason = forms.CharField()


class NoteForm(forms.Form):
    note = forms.CharField()


class AmountForm(forms.ModelForm):
    class Meta:
        model = Claim
        fields = ("amount",)


@condition("The amount is over the limit of 1,000.")
def is_within_limit(claim):
    return claim.amount <= 1000


class ClaimFlow(Workflow[Claim]):
    draft = State(initial=True)
    review = State(label="In review")
    approved = State()
    paid = Success()
    rejected = Failure(message="claim rejected")
    withdrawn = Cancelled(message="claim withdrawn")

    submit = Event(source=draft, target=review)
    correct = Event(source=draft, form=AmountForm, label="Correct by 100%")
    approve = Event(source=review, target=approved, permission="admin_app.approve_claim", conditions=[is_within_limit])
    reject = Event(source=review, target=rejected, form=ReasonForm)
    revise = Event(source=review, target=draft, label="Send back")
    annotate = Event(source=review, form=NoteForm)
    pay_out = Event(source=approved, target=paid, manual=False)

    @correct.handler
    def change_amount(self, data):
        self.item.amount = data["amount"]

    @annotate.handler
    def add_note(self, data):
        if data["note"] == "rude":
            raise ValidationError({"note": "Be polite."})
        if self.item.title == "Sealed":
            raise WorkflowError("This claim is sealed.")
        if self.item.title == "Broken":
            raise RuntimeError("a bug")
        self.item.notes += data["note"]

    @review.after(timedelta(days=5))
    def expire(self):
        return self.rejected


class BookingFlow(Workflow[Booking]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="no room")
    dropped = Cancelled(message="cancelled")

    confirm = Event(source=pending, target=confirmed)
    refuse = Event(source=pending, target=refused)


@activity(retries=1)
def charge(tour):
    if tour.failure_mode == "charge":
        raise TimeoutError("the gateway <b>did not</b> answer")
    return "receipt-4711"


def refund(receipt):
    pass


def release(booking):
    if booking.tour.failure_mode == "undo":
        raise ConnectionError("the supplier is down")


class TourFlow(Workflow[Tour]):
    booking = State(initial=True)
    booked = Success()
    abandoned = Failure(message="tour abandoned")
    cancelled = Cancelled(message="tour cancelled")

    @booking.enter
    async def book(self):
        if self.item.failure_mode == "body":
            raise KeyError("price")
        try:
            async with begin_saga() as saga:
                await saga.run("deposit", charge(self.item), undo=refund)
                legs = []
                for name in ("coach", "hotel", "guide"):
                    row = once(f"make-{name}", self.make_booking, name)
                    legs.append(saga.run(name, row, undo=release))
                start_task(self.remind())
                await when(2, *legs, timeout=timedelta(days=3))
                saga.complete()
        except WorkflowError:
            return self.abandoned
        return self.booked

    def make_booking(self, name):
        return Booking.objects.create(tour=self.item, team=self.item.team, title=f"{name.title()} for {self.item}")

    async def remind(self):
        await sleep(timedelta(days=1))


@activity(retries=0)
def hire_driver():
    raise TimeoutError


@activity(retries=0)
def hire_vehicle():
    raise OSError


class ConvoyFlow(Workflow[Convoy]):
    moving = State(initial=True)
    arrived = Success()
    arrive = Event(source=moving, target=arrived)

    @moving.enter
    async def await_parts(self):
        convoy = self.item
        if convoy.depth:
            fields = {"title": convoy.title, "depth": convoy.depth - 1, "tour_id": convoy.tour_id}
            await run("convoy", once("create-convoy", Convoy.objects.create, **fields))
        elif convoy.tour_id:
            await run("tour", convoy.tour)
        else:
            await when_all(hire_driver(), hire_vehicle())
        return self.arrived


# The name and idempotency key of each attempt.
attempts = []


def call_gateway(name, invoice):
    attempts.append((name, current_activity().idempotency_key))
    if name in invoice.failure_mode:
        raise TimeoutError(f"no response to the {name}")


@activity(retries=1, backoff=600)
def charge_card(invoice, currency):
    call_gateway("charge", invoice)
    return invoice


@activity(retries=1, backoff=600)
def refund_card(invoice):
    call_gateway("refund", invoice)


@activity(retries=0)
def notify_customer(invoice):
    call_gateway("notify", invoice)


class InvoiceFlow(Workflow[Invoice]):
    charging = State(initial=True)
    paid = Success()
    void = Cancelled(message="invoice voided")

    @charging.enter
    async def collect(self):
        async with begin_saga() as saga:
            payment = saga.run("payment", charge_card(self.item, currency="EUR"), undo=refund_card)
            await when_all(payment, saga.run("notice", notify_customer(self.item), undo=refund))
            await sleep(timedelta(days=30))
            saga.complete()
        return self.paid


class ExcursionFlow(Workflow[Excursion]):
    """The failure of its child propagates through a task and is not caught."""

    booking = State(initial=True)
    booked = Success()
    failed = Failure()

    @booking.enter
    async def book(self):
        await start_task(self.reserve())
        return self.booked

    async def reserve(self):
        await run("seat", self.item.booking)


def build_keyed_workflow(model):
    class KeyedFlow(Workflow[model]):
        name = f"admin_app.{model.__name__}Flow"
        open = State(initial=True)
        closed = Success()
        close = Event(source=open, target=closed)

    return KeyedFlow


VoucherFlow, MeterFlow, DirectoryFlow = map(build_keyed_workflow, (Voucher, Meter, Directory))


class DeliveryFlow(Workflow[Parcel]):
    tracks = "stage"
    autostart = True
    packed = State(initial=True, value=1)
    delivered = Success(value=2)
    deliver = Event(source=packed, target=delivered)


class PaymentFlow(Workflow[Parcel]):
    tracks = "payment"
    unpaid = State(initial=True, label="<i>Unpaid</i>")
    paid = Success()
    pay = Event(source=unpaid, target=paid, permission=lambda row, user: row.name == user.username, label="<i>Pay</i>")
