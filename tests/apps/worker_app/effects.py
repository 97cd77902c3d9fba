"""The side effects of the app's workflows: database writes, and calls to a fake payment gateway."""

import time

from sagas import WorkflowError, activity, current_activity
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Effect


def get_subject(row):
    return f"{row._meta.model_name} {row.pk}"


def record_effect(row, name):
    external_state.append_record("write", subject=get_subject(row), name=name, at=time.monotonic())
    Effect.objects.create(subject=get_subject(row), name=name)
    return row


def unreserve_order(order):
    record_effect(order, "unreserved")


def release_part(part):
    record_effect(part, "released")


@activity(backoff=0.05, retries=10)
def charge_item(order, item):
    attempt = current_activity()
    if item == "stolen":
        raise WorkflowError("declined")
    external_state.append_record("charge", key=attempt.idempotency_key, order=order.pk, item=item)
    time.sleep(0.01)
    if order.pk % 10 == 0 and attempt.attempt == 1:
        raise TimeoutError("The gateway applied the charge, but the response was lost.")
    return attempt.idempotency_key


@activity(backoff=0.05, retries=10)
def refund_charge(charge_key):
    external_state.append_record("refund", key=current_activity().idempotency_key, charge=charge_key)
    time.sleep(0.01)


def get_square(number):
    return number * number
