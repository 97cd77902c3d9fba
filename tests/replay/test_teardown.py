"""Closing a parked coroutine has no observable effect."""

import gc
import sys
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest
from django.db import transaction

from sagas import begin_saga, cancel, once, sleep, start_task, when_any
from sagas.models import Leg, Step
from sagas.testing import settle
from tests.apps.replay_app.effects import call_service, external_calls, write_note
from tests.apps.replay_app.models import Note
from tests.support.body_utils import (
    DAY,
    force_replay,
    get_body_error,
    get_notes,
    get_run,
    run_body,
    send_and_settle,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


@pytest.mark.parametrize("exception_class", [Exception, BaseException])
def test_suppressing_exceptions_around_wait_has_no_effect(exception_class):
    async def body(self):
        async with begin_saga() as saga:
            with suppress(exception_class):
                await start_leg("a", saga)
            with suppress(exception_class):
                once("after", write_note, "after")
            with suppress(exception_class):
                await call_service("after")
            saga.complete()
        self.item.count += 1
        return self.done

    case = run_body(body)
    assert (case.status, get_run(case).status, case.count, get_notes(), external_calls) == (
        "working",
        "waiting",
        0,
        [],
        [],
    )
    send_and_settle(case, "a")
    assert (case.status, case.count, get_notes(), external_calls) == ("done", 1, ["after"], ["after"])


async def loop_with_bare_except(self):
    while True:
        try:
            once("try", write_note, "try")
            if not Note.objects.filter(text="never").exists():
                await sleep(DAY)
        except:  # noqa: E722, S112
            continue


async def loop_with_suppress(self):
    while True:
        with suppress(BaseException):
            Note.objects.count()
            once("try", write_note, "try")
            await sleep(DAY)


@pytest.mark.parametrize("body", [loop_with_bare_except, loop_with_suppress])
def test_loop_that_suppresses_base_exception_still_parks(body):
    tracer = sys.gettrace()
    case = run_body(body)
    gc.collect()
    assert (get_run(case).status, get_notes(), Leg.objects.count()) == ("waiting", ["try"], 1)
    assert sys.gettrace() is tracer


def test_loop_that_suppresses_fatal_error_still_marks_run_stuck():
    async def body(self):
        while True:
            with suppress(BaseException):
                write_note("unrecorded")
                await sleep(DAY)

    assert "outside once()" in get_body_error(body)
    assert get_notes() == []


@contextmanager
def release_on_exit():
    try:
        yield
    finally:
        write_note("with")


@asynccontextmanager
async def release_on_async_exit():
    try:
        yield
    finally:
        await call_service("async with")


def test_cleanup_executes_once_when_body_finishes(django_capture_on_commit_callbacks):
    async def body(self):
        with release_on_exit():
            try:
                async with release_on_async_exit(), begin_saga() as saga:
                    await start_leg("a", saga)
                    saga.complete()
            finally:
                self.item.count += 1
                transaction.on_commit(lambda: write_note("committed"))
                once("release", write_note, "release")

    with django_capture_on_commit_callbacks(execute=True):
        case = run_body(body)
        force_replay(case)
        gc.collect()
        assert (case.count, get_notes(), external_calls) == (0, [], [])
        assert not Step.objects.filter(label="release").exists()
        send_and_settle(case, "a")
    assert (case.count, get_notes(), external_calls) == (1, ["release", "with", "committed"], ["async with"])


def test_cancellation_executes_finally_of_running_task_and_body():
    async def task(name):
        try:
            await start_leg(name)
        finally:
            once("release", write_note, name)

    async def body(self):
        try:
            await when_any(task("a"), task("b"))
            await start_task(task("c"))
        finally:
            write_note("body")

    case = run_body(body)
    send_and_settle(case, "a")
    cancel(get_run(case))
    settle()
    gc.collect()
    assert (get_run(case).status, get_notes()) == ("cancelled", ["a", "c", "body"])
