"""Bodies for CaseFlow. `Case.scenario` is the name of one of the coroutine functions."""

import asyncio
import gc
import os
import signal
import time
from datetime import timedelta
from functools import partial

from django.db import transaction

from sagas import Limit, WorkflowError, activity, begin_saga, branch, current_activity, once, sleep
from sagas.models import get_database_alias
from tests.apps.worker_app import external_state
from tests.apps.worker_app.effects import record_effect


@activity
def double_number(number):
    return 2 * number


def _record_attempt(topic):
    attempt = current_activity()
    external_state.append_record(topic, key=attempt.idempotency_key, attempt=attempt.attempt)
    return attempt


@activity(retries=0, fails_on=(Exception,))
def block_until_flag():
    attempt = _record_attempt("blocked")
    external_state.wait_for_flag("unblock")
    external_state.append_record("unblocked")
    return attempt.attempt


def crash_until_fixed():
    if not external_state.is_flag_set("fixed"):
        external_state.append_record("crash")
        os.kill(os.getpid(), signal.SIGKILL)


@activity
def crash_process():
    crash_until_fixed()


@activity(retries=0)
def raise_connection_error():
    raise ConnectionError("no route")


@activity(queue="heavy")
def get_pid():
    return os.getpid()


@activity
def occupy_slot(number):
    external_state.append_record("slot", change=1)
    time.sleep(0.1)
    external_state.append_record("slot", change=-1)
    return number


@activity
def process_item(number):
    time.sleep(0 if external_state.is_flag_set("unblock") else 0.05)
    external_state.append_record("process_item")


@activity
def await_signal():
    attempt = _record_attempt("listening")
    attempt.signal.wait(60)
    external_state.append_record("signalled", is_set=attempt.signal.is_set())
    attempt.signal.raise_if_set()


@activity
def reject_after_flag():
    _record_attempt("rejecting")
    external_state.wait_for_flag("unblock")
    raise WorkflowError("refused")


@activity(retries=1, backoff=0.01)
def undo_externally(name, case):
    _record_attempt(f"undo-{name}")
    if name == "second" and external_state.is_flag_set("broken") and not external_state.is_flag_set("fixed"):
        raise ConnectionError("no route")
    if name == "second":
        external_state.wait_for_flag("unblock")


def undo_in_database(name, case):
    record_effect(case, f"undid {name}")


def write_and_block(case):
    record_effect(case, "written")
    external_state.append_record("blocked")
    external_state.wait_for_flag("unblock")


async def doubling(case):
    return await double_number(case.size)


async def blocking_activity(case):
    once("before", record_effect, case, "before")
    attempt = await block_until_flag()
    once("after", record_effect, case, "after")
    return attempt


async def blocking_step(case):
    once("write", write_and_block, case)


async def slow_step(case):
    once("sleep", time.sleep, 0.6)


async def fatal_body(case):
    crash_until_fixed()


async def fatal_activity(case):
    await crash_process()


async def failing_activity(case):
    await raise_connection_error()


async def queued_activity(case):
    return await get_pid()


async def sleeping(case):
    external_state.append_record("replay")
    await sleep(timedelta(seconds=case.size))


async def limited_map(case):
    async with begin_saga() as saga:
        numbers = await saga.map("occupy_slot", occupy_slot, range(case.size), concurrency=10)
        saga.complete()
    return numbers == list(range(case.size))


async def large_map(case):
    async with begin_saga() as saga:
        await saga.map("process_item", process_item, range(case.size))
        saga.complete()


async def fail_fast(case):
    async with begin_saga() as saga:
        await saga.parallel(branch("listen", await_signal()), branch("refuse", reject_after_flag()), fail_fast=True)
        saga.complete()


async def unwinding(case):
    async with begin_saga() as saga:
        await saga.run("first", partial(record_effect, case, "first"), undo=partial(undo_in_database, "first"))
        await saga.run("second", partial(record_effect, case, "second"), undo=partial(undo_externally, "second"))
        await saga.run("third", partial(record_effect, case, "third"), undo=partial(undo_in_database, "third"))
        raise WorkflowError("rejected")


