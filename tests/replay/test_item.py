from functools import partial

import pytest
from django.db.models import F

from sagas import begin_saga, branch, once, start_task, when_all
from sagas.models import Step
from sagas.testing import replace_activity
from tests.apps.replay_app.effects import call_service, revert_call, stub_activity, stub_undo, write_note
from tests.apps.replay_app.models import Case, Note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import (
    create_part,
    force_replay,
    get_body_error,
    get_body_result,
    get_notes,
    run_body,
    send_and_settle,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def test_replay_restores_item_values_and_new_wait_refreshes_them():
    async def body(self):
        values = [self.item.text]
        for name in "ab":
            await start_leg(name)
            values.append(self.item.text)
        write_note(" ".join(values))

    case = run_body(body, text="first")
    for text, name in (("second", "a"), ("third", "b")):
        Case.objects.update(text=text)
        send_and_settle(case, name)
    assert get_notes() == ["first second third"]


def test_branch_on_item_field_is_stable_after_external_update():
    async def body(self):
        await start_leg("large" if self.item.count > 5 else "small")
        return self.done

    case = run_body(body, count=9)
    Case.objects.update(count=0)
    send_and_settle(case, "large")
    assert (case.status, case.count) == ("done", 0)


@pytest.mark.parametrize("increment", [lambda item: item.count + 1, lambda item: F("count") + 1], ids=["value", "F"])
def test_increment_is_applied_once_across_replays(increment):
    async def body(self):
        self.item.count = increment(self.item)
        a = start_leg("a")
        self.item.count = increment(self.item)
        await a
        for _ in range(3):
            self.item.count = increment(self.item)
            await call_service("wait")
        await start_leg("b")
        self.item.count = increment(self.item)
        return self.done

    case = run_body(body)
    force_replay(case)
    send_and_settle(case, "a")
    force_replay(case)
    send_and_settle(case, "b")
    assert case.count == 6


def test_replay_does_not_overwrite_later_external_update():
    async def body(self):
        self.item.text, self.item.count = "body", 1
        await start_leg("a")
        self.item.count += 1

    case = run_body(body)
    assert case.text == "body"
    Case.objects.update(text="staff", count=10)
    force_replay(case)
    send_and_settle(case, "a")
    assert (case.text, case.count) == ("staff", 11)


def test_json_mutation_and_relation_assignment_are_saved_once():
    async def body(self):
        self.item.favourite = once("make", Note.objects.create, text="kept")
        for name in "ab":
            self.item.data.setdefault("asked", []).append(name)
            await start_leg(name)
        self.item.text = self.item.favourite.text

    case = run_body(body)
    send_and_settle(case, "a", "b")
    assert (case.data, case.text) == ({"asked": ["a", "b"]}, "kept")


def test_unserializable_field_is_deterministic_on_replay():
    def attach_file(item):
        item.scan = "step.pdf"
        return item.scan.name

    async def body(self):
        values = [self.item.scan.name, once("attach", attach_file, self.item), self.item.scan.name]
        await start_leg("a")
        write_note(" ".join([*values, self.item.scan.name]))

    case = run_body(body, scan="first.pdf")
    assert case.scan.name == "step.pdf"
    Case.objects.update(scan="staff.pdf")
    send_and_settle(case, "a")
    assert get_notes() == ["first.pdf step.pdf step.pdf staff.pdf"]


def test_item_assignment_in_step_is_restored_on_replay():
    def increment_count(item):
        item.count += 1
        item.save()

    async def body(self):
        once("increment", increment_count, self.item)
        values = self.item.count
        await start_leg("a")
        write_note(f"{values} {self.item.count}")

    send_and_settle(run_body(body), "a")
    assert get_notes() == ["1 1"]


def test_assignment_saved_by_step_does_not_overwrite_later_step():
    def increment_count(item):
        item.count += 1
        item.save()

    async def body(self):
        once("increment", increment_count, self.item)
        once("add", Case.objects.update, count=F("count") + 10)
        await start_leg("a")

    case = run_body(body)
    send_and_settle(case, "a")
    assert case.count == 11


@pytest.mark.parametrize("should_save", [True, False])
def test_function_legs_can_modify_item(should_save):
    def increment_count(item):
        item.count += 1
        if should_save:
            item.save()

    async def body(self):
        async with begin_saga() as saga:
            handles = [saga.run(label, partial(increment_count, self.item)) for label in "xy"]
            values = self.item.count
            await when_all(handles)
            increment_branch = branch("increment", partial(increment_count, self.item))
            await saga.parallel(increment_branch, branch("wait", create_part("a")), increment_branch, concurrency=1)
            await start_leg("b")
            saga.complete()
        write_note(f"{values} {self.item.count}")

    send_and_settle(run_body(body), "a", "b")
    assert get_notes() == ["2 4"]


def test_task_reads_body_assignments_from_its_own_snapshot():
    async def task(self):
        before = self.item.text
        await start_leg("a")
        return before, self.item.text

    async def body(self):
        self.item.text = "early"
        handle = start_task(task(self))
        self.item.text = "late"
        write_note(str(await handle))

    send_and_settle(run_body(body), "a")
    assert get_notes() == ["('early', 'late')"]


def test_item_is_refreshed_after_compensation():
    async def body(self):
        async with begin_saga() as saga:
            self.item.count += 1
            await saga.run("a", call_service("a"), undo=stub_undo)
            self.item.count += 1
        self.item.count += 1
        async with begin_saga() as saga:
            await saga.run("b", call_service("b"), undo=revert_call)

    with replace_activity(stub_undo, lambda result: Case.objects.update(count=F("count") + 10)):
        assert run_body(body).count == 13


def test_snapshots_are_deleted_when_visit_ends():
    async def body(self):
        await start_leg("a")
        return self.later

    case = run_body(body, text="private")
    assert Step.objects.filter(value__contains="private").exists()
    send_and_settle(case, "a")
    assert not Step.objects.filter(value__contains="private").exists()


def test_assigning_status_marks_run_stuck():
    def body(self):
        self.item.status = "done"

    assert "Return the state instead" in get_body_error(body)


def test_recorded_row_can_be_saved_after_its_run_changes_state():
    other = run_body(lambda self: None)

    async def body(self):
        row = once("read", Case.objects.get, pk=other.pk)
        await stub_activity(row)
        once("save", row.save)
        return row.status

    with replace_activity(stub_activity, lambda row: CaseFlow.move_on.send(row) and None):
        assert get_body_result(body) == "later"


def test_body_assignment_that_step_saved_does_not_overwrite_later_step():
    async def body(self):
        self.item.count += 1
        once("save", self.item.save)
        once("increment", lambda: Case.objects.update(count=F("count") + 10))
        await start_leg("a")

    case = run_body(body)
    force_replay(case)

    assert case.count == 11


def test_add_undo_does_not_save_assignment_that_body_then_discards():
    async def body(self):
        async with begin_saga() as saga:
            self.item.count = 5
            saga.add_undo("note", partial(write_note, "undo"))
            self.item.refresh_from_db()
            saga.complete()
        return self.item.count

    assert get_body_result(body) == 0
