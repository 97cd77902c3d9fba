"""Activities on a worker's threads: concurrency, abort signals, and execution outside a transaction."""

import threading
from functools import partial

import pytest
from django.db import connection

from sagas import WorkflowError, begin_saga, current_activity, once, when_any
from sagas.models import Job
from sagas.runners.worker import Worker
from sagas.testing import replace_activity
from tests.apps.replay_app.effects import (
    Declined,
    call_service,
    external_calls,
    record_undo,
    revert_call,
    stub_activity,
    stub_undo,
    write_note,
)
from tests.support.body_utils import get_notes, get_run, start_body, start_leg

pytestmark = pytest.mark.django_db(transaction=True)

TIMEOUT_SECONDS = 20


def run_worker():
    Worker().run(until_idle=True)


def test_branches_and_undos_run_concurrently_up_to_limit_outside_transactions():
    barrier, lock, in_flight, observations = threading.Barrier(3, timeout=TIMEOUT_SECONDS), threading.Lock(), [], set()

    def wait_at_barrier(item):
        with lock:
            in_flight.append(item)
            observations.add((len(in_flight), connection.in_atomic_block))
        barrier.wait()
        with lock:
            in_flight.remove(item)
        return item

    async def body(self):
        async with begin_saga() as saga:
            results = await saga.map("each", stub_activity, range(9), undo=stub_undo, concurrency=3)
        write_note(str(results))
        return self.done

    case = start_body(body)
    with replace_activity(stub_activity, wait_at_barrier), replace_activity(stub_undo, wait_at_barrier):
        run_worker()
    assert (get_run(case).status, get_notes()) == ("succeeded", [str(list(range(9)))])
    assert observations == {(1, False), (2, False), (3, False)}


def test_fail_fast_signals_running_activities_and_compensates_one_that_completes():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def run_branch(name):
        signal = current_activity().signal
        barrier.wait()
        if name == "fails":
            raise Declined(1, reason=name)
        external_calls.append((name, signal.wait(TIMEOUT_SECONDS)))
        if name == "aborts":
            signal.raise_if_set()
        return name

    async def body(self):
        names = ["aborts", "ignores", "fails", "queued"]
        try:
            async with begin_saga() as saga:
                await saga.map("each", stub_activity, names, undo=record_undo, concurrency=3, fail_fast=True)
        except Declined as error:
            write_note(error.message)

    start_body(body)
    with replace_activity(stub_activity, run_branch):
        run_worker()
    assert sorted(external_calls) == [("aborts", True), ("ignores", True)]
    assert get_notes() == ["undo ignores", "declined with 1: fails"]


def test_losing_activity_that_succeeds_is_compensated_before_join_returns():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_competitor(name):
        barrier.wait()
        if name == "slow":
            current_activity().signal.wait(TIMEOUT_SECONDS)
        return name

    async def body(self):
        async with begin_saga() as saga:
            winner = await when_any(
                [saga.run(name, stub_activity(name), undo=revert_call) for name in ("slow", "quick")]
            )
            await call_service(winner.result)
            saga.complete()

    start_body(body)
    with replace_activity(stub_activity, run_competitor):
        run_worker()
    assert external_calls == ["recall slow", "quick"]


def test_worker_caches_coroutines_and_applies_unrecorded_writes_once():
    passes = []

    async def count_results(self):
        passes.append(None)
        for number in range(30):
            self.item.count += len(await call_service(str(number % 10)))
        return self.done

    async def write_and_fail(name, self):
        async with begin_saga() as saga:
            start_leg(name, saga)
            await saga.run("a", call_service(name), undo=revert_call)
            write_note(f"plain {name}")
            once("step", write_note, f"step {name}")
            raise WorkflowError

    case = start_body(count_results)
    run_worker()
    case.refresh_from_db()
    assert (case.status, case.count, len(passes)) == ("done", 30, 1)
    cases = [start_body(partial(write_and_fail, name)) for name in "xy"]
    run_worker()
    assert [get_run(case_row).status for case_row in cases] == ["failed"] * 2
    assert sorted(get_notes()) == [f"{prefix} {name}" for prefix in ("plain", "step", "undo") for name in "xy"]
    assert not Job.objects.exists()
