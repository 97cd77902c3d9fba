from contextlib import suppress
from functools import partial

import pytest

from sagas import WorkflowError, begin_saga, cancel, first_finished, once, retry, run, when_all
from sagas.models import Compensation, Job, Run
from sagas.services.repairs import REPAIRS
from sagas.testing import settle
from tests.apps.replay_app.effects import (
    call_service,
    external_calls,
    injected_errors,
    record_undo,
    record_undo_with_prefix,
    revert_call,
    write_note,
)
from tests.apps.replay_app.models import Case, Part
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import (
    create_case,
    force_replay,
    get_body_error,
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


def start_function_leg(saga, name, undo=record_undo):
    return saga.run(name, partial(str, name), undo=undo)


def test_scope_exit_without_complete_compensates_before_next_statement():
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            await start_function_leg(saga, "b", partial(record_undo_with_prefix, "back", suffix="!"))
        once("after", write_note, "after")
        await start_leg("gate")
        return self.done

    case = run_body(body)
    send_and_settle(case, "gate")
    assert (case.status, get_notes()) == ("done", ["back b!", "undo a", "after"])


def test_return_inside_scope_compensates_first():
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a", revert_call)
            start_leg("b", saga)
            return self.done

    assert run_body(body).status == "done"
    assert (external_calls, get_notes(), get_part_statuses()) == (["recall a"], ["undo b"], {"b": "withdrawn"})


def test_uncaught_workflow_error_compensates_and_fails_run():
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            raise WorkflowError("out of stock")

    case = run_body(body)
    assert (case.status, get_run(case).status, get_notes()) == ("failed", "failed", ["undo a"])
    assert "out of stock" in get_run(case).error


@pytest.mark.parametrize("is_caught", [False, True])
def test_unexpected_exception_runs_no_undo_and_retry_resumes_run(is_caught):
    exceptions = [ZeroDivisionError("injected")]

    async def body(self):
        with suppress(*[Exception] * is_caught):
            async with begin_saga() as saga:
                await start_leg("a", saga)
                once("step", write_note, "step")
                if exceptions:
                    raise exceptions[0]
                saga.complete()
        return self.done

    case = run_body(body)
    send_results("a")
    assert "ZeroDivisionError" in settle_until_stuck(case)
    assert (case.status, get_notes()) == ("working", [])
    assert "Traceback" in get_run(case).traceback
    exceptions.clear()
    retry(get_run(case))
    settle(case)
    assert (case.status, get_notes()) == ("done", ["step"])


@pytest.mark.parametrize(
    ("inner", "outer", "expected_undos"),
    [(True, True, ""), (True, False, "|cba"), (False, True, "b"), (False, False, "b|ca")],
)
def test_completed_inner_scope_transfers_undos_to_outer_scope(inner, outer, expected_undos):
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            async with begin_saga() as nested:
                await start_function_leg(nested, "b")
                if inner:
                    nested.complete()
            await start_leg("c", saga)
            if outer:
                saga.complete()
        await start_leg("gate")
        return self.done

    inner_undos, _, outer_undos = expected_undos.partition("|")
    case = run_body(body)
    assert get_notes() == [f"undo {name}" for name in inner_undos]
    send_and_settle(case, "c", "gate")
    assert (case.status, get_notes()) == ("done", [f"undo {name}" for name in inner_undos + outer_undos])


def test_outer_leg_started_inside_inner_scope_belongs_to_outer_scope():
    async def body(self):
        async with begin_saga() as saga:
            async with begin_saga() as nested:
                await when_all(start_function_leg(saga, "outer"), start_function_leg(nested, "inner"))
            await start_leg("gate")
            saga.complete()

    send_and_settle(run_body(body), "gate")
    assert get_notes() == ["undo inner"]


def test_scopes_in_loop_are_compensated_independently():
    async def body(self):
        for name in "abc":
            with suppress(WorkflowError):
                async with begin_saga() as saga:
                    await start_function_leg(saga, f"before {name}")
                    await start_leg(name, saga)
                    saga.complete()
        return self.done

    case = run_body(body)
    send_and_settle(case, "!a", "b", "!c")
    assert (case.status, get_notes()) == ("done", ["undo before a", "undo before c"])


def test_completed_scope_is_not_compensated_after_later_failure():
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            saga.complete()
        await start_leg("b")

    case = run_body(body)
    send_and_settle(case, "!b")
    assert (case.status, get_notes()) == ("failed", [])


@pytest.mark.parametrize(
    ("finish_run", "expected"),
    [
        (CaseFlow.finish.send, []),
        (CaseFlow.give_up.send, ["undo b", "undo a"]),
        (lambda case: cancel(get_run(case)), ["undo b", "undo a"]),
    ],
    ids=["success", "failure", "cancelled"],
)
def test_retained_undos_persist_across_states(finish_run, expected):
    async def retain_undo(name, next_state, self):
        async with begin_saga() as saga:
            await start_function_leg(saga, name)
            saga.complete(keep=True)
        return next_state

    case = run_body(partial(retain_undo, "a", CaseFlow.later), partial(retain_undo, "b", None))
    assert (case.status, get_notes()) == ("later", [])
    finish_run(case)
    settle()
    assert get_notes() == expected
    assert not Compensation.objects.exclude(status="done").exists()


def test_running_leg_is_cancelled_and_compensated_when_scope_completes():
    async def body(self):
        async with begin_saga() as saga:
            await first_finished(start_leg("a", saga), start_leg("b", saga))
            saga.complete()
        once("after", write_note, "after")
        await start_leg("gate")
        return self.done

    case = run_body(body)
    send_and_settle(case, "a", "gate")
    assert (case.status, get_notes(), get_part_statuses()["b"]) == ("done", ["undo b", "after"], "withdrawn")


def test_state_exit_compensates_before_next_body_starts():
    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            await start_leg("b", saga)

    case = run_body(body, lambda self: write_note("next") and None)
    CaseFlow.move_on.send(case)
    assert (case.status, get_run(case).status) == ("later", "unwinding")
    settle()
    assert get_notes() == ["undo b", "undo a", "next"]


def test_repeated_cancel_runs_each_undo_once_without_replay():
    passes = []

    async def body(self):
        passes.append(1)
        async with begin_saga() as saga:
            await when_all(start_leg("a", saga), start_leg("b", saga), start_leg("c", saga))

    case = run_body(body)
    send_and_settle(case, "a")
    for _ in range(2):
        assert cancel(get_run(case)).status == "unwinding"
    assert Case.objects.get().status == "dropped"
    settle()
    assert (get_run(case).status, get_notes(), len(passes)) == ("cancelled", ["undo c", "undo b", "undo a"], 1)
    assert not Run.objects.filter(finished_at=None).exists()
    assert not Job.objects.exists()


def test_parent_receives_child_failure_after_child_compensation():
    async def child(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a", revert_call)
            saga.complete(keep=True)
        return self.failed

    async def body(self):
        try:
            await run("child", once("child", create_case, child))
        except WorkflowError as error:
            await call_service(error.message)

    run_body(body)
    assert external_calls == ["recall a", "the case failed"]


async def unwind_three_legs(self):
    async with begin_saga() as saga:
        for name in "abc":
            await start_function_leg(saga, name)
    return self.done


def test_failed_undo_is_retried_and_its_writes_commit_once():
    injected_errors["undo b"] = [OSError(), WorkflowError()]
    assert run_body(unwind_three_legs).status == "done"
    assert get_notes() == ["undo c", "undo b", "undo a"]


@pytest.mark.parametrize("is_skipped", [False, True])
def test_stuck_undo_blocks_earlier_undos_until_retried_or_skipped(is_skipped):
    injected_errors["undo b"] = [OSError("down")] * 99
    case = start_body(unwind_three_legs)
    assert 'The undo of "b" failed' in settle_until_stuck(case)
    assert (case.status, get_notes()) == ("working", ["undo c"])
    injected_errors.clear()
    if is_skipped:
        REPAIRS["skip_undo"].apply(Compensation.objects.get(status="stuck"), reason="undone manually")
    else:
        retry(get_run(case))
    settle(case)
    assert (case.status, get_notes()) == ("done", ["undo c", *["undo b"] * (not is_skipped), "undo a"])


def test_replay_during_compensation_has_no_effect():
    async def body(self):
        async with begin_saga() as saga:
            async with begin_saga() as nested:
                await first_finished(start_function_leg(nested, "a"), start_leg("b", nested))
                nested.complete()
            await start_function_leg(saga, "c")
        return self.done

    injected_errors["undo a"] = [OSError()] * 99
    case = start_body(body)
    settle_until_stuck()
    force_replay(case)
    assert not get_run(case).is_body_stuck
    injected_errors.clear()
    retry(get_run(case))
    settle(case)
    assert (case.status, get_notes()) == ("done", ["undo b", "undo c", "undo a"])


@pytest.mark.parametrize("completes_on_first_pass", [True, False])
def test_replay_with_different_scope_outcome_marks_run_stuck(completes_on_first_pass):
    completes = [completes_on_first_pass]

    async def body(self):
        async with begin_saga() as saga:
            await start_function_leg(saga, "a")
            if completes[0]:
                saga.complete()
        await start_leg("gate")

    run_body(body)
    completes[0] = not completes_on_first_pass
    send_results("gate")
    assert "by an earlier pass" in settle_until_stuck()
    assert get_notes() == ["undo a"] * (not completes_on_first_pass)


def create_nested_function():
    def inner(result): ...

    return inner


@pytest.mark.parametrize(
    "invalid_undo", [lambda row: None, create_nested_function(), partial(lambda a, b: None, 1), print, "undo"]
)
def test_unserializable_undo_is_rejected_before_leg_starts(invalid_undo):
    async def body(self):
        async with begin_saga() as saga:
            await start_leg("a", saga, invalid_undo)

    assert 'The undo of "a"' in get_body_error(body)
    assert not Part.objects.exists()


def test_completed_scope_rejects_new_legs():
    async def body(self):
        async with begin_saga() as saga:
            saga.complete()
            await start_function_leg(saga, "a")

    assert "outside its scope" in get_body_error(body)
