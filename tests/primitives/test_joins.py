from contextlib import suppress
from functools import partial

import pytest
from django.db import transaction

from sagas import (
    JoinError,
    JoinTimeout,
    Losers,
    WorkflowCancelled,
    WorkflowError,
    begin_saga,
    cancel,
    first_finished,
    once,
    run,
    sleep,
    when,
    when_all,
    when_any,
)
from sagas.models import Job, Run
from sagas.testing import settle
from tests.apps.replay_app.effects import (
    call_service,
    external_calls,
    record_undo,
    revert_call,
    write_and_decline,
    write_note,
)
from tests.apps.replay_app.models import Line, Part
from tests.apps.replay_app.workflows import PartFlow
from tests.support.body_utils import (
    DAY,
    create_case,
    create_part,
    get_body_error,
    get_body_result,
    get_notes,
    get_part_statuses,
    get_run,
    run_body,
    send_and_settle,
    send_results,
    start_body,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def build_join_body(join, names="ab", **options):
    async def body(self):
        try:
            async with begin_saga() as saga:
                result = await join(*[start_leg(name, saga) for name in names], **options)
                handles = result if isinstance(result, list) else [result]
                once("joined", write_note, " ".join(["joined", *(getattr(each, "label", "all") for each in handles)]))
                saga.complete()
        except WorkflowError as error:
            self.item.text = f"{type(error).__name__}: {error.message}"
            return self.failed
        return self.done

    return body


def test_when_all_waits_for_all_legs_and_completed_saga_runs_no_undo():
    case = run_body(build_join_body(when_all))
    send_and_settle(case, "b")
    assert (case.status, get_run(case).status, get_notes()) == ("working", "waiting", [])
    send_and_settle(case, "a")
    assert (case.status, get_notes()) == ("done", ["joined all"])


def test_leg_failure_defers_compensation_until_all_legs_settle():
    case = run_body(build_join_body(when_all, "abcd"))
    send_and_settle(case, "d", "!b", "a")
    assert (case.status, get_part_statuses()["c"], get_notes()) == ("working", "pending", [])
    send_and_settle(case, "c")
    assert get_notes() == ["undo d", "undo c", "undo a"]
    assert case.text == "JoinError: 1 of 4 failed: b (none to be had)"


def test_join_error_lists_errors_in_start_order():
    async def body(self):
        a, b = run("a", partial(write_and_decline, "a")), run("b", partial(write_and_decline, "b"))
        try:
            await when_all(b, run("c", partial(write_note, "c")), a)
        except JoinError as error:
            return [(type(each).__name__, each.code, each.message[-1]) for each in error.errors]

    assert get_body_result(body) == [("Declined", 51, "a"), ("Declined", 51, "b")]
    assert get_notes() == ["c"]


def test_results_follow_argument_order_and_child_returns_reloaded_row():
    async def body(self):
        function_leg, child, activity_leg = (
            run("now", partial(write_note, "now")),
            start_leg("a"),
            run("outer", call_service("outer")),
        )
        activity_result, row, function_result = await when_all(activity_leg, child, function_leg)
        write_note(f"{activity_result} {row.status} {function_result}")

    send_and_settle(run_body(body), "a")
    assert get_notes() == ["now", "outer confirmed now"]


def test_empty_join_returns_immediately():
    async def body(self):
        return await when_all([]), await when_all(), await when(0, [])

    assert get_body_result(body) == ([], (), [])


def test_legs_started_in_loop_are_compensated_individually():
    async def body(self):
        async with begin_saga() as saga:
            legs = []
            for line in self.item.lines.order_by("pk"):
                row = once("make", lambda: Part.objects.create(name=line.name))  # noqa: B023
                legs.append(saga.run("reservation", row, undo=record_undo))
            await when_all(legs)
            saga.complete()

    case = start_body(body)
    Line.objects.bulk_create(Line(case=case, name=name) for name in "abc")
    settle()
    send_and_settle(case, "c", "!b", "a")
    assert (case.status, get_notes()) == ("failed", ["undo c", "undo a"])


def test_loser_is_cancelled_and_compensated_before_join_returns():
    case = run_body(build_join_body(when_any))
    send_and_settle(case, "b")
    assert (case.status, get_notes(), get_part_statuses()["a"]) == ("done", ["undo a", "joined b"], "withdrawn")
    assert PartFlow.available_events(Part.objects.get(name="a")) == []
    assert not Job.objects.exists()


def test_when_any_ignores_failed_leg_and_does_not_compensate_it():
    case = run_body(build_join_body(when_any))
    send_and_settle(case, "!a")
    assert case.status == "working"
    send_and_settle(case, "b")
    assert get_notes() == ["joined b"]


def test_winners_are_in_completion_order_and_succeeded_loser_is_compensated():
    case = run_body(build_join_body(partial(when, 2), "abc"))
    send_results("c", "a", "b")
    settle(case)
    assert get_notes() == ["undo b", "joined c a"]


def test_unreachable_quorum_fails_after_all_legs_settle():
    case = run_body(build_join_body(partial(when, 2), "abc"))
    send_and_settle(case, "!a", "!b")
    assert case.status == "working"
    send_and_settle(case, "c")
    assert (case.status, get_notes()) == ("failed", ["undo c"])
    assert case.text.startswith("JoinError: 2 of 3 failed: a")


@pytest.mark.parametrize("required_count", [3, -1, 1.0, True])
def test_invalid_quorum_marks_run_stuck(required_count):
    assert f"from 0 to 2, the number of handles; got {required_count!r}" in get_body_error(
        build_join_body(partial(when, required_count))
    )
    assert not Part.objects.exists()


def test_when_all_rejects_losers_argument():
    assert "losers" in get_body_error(build_join_body(when_all, losers=Losers.CONTINUE))


def test_detached_losers_continue_after_parent_without_changing_winner():
    winners = set()

    async def body(self):
        async with begin_saga() as saga:
            winner = await when_any(
                start_leg("a", saga), start_leg("b", saga), start_leg("c", saga), losers=Losers.CONTINUE
            )
            winners.add(winner.label)
            await start_leg("gate")
            saga.complete()
        return self.done

    case = run_body(body)
    send_and_settle(case, "b", "a", "gate")
    assert (case.status, winners, get_part_statuses()["c"]) == ("done", {"b"}, "pending")
    send_and_settle(case, "c")
    assert (get_part_statuses()["c"], get_notes()) == ("confirmed", [])


def test_rejoined_losers_are_compensated_by_their_scope():
    async def body(self):
        async with begin_saga() as saga:
            legs = [start_leg(name, saga) for name in "abc"]
            await when_any(legs, losers=Losers.CONTINUE)
            await when_all(legs)

    case = run_body(body)
    send_results("b", "c")
    settle()
    send_and_settle(case, "a")
    assert get_notes() == ["undo c", "undo b", "undo a"]


def test_awaiting_succeeded_loser_raises_workflow_cancelled():
    async def body(self):
        a, b = (run(name, partial(str, name)) for name in "ab")
        await when_any(a, b)
        try:
            await b
        except WorkflowCancelled as error:
            return error.message

    assert get_body_result(body) == "b lost its join and was cancelled"


def test_winner_is_compensated_when_saga_fails_later():
    async def body(self):
        async with begin_saga() as saga:
            await when_any(start_leg("a", saga), start_leg("b", saga))
            await start_leg("c", saga)
            saga.complete()

    send_and_settle(run_body(body), "a", "!c")
    assert get_notes() == ["undo b", "undo a"]


def test_losers_are_compensated_once_in_depth_first_order():
    async def inner_body(self):
        async with begin_saga() as saga:
            await saga.run("deep", partial(str, "deep"), undo=record_undo)
            await start_leg("person", saga)

    async def middle_body(self):
        async with begin_saga() as saga:
            await saga.run("middle", partial(str, "middle"), undo=record_undo)
            await saga.run("inner", once("inner", create_case, inner_body, name="inner"), undo=record_undo)

    async def body(self):
        async with begin_saga() as saga:
            nested = saga.run("nested", once("nested", create_case, middle_body, name="nested"), undo=record_undo)
            winner = await when_any(nested, start_leg("late", saga), start_leg("quick", saga))
            saga.complete()
        write_note(winner.label)
        return self.done

    case = run_body(body)
    send_results("quick", "late")
    settle(case)
    expected_order = ["person", "deep", "inner", "middle", "late", "nested"]
    assert get_notes() == [*(f"undo {name}" for name in expected_order), "quick"]
    assert not Run.objects.filter(finished_at=None).exists()


def test_undo_activity_of_loser_finishes_before_join_returns():
    async def body(self):
        async with begin_saga() as saga:
            await when_any(start_leg("a", saga, revert_call), start_leg("b", saga, revert_call))
            await call_service("after")
            saga.complete()

    send_and_settle(run_body(body), "a")
    assert external_calls == ["recall b", "after"]


def test_first_finished_returns_failed_leg_without_cancelling_others():
    async def body(self):
        a, b = start_leg("a"), start_leg("b")
        first = await first_finished(a, b)
        try:
            await first
        except WorkflowError as error:
            once("first", write_note, f"{first.label}: {error.message}")
        write_note((await a).status)

    case = run_body(body)
    send_and_settle(case, "!b", "a")
    assert get_notes() == ["b: none to be had", "confirmed"]


def test_first_finished_in_loop_returns_legs_in_completion_order():
    async def body(self):
        pending_handles = [start_leg(name) for name in "abc"]
        while pending_handles:
            first = await first_finished(pending_handles)
            pending_handles.remove(first)
            once("record", write_note, first.label)
        return self.done

    case = run_body(body)
    send_and_settle(case, "c")
    send_results("b", "a")
    settle(case)
    assert (case.status, get_notes()) == ("done", ["c", "b", "a"])


def test_join_timeout_cancels_unsettled_legs_and_raises(clock):
    case = run_body(build_join_body(when_all, timeout=DAY))
    send_and_settle(case, "a")
    clock.shift(DAY)
    settle(case)
    assert (case.text, get_part_statuses()["b"]) == ("JoinTimeout: when_all timed out waiting for b", "withdrawn")
    assert get_notes() == ["undo b", "undo a"]


def test_join_decided_before_timeout_deletes_its_job():
    send_and_settle(run_body(build_join_body(when_all, timeout=DAY)), "a", "b")
    assert not Job.objects.exists()


def test_caught_timeout_is_raised_again_on_replay(clock):
    async def body(self):
        try:
            await when_any(start_leg("a"), timeout=DAY)
        except JoinTimeout:
            await start_leg("fallback")
            return self.done

    case = run_body(body)
    clock.shift(DAY)
    settle()
    send_and_settle(case, "fallback")
    assert case.status == "done"


def test_cancelled_child_raises_workflow_cancelled():
    async def body(self):
        try:
            await start_leg("a")
        except WorkflowCancelled as error:
            write_note(error.message)

    run_body(body)
    cancel(PartFlow.run_for(Part.objects.get()))
    settle()
    assert get_notes() == ["withdrawn"]


def test_live_run_without_parent_is_attached_as_child():
    row = Part.objects.create(name="a")
    child = PartFlow.start(row)

    async def body(self):
        await run("a", row)
        return self.done

    case = run_body(body)
    assert Run.objects.get(pk=child.pk).parent == get_run(case)
    assert "already a leg" in get_body_error(body)
    send_and_settle(case, "a")
    assert case.status == "done"
    assert '"a"' in get_body_error(body)


def test_step_can_send_event_to_leg_started_in_same_pass():
    async def body(self):
        row = create_part("a")
        handle = run("a", row)
        once("confirm", lambda: PartFlow.confirm.send(row))
        return (await handle).status

    assert get_body_result(body) == "confirmed"


def test_step_can_read_returned_row_after_it_registers_commit_callback():
    def get_status(row):
        transaction.on_commit(lambda: None)
        return row.status

    async def body(self):
        handle = run("a", row := create_part("a"))
        once("read", lambda: get_status(row))
        once("confirm", PartFlow.confirm.send, row)
        return (await handle).status

    assert get_body_result(body) == "confirmed"


def test_unawaited_leg_marks_run_stuck_at_complete_or_return():
    async def complete_without_await(self):
        async with begin_saga() as saga:
            start_leg("hotel", saga)
            saga.complete()

    async def return_without_await(self):
        start_leg("hotel")
        return self.done

    async def complete_after_sibling_failure(self):
        async with begin_saga() as saga:
            start_leg("hotel", saga)
            with suppress(WorkflowError):
                await saga.run("flight", partial(write_and_decline, "flight"))
            saga.complete()

    for body in (complete_without_await, return_without_await, complete_after_sibling_failure):
        assert 'The leg "hotel" (started at tests/' in get_body_error(body)
    assert not Part.objects.exists()


def test_legs_unawaited_because_of_failure_are_cancelled_without_error():
    async def body(self):
        a, b = start_leg("a"), start_leg("b")
        try:
            await a
            await b
        except WorkflowError:
            return self.done

    case = run_body(body)
    send_and_settle(case, "!a")
    assert (case.status, get_part_statuses()["b"]) == ("done", "withdrawn")


@pytest.mark.parametrize("create_awaitable", [lambda: when_all([]), lambda: sleep(DAY), lambda: call_service("x")])
def test_missing_await_marks_run_stuck(create_awaitable):
    async def body(self):
        create_awaitable()
        return self.done

    assert "await" in get_body_error(body)


def test_reading_result_before_await_marks_run_stuck():
    async def body(self):
        return run("a", partial(str, "a")).result

    assert '"a" has no result yet' in get_body_error(body)


def test_join_rejects_non_handle_arguments():
    async def body(self):
        await when_all(create_part("a"), create_part("b"))

    assert "was given Part. Pass handles" in get_body_error(body)
