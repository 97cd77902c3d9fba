"""The UPDATE of a tracked row is deferred until the connection's next statement. It is never lost or reordered."""

from contextlib import suppress

import pytest
from django.db import IntegrityError, connection

from sagas import WorkflowError, once, sleep
from sagas.runners.worker import Worker
from sagas.store.backends import has_psycopg3
from sagas.testing import settle
from tests.apps.replay_app.models import Case, Note, Part
from tests.apps.replay_app.workflows import PartFlow
from tests.store.test_fast_path import alter_database
from tests.support.body_utils import DAY, get_run, start_body

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(not has_psycopg3(connection), reason="requires PostgreSQL with psycopg 3"),
]

ADD_ONE_SQL = (
    "CREATE FUNCTION add_one(bigint) RETURNS void LANGUAGE sql "
    "AS 'UPDATE replay_app_case SET count = count + 1 WHERE id = $1'",
    "DROP FUNCTION add_one",
)


def run_worker():
    Worker().run(until_idle=True)


def get_statuses(*cases):
    return [(Case.objects.get(pk=case.pk).status, get_run(case).status) for case in cases]


async def finish(self):
    return self.done


def test_query_rejected_during_teardown_loses_no_write():
    part = Part.objects.create()

    async def wait(self):
        try:
            await sleep(DAY)
        finally:
            PartFlow.run_for(part)

    done, waiting = start_body(finish), start_body(wait)
    run_worker()

    assert get_statuses(done, waiting) == [("done", "succeeded"), ("working", "waiting")]


def test_unencodable_value_makes_only_its_run_stuck():
    async def assign_surrogate(self):
        self.item.text = "half an emoji \ud83d"
        return self.done

    async def suppress_error(self):
        with suppress(ValueError):
            Note.objects.count()
        return self.done

    cases = [start_body(body) for body in (finish, assign_surrogate, suppress_error)]
    run_worker()

    assert get_statuses(*cases) == [("done", "succeeded"), ("working", "stuck"), ("done", "succeeded")]


@pytest.mark.parametrize("run_jobs", [run_worker, settle])
def test_step_can_catch_constraint_violation_of_event(run_jobs):
    part = Part.objects.create()
    PartFlow.start(part)

    def confirm_or_refuse():
        try:
            PartFlow.confirm.send(part)
        except IntegrityError:
            PartFlow.refuse.send(part)

    async def body(self):
        once("answer", confirm_or_refuse)
        return self.done

    case = start_body(body)
    constraint_sql = "ALTER TABLE replay_app_part ADD CONSTRAINT own CHECK (status <> 'confirmed')"
    with alter_database(constraint_sql, "ALTER TABLE replay_app_part DROP CONSTRAINT own"):
        run_jobs()

    assert (get_statuses(case), Part.objects.get().status) == ([("done", "succeeded")], "refused")


def test_callproc_in_step_executes_after_earlier_writes():
    def add_one():
        with connection.cursor() as cursor:
            cursor.callproc("add_one", [first.pk])

    async def count(self):
        self.item.count = 5
        return self.done

    async def add(self):
        once("add", add_one)
        return self.done

    first = start_body(count)
    start_body(add)
    with alter_database(*ADD_ONE_SQL):
        run_worker()

    assert Case.objects.get(pk=first.pk).count == 6


@pytest.mark.parametrize("call_style", ["select", "callproc"])
def test_write_by_stored_function_in_failing_step_is_rolled_back(call_style):
    def add_and_refuse(case):
        with connection.cursor() as cursor:
            if call_style == "select":
                cursor.execute("SELECT add_one(%s)", [case.pk])
            else:
                cursor.callproc("add_one", [case.pk])
        raise WorkflowError

    async def body(self):
        with suppress(WorkflowError):
            once("add", add_and_refuse, self.item)
        return self.done

    with alter_database(*ADD_ONE_SQL):
        worker = Worker()
        for _ in range(2):  # the second time, the worker knows that the step may fail
            start_body(body)
            worker.run(until_idle=True)

    assert list(Case.objects.values_list("status", "count")) == [("done", 0)] * 2
