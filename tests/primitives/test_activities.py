from datetime import timedelta
from functools import partial

import pytest
from django.contrib.auth.models import User

from sagas import (
    AbortError,
    ActivityError,
    WorkflowError,
    activity,
    begin_saga,
    cancel,
    current_activity,
    once,
    retry,
    run,
    when_all,
    when_any,
)
from sagas.definition.activities import RetryPolicy
from sagas.errors import UsageError
from sagas.models import Job, Leg
from sagas.services.repairs import REPAIRS
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import (
    Declined,
    call_async_service,
    call_fallible_service,
    call_service,
    exceed_timeout,
    external_calls,
    injected_errors,
    record_undo,
    revert_call,
    stub_activity,
    stub_undo,
    write_note,
)
from tests.apps.replay_app.models import Part
from tests.support.body_utils import (
    create_part,
    force_replay,
    get_body_error,
    get_body_result,
    get_notes,
    get_run,
    run_body,
    send_and_settle,
    settle_until_stuck,
    start_body,
    start_leg,
)

in_each_transaction_mode = pytest.mark.usefixtures("transaction_mode")


@in_each_transaction_mode
def test_consecutive_activities_each_execute_once():
    async def body(self):
        return [await call_service("same") for _ in range(3)]

    assert get_body_result(body) == external_calls == ["same"] * 3


@in_each_transaction_mode
def test_async_activity_is_retried():
    injected_errors["a"] = [OSError()]

    async def body(self):
        return await call_async_service("a")

    assert get_body_result(body) == ("a", 2)


@in_each_transaction_mode
def test_idempotency_key_is_stable_across_attempts_and_unique_per_call_and_undo():
    attempts = []

    def fail_twice(*args):
        attempts.append(current_activity())
        if len(attempts) < 3:
            raise OSError

    async def body(self):
        async with begin_saga() as saga:
            await saga.run("first", stub_activity(), undo=stub_undo)
            await stub_activity()

    with replace_activity(stub_activity, fail_twice), replace_activity(stub_undo, fail_twice):
        run_body(body)
    assert [attempt.attempt for attempt in attempts] == [1, 2, 3, 1, 1]
    keys = [attempt.idempotency_key for attempt in attempts]
    assert (len(set(keys[:3])), len(set(keys))) == (1, 3)


@in_each_transaction_mode
def test_workflow_error_is_not_retried_and_keeps_its_class():
    injected_errors["a"] = [Declined(51, reason="no funds")]

    async def body(self):
        async with begin_saga() as saga:
            try:
                await saga.run("a", call_service("a"), undo=revert_call)
            except Declined as error:
                await call_service(f"{error.code}")
                return error.message

    assert get_body_result(body) == "declined with 51: no funds"
    assert external_calls == ["a", "51"]


@in_each_transaction_mode
def test_fails_on_exception_becomes_activity_error_after_last_retry():
    injected_errors["a"] = [ValueError("bad card")] * 2

    async def body(self):
        try:
            await call_fallible_service("a")
        except ActivityError as error:
            return error.message

    assert get_body_result(body) == "call_fallible_service failed: ValueError: bad card"
    assert external_calls == ["a", "a"]


async def charge_in_saga(self):
    async with begin_saga() as saga:
        await when_all(saga.run("charge", call_service("charge"), undo=revert_call), start_leg("a", saga))
        saga.complete()
    return self.done


@pytest.fixture
def in_doubt_case(transaction_mode):
    injected_errors["charge"] = [TimeoutError()] * 4
    case = start_body(charge_in_saga)
    assert 'The outcome of the activity "charge" is unknown' in settle_until_stuck()
    assert external_calls == ["charge"] * 4
    external_calls.clear()
    return case


def test_in_doubt_activity_marks_run_stuck_while_siblings_continue(in_doubt_case):
    send_and_settle(in_doubt_case, "a")
    assert (get_run(in_doubt_case).status, get_notes()) == ("stuck", [])
    retry(get_run(in_doubt_case))
    settle(in_doubt_case)
    assert (in_doubt_case.status, external_calls) == ("done", ["charge"])


def test_activity_declared_failed_is_not_compensated(in_doubt_case):
    REPAIRS["fail_activity"].apply(Leg.objects.get(status="stuck"))
    send_and_settle(in_doubt_case, "a")
    assert (in_doubt_case.status, external_calls, get_notes()) == ("failed", [], ["undo a"])


def test_cancellation_waits_for_in_doubt_activity_and_compensates_it(in_doubt_case):
    cancel(get_run(in_doubt_case))
    settle()
    assert (get_run(in_doubt_case).status, external_calls) == ("stuck", [])
    retry(get_run(in_doubt_case))
    settle()
    assert (get_run(in_doubt_case).status, external_calls, get_notes()) == (
        "cancelled",
        ["charge", "recall charge"],
        ["undo a"],
    )


