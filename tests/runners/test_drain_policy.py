"""The stop policy of a Celery drain, without a broker."""

from unittest.mock import Mock

from sagas.runners import celery
from sagas.runners.worker import Worker


def test_saturated_claim_requests_one_more_drain(monkeypatch):
    publisher = Mock()
    monkeypatch.setattr(celery, "get_publisher", lambda: publisher)
    monkeypatch.setattr(celery, "_SCALE_OUT_INTERVAL", 0)
    policy, worker = celery.DrainPolicy(""), Worker()
    worker.scheduler.record_claim([Mock(is_activity=True)], worker.scheduler.begin_claim(activity_limit=1))

    assert [policy.should_stop(worker) for _ in range(3)] == [False] * 3
    assert publisher.request_drain.call_count == 1
