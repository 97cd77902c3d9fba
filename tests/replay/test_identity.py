"""Matching of calls to records when the data or the code changes while a run is parked."""

from contextlib import suppress
from functools import partial
from uuid import uuid4

import pytest
from django.utils import timezone

from sagas import WorkflowError, begin_saga, once, patched, run, start_task, wait_for, when_all
from sagas.testing import settle
from tests.apps.replay_app.effects import (
    Money,
    call_service,
    external_calls,
    record_undo,
    write_and_decline,
    write_note,
)
from tests.apps.replay_app.models import Line, Note, Part
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import (
    force_replay,
    get_body_result,
    get_notes,
    get_part_statuses,
    replace_body,
    run_body,
    send_and_settle,
    send_results,
    settle_until_stuck,
    start_body,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def run_with_lines(body, names="abc"):
    case = start_body(body)
    Line.objects.bulk_create(Line(case=case, name=name) for name in names)
    settle()
    return case


def get_line_name(line):
    return line.name


@pytest.mark.parametrize(
    "step",
    [
        lambda line: once("step", get_line_name, line),
        lambda line: once("step", get_line_name, line=line),
        lambda line: once("step", lambda argument: argument["lines"][0].name, {"lines": [line]}),
        lambda line: once("step", lambda argument: argument.amount.name, Money(line)),
        lambda line: once("step", lambda: line.name),
        lambda line: once("step", lambda row=line: row.name),
        lambda line: once("step", line.serializable_value, "name"),
        lambda line: once("step", partial(get_line_name, line)),
        lambda line: once("step", str, line.name),
        lambda line: once("step", Line.objects.filter(pk=line.pk).get).name,
    ],
    ids=["argument", "keyword", "container", "dataclass", "closure", "default", "owner", "partial", "scalar", "query"],
)
def test_reordered_loop_matches_each_result_to_its_element(step):
    order = [1]

    async def body(self):
        results = [line.name + step(line) for line in list(self.item.lines.order_by("pk"))[:: order[0]]]
        await start_leg("gate")
        write_note(" ".join(results))

    case = run_with_lines(body)
    order[0] = -1
    send_and_settle(case, "gate")
    assert get_notes() == ["cc bb aa"]


def test_reordered_loop_saves_each_assignment_once():
    order = [1]

    async def body(self):
        for line in list(self.item.lines.order_by("pk"))[:: order[0]]:
            self.item.count += 1
            await call_service(line.name)
        count_before_wait = self.item.count
        await start_leg("gate")
        self.item.count += 1
        write_note(str(count_before_wait))

    case = run_with_lines(body)
    order[0] = -1
    send_and_settle(case, "gate")
    assert (case.count, get_notes()) == (4, ["3"])


def test_line_added_while_parked_does_not_join_loop():
    async def body(self):
        legs = []
        for line in self.item.lines.order_by("-pk"):
            self.item.count += len(line.name)
            legs.append(start_leg(line.name))
        await when_all(legs)
        return self.done

    case = run_with_lines(body, "ab")
    Line.objects.create(case=case, name="late")
    send_and_settle(case, "a", "b")
    assert (case.status, case.count, set(get_part_statuses())) == ("done", 2, {"a", "b"})


def test_line_replaced_while_parked_keeps_its_leg():
    async def body(self):
        async with begin_saga() as saga:
            legs = []
            for line in self.item.lines.order_by("-pk"):
                row = once("make", lambda line: Part.objects.create(name=line.name), line)
                legs.append(saga.run("reservation", row, undo=record_undo))
            await when_all(legs)
            saga.complete()
        return self.done

    case = run_with_lines(body, "a")
    Line.objects.all().delete()
    Line.objects.create(case=case, name="other")
    send_and_settle(case, "a")
    assert (case.status, get_part_statuses(), get_notes()) == ("done", {"a": "confirmed"}, [])


def test_recorded_rows_keep_primary_keys_after_deletion():
    async def body(self):
        lines = once("lines", list, self.item.lines.order_by("pk"))
        names = [once("name", get_line_name, line) for line in lines]
        await start_leg("gate")
        write_note(f"{names} {[line.pk for line in lines]}")

    case = run_with_lines(body, "ab")
    keys = list(Line.objects.order_by("pk").values_list("pk", flat=True))
    Line.objects.filter(name="a").delete()
    send_and_settle(case, "gate")
    assert get_notes() == [f"['a', 'b'] {keys}"]


def test_row_deleted_by_step_is_identified_by_primary_key():
    async def body(self):
        row = once("make", Note.objects.create, text="deleted")
        once("delete", row.delete)
        once("report", lambda: write_note(f"deleted {bool(row.pk)}"))
        await call_service("wait")
        await start_leg("gate")

    send_and_settle(run_body(body), "gate")
    assert get_notes() == ["deleted True"]


def test_non_row_arguments_may_change_between_passes_outside_loops():
    async def helper():
        return await run("helper", partial(write_note, str(uuid4())))

    async def body(self):
        first = once("timestamp", str, timezone.now())
        async with begin_saga() as saga:
            with suppress(WorkflowError):
                once("refused", write_and_decline, str(uuid4()))
            try:
                await call_service(str(uuid4()))
                await saga.map("each", call_service, [str(uuid4())])
                await helper()
                raise WorkflowError
            except WorkflowError:
                await run("handler", call_service(str(uuid4())))
            finally:
                once("finally", write_note, str(uuid4()))
            saga.complete()
        await start_leg("gate")
        return first and self.done

    case = run_body(body)
    send_and_settle(case, "gate")
    assert (case.status, len(external_calls), len(get_notes())) == ("done", 3, 2)


def test_identical_calls_are_matched_in_order():
    numbers = iter(range(99))

    async def helper():
        number = once("next", next, numbers)
        await call_service("wait")
        return number

    async def body(self):
        return [await helper(), await helper(), *[once("next", next, numbers) for _ in range(2)]]

    assert get_body_result(body) == [0, 1, 2, 3]


def test_list_mutated_by_step_does_not_affect_identity():
    appended_numbers = []

    async def body(self):
        for number in range(3):
            once("append", appended_numbers.append, number)
            await call_service("wait")

    get_body_result(body)
    assert appended_numbers == [0, 1, 2]


def test_reordered_tasks_match_their_own_records():
    names = ["a", "b"]

    async def await_part(name):
        return (await start_leg(name)).name

    async def body(self):
        write_note(str(await when_all([await_part(name) for name in names])))

    case = run_body(body)
    send_and_settle(case, "a")
    names.reverse()
    send_and_settle(case, "b")
    assert get_notes() == ["['b', 'a']"]


async def original_body(self):
    once("old", write_note, "old")
    await start_leg("a")
    await start_leg("b")
    return self.done


def test_added_step_executes_and_removed_step_marks_run_stuck():
    async def body_with_added_step(self):
        once("new", write_note, "new")
        return await original_body(self)

    async def body_with_removed_step(self):
        await start_leg("a")
        await start_leg("b")

    case = run_body(original_body)
    replace_body(case, body_with_added_step)
    send_and_settle(case, "a")
    assert get_notes() == ["old", "new"]
    replace_body(case, body_with_removed_step)
    send_results("b")
    assert 'did not reach the step "old"' in settle_until_stuck()


def test_call_inserted_before_call_with_same_label_marks_run_stuck():
    async def body(names, self):
        once("step", write_note, names[0])
        if names[1:]:
            once("step", write_note, names[1])
        await start_leg("a")

    case = run_body(partial(body, ["old"]))
    replace_body(case, partial(body, ["new", "old"]))
    send_results("a")
    assert '"step"' in settle_until_stuck()
    assert get_notes() == ["old"]


def test_patched_is_false_only_for_code_already_executed_in_visit():
    async def patched_body(self):
        label = "new" if patched("early") else "old"
        once(label, write_note, label)
        await start_leg("a")
        if patched("late"):
            once("late", write_note, "late")
        await start_leg("b")
        return self.done

    case = run_body(original_body)
    replace_body(case, patched_body)
    send_and_settle(case, "a", "b")
    assert (case.status, get_notes()) == ("done", ["old", "late"])
    Part.objects.update(name="used")
    new_case = run_body(patched_body)
    force_replay(new_case)
    assert get_notes()[2:] == ["new"]


def test_patched_is_evaluated_per_task():
    async def original_code():
        async def task(name):
            await start_leg(name)
            await start_leg(name * 2)

        await when_all(start_task(task("a")), start_task(task("b")))

    async def patched_code():
        async def task(name):
            await start_leg(name)
            once("report", write_note, f"{name} {patched('edit')}")
            await start_leg(name * 2)

        await when_all(start_task(task("a")), start_task(task("b")))

    case = run_body(lambda self: original_code())
    send_and_settle(case, "a")
    replace_body(case, lambda self: patched_code())
    send_and_settle(case, "b")
    assert get_notes() == ["a False", "b True"]


def test_reentering_state_starts_empty_journal():
    def body(self):
        self.item.count += 1
        once("step", write_note, "visit")
        return self.working if self.item.count < 3 else self.done

    assert (run_body(body).count, get_notes()) == (3, ["visit"] * 3)


def test_calls_that_differ_only_in_frozendict_argument_keep_their_results_when_reordered():
    names, results = ["a", "b"], []

    def get_name(options):
        return options["name"]

    async def body(self):
        values = {name: once("name", get_name, frozendict(name=name)) for name in names}
        await wait_for(self.poke)
        results.append(values)

    case = run_body(body)
    names.reverse()
    CaseFlow.poke.send(case)
    settle()

    assert results == [{"a": "a", "b": "b"}]
