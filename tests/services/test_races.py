"""Concurrent operations on one row from two connections."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
from django.db import connections

from sagas import EventNotAllowed
from sagas.models import Run
from sagas.runners.worker import Worker
from tests.apps.services_app.models import Paper
from tests.apps.services_app.workflows import PaperFlow
from tests.support.run_utils import get_history, reload_row, start_row

pytestmark = pytest.mark.django_db(transaction=True)
ITERATION_COUNT = 5


def run_concurrently(*calls):
    """Returns the result of each call in ``calls``, or the ``EventNotAllowed`` that it raised."""
    barrier = Barrier(len(calls))

    def call_after_barrier(call):
        try:
            barrier.wait(10)
            return call()
        except EventNotAllowed as error:
            return error
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(call_after_barrier, calls))


def test_exactly_one_of_concurrent_approve_and_reject_is_accepted():
    for _ in range(ITERATION_COUNT):
        paper = start_row(PaperFlow, status="review")

        results = run_concurrently(
            partial(PaperFlow.approve.send, reload_row(paper)),
            partial(PaperFlow.reject.send, reload_row(paper), data={"reason": "incomplete"}),
        )

        paper = reload_row(paper)
        assert sum(isinstance(result, EventNotAllowed) for result in results) == 1
        assert (paper.status, paper.title, paper.count) in (("approved", "", 1), ("rejected", "incomplete", 1))


def test_concurrent_starts_and_duplicate_events_are_deduplicated():
    for _ in range(ITERATION_COUNT):
        paper = Paper.objects.create()

        runs = run_concurrently(*[partial(PaperFlow.start, reload_row(paper)) for _ in range(2)])
        runs += run_concurrently(*[partial(PaperFlow.submit.send, reload_row(paper), key="k") for _ in range(2)])

        assert set(runs) == {Run.objects.get(object_id=paper.pk)}
        assert get_history(runs[0]) == [("started", ""), ("event", "submit")]


def test_exactly_one_of_concurrent_event_and_timer_is_applied(advance_clock):
    for _ in range(ITERATION_COUNT):
        paper = start_row(PaperFlow, status="review")
        advance_clock(days=30)

        result, _ = run_concurrently(partial(PaperFlow.approve.send, paper), lambda: Worker().run(until_idle=True))

        expected = "rejected" if isinstance(result, EventNotAllowed) else "approved"
        assert (reload_row(paper).status, reload_row(paper).count, len(get_history(PaperFlow.run_for(paper)))) == (
            expected,
            1,
            2,
        )
