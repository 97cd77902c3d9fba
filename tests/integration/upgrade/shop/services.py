"""Steps, activities and undos. Each execution inserts an `Effect`."""

from dataclasses import dataclass
from decimal import Decimal

from sagas import WorkflowError, activity, current_activity, current_actor

from .models import Effect

# Effect texts that raise ConnectionError before the insert, and that terminate the worker after it.
failing_effects = set()
crashing_effects = set()


class Declined(WorkflowError):
    def __init__(self, message, code):
        super().__init__(message)
        self.code = code


@dataclass
class Payment:
    order_id: int
    name: str
    amount: Decimal


def raise_if_failing(text):
    if text in failing_effects:
        raise ConnectionError(f"Cannot {text}: the service in Zürich is unavailable.\n\nIt returned status 503.")


def record_effect(order_id, text, idempotency_key=""):
    raise_if_failing(text)
    if actor := current_actor():
        text += f" as {actor.username}"
    if idempotency_key and Effect.objects.filter(idempotency_key=idempotency_key).exists():
        text += " (deduplicated)"
    return Effect.objects.create(order_id=order_id, text=text, idempotency_key=idempotency_key)


def call_gateway(order_id, text):
    record_effect(order_id, text, current_activity().idempotency_key)
    if text in crashing_effects:
        raise KeyboardInterrupt


@activity(retries=1)
def charge(order, name, *, amount=Decimal("9.50")):
    if name == "expired":
        call_gateway(order.pk, f"decline {name}")
        raise Declined("card expired", code=54)
    call_gateway(order.pk, f"charge {name}")
    return Payment(order.pk, name, amount)


@activity(retries=1)
def refund(payment):
    call_gateway(payment.order_id, f"refund {payment.name} {payment.amount}")


@activity(retries=1)
def refund_to_account(order, payment, *, account):
    call_gateway(order.pk, f"refund {payment.name} to {account}")


@activity(retries=1, queue="mail")
def send_email(order, subject):
    call_gateway(order.pk, f"email {subject}")


def reserve_stock(order, name):
    return record_effect(order.pk, f"reserve {name}")


def revert_effect(prefix, effect, *, suffix=""):
    record_effect(effect.order_id, f"{prefix} {effect.text}{suffix}")


def release_part(part):
    record_effect(part.order_id, f"release {part.name}")


def add_fee(order, fee):
    order.total += fee
    record_effect(order.pk, f"fee {fee}")


def reject_coupon(order):
    record_effect(order.pk, "rolled back with the step")
    raise Declined("coupon expired", code=7)
