"""A worker's cache of parked coroutines."""

import gc

import pytest

from sagas import once, wait_for
from sagas.engine import replay_cache
from sagas.services import passes
from tests.apps.replay_app.effects import write_note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.batching import create_batching_context
from tests.support.body_utils import get_notes, get_run, run_body, start_body

pytestmark = pytest.mark.django_db


def start_counting_body(replays):
    async def body(self):
        replays.append(self.item.pk)
        for number in range(replay_cache.SMALL_JOURNAL_SIZE):
            once("fill", str, number)
        try:
            while word := (await wait_for(self.poke))["word"]:
                self.item.text += f"{word}{self.item.lines.count()}"
        finally:
            once("cleanup", write_note, "cleanup")
        return self.done

    return start_body(body)


def advance(case, worker, word=None):
    if word is not None:
        CaseFlow.poke.send(case, data={"word": word})
    assert passes.advance_runs({get_run(case).id: []}, worker).busy_run_ids == set()


def test_alternating_workers_continue_from_tail_of_journal():
    replays, workers = [], [create_batching_context(), create_batching_context()]
    case = start_counting_body(replays)
    advance(case, workers[0])
    for index, word in enumerate([*"abcde", ""], 1):
        advance(case, workers[index % 2], word)
        case.lines.create()
    case.refresh_from_db()

    assert (case.status, case.text, get_notes(), len(replays)) == ("done", "a0b1c2d3e4", ["cleanup"], 2)


@pytest.mark.parametrize("limit", ["MAX_RUN_COUNT", "MAX_BYTE_COUNT"])
def test_eviction_executes_no_cleanup_and_changes_no_result(monkeypatch, limit):
    replays, worker = [], create_batching_context()
    first, second = start_counting_body(replays), start_counting_body(replays)
    advance(first, worker)
    monkeypatch.setattr(replay_cache, limit, 1 if limit == "MAX_RUN_COUNT" else worker.replay_cache.byte_count * 3 // 2)
    advance(second, worker)
    assert (list(worker.replay_cache), get_notes()) == ([get_run(second).id], [])
    advance(first, worker, "a")
    first.refresh_from_db()

    assert (first.text, replays) == ("a0", [first.pk, second.pk, first.pk])


def test_garbage_collection_of_cache_executes_no_cleanup():
    async def collect_garbage(self):
        gc.collect()

    gc.disable()
    try:
        advance(start_counting_body([]), create_batching_context())
        run_body(collect_garbage)
    finally:
        gc.enable()

    assert get_notes() == []
