"""Runs that share a worker's transaction."""

from contextlib import suppress
from functools import partial

import pytest

from sagas import WorkflowError, begin_saga, once
from sagas.models import Run
from sagas.runners.worker import Worker
from sagas.services import pass_transactions, passes
from tests.apps.replay_app.effects import append_marker
from tests.apps.replay_app.models import Note
from tests.support.batching import create_batching_context
from tests.support.body_utils import get_run, start_body

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("max_batch_seconds", [60, 0], ids=["single_batch", "batch_timeout"])
def test_undos_and_bodies_in_one_batch_read_earlier_undo_writes(monkeypatch, max_batch_seconds):
    monkeypatch.setattr(pass_transactions, "_MAX_BATCH_SECONDS", max_batch_seconds)
    shared = Note.objects.create()

    async def body(self):
        note = once("find", Note.objects.get, pk=shared.pk)
        try:
            async with begin_saga() as saga:
                await saga.run("take", partial(Note.objects.get, pk=note.pk), undo=append_marker)
                raise WorkflowError
        except WorkflowError:
            self.item.text = note.text
        return self.done

    cases = [start_body(body) for _ in range(4)]
    Worker().run(until_idle=True)

    for row in (shared, *cases):
        row.refresh_from_db()
    assert shared.text == "xxxx"
    assert {(case.status, case.text[:1]) for case in cases} == {("done", "x")}


def test_frequently_failing_step_aborts_only_first_batch():
    calls = []

    def write_and_fail():
        calls.append(Note.objects.create())
        raise WorkflowError

    async def body(self):
        with suppress(WorkflowError):
            once("try", write_and_fail)
        return self.done

    worker_context = create_batching_context()
    for _ in range(3):
        passes.advance_runs({get_run(start_body(body)).id: [] for _ in range(4)}, worker_context)

    assert len(calls) == 1 + 3 * 4
    assert not Note.objects.exists()
    assert list(Run.objects.values_list("status", flat=True)) == ["succeeded"] * 12
