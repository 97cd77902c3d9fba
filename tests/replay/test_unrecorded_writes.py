"""Writes outside ``once``, and awaitables that the engine does not support."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest
from django.db import IntegrityError, connection, transaction

from sagas import WorkflowError, begin_saga, once, run, sleep, when_all
from sagas.testing import settle, undos_run
from tests.apps.replay_app.effects import (
    call_service,
    delete_row,
    external_calls,
    injected_errors,
    record_undo,
    revert_call,
    write_and_decline,
    write_note,
)
from tests.apps.replay_app.models import Case, Note, Part
from tests.apps.replay_app.workflows import PartFlow
from tests.support.body_utils import (
    DAY,
    force_replay,
    get_body_error,
    get_body_result,
    get_notes,
    get_part_statuses,
    get_run,
    run_body,
    send_and_settle,
    send_results,
    settle_until_stuck,
    start_body,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def insert_with_raw_sql():
    with connection.cursor() as cursor:
        cursor.execute("/* hint */ insert into replay_app_note (text) values ('raw')")


@pytest.mark.parametrize(
    "write",
    [
        lambda: Note.objects.create(text="unrecorded"),
        lambda: Case.objects.update(text="unrecorded"),
        lambda: Note.objects.bulk_create([Note(text="unrecorded")]),
        lambda: Case.objects.get().save(),
        insert_with_raw_sql,
    ],
    ids=["create", "update", "bulk", "save", "raw"],
)
@pytest.mark.parametrize("wait", [lambda: sleep(DAY), lambda: when_all([])], ids=["parks", "passes"])
def test_write_before_wait_marks_run_stuck_with_call_site(write, wait):
    async def body(self):
        write()
        await wait()

    assert (
        f"wrote to the database at tests/replay/test_unrecorded_writes.py:{get_line_number(write)}"
        in get_body_error(body)
    )
    assert (get_notes(), Case.objects.get().text) == ([], "")


def get_line_number(write):
    return write.__code__.co_firstlineno + 2 * (write is insert_with_raw_sql)


def test_event_and_on_commit_callback_before_wait_count_as_writes():
    row = Part.objects.create(name="a")
    PartFlow.start(row)

    async def body(write, self):
        write()
        await sleep(DAY)

    assert "outside once()" in get_body_error(partial(body, partial(PartFlow.confirm.send, row)))
    assert "on_commit" in get_body_error(partial(body, partial(transaction.on_commit, print)))
    assert get_part_statuses() == {"a": "pending"}


def test_reads_and_writes_after_last_await_are_allowed():
    async def body(self):
        with transaction.atomic():
            Case.objects.get_or_create(pk=self.item.pk)
        await start_leg("a")
        write_note("direct")
        once("step", write_note, "step")
        self.item.count += 1
        self.item.save()
        return self.done

    case = run_body(body)
    send_and_settle(case, "a")
    assert (case.status, case.count, get_notes()) == ("done", 1, ["direct", "step"])


@pytest.mark.parametrize("undo", [record_undo, revert_call], ids=["function", "activity"])
@pytest.mark.parametrize("has_parked_child", [False, True])
def test_unrecorded_writes_commit_once_when_scopes_unwind(undo, has_parked_child):
    async def body(self):
        with suppress(WorkflowError):
            async with begin_saga() as outer:
                await outer.run("a", call_service("a"), undo=undo)
                async with begin_saga() as inner:
                    if has_parked_child:
                        start_leg("child", inner, None)
                    await start_leg("b", inner, undo)
                    once("before", write_note, "before")
                    self.item.favourite = Note.objects.create(text="direct")
                    self.item.count += 1
                    once("after", write_note, "after")
                    call_service("enqueued").enqueue()
                    raise WorkflowError
        write_note("last")
        return self.done

    case = run_body(body)
    send_and_settle(case, "b")
    assert (case.status, case.count, case.favourite.text) == ("done", 1, "direct")
    assert [text for text in get_notes() if "undo" not in text] == ["before", "direct", "after", "last"]
    assert [text[-1] for text in get_notes() + external_calls if text.startswith(("undo", "recall"))] == ["b", "a"]
    assert external_calls.count("enqueued") == 1
    assert get_part_statuses().get("child") == ("withdrawn" if has_parked_child else None)


def test_function_undos_execute_after_unrecorded_writes():
    async def body(self):
        async with begin_saga() as outer:
            await start_leg("a", outer)
            async with begin_saga() as inner:
                row = await start_leg("b", inner, delete_row)
                write_note(f"direct {row.name}")
            write_note("between")
        write_note("last")
        return self.done

    case = run_body(body)
    send_and_settle(case, "a", "b")
    assert (get_run(case).status, get_part_statuses()) == ("succeeded", {"a": "confirmed"})
    assert (get_notes(), undos_run(case)) == (["direct b", "between", "undo a", "last"], ["b", "a"])


@pytest.mark.parametrize("outer_undo", [record_undo, revert_call], ids=["fails", "waits"])
def test_inner_undo_executes_once_when_outer_compensation_is_deferred(outer_undo):
    injected_errors["undo a"] = [OSError()] * 3

    async def body(self):
        async with begin_saga() as outer:
            await outer.run("a", call_service("a"), undo=outer_undo)
            async with begin_saga() as inner:
                await inner.run("b", call_service("b"), undo=record_undo)
                write_note("direct")
        return self.done

    case = run_body(body)
    assert (get_run(case).status, undos_run(case)) == ("succeeded", ["b", "a"])
    assert sorted(get_notes()) == ["direct", *["undo a"] * (outer_undo is record_undo), "undo b"]


def test_wait_after_write_and_scope_exit_marks_run_stuck_without_compensation():
    async def body(self):
        async with begin_saga() as saga:
            await saga.run("a", call_service("a"), undo=record_undo)
            write_note("unrecorded")
        await sleep(DAY)

    assert "outside once()" in get_body_error(body)
    assert get_notes() == []


def test_write_in_except_block_after_compensation_commits_once():
    async def body(self):
        try:
            async with begin_saga() as saga:
                await when_all(start_leg("a", saga, revert_call), start_leg("b", saga))
        except WorkflowError:
            write_note("apology")

    send_and_settle(run_body(body), "a", "!b")
    assert (external_calls, get_notes()) == (["recall a"], ["apology"])


def test_failed_step_rolls_back_writes_and_raises_again_on_replay():
    async def body(self):
        with suppress(WorkflowError):
            once("refuse", write_and_decline, "lost")
            return
        await start_leg("a")
        write_note("caught")

    send_and_settle(run_body(body), "a")
    assert get_notes() == ["caught"]


def test_unexpected_step_exception_can_be_caught_only_after_last_wait():
    async def body(should_wait, self):
        with suppress(IntegrityError):
            once("duplicate", Case.objects.create, pk=self.item.pk)
        if should_wait:
            await sleep(DAY)
        return write_note("continued")

    assert get_body_result(partial(body, False)) == "continued"
    assert "Raise a WorkflowError from the step" in get_body_error(partial(body, True))


def test_exception_in_one_body_does_not_affect_other_runs_in_batch():
    def body(self):
        once("step", write_note, str(self.item.count))
        return 1 / self.item.count and self.done

    cases = [start_body(body, count=count) for count in (1, 0, 2)]
    assert "ZeroDivisionError" in settle_until_stuck(*cases)
    assert ([case.status for case in cases], sorted(get_notes())) == (["done", "working", "done"], ["1", "2"])


def test_wait_inside_atomic_marks_run_stuck_with_hint():
    async def body(self):
        with transaction.atomic():
            await sleep(DAY)

    assert "inside transaction.atomic()" in get_body_error(body)


async def raise_cancelled_error():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    "create_awaitable",
    [partial(asyncio.sleep, 0), partial(asyncio.sleep, 1), raise_cancelled_error, Note.objects.acount],
)
def test_awaiting_asyncio_or_async_orm_marks_run_stuck_with_hint(create_awaitable):
    async def body(self):
        async with begin_saga() as saga:
            await saga.run("a", call_service("a"), undo=record_undo)
            await create_awaitable()

    assert "Use the synchronous ORM, sagas.sleep()" in get_body_error(body)
    assert get_notes() == []


def test_step_cannot_start_legs_or_steps():
    assert "inside a step" in get_body_error(lambda self: once("outer", lambda: once("inner", str)))
    assert "inside a step" in get_body_error(lambda self: once("outer", lambda: run("inner", partial(str))))


def test_write_before_already_settled_wait_marks_run_stuck():
    async def body(self):
        a, b = start_leg("a"), start_leg("b")
        await a
        write_note("unrecorded")
        await b

    case = run_body(body)
    send_results("b")
    settle()
    force_replay(case)
    send_results("a")
    assert "outside once()" in settle_until_stuck()
    assert get_notes() == []
