"""A run's response shows its priority, and the limits for which it waits."""

from sagas.runners.limiter import Limiter
from tests.api.test_runs import get_run_url
from tests.apps.worker_app.workflows import CaseFlow
from tests.runners.test_limits import claim_and_admit, create_jobs


def test_run_shows_priority_and_awaited_limit(superuser, monkeypatch):
    monkeypatch.setattr(CaseFlow, "priority", 3)
    runs = create_jobs("hourly_limited", [1, 2])
    claim_and_admit(Limiter())

    responses = [superuser.get(get_run_url(run)).json() for run in runs]

    assert [(data["priority"], data["legs"][0]["awaited_limit"]) for data in responses] == [
        (3, None),
        (3, "statements"),
    ]
