"""A worker continues with other runs while a step is slow or waits for a lock. SQLite has only one writer."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from django.db.models import F

from sagas import once
from sagas.models import Run
from sagas.runners.threads import call_without_connection_pool
from sagas.runners.worker import Worker
from sagas.services.batching import BatchPolicy
from tests.apps.replay_app.effects import call_service
from tests.apps.replay_app.models import Case, Line, Note
from tests.apps.trips.workflows import TallyFlow
from tests.support.batching import UnconditionalBatchPolicy
from tests.support.body_utils import get_run, start_body
from tests.support.processes import TIMEOUT_SECONDS, wait_until
from tests.support.run_utils import start_row

pytestmark = pytest.mark.skipif(connection.vendor == "sqlite", reason="requires row locks")

for_each_policy = pytest.mark.parametrize("policy_class", [BatchPolicy, UnconditionalBatchPolicy])


@pytest.fixture
def step_released():
    return threading.Event()


@pytest.fixture
def start_worker(transactional_db, settings, step_released):
    settings.SAGAS = {**settings.SAGAS, "POLL": 0.05, "LISTEN": False}
    workers = []
    with ThreadPoolExecutor(2) as executor:

        def start_thread(policy):
            workers.append(Worker(batch_policy=policy))
            executor.submit(call_without_connection_pool, workers[-1].run)

        yield start_thread
        step_released.set()
        for worker in workers:
            worker.stop()


def wait_for_success(count):
    wait_until(lambda: Run.objects.filter(status="succeeded").count() == count)


@for_each_policy
def test_other_runs_finish_during_slow_step(start_worker, step_released, policy_class):
    calls = Counter()

    async def slow_body(self):
        once("notify", calls.update, [self.item.pk])
        once("slow", step_released.wait, TIMEOUT_SECONDS)
        await call_service("after")
        return self.done

    cases = [start_body(slow_body) for _ in range(20)]
    start_worker(policy_class())
    wait_until(lambda: calls)

    for _ in range(5):
        start_row(TallyFlow, steps=2)
    wait_for_success(5)
    if policy_class is BatchPolicy:
        with transaction.atomic():  # at most four passes of one state execute at a time
            wait_until(lambda: len(Case.objects.select_for_update(skip_locked=True)) >= 16)
    assert not Case.objects.filter(status="done").exists()

    step_released.set()
    wait_for_success(25)
    assert calls == {case.pk: 1 for case in cases}


@for_each_policy
@pytest.mark.parametrize("statement", ["update", "foreign_key"])
@pytest.mark.parametrize("worker_count", [1, 2])
def test_locked_row_repeats_earlier_step_at_most_once(start_worker, policy_class, statement, worker_count):
    calls, locked_case = Counter(), Case.objects.create()

    def body(self):
        once("notify", calls.update, [self.item.count])
        if self.item.count == 1 and statement == "update":
            once("write", Case.objects.filter(pk=locked_case.pk).update, count=F("count") + 1)
        elif self.item.count == 1:
            once("write", Line.objects.create, case_id=locked_case.pk)
        return self.done

    for index in range(3):
        start_body(body, count=index)
    with transaction.atomic():
        Case.objects.select_for_update().get(pk=locked_case.pk)
        for _ in range(worker_count):
            start_worker(policy_class())
        wait_for_success(2)
        time.sleep(2.5)  # long enough for two more attempts

    wait_for_success(3)
    assert (calls[0], calls[2]) == (1, 1)
    assert calls[1] <= 2


def test_request_is_not_deadlock_victim_of_batch(start_worker):
    """The request waits for one row of the batch, and another run of the batch then needs the request's lock."""
    note, is_step_started = Note.objects.create(), threading.Event()

    def write_late():
        if not is_step_started.is_set():
            is_step_started.set()
            time.sleep(0.8)  # the wait would include the request's deadlock check, after one second
        Note.objects.update(text="step")

    def slow_body(self):
        once("write", write_late)
        return self.done

    other_case, slow_case = start_body(lambda self: self.done), start_body(slow_body)
    with transaction.atomic():
        Note.objects.update(text="request")
        start_worker(UnconditionalBatchPolicy())
        assert is_step_started.wait(TIMEOUT_SECONDS)
        Case.objects.filter(pk=other_case.pk).update(text="request")

    wait_for_success(2)
    note.refresh_from_db()
    assert (note.text, get_run(slow_case).status, Case.objects.get(pk=other_case.pk).text) == (
        "step",
        "succeeded",
        "request",
    )
