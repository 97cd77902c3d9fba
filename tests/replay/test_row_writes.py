"""Each write is applied once, to the current version of the row."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from django.db import connection, connections
from django.db.models import F

from sagas import WorkflowError, begin_saga, once
from tests.apps.replay_app.effects import call_service, decrement_count
from tests.apps.replay_app.models import Case, Note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import get_body_result, run_body


def test_f_expression_saved_by_body_is_applied_once(transaction_mode):
    async def body(self):
        self.item.count = F("count") + 1
        once("save", self.item.save)
        await call_service("a")
        self.item.count = F("count") + 10
        await call_service("b")
        self.item.count = F("count") + 100
        self.item.save()
        return self.done

    assert run_body(body).count == 111


def test_f_expression_is_applied_after_step_rolls_back_its_save(transaction_mode):
    def save_and_fail(case):
        case.save()
        raise WorkflowError("no")

    def body(self):
        self.item.count = F("count") + 1
        with suppress(WorkflowError):
            once("save", save_and_fail, self.item)
        return self.done

    assert run_body(body).count == 1


def test_f_expression_saved_by_handler_is_applied_once(db, monkeypatch):
    def handler(self, data):
        self.item.count = F("count") + 1
        self.item.save()

    monkeypatch.setitem(CaseFlow.workflow_definition.handlers, "prod", handler)
    case = run_body(lambda self: None)
    CaseFlow.prod.send(case)
    assert (case.count, Case.objects.get().count) == (1, 1)


def test_undo_save_preserves_assignment_from_same_pass(transaction_mode):
    async def body(self):
        async with begin_saga() as saga:
            await saga.run("hold", partial(Case.objects.get, pk=self.item.pk), undo=decrement_count)
            self.item.text = "declined"
            raise WorkflowError("no")

    case = run_body(body)
    assert (case.status, case.text, case.count) == ("failed", "declined", -1)


@pytest.mark.skipif(connection.vendor == "sqlite", reason="SQLite blocks other writers during a pass")
def test_row_locked_by_step_bypasses_row_cache(transactional_db):
    def update_on_other_connection():
        try:
            Note.objects.update(text="new")
        finally:
            connections.close_all()

    async def body(self):
        first_text = once("read", Note.objects.get).text
        with ThreadPoolExecutor() as executor:
            executor.submit(update_on_other_connection).result()
        return first_text, once("lock", lambda: Note.objects.select_for_update().get()).text

    Note.objects.create(text="old")
    assert get_body_result(body) == ("old", "new")
