"""Work that is deferred, or interrupted by an unrelated error, is still executed."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
from django.db import transaction

from sagas import begin_saga, cancel, once, restart, run, sleep, wait_for, when_any
from sagas.runners.worker import Worker
from sagas.services import pass_transactions, passes
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import call_service, external_calls, stub_activity, write_note
from tests.apps.replay_app.models import Part
from tests.apps.replay_app.workflows import CaseFlow, PartFlow
from tests.support.body_utils import (
    DAY,
    create_case,
    get_body_error,
    get_notes,
    get_run,
    run_body,
    send_results,
    settle_until_stuck,
    start_body,
    start_leg,
)


def test_group_continues_after_batch_timeout_defers_run(transaction_mode, monkeypatch):
    async def body(self):
        async with begin_saga() as saga:
            await saga.map("each", call_service, ["a", "b", "c"], concurrency=1)
            saga.complete()
        return self.done

    cases = [start_body(body), start_body(body)]
    monkeypatch.setattr(pass_transactions, "_MAX_BATCH_SECONDS", -1)
    settle(*cases)
    assert [case.status for case in cases] == ["done", "done"]
    assert sorted(external_calls) == list("aabbcc")


@pytest.mark.parametrize(
    "exit_state",
    [cancel, partial(restart, force=True), lambda run: CaseFlow.move_on.send(run.item)],
    ids=["cancel", "restart", "event"],
)
def test_undo_due_while_run_is_stuck_executes_on_state_exit(transaction_mode, monkeypatch, exit_state):
    async def body(self):
        if not get_notes():
            async with begin_saga() as saga:
                await when_any(start_leg("loser", saga), sleep(timedelta(0)))

    case = start_body(body)
    run = get_run(case)
    for _ in range(2):
        passes.advance_runs({run.id: []})
    assert get_run(case).status == "unwinding"
    with monkeypatch.context() as patch:
        patch.setitem(CaseFlow.workflow_definition.bodies, "working", lambda self: 1 / 0)
        CaseFlow.prod.send(case)
        assert "ZeroDivisionError" in settle_until_stuck(case)
    assert get_notes() == []

    exit_state(run)
    settle()
    assert get_notes() == ["undo loser"]
    assert get_run(case).status in ("cancelled", "waiting")


def test_timer_reads_child_started_in_same_pass(transaction_mode, monkeypatch, clock):
    def remind(self):
        write_note(PartFlow.run_for(Part.objects.get(name="b")).status)

    async def body(self):
        async with begin_saga() as saga:
            await saga.map("each", lambda row: row, Part.objects.order_by("pk"), concurrency=1)

    timer = replace(PartFlow.workflow_definition.timers["pending"]["remind"], method=remind)
    monkeypatch.setitem(CaseFlow.workflow_definition.timers, "working", {"remind": timer})
    Part.objects.bulk_create([Part(name="a"), Part(name="b")])
    case = run_body(body)
    send_results("a")
    clock.shift(100 * DAY)
    settle(case)
    assert get_notes() == ["waiting"]


@pytest.mark.parametrize("drain", [settle, lambda: Worker().run(until_idle=True)], ids=["settle", "worker"])
def test_on_commit_callback_error_is_logged_and_affects_no_run(transactional_db, caplog, drain):
    callback_keys = []

    def body(self):
        once("fails", transaction.on_commit, partial(divmod, 1, 0))
        once("works", transaction.on_commit, partial(callback_keys.append, self.item.pk))
        return self.done

    cases = [start_body(body), start_body(body)]
    drain()
    assert sorted(callback_keys) == [case.pk for case in cases]
    assert [get_run(case).status for case in cases] == ["succeeded"] * 2
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError] * 2


def test_lazy_result_that_fails_to_serialize_marks_activity_stuck(transaction_mode):
    async def body(self):
        await stub_activity()

    with replace_activity(stub_activity, lambda: Part.objects.prefetch_related("nothing")):
        Part.objects.create()
        assert "Cannot find 'nothing'" in settle_until_stuck(start_body(body))


def test_system_exit_in_body_marks_run_stuck_without_stopping_worker(transaction_mode):
    def body(self):
        raise SystemExit(1)

    assert "SystemExit" in get_body_error(body)


def test_nested_body_can_attach_run_from_same_batch_as_child(transaction_mode):
    async def wait_for_event(self):
        await wait_for(self.poke)
        return self.done

    async def attach_child(self):
        await run("child", child_case)

    def send_event(self):
        CaseFlow.start(parent_case)
        CaseFlow.move_on.send(parent_case)
        return self.done

    child_case, parent_case = start_body(wait_for_event), create_case(attach_child)
    start_body(send_event)
    settle(child_case)
    assert (get_run(child_case).parent, child_case.status) == (get_run(parent_case), "dropped")
