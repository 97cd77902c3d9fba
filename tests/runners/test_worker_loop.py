"""A Worker in the test's process."""

import gc

import pytest

from sagas.runners.worker import Worker
from tests.support.worker_utils import reload_run, start_scenario

pytestmark = pytest.mark.usefixtures("external_state_directory", "transactional_db")


def test_worker_raises_gc_threshold_and_restores_it():
    previous = gc.get_threshold()
    run = start_scenario("gc_threshold")

    Worker().run(until_idle=True)

    assert int(reload_run(run).item.result) > previous[0]
    assert gc.get_threshold() == previous


def test_worker_can_run_twice():
    worker = Worker(threads=1)
    for size in (1, 2):
        run = start_scenario("doubling", size)
        worker.run(until_idle=True)
        assert reload_run(run).item.result == str(2 * size)


def test_keyboard_interrupt_in_activity_does_not_leak_job(settings):
    settings.SAGAS = {"LEASE": 0.3}
    run = start_scenario("interrupted_activity")

    Worker(threads=1).run(until_idle=True)

    assert reload_run(run).item.result == "2"
