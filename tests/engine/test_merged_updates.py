"""A batch buffers the UPDATE of each run that executes no other statement."""

from collections import Counter
from contextlib import suppress
from functools import partial

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from sagas import WorkflowError, begin_saga, once
from sagas.signals import run_finished
from sagas.store import savepoints
from sagas.store.backends import get_backend, get_connection
from tests.apps.replay_app.effects import record_undo, write_note
from tests.apps.replay_app.models import Case, Part
from tests.apps.replay_app.workflows import PartFlow
from tests.engine.test_isolation import advance_all
from tests.support.batching import create_batching_context
from tests.support.body_utils import get_notes, get_run, start_body

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("disable_batch_timeout")]


@pytest.fixture
def invalid_status():
    """Makes the database reject the status "done" for the row whose count is 1."""
    table, condition = Case._meta.db_table, "NEW.status = 'done' AND NEW.count = 1"
    create_sql, drop_sql = (
        (
            f"CREATE TRIGGER own BEFORE UPDATE ON {table} WHEN {condition} BEGIN SELECT RAISE(ABORT, 'no'); END",
            "DROP TRIGGER own",
        )
        if connection.vendor == "sqlite"
        else (
            f"ALTER TABLE {table} ADD CONSTRAINT own CHECK (NOT ({condition.replace('NEW.', '')}))",
            f"ALTER TABLE {table} DROP CONSTRAINT own",
        )
    )
    with connection.cursor() as cursor:
        cursor.execute(create_sql)
    yield
    with connection.cursor() as cursor:
        cursor.execute(drop_sql)


def test_equal_updates_share_one_statement():
    cases = [start_body(lambda self: self.done) for _ in range(5)]
    with CaptureQueriesContext(connection) as queries:
        advance_all(create_batching_context())

    update_count = sum(
        query["sql"].count(f"UPDATE {connection.ops.quote_name(Case._meta.db_table)}") for query in queries
    )
    assert update_count == (1 if get_backend(get_connection("default")).observes_cursors else len(cases))
    assert Case.objects.filter(status="done").count() == len(cases)


@pytest.mark.parametrize("is_step", [False, True], ids=["body", "step"])
def test_query_sees_updates_of_earlier_runs(is_step):
    done_counts = []

    def body(self):
        if self.item.count == 3:
            count_rows = Case.objects.filter(status="done").count
            done_counts.append(once("count", count_rows) if is_step else count_rows())
        return self.done

    for index in range(5):
        start_body(body, count=index)
    advance_all(create_batching_context())

    assert done_counts == [3]


def test_rollback_of_later_run_keeps_updates_of_earlier_runs():
    def body(self):
        if self.item.count == 2:
            with suppress(KeyError), transaction.atomic():
                write_note("rolled back by the body")
                raise KeyError
            once("note", write_note, "rolled back by the engine")
            raise KeyError
        return self.done

    cases = [start_body(body, count=index) for index in range(4)]
    advance_all(create_batching_context())

    assert [get_run(case).status for case in cases] == ["succeeded", "succeeded", "stuck", "succeeded"]
    assert (sorted(Case.objects.filter(status="done").values_list("count", flat=True)), get_notes()) == ([0, 1, 3], [])


@pytest.mark.usefixtures("invalid_status")
@pytest.mark.parametrize("writing_index", [3, None], ids=["during_later_step", "at_end_of_batch"])
def test_rejected_update_discards_only_its_run(writing_index, connect_receiver):
    calls, finished_ids = Counter(), []

    def body(self):
        once("count", calls.update, [self.item.count])
        if self.item.count == writing_index:
            once("note", write_note, "kept")
        return self.done

    connect_receiver(run_finished, lambda run, **kwargs: finished_ids.append(run.id))
    cases = [start_body(body, count=index) for index in range(5)]
    advance_all(context := create_batching_context())

    runs = [get_run(case) for case in cases]
    assert [run.status for run in runs] == ["succeeded", "stuck", *["succeeded"] * 3]
    assert finished_ids == [run.id for run in runs if run.status == "succeeded"]
    assert [calls[index] for index in (0, 2, 3, 4)] == [1] * 4
    assert get_notes() == ["kept"] * bool(writing_index)
    assert (Case.objects.filter(status="done").count(), context.fallback_counts.total()) == (4, 1)


def test_unencodable_update_discards_only_its_run():
    calls = Counter()

    def body(self):
        calls.update([self.item.count])
        if self.item.count == 1:
            self.item.text = "\ud83d"
        elif self.item.count == 2:
            once("note", write_note, "kept")
        return self.done

    cases = [start_body(body, count=index) for index in range(4)]
    advance_all(create_batching_context())

    assert [get_run(case).status for case in cases] == ["succeeded", "stuck", "succeeded", "succeeded"]
    assert sorted(Case.objects.filter(status="done").values_list("count", flat=True)) == [0, 2, 3]
    assert [calls[index] for index in (0, 2, 3)] == [1, 1, 1]


def test_interrupted_write_loses_no_update(monkeypatch):
    merge_updates, errors = savepoints.merge_updates, [SystemExit()]

    def exit_once(updates):
        if errors:
            raise errors.pop()
        return merge_updates(updates)

    def body(self):
        if self.item.count == 2:
            once("note", write_note, "kept")
        return self.done

    monkeypatch.setattr(savepoints, "merge_updates", exit_once)
    cases = [start_body(body, count=index) for index in range(4)]
    advance_all(create_batching_context())

    assert [get_run(case).status for case in cases] == ["succeeded"] * 4
    assert (Case.objects.filter(status="done").count(), get_notes()) == (4, ["kept"])


def test_bulk_call_in_step_keeps_savepoint_of_batch():
    calls = Counter()

    def start_parts(index):
        calls[index] += 1
        PartFlow.start_many([Part.objects.create(), Part.objects.create()])

    def body(self):
        once("start", start_parts, self.item.count)
        return self.done if self.item.count != 1 else 1 / 0

    cases = [start_body(body, count=index) for index in range(3)]
    advance_all(create_batching_context())

    assert [get_run(case).status for case in cases] == ["succeeded", "stuck", "succeeded"]
    assert (calls[0], calls[2], Part.objects.count()) == (1, 1, 4)


@pytest.mark.usefixtures("invalid_status")
def test_rejected_update_after_unwinding_repeats_no_undo():
    async def body(self):
        with suppress(WorkflowError):
            async with begin_saga() as saga:
                await saga.run("take", partial(str, self.item.count), undo=record_undo)
                raise WorkflowError
        return self.done

    cases = [start_body(body, count=index) for index in range(3)]
    advance_all(create_batching_context())

    assert get_notes() == ["undo 0", "undo 1", "undo 2"]
    assert [get_run(case).status for case in cases] == ["succeeded", "stuck", "succeeded"]
