"""A run that fails in a batch repeats no function of another run."""

import logging
from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from sagas import EventNotAllowed, WorkflowError, begin_saga, once, run, sleep, when_all
from sagas.engine.locking import LockResult
from sagas.models import Job, Run
from sagas.runners.worker import Worker
from sagas.services import passes
from sagas.services.worker_context import WorkerContext
from tests.apps.replay_app.effects import record_undo, write_note
from tests.apps.replay_app.models import Case, Line, Part
from tests.apps.replay_app.workflows import CaseFlow, PartFlow
from tests.support.batching import create_batching_context
from tests.support.body_utils import DAY, get_notes, get_run, start_body

pytestmark = pytest.mark.django_db(transaction=True)

RUN_COUNT, FAILING_INDEX = 7, 4


def advance_all(context):
    while run_ids := Job.objects.filter(kind="advance").order_by("run").values_list("run", flat=True):
        passes.advance_runs({run_id: [] for run_id in run_ids}, context)


def raise_key_error(flow):
    raise KeyError("bug")


def exit_process(flow):
    raise SystemExit


def fail_step_after_write(flow):
    def write_and_fail():
        write_note("rolled back")
        raise WorkflowError

    once("fail", write_and_fail)


def violate_primary_key(flow):
    once("duplicate", Case.objects.create, pk=flow.item.pk)


def violate_deferred_foreign_key(flow):
    once("dangling", Line.objects.create, case_id=0)


def assign_dangling_foreign_key(flow):
    flow.item.favourite_id = 0


def assign_null(flow):
    flow.item.count = None


def start_finished_child(flow):
    return run("child", once("create", Part.objects.create, status="confirmed"))


@pytest.mark.parametrize(
    ("fail", "expected_status"),
    [
        (raise_key_error, "stuck"),
        (exit_process, "stuck"),
        (fail_step_after_write, "failed"),
        (violate_primary_key, "stuck"),
        (violate_deferred_foreign_key, "stuck"),
        (assign_dangling_foreign_key, "stuck"),
        (assign_null, "stuck"),
        (start_finished_child, "stuck"),
    ],
)
def test_failure_repeats_no_step_of_other_runs(fail, expected_status, caplog):
    calls, callbacks = Counter(), Counter()

    def notify(index):
        calls[index] += 1
        write_note(str(index))
        transaction.on_commit(partial(callbacks.update, [index]))

    async def body(self):
        once("notify", notify, self.item.count)
        if self.item.count == FAILING_INDEX and (handle := fail(self)):
            await handle
        return self.done

    cases = [start_body(body, count=index) for index in range(RUN_COUNT)]
    context = create_batching_context()
    with caplog.at_level(logging.INFO, "sagas"):
        advance_all(context)

    others = [index for index in range(RUN_COUNT) if index != FAILING_INDEX]
    committed = others + [FAILING_INDEX] * (expected_status == "failed")
    assert [calls[index] for index in others] == [1] * len(others)
    assert (get_notes(), callbacks) == ([str(index) for index in committed], Counter(committed))
    assert [get_run(case).status for case in cases] == [
        "succeeded" if index in others else expected_status for index in range(RUN_COUNT)
    ]
    assert Case.objects.filter(status="done").count() == len(others)
    assert context.fallback_counts.total() == 1
    assert caplog.text.count(f"The pass of run {get_run(cases[FAILING_INDEX]).id} was rolled back") == 1


def test_bug_repeats_no_step_of_other_runs_on_worker():
    calls = Counter()

    def body(self):
        once("notify", calls.update, [self.item.count])
        return self.done if self.item.count != 15 else 1 / 0

    for index in range(20):
        start_body(body, count=index)
    Worker().run(until_idle=True)

    del calls[15]
    assert list(calls.values()) == [1] * 19
    assert Counter(Run.objects.values_list("status", flat=True)) == {"succeeded": 19, "stuck": 1}


def test_failed_run_does_not_return_to_batch_after_it_was_found_locked(monkeypatch):
    calls, lock_runs, skipped_ids = Counter(), passes.lock_runs, []

    def body(self):
        once("notify", calls.update, [self.item.count])
        return self.done if self.item.count else 1 / 0

    def skip_first_repeat(batch, results_by_run, replay_cache):
        if not calls or skipped_ids:
            return lock_runs(batch, results_by_run, replay_cache)
        skipped_ids.extend(results_by_run)
        return LockResult({}, {}, set(results_by_run))

    monkeypatch.setattr(passes, "lock_runs", skip_first_repeat)
    cases = [start_body(body, count=index) for index in range(2)]
    advance_all(create_batching_context())

    assert (skipped_ids, get_run(cases[0]).status, calls) == ([get_run(cases[0]).id], "stuck", {0: 2, 1: 1})


