"""A start and an event belong to the request's transaction."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections
from django.http import HttpResponse
from django.urls import path

from sagas.models import HistoryEntry, Job, Run
from sagas.runners.worker import Worker
from tests.apps.services_app.models import Paper
from tests.apps.services_app.workflows import PaperFlow

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls(__name__)]


def count_committed_jobs():
    try:
        return Job.objects.count()
    finally:
        connections.close_all()


def submit_paper(request):
    paper = Paper.objects.get()
    PaperFlow.start(paper)
    PaperFlow.submit.send(paper)
    if "fail" in request.POST:
        raise RuntimeError
    with ThreadPoolExecutor() as pool:
        return HttpResponse(str(pool.submit(count_committed_jobs).result()))


urlpatterns = [path("", submit_paper)]


@pytest.fixture(autouse=True)
def paper(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    return Paper.objects.create()


def test_run_and_event_are_invisible_to_workers_until_commit(client):
    assert client.post("/").content == b"0"

    Worker().run(until_idle=True)

    assert Paper.objects.values_list("status", "count").get() == ("review", 1)
    assert list(Run.objects.get().history.values_list("kind", flat=True)) == ["started", "event"]


def test_failed_request_rolls_back_run_and_event(client):
    with pytest.raises(RuntimeError):
        client.post("/", {"fail": "1"})

    assert Paper.objects.get().status == "draft"
    assert [model.objects.count() for model in (Run, Job, HistoryEntry)] == [0, 0, 0]
