"""A loop of N waits costs O(N): a worker continues its coroutine, and frees the journals that it discards."""

import gc
import json
import random
import weakref
from datetime import timedelta

import pytest

from sagas import once, run, sleep, wait_for, when_all
from sagas.engine import garbage
from sagas.replay.changed_positions import append_entry, get_ranges_since
from sagas.replay.journal import SMALL_JOURNAL_SIZE, Journal
from sagas.services import passes
from tests.apps.replay_app.models import Part
from tests.apps.replay_app.workflows import CaseFlow, PartFlow
from tests.support.batching import create_batching_context
from tests.support.body_utils import get_run, start_body

pytestmark = pytest.mark.django_db

SECOND = timedelta(seconds=1)


async def await_sleeps(self, count):
    for _ in range(count):
        await sleep(SECOND)


async def await_events(self, count):
    for _ in range(count):
        await wait_for(self.poke)


async def await_children(self, count):
    async def await_part(part):
        await run("part", part)

    await when_all([await_part(once("create", Part.objects.create, name=str(index))) for index in range(count)])


def end_wait(loop, case, clock):
    if loop is await_sleeps:
        clock.shift(2 * SECOND)
    elif loop is await_events:
        CaseFlow.poke.send(case)
    else:
        PartFlow.confirm.send(Part.objects.filter(status="pending").earliest("pk"))


@pytest.fixture
def loaded_records(monkeypatch):
    records, load = [], Journal.load

    def count_and_load(journal, record):
        records.append(record.id)
        load(journal, record)

    monkeypatch.setattr(Journal, "load", count_and_load)
    return records


@pytest.mark.parametrize("worker_count", [1, 2])
@pytest.mark.parametrize("loop", [await_sleeps, await_events, await_children])
def test_long_loop_is_not_replayed_and_loads_a_constant_number_of_records(loop, worker_count, clock, loaded_records):
    async def body(self):
        replays.append(None)
        await loop(self, warm_up_count + 30)
        return self.done

    def execute_rounds(count):
        """Return how many replays the rounds started, and how many records they loaded."""
        replays.clear(), loaded_records.clear()
        for index in range(count):
            end_wait(loop, case, clock)
            passes.advance_runs({run_id: []}, workers[index % worker_count])
        return len(replays), len(loaded_records)

    replays, warm_up_count = [], SMALL_JOURNAL_SIZE + 4
    workers, case = [create_batching_context() for _ in range(worker_count)], start_body(body)
    passes.advance_runs({(run_id := get_run(case).id): []}, workers[-1])
    execute_rounds(warm_up_count)

    replay_count, record_count = execute_rounds(30)

    assert (replay_count, get_run(case).status) == (0, "succeeded")
    assert record_count <= 30 * 10


def test_short_journal_with_large_values_is_not_replayed(clock):
    async def body(self):
        replays.append(None)
        for _ in range(5):
            once("blob", lambda: "x" * 600_000)
            await sleep(SECOND)
        return self.done

    replays, worker, case = [], create_batching_context(), start_body(body)
    for _ in range(6):
        passes.advance_runs({get_run(case).id: []}, worker)
        clock.shift(2 * SECOND)

    assert (len(replays), get_run(case).status) == (2, "succeeded")


@pytest.mark.parametrize("has_cycle", [False, True])
def test_discarded_journal_is_freed_without_automatic_collection(has_cycle, clock, monkeypatch):
    async def body(self):
        for _ in range(5):
            await (when_all(sleep(SECOND)) if has_cycle else sleep(SECOND))
        return self.done

    def register_journal(journal, *args):
        journals.add(journal)
        initialize(journal, *args)

    journals, initialize, worker = weakref.WeakSet(), Journal.__init__, create_batching_context()
    run_id = get_run(start_body(body)).id
    monkeypatch.setattr(Journal, "__init__", register_journal)
    monkeypatch.setattr(garbage, "MAX_DISCARDED_BYTES", 0 if has_cycle else float("inf"))
    gc.disable()
    try:
        for _ in range(4):
            passes.advance_runs({run_id: []}, worker)
            clock.shift(2 * SECOND)
        assert len(journals) <= has_cycle
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(5))
def test_ranges_cover_every_position_changed_since_any_version(seed):
    generator, entries, changes = random.Random(seed), [], []
    for version in range(1, 60):
        changes.append(generator.sample(range(1, 500), generator.randint(1, 9)))
        entries = json.loads(json.dumps(append_entry(entries, version, changes[-1])))
        assert get_ranges_since(entries, 0) is None
        for cached_version in range(1, version + 1):
            ranges = get_ranges_since(entries, cached_version)
            covered = {position for first, last in ranges for position in range(first, last + 1)}
            assert covered >= {position for positions in changes[cached_version:] for position in positions}
    assert len(json.dumps(entries)) < 4000