def test_bug_after_unwinding_repeats_no_step_or_undo():
    calls = Counter()

    async def body(self):
        with suppress(WorkflowError):
            async with begin_saga() as saga:
                once("notify", calls.update, [self.item.count])
                await saga.run("take", partial(str, self.item.count), undo=record_undo)
                raise WorkflowError
        return self.done if self.item.count != 1 else 1 / 0

    cases = [start_body(body, count=index) for index in range(3)]
    advance_all(create_batching_context())

    assert (calls, get_notes()) == ({0: 1, 1: 1, 2: 1}, ["undo 0", "undo 1", "undo 2"])
    assert [get_run(case).status for case in cases] == ["succeeded", "stuck", "succeeded"]


@pytest.mark.parametrize("is_rolled_back", [False, True])
@pytest.mark.parametrize("target_index", [0, 2], ids=["earlier_run", "later_run"])
def test_event_for_run_in_same_batch_repeats_no_step(target_index, is_rolled_back):
    calls = Counter()

    def send_event():
        with suppress(EventNotAllowed), transaction.atomic():
            CaseFlow.prod.send(cases[target_index])
            transaction.set_rollback(is_rolled_back)

    async def body(self):
        once("notify", calls.update, [self.item.count])
        if self.item.count == 1:
            once("send", send_event)
        await sleep(DAY)

    cases = [start_body(body, count=index) for index in range(3)]
    context = create_batching_context()
    advance_all(context)

    assert (calls, context.fallback_counts) == ({0: 1, 1: 1, 2: 1}, {})
    assert [get_run(case).steps.filter(label="notify").count() for case in cases] == [1, 1, 1]
    assert get_run(cases[target_index]).history.filter(name="prod").exists() != is_rolled_back


def test_event_for_own_new_child_and_deletion_of_completed_leg_repeat_no_step():
    calls = Counter()

    async def body(self):
        once("before", calls.update, ["before"])
        async with begin_saga() as saga:
            handle = saga.run("part", part := once("create", Part.objects.create), undo=record_undo)
            once("confirm", PartFlow.confirm.send, part)
            await handle
            saga.complete()
        once("after", calls.update, ["after"])
        once("delete", part.delete)
        return self.done

    run_ids = [get_run(start_body(body)).id for _ in range(3)]
    context = create_batching_context()
    for _ in range(2):
        passes.advance_runs({run_id: [] for run_id in run_ids}, context)

    assert (calls, context.fallback_counts) == ({"before": 3, "after": 3}, {})
    assert (Case.objects.filter(status="done").count(), Part.objects.count()) == (3, 0)


def test_passes_share_transaction_only_after_three_fast_ones(monkeypatch):
    monkeypatch.setattr("sagas.services.batching._SLOW_SECONDS", 3600)
    transactions = []

    def body(self):
        transactions.append(connection.atomic_blocks[0])
        return self.done

    for _ in range(8):
        start_body(body)
    advance_all(WorkerContext())

    assert list(Counter(transactions).values()) == [1, 1, 1, 5]


def test_slow_passes_never_share_transaction(monkeypatch):
    monkeypatch.setattr("sagas.services.batching._SLOW_SECONDS", 0)
    transactions = []

    def body(self):
        transactions.append(connection.atomic_blocks[0])
        return self.done

    for _ in range(8):
        start_body(body)
    advance_all(WorkerContext())

    assert list(Counter(transactions).values()) == [1] * 8


def start_fan_out(child_count, after_children=lambda: None):
    async def body(self):
        parts = once("create", lambda: [Part.objects.create() for _ in range(child_count)])
        handles = [run("child", part) for part in parts]
        after_children()
        await when_all(handles)

    return start_body(body)


def test_unbatched_fan_out_locks_later_children_together():
    def count_engine_queries(child_count):
        run_id = get_run(start_fan_out(child_count)).id
        with CaptureQueriesContext(connection) as queries:
            passes.advance_runs({run_id: []}, WorkerContext())
        assert Run.objects.filter(parent_id=run_id).count() == child_count
        return len(queries) - child_count  # each row has its own INSERT

    assert count_engine_queries(20) == count_engine_queries(40)


@pytest.mark.parametrize("is_step", [False, True])
def test_unbatched_fan_out_sees_buffered_children_and_is_not_repeated_after_failed_step(is_step):
    child_counts = []

    def use_children():
        count_children = Run.objects.filter(parent_id__isnull=False).count
        child_counts.append(once("count", count_children) if is_step else count_children())
        with suppress(WorkflowError):
            fail_step_after_write(None)

    case = start_fan_out(20, use_children)
    advance_all(WorkerContext())

    assert (child_counts, get_notes(), get_run(case).status) == ([20], [], "waiting")
