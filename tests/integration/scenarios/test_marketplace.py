import threading
from datetime import timedelta

import pytest

from sagas import cancel
from sagas.runners.worker import Worker
from sagas.testing import replace_activity, settle, undos_run, waiting_for
from tests.apps.market import fake_services
from tests.apps.market.models import Purchase, PurchaseLine
from tests.apps.market.workflows import FraudReviewFlow, PickupFlow, PurchaseFlow, authorise_payment, reserve_line

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.apps.market.urls")]

SKUS = [f"sku-{number:03}" for number in range(200)]


@pytest.fixture(autouse=True)
def external_state(monkeypatch):
    monkeypatch.setattr(fake_services, "external_state", fake_services.ExternalState())
    return fake_services.external_state


def create_order(skus=SKUS):
    purchase = Purchase.objects.create(amount=990)
    PurchaseLine.objects.bulk_create(PurchaseLine(purchase=purchase, sku=sku) for sku in skus)
    PurchaseFlow.start(purchase)
    return purchase


def deliver_webhook(client, purchase, delivery="first"):
    return client.post(f"/payments/{purchase.pk}/", {"delivery": delivery, "reference": "R-1"}).status_code


def create_confirmed_order(client, skus=SKUS):
    purchase = create_order(skus)
    assert deliver_webhook(client, purchase) == 204
    settle(purchase)
    return purchase


def get_pickup_statuses(purchase):
    return dict(purchase.pickups.values_list("carrier", "status"))


def assert_dispatched_by_rail(purchase, external_state):
    assert (purchase.status, purchase.carrier) == ("dispatched", "rail"), waiting_for(purchase)
    assert purchase.payment_reference == "R-1"
    assert list(external_state.payments.values()) == ["captured"]
    assert (sorted(external_state.reserved.values()), external_state.released) == (SKUS, [])
    assert get_pickup_statuses(purchase) == {"air": "declined", "rail": "accepted", "road": "withdrawn"}
    assert external_state.cancelled_pickups == ["road"]


def assert_fully_compensated(external_state):
    assert list(external_state.payments.values()) == ["void"]
    assert sorted(external_state.released) == sorted(external_state.reserved.values())


def test_order_is_dispatched_with_early_duplicate_webhook(client, external_state, clock):
    purchase = create_order()
    status_codes = []

    def authorise_and_call_back(row):
        status_codes.extend(deliver_webhook(client, row) for _ in range(2))
        return authorise_payment.func(row)

    with replace_activity(authorise_payment, authorise_and_call_back):
        settle(purchase)
    assert (status_codes, purchase.status) == ([204, 204], "fulfilling")
    assert [deliver_webhook(client, purchase, delivery) for delivery in ("first", "another")] == [204, 409]

    PickupFlow.decline.send(purchase.pickups.get(carrier="air"))
    PickupFlow.accept.send(purchase.pickups.get(carrier="rail"))
    clock.shift(timedelta(hours=47))
    settle(purchase)
    assert (external_state.cancelled_pickups, list(external_state.payments.values())) == (["road"], ["authorised"])
    FraudReviewFlow.clear.send(purchase.review)
    settle(purchase)

    assert_dispatched_by_rail(purchase, external_state)


@pytest.mark.django_db(transaction=True)
def test_worker_reserves_ten_lines_concurrently_and_dispatches(client, external_state):
    barrier = threading.Barrier(10, timeout=60)
    in_flight, in_flight_counts = set(), []

    def reserve_at_barrier(line):
        in_flight.add(line.sku)
        in_flight_counts.append(len(in_flight))
        barrier.wait()
        in_flight.remove(line.sku)
        return reserve_line.func(line)

    purchase = create_order()
    assert [deliver_webhook(client, purchase) for _ in range(2)] == [204, 204]
    with replace_activity(reserve_line, reserve_at_barrier):
        Worker().run(until_idle=True)
    PickupFlow.decline.send(purchase.pickups.get(carrier="air"))
    PickupFlow.accept.send(purchase.pickups.get(carrier="rail"))
    FraudReviewFlow.clear.send(purchase.review)
    Worker().run(until_idle=True)
    purchase.refresh_from_db()

    assert (len(in_flight_counts), max(in_flight_counts)) == (200, 10)
    assert_dispatched_by_rail(purchase, external_state)


def test_review_timeout_compensates_in_reverse_order(client, external_state, clock):
    purchase = create_confirmed_order(client, SKUS[:3])
    PickupFlow.accept.send(purchase.pickups.get(carrier="air"))
    settle(purchase)

    clock.shift(timedelta(hours=48))
    settle(purchase)

    assert (purchase.status, purchase.review.status) == ("failed", "lapsed"), waiting_for(purchase)
    assert undos_run(purchase) == ["road", "rail", "air", "reserve[0]", "reserve[1]", "reserve[2]", "payment"]
    assert_fully_compensated(external_state)


def test_flagged_order_fails_without_waiting_for_carrier(client, external_state):
    purchase = create_confirmed_order(client, SKUS[:3])

    FraudReviewFlow.flag.send(purchase.review)
    settle(purchase)

    assert purchase.status == "failed", waiting_for(purchase)
    assert set(get_pickup_statuses(purchase).values()) == {"withdrawn"}
    assert_fully_compensated(external_state)


def test_sold_out_line_cancels_remaining_reservations(client, external_state):
    external_state.sold_out.add(SKUS[25])

    purchase = create_confirmed_order(client)

    assert (purchase.status, get_pickup_statuses(purchase)) == ("failed", {})
    assert "sku-025 is sold out" in PurchaseFlow.run_for(purchase).error
    assert 25 <= len(external_state.reserved) < 40
    assert_fully_compensated(external_state)


def test_cancel_during_reservation_compensates_reserved_lines(client, external_state):
    def cancel_and_reserve(line):
        if line.sku == SKUS[57]:
            cancel(PurchaseFlow.run_for(line.purchase), reason="changed their mind")
        return reserve_line.func(line)

    with replace_activity(reserve_line, cancel_and_reserve):
        purchase = create_confirmed_order(client)

    assert (purchase.status, PurchaseFlow.run_for(purchase).status) == ("cancelled", "cancelled")
    assert 58 <= len(external_state.reserved) <= 58 + 9  # up to nine others were in flight
    assert_fully_compensated(external_state)


def test_cancel_during_carrier_search_compensates_all_legs(client, external_state):
    purchase = create_confirmed_order(client)

    PurchaseFlow.withdraw.send(purchase)
    settle(purchase)

    assert (purchase.status, purchase.review.status) == ("cancelled", "dropped")
    assert (external_state.cancelled_pickups, len(external_state.released)) == (["road", "rail", "air"], 200)
    assert_fully_compensated(external_state)


def test_order_declined_by_all_carriers_fails_without_waiting_for_review(client, external_state):
    purchase = create_confirmed_order(client, SKUS[:3])

    for pickup in purchase.pickups.all():
        PickupFlow.decline.send(pickup)
    settle(purchase)

    assert (purchase.status, purchase.review.status, external_state.cancelled_pickups) == ("failed", "dropped", [])
    assert_fully_compensated(external_state)
