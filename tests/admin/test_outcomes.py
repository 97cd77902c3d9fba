"""Pages report what happened to a run: its undo, the cause of its failure, and what is pending."""

from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from sagas import Limit, cancel, testing
from sagas.admin import counts
from sagas.formatting import format_datetime
from sagas.models import Compensation, Job, Leg
from sagas.serialization.references import import_object
from sagas.services.repairs import REPAIRS
from sagas.testing import settle
from tests.admin.client import get_run
from tests.admin.factories import (
    clear_failure_mode,
    create_abandoned_tour,
    create_invoice,
    create_submitted_claim,
    create_tour,
    get_booking,
    settle_until_stuck,
)
from tests.apps.admin_app import workflows
from tests.apps.admin_app.models import Booking, Invoice
from tests.apps.admin_app.workflows import BookingFlow, ClaimFlow, InvoiceFlow


def get_timeline_statuses(page):
    rows = page.find_all("#timeline .sagas-record")
    return {row.get_texts(".sagas-label")[0]: row.get_texts(".sagas-status")[0] for row in rows}


def get_causes(page):
    return page.get_texts(".sagas-causes li")


def test_undone_child_shows_when_and_by_which_parent(viewer):
    coach = get_booking(create_abandoned_tour(), "Coach")
    time = format_datetime(Compensation.objects.get(label="coach").finished_at)
    for page, selector in ((viewer.open_page(coach), ".sagas-panel"), (viewer.open_page(get_run(coach)), "#summary")):
        assert page.get_texts(".sagas-run-status") == ["Confirmed Undone"]
        assert page.get_details(selector)["Undo"] == f"Undone by Lakes on {time}"
        assert not page.find_all(".sagas-success")
    assert "Confirmed Undone" in viewer.open_page(Booking).get_texts(".field-status")
    assert "Undone" in viewer.open_page("run").get_texts(".field-render_status")
    assert viewer.open_page("leg").get_texts(".field-render_status").count("Undone") == 2


def test_overview_counts_undone_runs_separately_and_links_to_them(viewer, monkeypatch):
    create_abandoned_tour()
    for title in ("Hills", "Coast"):
        BookingFlow.confirm.send(get_booking(create_tour(title), "Coach"))
    settle()
    page = viewer.open_page("overview")
    assert page.get_texts(".sagas-badges a")[:2] == ["Confirmed 2", "Confirmed, then undone 1"]
    assert page.follow_link("Confirmed 2").get_texts(".field-render_row a") == ["Coach for Coast", "Coach for Hills"]
    assert page.follow_link("Confirmed, then undone 1").get_texts(".field-render_row a") == ["Coach for Lakes"]
    outcomes = viewer.get(f"{page.url}admin_app.BookingFlow/").get_texts("#outcomes tbody tr")
    assert {"Confirmed 2 40%", "Confirmed, then undone 1 20%"} <= set(outcomes)
    monkeypatch.setattr(counts, "MAX_COUNT", 2)
    assert viewer.open_page("overview").get_texts(".sagas-badges a")[:2] == [
        "Confirmed 1+",
        "Confirmed, then undone 1+",
    ]


def test_timeline_and_child_show_status_of_undo_that_is_stuck_or_skipped(viewer):
    tour = create_tour(failure_mode="undo")
    page = viewer.open_page(get_run(tour))
    assert get_timeline_statuses(page).items() >= {"coach": "Undo stuck", "deposit": "Undo pending"}.items()
    assert "Unwound" not in page.text
    assert "has not happened yet" in viewer.open_page(get_booking(tour, "Coach")).text
    REPAIRS["skip_undo"].apply(Compensation.objects.get(label="coach"), reason="Released by phone")
    settle()
    statuses = get_timeline_statuses(viewer.open_page(get_run(tour)))
    assert statuses.items() >= {"coach": "Undo skipped", "deposit": "Undone"}.items()
    assert viewer.open_page(get_booking(tour, "Coach")).get_texts(".sagas-run-status") == ["Confirmed Undo skipped"]


def test_history_distinguishes_activity_from_its_undo(viewer):
    invoice = create_invoice("charge refund")
    Invoice.objects.update(failure_mode="refund")
    REPAIRS["retry_activity"].apply(Leg.objects.get(label="payment"))
    settle()
    cancel(get_run(invoice))
    settle_until_stuck()
    REPAIRS["retry_undo"].apply(Compensation.objects.get(label="payment"))
    labels = viewer.open_page(get_run(invoice)).get_texts("#history .sagas-label")
    expected = ["Stuck: payment", "Retried: payment", "Cancelled", "Stuck: undo of payment", "Retried: undo of payment"]
    assert labels[::-1] == ["Started", *expected]


def test_why_names_failed_children_with_their_actors(viewer, clerk):
    tour = create_abandoned_tour(clerk.user)
    expected = [f"{name} for Lakes was refused: no room “Refuse” by clerk" for name in ("Hotel", "Guide")]
    assert get_causes(viewer.open_page(tour)) == get_causes(viewer.open_page(get_run(tour))) == expected


