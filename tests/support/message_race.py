"""Publishes each message from two threads, while a third saves the values that the messages are for."""

from concurrent.futures import ThreadPoolExecutor, wait
from threading import Barrier

from django.db import connections

from sagas.models import Message
from tests.apps.worker_app.models import Payout
from tests.apps.worker_app.workflows import PayoutFlow
from tests.support.load_generator import get_queryset
from tests.support.processes import TIMEOUT_SECONDS, wait_until
from tests.support.worker_utils import get_effects

MESSAGES_PER_ROW = 10


def run_message_race(row_count, inject_fault=lambda: None):
    """Return the rows that did not receive each message once and in order. `inject_fault` is called every second."""
    rows = [Payout.objects.create() for _ in range(row_count)]
    PayoutFlow.start_many(rows)
    barrier, progress_count = Barrier(3, timeout=TIMEOUT_SECONDS), MESSAGES_PER_ROW - 1

    def publish_messages(row):
        barrier.wait()
        for number in range(progress_count):
            if number == row.pk % progress_count:
                barrier.wait()
            PayoutFlow.progressed.publish(f"po_{row.pk}", {"number": number}, key=number)
        PayoutFlow.settled.publish(f"po_{row.pk}", key="last")

    def save_value(row):
        barrier.wait()
        barrier.wait()  # so that the save races a different message in each row
        row.provider_id = f"po_{row.pk}"
        row.save(update_fields=["provider_id"])

    def apply_to_rows(function):
        try:
            for row in rows:
                function(row)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(apply_to_rows, each) for each in (publish_messages, publish_messages, save_value)]
        while wait(futures, timeout=1).not_done:
            inject_fault()
        for future in futures:
            future.result()
    wait_until(lambda: not get_queryset(Payout).filter(status="paying").exists())
    assert get_queryset(Message).filter(status="delivered").count() == MESSAGES_PER_ROW * row_count
    return [row for row in rows if get_effects(row) != [str(number) for number in range(progress_count)]]
