from functools import partial

import pytest

from sagas import JoinError, WorkflowError, begin_saga, branch, cancel, once, retry
from sagas.models import Compensation, Job, Run
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import (
    Declined,
    call_fallible_service,
    call_service,
    external_calls,
    injected_errors,
    record_undo,
    revert_call,
    stub_undo,
    write_and_decline,
    write_note,
)
from tests.apps.replay_app.models import Line, Part
from tests.support.body_utils import (
    create_part,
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


def build_map_body(fn, items, undo=record_undo, **options):
    async def body(self):
        try:
            async with begin_saga() as saga:
                results = await saga.map("each", fn, items, undo=undo, **options)
                self.item.text = " ".join(getattr(each, "name", each) for each in results)
                saga.complete()
        except WorkflowError as error:
            self.item.text = f"{type(error).__name__}: {error.message}"
            return self.failed
        return self.done

    return body


def get_started_names():
    keys = Run.objects.filter(workflow="replay_app.PartFlow").values_list("object_id", flat=True)
    return "".join(sorted(Part.objects.filter(pk__in=list(keys)).values_list("name", flat=True)))


def test_parallel_returns_results_in_branch_order_for_all_work_types():
    async def body(self):
        async with begin_saga() as saga:
            row, activity_result, function_result = await saga.parallel(
                branch("row", create_part("a")),
                branch("activity", call_service("b")),
                branch("function", partial(str, "c")),
            )
            saga.complete()
        write_note(f"{row.status} {activity_result} {function_result}")

    send_and_settle(run_body(body), "a")
    assert get_notes() == ["confirmed b c"]


def test_map_returns_results_in_item_order():
    case = run_body(build_map_body(create_part, list("abc")))
    send_and_settle(case, "c", "a", "b")
    assert (case.status, case.text) == ("done", "a b c")


def test_map_of_no_items_returns_empty_list():
    async def body(self):
        async with begin_saga() as saga:
            return await saga.map("each", call_service, [])

    assert get_body_result(body) == []


def test_branches_start_in_order_as_slots_become_free():
    case = run_body(build_map_body(create_part, list("abcde"), concurrency=2))
    assert get_started_names() == "ab"
    send_and_settle(case, "b")
    assert get_started_names() == "abc"
    send_and_settle(case, "!c")
    assert get_started_names() == "abcd"


def test_concurrency_one_serializes_activities_and_functions():
    def create_work(name):
        return call_service(name) if name in "ad" else partial(call_service.func, name)

    assert run_body(build_map_body(create_work, list("abcde"), concurrency=1)).text == "a b c d e"
    assert external_calls == list("abcde")


def test_group_waits_for_all_branches_and_reports_failed_ones():
    injected_errors.update(b=[Declined(1, reason="b")], d=[ValueError("d")] * 2)

    async def body(self):
        try:
            async with begin_saga() as saga:
                await saga.parallel(
                    *[branch(f"to {name}", call_fallible_service(name), record_undo) for name in "abcd"], concurrency=2
                )
        except JoinError as error:
            return error.message, [type(each).__name__ for each in error.errors]

    message, error_types = get_body_result(body)
    assert [name for name in "abcd" if f"to {name}" in message] == ["b", "d"]
    assert (error_types, get_notes()) == (["Declined", "ActivityError"], ["undo c", "undo a"])


def test_fail_fast_raises_branch_error_and_skips_queued_branches():
    injected_errors["b"] = [Declined(1, reason="b")]
    case = run_body(build_map_body(call_service, list("abcd"), concurrency=1, fail_fast=True))
    assert (case.text, external_calls, get_notes()) == ("Declined: declined with 1: b", ["a", "b"], ["undo a"])
    assert not Job.objects.exists()


def test_fail_fast_stops_at_failed_function_branch():
    case = run_body(
        build_map_body(
            lambda name: partial(write_and_decline if name == "b" else write_note, name), list("abc"), fail_fast=True
        )
    )
    assert (case.status, get_notes()) == ("failed", ["a", "undo a"])


def test_fail_fast_cancels_running_children_and_compensates_succeeded_child():
    case = run_body(build_map_body(create_part, list("abcd"), concurrency=3, fail_fast=True))
    send_results("!b", "c")
    settle(case)
    assert case.text == "WorkflowError: none to be had"
    assert get_part_statuses() == {"a": "withdrawn", "b": "refused", "c": "confirmed", "d": "pending"}
    assert sorted(get_notes()) == ["undo a", "undo c"]


def test_replay_during_group_compensation_does_not_mark_run_stuck():
    injected_errors.update({"b": [Declined(1, reason="b")], "undo a": [OSError()] * 99})

    async def body(self):
        async with begin_saga() as saga:
            try:
                await saga.map("each", call_service, ["a", "b"], undo=record_undo, concurrency=1, fail_fast=True)
            except Declined:
                await call_service("after")
        return self.done

    case = start_body(body)
    settle_until_stuck()
    force_replay(case)
    assert not get_run(case).is_body_stuck
    injected_errors.clear()
    retry(get_run(case))
    settle(case)
    assert (case.status, get_notes()) == ("done", ["undo a"])


def test_group_undos_run_concurrently_as_one_stack_entry():
    running_counts = []

    def count_running(result):
        running_counts.append(Compensation.objects.filter(status="running").count())
        external_calls.append("group")

    async def body(self):
        async with begin_saga() as saga:
            await saga.run("first", partial(str, "first"), undo=revert_call)
            await saga.map("each", lambda number: partial(str, number), range(7), undo=stub_undo, concurrency=3)
            await saga.run("last", partial(str, "last"), undo=revert_call)

    with replace_activity(stub_undo, count_running):
        run_body(body)
    assert max(running_counts) == 3
    assert external_calls == ["recall last", *["group"] * 7, "recall first"]


def test_retried_group_undos_respect_concurrency_limit():
    running_counts = []

    def fail_undo(result):
        raise ConnectionError

    async def body(self):
        async with begin_saga() as saga:
            await saga.map("each", lambda number: partial(str, number), range(5), undo=stub_undo, concurrency=2)

    case = start_body(body)
    with replace_activity(stub_undo, fail_undo):
        settle_until_stuck(case)
    assert Compensation.objects.filter(status="stuck").count() == 5
    retry(get_run(case))
    with replace_activity(
        stub_undo, lambda result: running_counts.append(Compensation.objects.filter(status="running").count())
    ):
        settle(case)
    assert (len(running_counts), max(running_counts)) == (5, 2)


def test_cancellation_neither_starts_nor_compensates_queued_branches():
    case = run_body(build_map_body(create_part, list("abc"), concurrency=1))
    send_and_settle(case, "a")
    cancel(get_run(case))
    settle()
    assert (get_run(case).status, get_started_names(), get_notes()) == ("cancelled", "ab", ["undo b", "undo a"])


@pytest.mark.parametrize("convert_items", [lambda lines: lines, list], ids=["queryset", "list"])
def test_map_items_are_recorded(convert_items):
    async def body(self):
        async with begin_saga() as saga:
            names = await saga.map(
                "each", lambda line: call_service(line.name), convert_items(self.item.lines.order_by("pk"))
            )
            await start_leg("gate")
            saga.complete()
        write_note(" ".join(names))

    case = start_body(body)
    Line.objects.bulk_create(Line(case=case, name=name) for name in "ab")
    settle()
    Line.objects.create(case=case, name="late")
    send_and_settle(case, "gate")
    assert (get_notes(), sorted(external_calls)) == (["a b"], ["a", "b"])


def test_groups_repeat_in_loop():
    async def body(self):
        results = []
        async with begin_saga() as saga:
            for name in once("names", list, "aab"):
                results += await saga.map("each", call_service, [name])
                results += await saga.parallel(branch("x", call_service(name)), branch("y", call_service(name.upper())))
            saga.complete()
        return "".join(results)

    assert get_body_result(body) == "aaAaaAbbB"
    assert len(external_calls) == 9


@pytest.mark.parametrize("concurrency", [0, -1, 1.5, True, "2"])
def test_concurrency_must_be_positive_integer(concurrency):
    assert "must be a positive integer" in get_body_error(build_map_body(call_service, ["a"], concurrency=concurrency))


def test_parallel_rejects_single_branch():
    async def body(self):
        async with begin_saga() as saga:
            await saga.parallel(branch("only", call_service("a")))

    assert "at least two branches" in get_body_error(body)


def test_unawaited_group_marks_run_stuck():
    async def body(self):
        async with begin_saga() as saga:
            saga.map("each", call_service, ["a"])
            saga.complete()

    assert "saga.map() at tests/primitives/test_groups.py" in get_body_error(body)
