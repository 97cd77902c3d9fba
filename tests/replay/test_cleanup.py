"""What happens to a parked body, its events and its activities when its visit ends."""

from contextlib import contextmanager
from functools import partial

import pytest

from sagas import (
    Event,
    State,
    Success,
    Workflow,
    WorkflowError,
    begin_saga,
    cancel,
    once,
    restart,
    wait_for,
)
from sagas.enums import HistoryKind
from sagas.models import LateResult
from sagas.services import passes
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import call_service, external_calls, record_undo, stub_activity, write_note
from tests.apps.replay_app.models import Case
from tests.apps.replay_app.workflows import CaseFlow
from tests.apps.services_app.models import Sheet
from tests.support.body_utils import (
    force_replay,
    get_notes,
    get_part_statuses,
    get_run,
    replace_body,
    run_body,
    send_and_settle,
    start_leg,
)
from tests.support.run_utils import start_row

pytestmark = pytest.mark.usefixtures("transaction_mode")


def get_history_names(case, kind):
    return list(get_run(case).history.filter(kind=kind).values_list("name", flat=True))


def move_on(case):
    CaseFlow.move_on.send(case)
    settle(case)


@contextmanager
def write_on_exit(text):
    try:
        yield
    finally:
        once("exit", write_note, text)


def test_cleanup_unwinds_innermost_first_and_before_next_body():
    async def body(self):
        try:
            async with begin_saga() as saga:
                await start_leg("a", saga)
                with write_on_exit("with"):
                    try:
                        await start_leg("b")
                    except Exception:
                        once("handler", write_note, "handler")
                    finally:
                        once("inner", write_note, "inner")
        finally:
            once("outer", write_note, await call_service("release"))

    case = run_body(body, lambda self: write_note("next body") and None)
    send_and_settle(case, "a")
    force_replay(case)
    assert get_notes() == []
    move_on(case)

    assert get_notes() == ["inner", "with", "undo a", "release", "next body"]
    assert (external_calls, get_part_statuses()["b"]) == (["release"], "withdrawn")


def test_restart_executes_retained_undo_after_cleanup():
    async def body(self):
        async with begin_saga() as saga:
            await start_leg("a", saga)
            saga.complete(keep=True)
        async with begin_saga() as saga:
            await start_leg("b", saga)
            with write_on_exit("with"):
                await wait_for(self.poke)

    case = run_body(body)
    send_and_settle(case, "a", "b")
    restart(get_run(case), force=True)
    settle(case)

    assert get_notes() == ["with", "undo b", "undo a"]


def test_cleanup_cannot_change_state_or_complete_scope():
    async def body(self):
        async with begin_saga() as saga:
            await start_leg("a", saga)
            try:
                await wait_for(self.poke)
            except BaseException:
                saga.complete()
                return self.done

    case = run_body(body)
    send_and_settle(case, "a")
    move_on(case)

    assert (case.status, get_notes()) == ("later", ["undo a"])


def test_cleanup_cannot_wait_for_event():
    async def body(self):
        try:
            await wait_for(self.poke)
        finally:
            await wait_for(self.prod)

    case = run_body(body, lambda self: self.done)
    move_on(case)

    assert case.status == "done"
    assert len(get_history_names(case, HistoryKind.CLEANUP_SKIPPED)) == 1


def test_stored_undos_execute_if_body_cannot_be_replayed():
    async def body(self):
        async with begin_saga() as saga:
            await start_leg("a", saga)
            try:
                await wait_for(self.poke)
            finally:
                once("cleanup", write_note, "cleanup")

    async def broken_body(self):
        raise RuntimeError

    case = run_body(body)
    send_and_settle(case, "a")
    replace_body(case, broken_body)
    cancel(get_run(case))
    settle(case)

    assert (get_run(case).status, get_notes()) == ("cancelled", ["undo a"])
    assert len(get_history_names(case, HistoryKind.CLEANUP_SKIPPED)) == 1


@pytest.mark.parametrize(
    ("ending", "expected"), [("complete", []), ("raise", ["undo b", "undo a"]), ("cancel", ["undo b", "undo a"])]
)
def test_add_undo_executes_once_unless_scope_completes(ending, expected):
    async def body(self):
        async with begin_saga() as saga:
            for name in "ab":
                saga.add_undo("release", partial(record_undo, name))
            await wait_for(self.poke)
            if ending == "raise":
                raise WorkflowError
            saga.complete()
        return self.done

    case = run_body(body)
    force_replay(case)
    if ending == "cancel":
        cancel(get_run(case))
    else:
        CaseFlow.poke.send(case)
    settle(case)

    assert get_notes() == expected


def test_unconsumed_events_carry_over_to_same_state():
    async def body(self):
        self.item.text += (await wait_for(self.poke))["word"]
        return self.working

    case = run_body(body)
    for word in "abc":
        CaseFlow.poke.send(case, data={"word": word})
    settle(case)

    assert (case.text, get_history_names(case, HistoryKind.DROPPED)) == ("abc", [])


def test_unconsumed_events_are_marked_as_dropped_in_other_state():
    async def body(self):
        await wait_for(self.poke)
        return self.later

    case = run_body(body)
    for _ in range(3):
        CaseFlow.poke.send(case)
    settle(case)

    assert (case.status, get_history_names(case, HistoryKind.DROPPED)) == ("later", ["poke", "poke"])


def test_activity_that_succeeds_after_its_visit_is_kept_as_late_result():
    async def body(self):
        await stub_activity(self.item)

    def end_visit_and_return(case):
        CaseFlow.move_on.send(case)
        return "reference"

    with replace_activity(stub_activity, end_visit_and_return):
        case = run_body(body)

    assert LateResult.objects.get().label == "stub_activity"
    assert "reference" in get_run(case).history.get(kind=HistoryKind.LATE_RESULT).data


def test_cleanup_can_assign_field_that_body_saved_in_pass_that_ended_visit():
    class Flow(Workflow[Sheet]):
        draft = State(initial=True)
        closed = Success()
        close = Event(source=draft, target=closed, hold=True)

        @draft.enter
        async def work(self):
            try:
                await call_service("first")
                self.item.count += 1
                await call_service("second")
            finally:
                self.item.count += 10

    sheet = start_row(Flow)
    passes.advance_runs({Flow.run_for(sheet).id: []})
    Flow.close.send(sheet)
    settle(sheet)

    assert (sheet.status, sheet.count, external_calls) == ("closed", 11, ["first"])


def test_item_save_in_cleanup_writes_all_fields_as_elsewhere():
    async def body(self):
        try:
            await wait_for(self.poke)
        finally:
            once("update", lambda: Case.objects.update(count=7))
            self.item.save()

    case = run_body(body, count=1)
    move_on(case)

    assert (case.status, case.count) == ("later", 1)
