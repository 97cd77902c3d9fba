"""Fake external services. An activity can run more than once, so each one is idempotent."""

from decimal import Decimal

from project.orders.models import Order, Payment, Warehouse
from sagas import activity, current_activity

TAX_RATE = Decimal("0.20")
REVIEW_THRESHOLD = 1000


@activity
def is_high_risk(amount: Decimal) -> bool:
    return amount > REVIEW_THRESHOLD


@activity
async def calculate_tax(amount: Decimal) -> Decimal:
    return round(amount * TAX_RATE, 2)


@activity
def charge_order(order: Order, amount: Decimal) -> Payment:
    key = current_activity().idempotency_key
    payment, _ = Payment.objects.get_or_create(idempotency_key=key, defaults={"order": order, "amount": amount})
    return payment


@activity
def refund_payment(payment: Payment) -> None:
    Payment.objects.filter(pk=payment.pk).update(is_refunded=True)


@activity
def get_captured_amount(order: Order) -> Decimal:
    return sum((payment.amount for payment in order.payments.filter(is_refunded=False)), Decimal())


@activity
def notify_warehouse(order: Order, warehouse: Warehouse) -> None:
    order.notified.add(warehouse)
