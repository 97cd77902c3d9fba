from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from decimal import Decimal
from threading import Barrier, Timer

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from sagas import (
    UsageError,
    WorkflowCancelled,
    begin_saga,
    branch,
    cancel,
    durable,
    once,
    restart,
    retry,
    run,
    run_as,
    sleep,
    when_all,
    when_any,
)
from sagas.context import request_scope
from sagas.models import FunctionCall, Run
from sagas.runners.worker import Worker
from sagas.services.request_scopes import RequestScope
from sagas.services.starting import start_run
from sagas.testing import RunStuck, settle, undos_run
from tests.apps.functions_app.models import Account
from tests.apps.functions_app.workflows import (
    AccountFlow,
    Overdrawn,
    calls,
    multiply,
    record_call,
    return_later,
    withdraw,
)


def call_and_disconnect(function):
    try:
        return function()
    finally:
        connection.close()


def test_start_returns_run_whose_result_is_return_value(transactional_db, drain):
    started = multiply.start(Decimal("1.50"), factor=3)
    assert (started.workflow, started.status, calls) == ("functions_app.multiply", "running", [])

    drain()

    assert started.result == Decimal("4.50")
    assert (started.wait(0).status, started.state) == ("succeeded", "succeeded")
    assert calls == [("multiply", Decimal("1.50"))]


def test_start_is_rolled_back_with_callers_transaction():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        multiply.using(key="first").start(1)
        raise ZeroDivisionError

    assert (Run.objects.count(), FunctionCall.objects.count()) == (0, 0)


def test_repeated_key_returns_first_run_of_that_function():
    first = multiply.using(key=7).start(1)
    assert multiply.using(key="7").start(2) == first
    settle()

    assert multiply.using(key=7).start(3).result == 2
    assert return_later.using(key=7).start(1) != first
    assert len({multiply.using(key=key).start(1) for key in ("a", "A", "a ", "\0", "\ud800", "a" * 5000)}) == 6


def test_concurrent_starts_with_one_key_create_one_run(transactional_db):
    barrier = Barrier(4)

    def start_with_key():
        barrier.wait()
        return multiply.using(key="race").start(1).id

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(call_and_disconnect, [start_with_key] * 4))) == 1
    assert FunctionCall.objects.count() == 1


@pytest.mark.parametrize(
    ("start", "error", "message"),
    [
        (lambda: multiply.start(), TypeError, "missing a required argument: 'number'"),
        (lambda: multiply.start(object()), UsageError, "arguments of functions_app.multiply cannot be recorded"),
        (lambda: multiply.start(Account()), UsageError, "unsaved"),
        (lambda: multiply.using(key=" "), UsageError, "key must be a non-blank string"),
        (lambda: multiply.using(key=Account()), UsageError, "key must be a non-blank string"),
        (lambda: multiply.using(run_after=5), UsageError, "run_after needs a timedelta or a datetime; got 5"),
        (lambda: multiply.using(priority="high"), UsageError, "priority must be an integer"),
        (lambda: multiply(1), UsageError, r"multiply.start\("),
        (lambda: durable("0 3 * * *"), TypeError, "schedule="),
    ],
)
def test_invalid_input_is_rejected_and_stores_nothing(start, error, message):
    with pytest.raises(error, match=message):
        start()

    assert (Run.objects.count(), FunctionCall.objects.count()) == (0, 0)


def test_run_after_delays_body(transaction_mode, advance_clock):
    delayed = multiply.using(run_after=timedelta(hours=2)).start(1)
    overdue = multiply.using(run_after=timezone.now() - timedelta(days=1)).start(2)
    cancelled = cancel(multiply.using(run_after=timezone.now() + timedelta(hours=1)).start(3))
    advance_clock(minutes=119)
    settle()
    assert (delayed.state, delayed.status, overdue.result, calls) == ("scheduled", "waiting", 4, [("multiply", 2)])

    advance_clock(minutes=1)
    settle()

    assert delayed.result == 2
    with pytest.raises(WorkflowCancelled):
        _ = cancelled.result


def test_priority_applies_to_run_its_jobs_and_its_children():
    started = withdraw.using(priority=7).start(1)
    delayed = multiply.using(priority=-2, run_after=timedelta(hours=1)).start(1)
    assert [each.jobs.get().priority for each in (started, delayed)] == [7, -2]

    settle()

    assert started.children.get().priority == 7


def test_result_raises_until_run_succeeds():
    started = withdraw.start(130)
    with pytest.raises(UsageError, match="has no result yet"):
        _ = started.result

    settle()

    with pytest.raises(Overdrawn) as raised:
        _ = started.result
    assert raised.value.shortfall == 30
    assert (undos_run(started), calls) == (["reserve"], [("multiply", 130), (260,)])


def test_result_reads_its_rows_with_one_query(advance_clock, django_assert_num_queries):
    kept, deleted = Account.objects.create(balance=5), Account.objects.create()
    started, deleted_key = return_later.start({date(2027, 1, 1): [kept, deleted]}, 0), deleted.pk
    settle()
    deleted.delete()
    started.refresh_from_db()

    with django_assert_num_queries(2):
        first, second = started.result[date(2027, 1, 1)]
        assert (first.balance, second.pk) == (5, deleted_key)


