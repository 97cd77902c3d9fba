"""Creates rows whose runs are in a known state."""

from contextlib import suppress

from sagas.testing import RunStuck, settle
from tests.apps.admin_app.models import Claim, Invoice, Tour
from tests.apps.admin_app.workflows import BookingFlow, ClaimFlow, InvoiceFlow, TourFlow


def create_draft_claim(title="Taxi", **fields):
    claim = Claim.objects.create(title=title, **fields)
    ClaimFlow.start(claim)
    return claim


def create_submitted_claim(title="Taxi", **fields):
    claim = create_draft_claim(title, **fields)
    ClaimFlow.submit.send(claim)
    return claim


def create_tour(title="Lakes", failure_mode="", **fields):
    """The run waits for two of its three bookings, or is stuck according to `failure_mode`."""
    row = Tour.objects.create(title=title, failure_mode=failure_mode, **fields)
    TourFlow.start(row)
    with suppress(RunStuck):
        settle(row)
    if failure_mode == "undo":
        BookingFlow.confirm.send(get_booking(row, "Coach"))
        BookingFlow.refuse.send(get_booking(row, "Hotel"))
        BookingFlow.refuse.send(get_booking(row, "Guide"))
        with suppress(RunStuck):
            settle(row)
    return row


def get_booking(row, name):
    return row.booking_set.get(title__startswith=name)


def clear_failure_mode(row):
    type(row).objects.filter(pk=row.pk).update(failure_mode="")


def settle_until_stuck():
    with suppress(RunStuck):
        settle()


def create_invoice(failure_mode="", title="Invoice 7"):
    """The run has charged the card and sleeps, or is stuck according to `failure_mode`."""
    invoice = Invoice.objects.create(title=title, failure_mode=failure_mode)
    InvoiceFlow.start(invoice)
    settle_until_stuck()
    return invoice


def create_abandoned_tour(actor=None):
    """The coach was confirmed and then undone, because the hotel and the guide were refused."""
    tour = create_tour()
    BookingFlow.confirm.send(get_booking(tour, "Coach"))
    for name in ("Hotel", "Guide"):
        BookingFlow.refuse.send(get_booking(tour, name), actor=actor)
    settle()
    return tour
