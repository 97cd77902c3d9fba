"""A run that a view autostarts does not begin until the view returns."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, connections
from django.test import Client
from django.utils import timezone

from sagas.context import release_postponed_runs
from sagas.engine.unit_of_work import work_due
from sagas.models import Job
from sagas.runners.worker import Worker
from sagas.testing import settle
from tests.apps.tracking_app import urls
from tests.apps.tracking_app.models import Basket
from tests.apps.tracking_app.workflows import BasketFlow
from tests.runners.conftest import deployment  # noqa: F401
from tests.support.processes import wait_until

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls(urls.__name__)]


@pytest.fixture
def set_hooks(monkeypatch):
    return lambda *hooks: monkeypatch.setattr(urls, "hooks", hooks)


def run_worker(basket=None):
    """Execute the due jobs on another connection, as a worker process does."""

    def run_until_idle():
        with closing(connections["default"]):
            Worker().run(until_idle=True)

    with ThreadPoolExecutor() as executor:
        executor.submit(run_until_idle).result()


def get_billed_count():
    return Basket.objects.get().billed_count


@pytest.mark.parametrize("path", ["/sync/", "/sync/?atomic", "/stream/"])
def test_first_pass_reads_every_row_that_view_saves(client, set_hooks, path):
    set_hooks(run_worker)

    client.post(path)
    run_worker()

    assert get_billed_count() == 2


def test_first_pass_waits_for_async_view(async_client, set_hooks):
    set_hooks(run_worker)

    async_to_sync(async_client.post)("/async/")
    run_worker()

    assert get_billed_count() == 2


def test_second_save_with_due_timer_does_not_begin_run(client, set_hooks):
    def set_due_time(basket):
        basket.due_at = timezone.now() - timedelta(days=1)
        basket.save()

    set_hooks(set_due_time, run_worker)

    client.post("/sync/")
    run_worker()
    run_worker()

    assert Basket.objects.values_list("billed_count", "status").get() == (2, "shipped")


def test_view_that_outlasts_lease_is_still_awaited(client, set_hooks, settings):
    settings.SAGAS = {**settings.SAGAS, "LEASE": 1}

    def wait_past_first_lease(basket):
        first_due_at = Job.objects.get(kind="advance").due_at
        wait_until(lambda: timezone.now() > first_due_at)

    set_hooks(wait_past_first_lease, run_worker)

    client.post("/sync/")
    run_worker()

    assert get_billed_count() == 2


def test_runners_are_notified_when_view_returns_or_raises(set_hooks, connect_receiver):
    def raise_error(basket):
        assert line_counts == []
        raise OSError

    line_counts = []
    connect_receiver(work_due, lambda **kwargs: line_counts.append(Basket.objects.get().lines.count()))
    set_hooks(raise_error)

    assert Client(raise_request_exception=False).post("/sync/").status_code == 500
    assert line_counts == [1]
    run_worker()
    assert get_billed_count() == 1


@pytest.mark.parametrize(
    "release",
    [settle, BasketFlow.ship.send, lambda basket: release_postponed_runs()],
    ids=["settle", "send", "release"],
)
def test_view_can_begin_run_early(client, set_hooks, release):
    set_hooks(release, run_worker)

    client.post("/sync/")

    assert get_billed_count() == 1


def test_event_for_another_row_does_not_begin_run(client, set_hooks):
    other = Basket.objects.create()
    set_hooks(lambda basket: BasketFlow.ship.send(other), run_worker)

    client.post("/sync/")
    run_worker()

    assert Basket.objects.exclude(pk=other.pk).get().billed_count == 2


def test_nothing_is_postponed_in_atomic_request_or_outside_request(client, set_hooks, monkeypatch):
    due_counts = []
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    set_hooks(lambda basket: due_counts.append(Job.objects.filter(due_at__lte=timezone.now()).count()))

    client.post("/sync/")
    Basket.objects.create()

    assert (due_counts, Job.objects.filter(due_at__lte=timezone.now()).count()) == ([1], 2)


def post_and_kill_process():
    urls.hooks.append(lambda basket: os.kill(os.getpid(), signal.SIGKILL))
    Client().post("/sync/")


@pytest.mark.processes
def test_run_begins_after_web_process_is_killed(deployment):  # noqa: F811
    apps = ["django.contrib.auth", "django.contrib.contenttypes", "sagas"]
    apps += ["tests.apps.services_app", "tests.apps.worker_app", "tests.apps.tracking_app"]
    settings = {"INSTALLED_APPS": apps, "ROOT_URLCONF": urls.__name__, "SAGAS": {"LEASE": 1}}
    deployment.start_worker(**settings)
    code = f"import django; django.setup(); import {__name__} as module; module.post_and_kill_process()"

    process = deployment.start_python("-c", code, **settings)

    assert process.wait() == -signal.SIGKILL, process.output
    assert wait_until(get_billed_count) == 1