def test_row_argument_is_current_after_each_wait_and_replayed_as_it_was(transaction_mode, advance_clock):
    @durable
    async def observe(account):
        balances = []
        for _ in range(3):
            balances.append(account.balance)
            await sleep(timedelta(hours=1))
        return balances

    started = observe.start(Account.objects.create(balance=1))
    for _ in range(4):
        settle()
        Account.objects.update(balance=F("balance") + 1)
        advance_clock(hours=1)

    assert started.result == [1, 2, 3]


def test_workflow_awaits_function_as_child_run(transaction_mode):
    account, overdrawn = Account.objects.create(balance=40), Account.objects.create(balance=140)
    parent, failed_parent = AccountFlow.start(account), AccountFlow.start(overdrawn)

    settle(account, overdrawn)

    assert (account.status, account.balance, parent.result) == ("closed", 0, account)
    child = parent.children.get()
    assert (child.workflow, child.result, child.children.get().result) == ("functions_app.withdraw", 40, 80)
    assert (overdrawn.status, failed_parent.wait(0).error) == ("failed", "short by 40")


def test_calls_are_legs_and_branches(transaction_mode):
    @durable
    async def combine():
        async with begin_saga() as saga:
            single = await run("single", multiply(1))
            pair = await saga.parallel(branch("left", multiply(2)), branch("right", multiply(3), undo=record_call))
            mapped = await saga.map("each", multiply, [4, 5, 4], undo=record_call, concurrency=2)
        try:
            await withdraw(101)
        except Overdrawn as error:
            return single, pair, mapped, error.shortfall

    started = combine.start()
    settle()

    assert started.result == (2, (4, 6), [8, 10, 8], 1)
    assert sorted(call[0] for call in calls if len(call) == 1) == [6, 8, 8, 10, 202]


def test_joins_start_calls(transaction_mode):
    @durable
    async def join_calls():
        return await when_all(multiply(1), multiply(2)), (await when_any(return_later(0), multiply(3))).result

    started = join_calls.start()
    settle()

    assert started.result == ((2, 4), 6)


def test_function_may_call_itself(transaction_mode):
    @durable
    async def factorial(number):
        return number * await factorial(number - 1) if number else 1

    started = factorial.start(5)
    settle()

    assert started.result == 120


def test_cancelled_child_unwinds_itself_and_gets_no_undo(transaction_mode):
    @durable
    async def hold():
        try:
            await sleep(timedelta(days=1))
        finally:
            await record_call("cleanup")

    @durable
    async def race():
        async with begin_saga() as saga:
            await when_any(saga.run("slow", hold(), undo=record_call), saga.run("fast", multiply(1)))
            saga.complete()

    started = race.start()
    settle()

    assert (started.result, calls) == (None, [("multiply", 1), ("cleanup",)])
    assert started.children.get(workflow="tests.hold").status == "cancelled"


def test_step_starts_independent_run_once_for_current_actor(transaction_mode):
    user = User.objects.create(username="ann")

    @durable
    async def delegate():
        with run_as(user):
            once("start", multiply.start, 1)
            await multiply(2)

    delegate.start()
    settle()

    runs = Run.objects.filter(workflow=multiply.name)
    assert sorted((each.result, each.parent_id is None, each.actor) for each in runs) == [
        (2, True, user),
        (4, False, user),
    ]


async def call_without_await():
    multiply(1)


async def call_with_invalid_arguments():
    await multiply()


async def return_unrecordable_value():
    return object()


async def wait_for_run():
    Run.objects.get().wait(1)


async def start_before_wait():
    multiply.start(1)
    await sleep(timedelta(0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (call_without_await, "multiply was called at .* but never started"),
        (call_with_invalid_arguments, "missing a required argument"),
        (return_unrecordable_value, "The result of return_unrecordable_value cannot be recorded"),
        (wait_for_run, "would block the worker"),
        (start_before_wait, r"once\("),
    ],
)
def test_misuse_in_body_makes_run_stuck(transaction_mode, function, message):
    durable(function).start()

    with pytest.raises(RunStuck, match=message):
        settle()
    assert Run.objects.count() == 1


def test_retry_and_restart_use_stored_arguments(advance_clock):
    divisors = [0]

    @durable
    async def divide(number):
        quotient = number / divisors[-1]
        await sleep(timedelta(hours=1))
        return quotient

    started = divide.start(6)
    with pytest.raises(RunStuck):
        settle()
    divisors.append(2)
    retry(started)
    settle()
    restart(started)
    settle()
    advance_clock(hours=1)
    settle()

    assert (started.result, started.wait(0).visit) == (3, 3)


def test_wait_times_out_and_names_open_transaction():
    with pytest.raises(TimeoutError, match="timeout=0.02 seconds: it is running. .*inside a transaction"):
        multiply.start(1).wait(timedelta(milliseconds=20))


@pytest.mark.parametrize("timeout", [-1, None, "5", float("nan")])
def test_wait_rejects_invalid_timeout(timeout):
    with pytest.raises(UsageError, match="timeout must be"):
        multiply.start(1).wait(timeout)


def test_wait_releases_postponed_autostart_and_blocks_until_worker_finishes_it(transactional_db, settings):
    settings.SAGAS = {**settings.SAGAS, "LEASE": 600, "POLL": 0.02}
    worker = Worker()
    thread = Timer(0, call_and_disconnect, [worker.run])
    with request_scope.set(scope := RequestScope()):
        started = start_run(AccountFlow.workflow_definition, Account.objects.create(balance=1), scope=scope).run
        thread.start()
        try:
            assert started.wait(30) is started
        finally:
            worker.stop()
            thread.join()
            scope.close()

    assert started.status == "succeeded"