def test_why_shows_event_data_only_with_view_values(viewer, operator, clerk):
    claim = create_submitted_claim()
    ClaimFlow.reject.send(claim, actor=clerk.user, data={"reason": "No receipt"})
    assert get_causes(viewer.open_page(claim)) == ["“Reject” by clerk"]
    assert get_causes(operator.open_page(claim)) == ["“Reject” by clerk Reason: No receipt"]


def test_why_of_cancelled_child_and_of_its_parent(viewer, operator):
    tour = create_tour()
    cancel(get_run(get_booking(tour, "Coach")), actor=operator.user, reason="Booked twice")
    BookingFlow.refuse.send(get_booking(tour, "Hotel"))
    with time_machine.travel(timezone.now() + timedelta(days=4)):
        settle()
    assert get_causes(viewer.open_page(tour)) == [
        "Coach for Lakes was dropped: cancelled Cancelled by operator Booked twice",
        "Hotel for Lakes was refused: no room “Refuse” by the system",
        "Time ran out with 0 of 2 done",
    ]
    assert get_causes(viewer.open_page(get_booking(tour, "Guide"))) == ["Cancelled because Lakes was abandoned"]
    history = viewer.open_page(get_run(get_booking(tour, "Guide"))).get_texts("#history tbody tr")
    assert history[0].endswith("System Cancelled because Lakes was abandoned")


def test_why_of_timeouts_and_of_activity_declared_failed(viewer, operator):
    claim, tour, unpaid = create_submitted_claim(), create_tour(), create_tour("Unpaid", "charge")
    REPAIRS["fail_activity"].apply(get_run(unpaid).legs.get(), operator.user, "The bank has no record")
    settle()
    assert get_causes(viewer.open_page(unpaid)) == [
        "“deposit” failed Declared failed by operator The bank has no record"
    ]
    with time_machine.travel(timezone.now() + timedelta(days=6)):
        settle()
        assert get_causes(viewer.open_page(tour)) == ["Time ran out with 0 of 2 done"]
        assert get_causes(viewer.open_page(claim)) == ["The deadline “Expire” passed"]


def test_cancel_reason_survives_later_repairs(viewer, operator):
    invoice = create_invoice("refund")
    cancel(get_run(invoice), actor=operator.user, reason="Customer withdrew")
    settle_until_stuck()
    expected = ["invoice voided Cancelled by operator Customer withdrew"]
    assert get_causes(viewer.open_page(invoice)) == expected
    clear_failure_mode(invoice)
    REPAIRS["retry_undo"].apply(Compensation.objects.get(label="payment"), reason="The gateway is back")
    settle()
    assert get_causes(viewer.open_page(invoice)) == expected
    assert get_run(invoice).error == "invoice voided: Customer withdrew"


@pytest.mark.parametrize("name", ["charge", "refund"])
def test_stuck_activity_shows_its_idempotency_key_and_with_view_values_its_arguments(viewer, operator, name):
    invoice = create_invoice(name)
    if name == "refund":
        cancel(get_run(invoice))
        settle_until_stuck()
    key = dict(workflows.attempts)[name]
    arguments = f"<admin_app.invoice {invoice.pk}>" + (", currency='EUR'" if name == "charge" else "")
    record = (Leg if name == "charge" else Compensation).objects.get(label="payment")
    for target, selector in ((get_run(invoice), ".sagas-failure"), (record, "#content")):
        restricted, full = (user.open_page(target).get_details(selector) for user in (viewer, operator))
        assert (restricted["Idempotency key"], restricted.get("Call")) == (key, None)
        assert full["Call"] == f"{name}_card({arguments})"


def test_retrying_activity_shows_its_next_attempt(viewer, monkeypatch):
    invoice = Invoice.objects.create(title="Invoice 7", failure_mode="charge")
    InvoiceFlow.start(invoice)
    with monkeypatch.context() as patch:
        patch.setattr(testing, "_skip_retry_delays", lambda started_at, postponements: False)
        settle()
    leg = Leg.objects.get(label="payment")
    time = format_datetime(Job.objects.get(id=leg.id).due_at)
    waits = viewer.open_page(invoice).get_details(".sagas-panel")["Waiting for"]
    assert "Attempt 1 failed. The next is due in" in waits
    assert time in waits
    assert viewer.open_page(leg).get_details("#content")["Next attempt"] == time


def test_throttled_activity_shows_its_limit_and_priority(viewer, monkeypatch):
    monkeypatch.setattr(InvoiceFlow, "priority", 7)
    invoice = Invoice.objects.create(title="Invoice 7", failure_mode="charge")
    InvoiceFlow.start(invoice)
    with monkeypatch.context() as patch:
        patch.setattr(testing, "_skip_retry_delays", lambda started_at, postponements: False)
        settle()
    leg = Leg.objects.get(label="payment")
    monkeypatch.setattr(import_object(leg.function), "limit", Limit("<b>cards", rate=1))
    assert "Waiting for the limit" not in viewer.open_page(leg).get_details("#content")

    Job.objects.filter(id=leg.id).update(is_throttled=True, due_at=None)

    details = viewer.open_page(invoice).get_details(".sagas-panel")
    assert (details["Priority"], "the limit “<b>cards”" in details["Waiting for"]) == ("7", True)
    assert viewer.open_page(leg).get_details("#content")["Waiting for the limit"] == "<b>cards"
