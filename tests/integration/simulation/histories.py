"""Runs one plan under one schedule, and checks the history against the model."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from datetime import UTC, datetime

import time_machine
from django.db import transaction

from sagas.enums import OPEN_UNDO_STATUSES
from sagas.models import Compensation, HistoryEntry, Join, Leg
from tests.apps.simulation_app.external_state import ExternalState, current_state
from tests.apps.simulation_app.models import Listener, Node, Request
from tests.apps.simulation_app.plans import ActivityCall, assign_names
from tests.integration.simulation.driver import Driver
from tests.integration.simulation.event_driver import EventDriver
from tests.integration.simulation.event_model import EventModel
from tests.integration.simulation.facts import Facts
from tests.integration.simulation.model import Model

START = datetime(2030, 1, 1, tzinfo=UTC)
STATUSES = {"done": "succeeded", "failed": "failed", "cancelled": "cancelled"}


@contextmanager
def run_history(driver_class, plan, parts, schedule):
    """Yields the driver and the facts of the finished history. Rolls back all database changes at the end."""
    external_state = ExternalState(parts)
    random.seed(schedule.seed)  # the jitter of retries
    with transaction.atomic(), time_machine.travel(START, tick=False) as clock, current_state.set(external_state):
        try:
            driver = driver_class(external_state, schedule, clock)
            driver.run_plan(plan)
            yield driver, Facts(external_state.get_history())
            check_final_state(driver.runs)
        except AssertionError as error:
            error.add_note(f"{plan}\n{format_facts(external_state.get_history())}")
            raise
        transaction.set_rollback(True)


def simulate(root, schedule):
    """Returns how often each rule and each fault was exercised."""
    with run_history(Driver, root, assign_names(root, {}), schedule) as (driver, facts):
        model = Model(facts)
        model.check_plan(root)
    return model.coverage + driver.fault_counts


def simulate_events(plan, schedule):
    """Like ``simulate()``, for an ``EventPlan``."""
    parts = defaultdict(lambda: ActivityCall(undo="activity reliable"), {plan.name: plan})
    with run_history(EventDriver, plan, parts, schedule) as (driver, facts):
        dropped_counts = Counter(HistoryEntry.objects.filter(kind="dropped").values_list("name", flat=True))
        model = EventModel(facts, plan, dropped_counts, Listener.objects.get().result_count)
        model.check_plan()
    return model.coverage + driver.fault_counts


def check_final_state(runs):
    columns = dict(row for model in (Node, Request, Listener) for row in model.objects.values_list("name", "status"))
    for name, run in runs.items():
        assert (columns[name], run.status) == (run.state, STATUSES[run.state]), f"{name} disagrees with its row"
        counters = {
            each: getattr(run, each)
            for each in ("cancelling_count", "pending_undo_count", "activity_count", "stuck_count")
        }
        assert not any(counters.values()), f"{name} ended with {counters}"
    assert not (legs := list(Leg.objects.filter(settled_at=None))), f"{legs} never settled"
    assert not (joins := list(Join.objects.filter(decision=""))), f"{joins} still wait"
    assert not (undos := list(Compensation.objects.filter(status__in=OPEN_UNDO_STATUSES))), f"{undos} are still open"


def format_facts(facts):
    return "\n".join(
        f"{fact.latest:>5} {fact.kind} {fact.name} {fact.detail}" for fact in facts if fact.kind != "clock"
    )
