from decimal import Decimal

from django.test import TestCase
from django.utils import timezone

from project.orders.models import Order, Product
from project.orders.workflows import OrderFlow, ReviewFlow, reconcile_payments
from sagas import EventForbidden, EventInvalid, EventNotAllowed, WorkflowError
from sagas.testing import settle


def place_order(title):
    order = Order.objects.get(title=title)
    OrderFlow.start(order)
    OrderFlow.place.send(order)
    settle(order)
    return order


def get_statuses(rows):
    return list(rows.order_by("pk").values_list("status", flat=True))


def get_stock():
    return dict(Product.objects.values_list("name", "stock"))


class OrderTests(TestCase):
    fixtures = ["staff", "orders"]

    def test_small_order_is_paid_reserved_and_sent_to_every_warehouse(self):
        order = place_order("Small order")
        self.assertEqual((order.status, order.tax), ("fulfilled", Decimal("9.80")))
        self.assertEqual(list(order.payments.values_list("amount", "is_refunded")), [(Decimal("58.80"), False)])
        self.assertEqual(get_statuses(order.reservations), ["held", "held"])
        self.assertEqual(get_stock(), {"Kettle": 99, "Mug": 498, "Espresso machine": 20, "Teapot": 0})
        self.assertEqual(order.notified.count(), 25)

    def test_reconciliation_reports_order_whose_payment_differs(self):
        order = place_order("Small order")
        place_order("Order that is out of stock")
        first_run = reconcile_payments.start(timezone.now())
        settle()
        self.assertEqual(first_run.result, {"order_count": 2, "captured_amount": Decimal("58.80")})

        order.payments.update(is_refunded=True)
        second_run = reconcile_payments.start(timezone.now())
        settle()
        with self.assertRaisesMessage(WorkflowError, "differs for: Small order."):
            _ = second_run.result

    def test_out_of_stock_line_releases_other_lines_and_refunds_payment(self):
        initial_stock = get_stock()
        order = place_order("Order that is out of stock")
        self.assertEqual(order.status, "rejected")
        self.assertEqual(order.problem, "Out of stock: Teapot")
        self.assertEqual(get_statuses(order.reservations), ["released", "out_of_stock", "released"])
        self.assertEqual(get_stock(), initial_stock)
        self.assertTrue(order.payments.get().is_refunded)
        self.assertFalse(order.notified.exists())

    def test_draft_can_be_cancelled(self):
        draft = Order.objects.create(title="Draft")
        OrderFlow.cancel.send(draft)
        self.assertEqual(draft.status, "cancelled")

    def test_order_without_lines_cannot_be_placed(self):
        with self.assertRaises(EventNotAllowed):
            OrderFlow.place.send(Order.objects.create(title="Empty"))


class ReviewTests(TestCase):
    fixtures = ["staff", "orders"]

    def setUp(self):
        self.order = place_order("Large order")
        self.finance, self.legal, self.sales = self.order.reviews.order_by("pk")

    def test_two_approvals_fulfil_large_order_and_withdraw_third_review(self):
        ReviewFlow.approve.send(self.sales, actor=self.sales.reviewer)
        settle(self.order)
        self.assertEqual((self.order.status, self.order.payments.count()), ("reviewing", 0))
        ReviewFlow.approve.send(self.finance, actor=self.finance.reviewer)
        settle(self.order)
        self.assertEqual(self.order.status, "fulfilled")
        self.assertEqual(get_statuses(self.order.reviews), ["approved", "withdrawn", "approved"])

    def test_two_declines_reject_order_without_charge(self):
        ReviewFlow.decline.send(self.finance, data={"reason": "Over budget"})
        ReviewFlow.decline.send(self.legal, data={"reason": "No contract"})
        ReviewFlow.approve.send(self.sales)
        settle(self.order, self.finance)
        self.assertEqual((self.order.status, self.order.payments.count()), ("rejected", 0))
        self.assertEqual(self.finance.reason, "Over budget")
        self.assertEqual(self.order.problem, "Declined by finance, legal")

    def test_price_change_during_review_does_not_change_charge(self):
        Product.objects.update(price=1)
        ReviewFlow.approve.send(self.finance)
        ReviewFlow.approve.send(self.legal)
        settle(self.order)
        self.assertEqual((self.order.tax, self.order.payments.get().amount), (Decimal("417.60"), Decimal("2505.60")))

    def test_reviewer_cannot_approve_another_users_review(self):
        with self.assertRaises(EventForbidden):
            ReviewFlow.approve.send(self.legal, actor=self.sales.reviewer)

    def test_decline_requires_reason(self):
        with self.assertRaises(EventInvalid):
            ReviewFlow.decline.send(self.legal, data={"reason": " "})