@in_each_transaction_mode
def test_timeout_sets_abort_signal_and_attempt_determines_result():
    async def body(self):
        try:
            await exceed_timeout(True)
        except AbortError:
            return await exceed_timeout(False)

    assert get_body_result(body) is True


@in_each_transaction_mode
def test_unstarted_activity_is_not_compensated():
    async def body(self):
        async with begin_saga() as saga:
            await when_any(
                saga.run("slow", call_service("slow"), undo=revert_call), saga.run("now", partial(str, "now"))
            )
            saga.complete()
        return self.done

    assert (run_body(body).status, external_calls) == ("done", [])
    assert not Job.objects.exists()


@in_each_transaction_mode
def test_undo_activity_receives_bound_arguments_and_result():
    undo_arguments = []

    async def body(self):
        async with begin_saga() as saga:
            await saga.run("a", call_service("a"), undo=partial(stub_undo, self.item))

    with replace_activity(stub_undo, lambda *args: undo_arguments.append(args)):
        case = run_body(body)
    assert undo_arguments == [(case, "a")]


@in_each_transaction_mode
def test_failing_undo_activity_marks_run_stuck_and_blocks_earlier_undos():
    injected_errors["recall b"] = [OSError(), WorkflowError("no")]

    async def body(self):
        async with begin_saga() as saga:
            await saga.run("a", call_service("a"), undo=record_undo)
            await saga.run("b", call_service("b"), undo=revert_call)
        return self.done

    case = start_body(body)
    assert 'The undo of "b" failed' in settle_until_stuck()
    assert get_notes() == []
    retry(get_run(case))
    settle(case)
    assert (case.status, get_notes()) == ("done", ["undo a"])


@in_each_transaction_mode
def test_enqueued_activity_executes_once_even_after_body_returns():
    async def body(self):
        call_service("body").enqueue()
        once("step", lambda: call_service("step").enqueue())
        await start_leg("gate")
        call_service("last").enqueue()
        return self.done

    case = run_body(body)
    force_replay(case)
    send_and_settle(case, "gate")
    assert sorted(external_calls) == ["body", "last", "step"]


@in_each_transaction_mode
def test_activity_enqueued_by_failed_step_is_not_executed():
    def enqueue_and_fail():
        call_service("never").enqueue()
        raise WorkflowError

    assert run_body(lambda self: once("step", enqueue_and_fail)).status == "failed"
    assert external_calls == []


@in_each_transaction_mode
def test_body_reads_row_changes_saved_by_activity():
    def rename_part(row, case):
        Part.objects.filter(pk=row.pk).update(name="renamed")
        case.count = 7
        case.save()

    async def body(self):
        row = create_part("a")
        await stub_activity(row, self.item)
        return row.name, self.item.count

    with replace_activity(stub_activity, rename_part):
        assert get_body_result(body) == ("renamed", 7)


@in_each_transaction_mode
def test_activity_reads_earlier_item_assignments():
    async def body(self):
        self.item.text = "saved"
        return await stub_activity(self.item)

    with replace_activity(stub_activity, lambda case: case.text):
        assert get_body_result(body) == "saved"


@in_each_transaction_mode
@pytest.mark.parametrize(
    ("create_work", "expected"),
    [
        (lambda: call_service(object()), "The arguments of call_service cannot be recorded"),
        (lambda: call_service(User()), "unsaved"),
        (lambda: call_service("a", "b"), "The activity call_service was called with invalid arguments"),
        (lambda: call_service, "as its work"),
        (lambda: activity(lambda: None)(), "cannot be stored by name"),
    ],
)
def test_invalid_activity_call_marks_run_stuck_before_execution(create_work, expected):
    async def body(self):
        await run("work", create_work())

    assert expected in get_body_error(body)
    assert external_calls == []


@in_each_transaction_mode
def test_unserializable_result_marks_run_stuck_without_retry():
    async def body(self):
        await stub_activity()

    with replace_activity(stub_activity, lambda: write_note("ran") and object()):
        assert "The result of the activity stub_activity cannot be recorded" in get_body_error(body)
    assert get_notes() == ["ran"]


def test_activity_call_outside_workflow_raises_usage_error():
    with pytest.raises(UsageError, match=r"call_service\.func"):
        call_service("a")
    with pytest.raises(UsageError, match="outside an activity"):
        current_activity()
    assert call_service.func("a") == "a"


@pytest.mark.parametrize("options", [{"retries": -1}, {"backoff": "1s"}, {"timeout": -1}, {"fails_on": ("OSError",)}])
def test_invalid_option_raises_error_with_option_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        activity(**options)(write_note)


@pytest.mark.parametrize(("failure_count", "max_seconds"), [(1, 2), (3, 8), (5000, 3600)])
def test_backoff_doubles_with_jitter_up_to_one_hour(failure_count, max_seconds):
    delays = {RetryPolicy(failure_count, 2).get_delay(failure_count) for _ in range(20)}
    assert len(delays) > 1
    assert timedelta(seconds=max_seconds / 2) <= min(delays) <= max(delays) <= timedelta(seconds=max_seconds)
