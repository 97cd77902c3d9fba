"""Requests that race with each other and with worker processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection, connections
from django.utils import timezone

from sagas.models import HistoryEntry, Job, Run
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Case
from tests.apps.worker_app.workflows import CaseFlow, PartFlow
from tests.support.message_race import run_message_race
from tests.support.processes import wait_until
from tests.support.worker_utils import (
    get_effects,
    run_load_and_audit,
    start_part,
    start_scenario,
    wait_for_records,
    wait_for_result,
    wait_for_status,
)

pytestmark = [pytest.mark.processes, pytest.mark.urls("tests.apps.worker_app.urls")]


def call_and_close_connections(action, *args):
    try:
        return action(*args)
    finally:
        connections.close_all()


@pytest.fixture
def atomic_requests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)


def test_concurrent_events_legs_deadlines_and_cancels_take_effect_once(deployment):
    deployment.start_workers(2)

    assert run_load_and_audit(36) == []


def test_concurrent_starts_create_one_run(transactional_db):
    barrier = threading.Barrier(2)

    def start_row(case):
        barrier.wait()
        return CaseFlow.start(case).pk

    with ThreadPoolExecutor(2) as pool:
        for _ in range(10):
            copies = [case := Case.objects.create(scenario="doubling"), Case.objects.get(pk=case.pk)]
            assert len(set(pool.map(call_and_close_connections, [start_row] * 2, copies))) == 1
    assert Run.objects.count() == 10


def test_duplicate_messages_that_race_save_are_delivered_once_in_order(deployment):
    deployment.start_workers(2)

    assert run_message_race(9) == []


def test_event_sent_before_deadline_wins_although_no_worker_was_running(deployment, time_machine):
    time_machine.move_to(timezone.now() - timedelta(minutes=2))
    approved, ignored = (start_part(deadline=timezone.now() + timedelta(minutes=1)) for _ in range(2))
    PartFlow.approve.send(approved)

    assert deployment.start_command("sagas", "worker", "--until-idle").wait() == 0

    assert (get_effects(approved), get_effects(ignored)) == (["approved"], ["expired"])


def test_atomic_request_with_slow_commit_creates_one_run_and_one_event(deployment, atomic_requests, client):
    part = start_part()
    deployment.start_worker()
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(call_and_close_connections, client.post, f"/parts/{part.pk}/approve/", {"block": ""})
        try:
            wait_for_records("in-view")
            assert not Run.objects.filter(workflow=CaseFlow.name).exists()
        finally:
            external_state.set_flag("view")

    assert response.result().status_code == 200
    assert wait_for_result(Run.objects.get(workflow=CaseFlow.name)) == "2"
    assert get_effects(part) == ["approved"]
    assert HistoryEntry.objects.filter(kind="event").count() == 1


def test_failed_atomic_request_leaves_no_run_event_or_effect(deployment, atomic_requests, client):
    part = start_part()
    deployment.start_worker()

    with pytest.raises(RuntimeError, match="The view failed"):
        client.post(f"/parts/{part.pk}/approve/", {"fail": ""})

    later = wait_for_status(start_scenario("doubling"), "succeeded")
    assert list(Run.objects.filter(workflow=CaseFlow.name)) == [later]
    assert (PartFlow.run_for(part).state, get_effects(part)) == ("pending", [])
    assert not HistoryEntry.objects.filter(kind="event").exists()
    wait_until(lambda: list(Job.objects.values_list("kind", flat=True)) == ["timer"])