async def gc_threshold(case):
    return once("threshold", gc.get_threshold)[0]


@activity(backoff=0)
def interrupt_first_attempt():
    if current_activity().attempt == 1:
        raise KeyboardInterrupt
    return current_activity().attempt


async def interrupted_activity(case):
    return await interrupt_first_attempt()


@activity(retries=1, backoff=0, timeout=0.1, fails_on=(Exception,))
def hang_with_timeout(attempt_count):
    """Ignores its signal in the first ``attempt_count`` attempts."""
    attempt = _record_attempt("hung")
    if attempt.attempt <= attempt_count:
        external_state.wait_for_flag("unblock")
    return attempt.attempt


async def hung_activity(case):
    return await hang_with_timeout(case.size)


@activity(retries=1, backoff=0, timeout=0.1, fails_on=(BaseException,))
async def hang_asynchronously(attempt_count):
    attempt = _record_attempt("hung")
    try:
        await asyncio.sleep(3600 if attempt.attempt <= attempt_count else 0)
    finally:
        external_state.append_record("cleanup", is_set=attempt.signal.is_set())
    return attempt.attempt


async def hung_async_activity(case):
    return await hang_asynchronously(case.size)


@activity(backoff=0)
def hang_in_first_attempt(case=None):
    attempt = _record_attempt("hung")
    if attempt.attempt == 1:
        external_state.wait_for_flag("unblock")
    return attempt.attempt


async def hung_without_timeout(case):
    return await hang_in_first_attempt(case)  # loading the argument opens a connection


async def hung_undo(case):
    async with begin_saga() as saga:
        await saga.run("first", double_number(1), undo=hang_in_first_attempt)
        raise WorkflowError("rejected")


@activity(retries=0)
async def query_asynchronously(case):
    await asyncio.sleep(0.2)
    time.sleep(0.05)  # under gevent, this switches greenlets in the middle of a task
    async with asyncio.timeout(60):
        await case.arefresh_from_db(using=get_database_alias())
    return case.size


async def async_activity(case):
    return await query_asynchronously(case)


async def buggy_body(case):
    once("before", record_effect, case, "before")
    raise KeyError("bug")


async def slow_body(case):
    once("before", record_effect, case, "before")
    once("sleep", time.sleep, 0.7)
    return case.size


async def busy_step(case):
    once("work", time.sleep, 0.01)
    external_state.append_record("item")


async def busy_activity(case):
    await process_item(case.size)


def raise_base_exception(name):
    raise {"exit": SystemExit, "interrupt": KeyboardInterrupt, "cancel": asyncio.CancelledError}[name]


async def raising_step(case):
    once("raise", raise_base_exception, case.result)


async def raising_callback(case):
    once("register", lambda: transaction.on_commit(partial(raise_base_exception, case.result), get_database_alias()))


@activity(retries=0, timeout=0.1)
async def block_event_loop():
    time.sleep(3600)


async def blocked_event_loop(case):
    await block_event_loop()


def _call_provider(key, seconds=0):
    external_state.append_record("provider", key=key, at=time.time(), change=1)
    time.sleep(seconds)
    external_state.append_record("provider", key=key, at=time.time(), change=-1)


@activity(limit=Limit("renewals", rate=10))
def renew_subscription(number):
    _call_provider(number)


@activity(limit=Limit("exports", concurrency=5))
def export_report(number):
    _call_provider(number, 0.1)


@activity(limit=Limit("tenants", rate=2, partition=lambda tenant: tenant))
def notify_tenant(tenant):
    _call_provider(tenant)


@activity(limit=Limit("statements", rate=1, per=timedelta(hours=1)))
def fetch_statement(number):
    _call_provider(number)


async def hourly_limited(case):
    await fetch_statement(case.size)


async def rate_limited(case):
    await renew_subscription(case.size)


async def concurrency_limited(case):
    await export_report(case.size)


async def partitioned(case):
    await notify_tenant(case.size)


async def queued_per_call(case):
    return await double_number.using(queue="reports")(case.size)
