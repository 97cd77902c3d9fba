from contextlib import suppress
from functools import partial

import pytest
from django.contrib.auth.models import Permission, User

from sagas import (
    Losers,
    WorkflowError,
    begin_saga,
    cancel,
    current_actor,
    first_finished,
    once,
    run,
    run_as,
    sleep,
    start_task,
    wait_for,
    when,
    when_all,
    when_any,
)
from sagas.models import HistoryEntry, Leg, Step
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import call_service, external_calls, record_undo, stub_activity, write_note
from tests.apps.replay_app.models import Contract, Part, Signature
from tests.apps.replay_app.workflows import CaseFlow, ContractFlow, PartFlow, SignatureFlow
from tests.support.body_utils import (
    DAY,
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
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


@pytest.fixture
def contract(transaction_mode):
    contract = Contract.objects.create()
    ContractFlow.start(contract)
    settle(contract)
    return contract


def test_contract_waits_for_both_signatures_and_uses_both_results(contract):
    SignatureFlow.sign.send(Signature.objects.get(party="seller"))
    settle(contract)
    assert contract.status == "collecting"
    SignatureFlow.sign.send(Signature.objects.get(party="buyer"))
    settle(contract)
    assert (contract.status, contract.signers) == ("signed", "buyer and seller")


def test_task_failure_is_raised_after_other_task_settles(contract):
    SignatureFlow.refuse.send(Signature.objects.get(party="buyer"))
    settle(contract)
    assert contract.status == "collecting"
    SignatureFlow.sign.send(Signature.objects.get(party="seller"))
    settle(contract)
    assert contract.status == "fell_through"


def test_cancelling_run_cancels_legs_of_its_tasks(contract):
    cancel(ContractFlow.run_for(contract))
    settle(contract)
    assert contract.status == "dropped"
    assert list(Signature.objects.values_list("status", flat=True)) == ["withdrawn"] * 2


async def await_part(name):
    try:
        await start_leg(name)
    except WorkflowError:
        raise WorkflowError(f"{name} was refused") from None
    return name


async def book_part(name, next_part=""):
    async with begin_saga() as saga:
        await saga.run("hold", partial(str, f"hold {name}"), undo=record_undo)
        await start_leg(name, saga)
        saga.complete()
    if next_part:
        await start_leg(next_part)
    return name


def test_finished_task_is_not_executed_on_replay():
    calls = []

    async def count_calls():
        calls.append(None)
        return await start_leg("a")

    async def body(self):
        row = await start_task(count_calls())
        await start_leg("gate")
        write_note(row.name)

    case = run_body(body)
    send_and_settle(case, "a")
    calls.clear()
    send_and_settle(case, "gate")
    assert (calls, get_notes()) == ([], ["a"])


def test_identical_task_calls_create_separate_tasks():
    async def create_and_call():
        return once("make", Part.objects.create, name="duplicate").pk, await call_service("duplicate")

    async def body(self):
        return await when_all(create_and_call(), create_and_call())

    assert [key for key, _ in get_body_result(body)] == list(Part.objects.order_by("pk").values_list("pk", flat=True))
    assert external_calls == ["duplicate", "duplicate"]


def test_task_join_raises_first_error_in_argument_order():
    async def body(self):
        a, b = start_task(await_part("a")), start_task(await_part("b"))
        try:
            await when_all(b, a)
        except WorkflowError as error:
            write_note(error.message)

    send_and_settle(run_body(body), "!a", "!b")
    assert get_notes() == ["b was refused"]


def test_nested_tasks_advance_independently():
    async def await_sequence(first, second):
        return [await await_part(first), *await when_all(await_part(second), await_part(second * 2))]

    async def body(self):
        write_note(str(await when_all(await_sequence("a", "b"), await_sequence("c", "d"))))

    case = run_body(body)
    send_and_settle(case, "c", "dd")
    assert set(get_part_statuses()) == {"a", "c", "d", "dd"}
    send_and_settle(case, "a", "bb", "d", "b")
    assert get_notes() == ["(['a', 'b', 'bb'], ['c', 'd', 'dd'])"]


@pytest.mark.parametrize("join", [when_any, first_finished])
def test_task_whose_leg_settled_first_wins_within_one_pass(join):
    async def body(self):
        write_note((await join(await_part("a"), await_part("b"))).result)

    run_body(body)
    send_results("b", "a")
    settle()
    assert get_notes() == ["b"]


def test_task_legs_are_cancelled_when_body_returns():
    async def body(self):
        await first_finished(await_part("a"), await_part("b"))
        return self.done

    case = run_body(body)
    send_and_settle(case, "b")
    assert (get_run(case).status, get_part_statuses()["a"]) == ("succeeded", "withdrawn")


def test_losing_task_compensates_its_saga_before_join_returns():
    async def body(self):
        winner = await when_any(book_part("a"), book_part("b"))
        once("won", write_note, winner.result)
        await start_leg("gate")
        return self.done

    case = run_body(body)
    send_and_settle(case, "b", "gate")
    assert (case.status, get_notes()) == ("done", ["undo a", "undo hold a", "b"])


@pytest.mark.parametrize("completes", [True, False])
def test_saga_in_task_is_nested_in_enclosing_scope(completes):
    async def body(self):
        async with begin_saga() as saga:
            await when_all(book_part("a"), book_part("b"))
            await start_leg("gate")
            if completes:
                saga.complete()
        await start_leg("end")
        return self.done

    case = run_body(body)
    send_and_settle(case, "b", "a", "gate", "end")
    assert case.status == "done"
    assert get_notes() == ([] if completes else ["undo b", "undo hold b", "undo a", "undo hold a"])


def test_failed_task_compensates_only_its_own_saga():
    async def body(self):
        with suppress(WorkflowError):
            await when_all(book_part("a"), book_part("b"))
        return self.done

    case = run_body(body)
    send_and_settle(case, "!a")
    assert get_notes() == ["undo hold a"]
    send_and_settle(case, "b")
    assert (case.status, get_notes()) == ("done", ["undo hold a"])


def test_task_can_start_legs_in_scope_of_caller():
    async def reserve(saga, name):
        await start_leg(name, saga)

    async def body(self):
        async with begin_saga() as saga:
            await when_all(reserve(saga, "a"), reserve(saga, "b"), reserve(saga, "c"))
            saga.complete()

    send_and_settle(run_body(body), "c", "a", "!b")
    assert get_notes() == ["undo c", "undo a"]


def test_detached_task_commits_its_completed_saga():
    async def body(self):
        async with begin_saga() as saga:
            await when_any(book_part("a"), book_part("b"), losers=Losers.CONTINUE)
            saga.complete()
        await start_leg("gate")
        return self.done

    case = run_body(body)
    send_and_settle(case, "a", "b", "gate")
    assert (case.status, get_notes()) == ("done", [])


def test_task_can_await_handle_of_caller(clock):
    async def await_and_sleep(handle):
        row = await handle
        await sleep(DAY)
        return row.name

    async def body(self):
        name = await start_task(await_and_sleep(start_leg("a")))
        await start_leg("gate")
        write_note(name)

    case = run_body(body)
    send_and_settle(case, "a")
    clock.shift(DAY)
    settle()
    send_and_settle(case, "gate")
    assert get_notes() == ["a"]


def test_two_tasks_can_join_same_legs():
    async def join_quorum(count, legs):
        winners = await when(count, legs, losers=Losers.CONTINUE)
        once("joined", write_note, " ".join(winner.label for winner in winners))

    async def body(self):
        legs = [start_leg(name) for name in "abc"]
        await when_all(join_quorum(1, legs), join_quorum(2, legs))
        return self.done

    case = run_body(body)
    send_and_settle(case, "c")
    assert get_notes() == ["c"]
    send_and_settle(case, "a")
    assert (case.status, get_notes()) == ("done", ["c", "c a"])


def test_task_cannot_modify_item_or_write_outside_once():
    async def assign_to_item(self):
        self.item.count = 1

    async def write_outside_step(self):
        write_note("unrecorded")

    async def run_task(task, self):
        await start_task(task(self))

    assert "may not change self.item" in get_body_error(partial(run_task, assign_to_item))
    assert "The task write_outside_step wrote to the database at tests/" in get_body_error(
        partial(run_task, write_outside_step)
    )
    assert get_notes() == []


def test_start_task_rejects_lambda():
    async def body(self):
        await start_task(lambda: 1)

    assert "Pass a new call of an async def" in get_body_error(body)


def test_task_that_skips_recorded_step_marks_run_stuck():
    names = ["a"]

    async def task():
        if names:
            await start_leg("a")

    async def body(self):
        await start_task(task())

    case = run_body(body)
    names.clear()
    with pytest.raises(AssertionError, match='did not reach the step "make"'):
        force_replay(case)
    assert get_part_statuses()["a"] == "pending"


def test_each_task_keeps_its_actor_across_waits():
    users = [User.objects.create(username=name) for name in ("first", "second")]

    def record_actor(when):
        write_note(f"{current_actor()} {when}")

    async def run_as_user(user):
        with run_as(user):
            once("before", record_actor, "before")
            await start_leg(user.username)
            once("after", record_actor, "after")

    async def body(self):
        join = when_all([run_as_user(user) for user in users])
        once("between", record_actor, "between")
        await join

    send_and_settle(run_body(body), "second", "first")
    assert get_notes() == ["first before", "second before", "None between", "second after", "first after"]
    assert Step.objects.filter(label="after", actor_key=str(users[0].pk)).count() == 1
    assert PartFlow.run_for(Part.objects.get(name="second")).actor == users[1]


def test_activity_runs_as_current_actor():
    user = User.objects.create(username="clerk")

    async def body(self):
        with run_as(user):
            return await stub_activity(), await run("function", partial(current_actor))

    with replace_activity(stub_activity, current_actor):
        assert get_body_result(body) == (user, user)
    assert set(Leg.objects.values_list("actor_key", flat=True)) == {str(user.pk)}


@pytest.mark.parametrize("is_permitted", [True, False])
def test_event_sent_by_step_is_authorized_and_recorded_as_current_actor(is_permitted):
    user = User.objects.create(username="clerk")
    if is_permitted:
        user.user_permissions.add(Permission.objects.get(content_type__app_label="replay_app", codename="change_part"))

    async def body(self):
        row = create_part("a")
        handle = run("a", row)
        await start_leg("gate")
        with run_as(user):
            once("confirm", lambda: PartFlow.confirm.send(row) and None)
        await handle

    run_body(body)
    send_results("gate")
    if is_permitted:
        settle()
        assert HistoryEntry.objects.filter(name="confirm", actor_name="clerk").count() == 1
    else:
        assert "EventForbidden" in settle_until_stuck()
        assert get_part_statuses()["a"] == "pending"


def test_tasks_continue_in_order_of_due_times_after_downtime(clock):
    async def sleep_and_record(day_count):
        await sleep(day_count * DAY)
        once("record", write_note, str(day_count))

    async def body(self):
        tasks = [start_task(sleep_and_record(day_count)) for day_count in (1, 4, 3)]
        await sleep_and_record(2)
        await when_all(tasks)

    run_body(body)
    clock.shift(5 * DAY)
    settle()
    assert get_notes() == ["1", "2", "3", "4"]


def test_task_that_lost_before_its_sleep_was_due_does_not_continue_after_downtime(clock):
    async def sleep_and_record(day_count):
        await sleep(day_count * DAY)
        once("record", write_note, str(day_count))

    async def body(self):
        await when_any(sleep_and_record(1), sleep_and_record(2), sleep(3 * DAY))

    run_body(body)
    clock.shift(5 * DAY)
    settle()
    assert get_notes() == ["1"]


def test_event_is_consumed_by_task_that_has_waited_longest():
    async def receive(self, name):
        word = (await wait_for(self.poke))["word"]
        once("record", write_note, f"{name} {word}")

    async def body(self):
        first, second = start_task(receive(self, "first")), start_task(receive(self, "second"))
        await receive(self, "body")
        await when_all(first, second)

    case = run_body(body)
    for word in "abc":
        CaseFlow.poke.send(case, data={"word": word})
        settle()
    assert get_notes() == ["first a", "second b", "body c"]
