import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from hashlib import sha256
from threading import Barrier

import pytest
from django.db import connections
from django.utils import timezone

from sagas.models import HistoryEntry, IdempotencyKey, Run
from sagas.services.pruning import prune_runs
from sagas.testing import settle
from tests.apps.tenants.helpers import (
    API_URL,
    EDIT_PERMISSIONS,
    REPAIR_PERMISSIONS,
    build_client,
    create_client,
    create_stuck_run,
    create_user,
    get_error,
    get_run_url,
    start_claim_run,
)
from tests.apps.tenants.models import Claim
from tests.apps.tenants.workflows import ClaimFlow


def post(client, url, body=None, key="k", **options):
    return client.post(url, body, headers={"Idempotency-Key": key}, **options)


def build_start_body():
    return {"workflow": "tenants.ClaimFlow", "object_id": Claim.objects.create().pk}


@pytest.fixture(params=["event", "held event", "viewset event", "start", "restart", "cancel", "skip undo"])
def operation(request):
    """A URL, a body, a different body, and the expected status code."""
    reasons = {"reason": "first"}, {"reason": "second"}
    if request.param == "start":
        return f"{API_URL}runs/", build_start_body(), build_start_body(), 201
    if request.param == "skip undo":
        run = create_stuck_run("release")
        return get_run_url(run, f"compensations/{run.legs.get().id}/skip/"), *reasons, 200
    run = start_claim_run(slug="taxi")
    return {
        "event": (get_run_url(run, "events/annotate/"), {"text": "a"}, {"text": "b"}, 200),
        "held event": (get_run_url(run, "events/confirm/"), {}, {"visit": 1}, 202),
        "viewset event": ("/api/claims/taxi/events/reject/", *reasons, 200),
        "restart": (get_run_url(run, "restart/"), *reasons, 200),
        "cancel": (get_run_url(run, "cancel/"), *reasons, 200),
    }[request.param]


def test_repeated_request_is_replayed_and_another_payload_is_rejected(operator, operation):
    url, body, other_body, status_code = operation
    first = post(operator, url, body)
    entry_count = HistoryEntry.objects.count()
    second = post(operator, url, dict(reversed(body.items())), key='"k"')
    assert (first.status_code, first.get("Idempotent-Replayed")) == (status_code, None)
    assert (second.status_code, second["Idempotent-Replayed"], second.json()) == (status_code, "true", first.json())
    assert get_error(post(operator, url, other_body)) == (422, "idempotency_key_reused")
    assert HistoryEntry.objects.count() == entry_count


def post_concurrently(url, bodies):
    user, barrier = create_user(*EDIT_PERMISSIONS, *REPAIR_PERMISSIONS), Barrier(len(bodies))

    def send(client, body):
        try:
            barrier.wait()
            response = post(client, url, body)
            return response.status_code, response.get("Idempotent-Replayed", "")
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(bodies)) as executor:
        return sorted(executor.map(send, [build_client(user) for _ in bodies], bodies))


@pytest.mark.django_db(transaction=True)
def test_concurrent_duplicates_take_effect_once(operation):
    url, body, _other_body, status_code = operation
    entry_count = HistoryEntry.objects.count()
    assert post_concurrently(url, [body] * 4) == [(status_code, "")] + [(status_code, "true")] * 3
    assert HistoryEntry.objects.count() == entry_count + 1


@pytest.mark.django_db(transaction=True)
def test_concurrent_starts_of_different_rows_cannot_share_a_key():
    assert post_concurrently(f"{API_URL}runs/", [build_start_body() for _ in range(4)]) == [(201, "")] + [(422, "")] * 3
    assert Run.objects.count() == 1


def test_key_is_scoped_to_the_user_the_row_and_the_event(clerk):
    run, other_run = start_claim_run(), start_claim_run()
    requests = [
        (clerk, run, "rework"),
        (create_client(*EDIT_PERMISSIONS), run, "rework"),
        (clerk, other_run, "rework"),
        (clerk, run, "approve"),
    ]
    for client, target, event in requests:
        assert "Idempotent-Replayed" not in post(client, get_run_url(target, f"events/{event}/"))
    assert HistoryEntry.objects.filter(kind="event").count() == 4


def test_rejected_request_does_not_consume_its_key(clerk):
    url = get_run_url(start_claim_run(), "events/reject/")
    assert [post(clerk, url, body).status_code for body in ({}, {"reason": "late"})] == [400, 200]


def test_key_of_an_earlier_run_is_not_replayed_for_the_next_run(clerk):
    run = start_claim_run()
    post(clerk, get_run_url(run, "events/reject/"), {"reason": "late"})
    Claim.objects.update(status="")
    response = post(clerk, get_run_url(ClaimFlow.start(run.item), "events/reject/"), {"reason": "late"})
    assert get_error(response) == (422, "idempotency_key_reused")


@pytest.mark.parametrize(("event", "status_code"), [("rework", 200), ("confirm", 202)])
def test_key_stored_without_a_user_is_replayed_for_the_sender(event, status_code):
    run, sender = start_claim_run(), create_user(*EDIT_PERMISSIONS)
    getattr(ClaimFlow, event).send(run.item, sender)
    digest = sha256(json.dumps(["tenants.claim.status", run.object_id, event, "k"]).encode()).hexdigest()
    IdempotencyKey.objects.create(id=digest, run=run)
    url = get_run_url(run, f"events/{event}/")
    response = post(build_client(sender), url)
    assert (response.status_code, response["Idempotent-Replayed"], run.history.count()) == (status_code, "true", 2)
    assert "Idempotent-Replayed" not in post(create_client(*EDIT_PERMISSIONS), url)


def test_prune_deletes_the_keys(operator):
    post(operator, get_run_url(start_claim_run(), "cancel/"))
    settle()
    assert IdempotencyKey.objects.count() == 1
    list(prune_runs(timezone.now() + timedelta(days=1)))
    assert IdempotencyKey.objects.count() == 0


def test_key_applies_after_its_event_is_renamed(clerk, monkeypatch):
    run = start_claim_run()
    post(clerk, get_run_url(run, "events/rework/"))
    monkeypatch.setattr(ClaimFlow, "renamed", {"rework": "approve"})
    assert post(clerk, get_run_url(run, "events/approve/"))["Idempotent-Replayed"] == "true"
