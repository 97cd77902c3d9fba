"""The Celery runner, with real workers, beat and brokers."""

import json
import signal
import time
from datetime import timedelta
from uuid import uuid4

import pytest
from celery import Celery, current_app
from django.db.models import F
from django.tasks import task

from sagas import retry
from sagas.models import Heartbeat, HistoryEntry, Job, Run
from sagas.runners import celery as runner
from sagas.runners.publisher import Publisher
from tests.apps.worker_app import external_state
from tests.apps.worker_app.effects import get_square
from tests.apps.worker_app.models import Part
from tests.apps.worker_app.workflows import CaseFlow, PartFlow
from tests.support.load_generator import get_queryset
from tests.support.message_race import run_message_race
from tests.support.processes import wait_until
from tests.support.servers import Redis
from tests.support.worker_utils import (
    check_activities_with_connection_pool,
    check_worker_with_fast_clock,
    get_effects,
    reload_run,
    run_load_and_audit,
    start_part,
    start_scenario,
    wait_for_records,
    wait_for_result,
    wait_for_status,
)

pytestmark = [pytest.mark.services, pytest.mark.processes]

RABBITMQ = "amqp://guest:guest@127.0.0.1:5672//"
SHORT_LEASE = {"LEASE": 1.5}
CRASH_BEFORE_PUBLISHING = """
import os, django
django.setup()
from django.db import transaction
from tests.support.worker_utils import start_scenario
with transaction.atomic("primary"):
    transaction.on_commit(lambda: os.kill(os.getpid(), 9), "primary")
    start_scenario("doubling", 5)
"""


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def celery_deployment(request, postgres_deployment, settings):
    """A deployment on Celery, in which this process is the web server."""
    url = RABBITMQ if getattr(request, "param", "") == "rabbitmq" else request.getfixturevalue("redis").url
    postgres_deployment.queue = queue = f"sagas-test-{uuid4().hex}"
    postgres_deployment.settings["SAGAS"]["RUNNER"] = "celery"
    postgres_deployment.settings |= {
        "CELERY_BROKER_URL": url,
        "CELERY_TASK_DEFAULT_QUEUE": queue,
        "CELERY_WORKER_ENABLE_REMOTE_CONTROL": False,
    }
    before = current_app._get_current_object()
    app = Celery("web", broker=url, fixups=[])
    app.conf.task_default_queue = queue
    runner.get_publisher.cache_clear()
    settings.SAGAS = {"RUNNER": "celery"}
    yield postgres_deployment
    postgres_deployment.close()
    runner.get_publisher().flush_messages()
    runner.get_publisher.cache_clear()
    before.set_current()
    if url == RABBITMQ:
        with app.connection_for_write() as connection:
            connection.default_channel.queue_delete(queue)
            connection.default_channel.exchange_delete(queue)


def count_sweeps(worker):
    return worker.output.count("Task sagas.sweep[") // 2  # each task logs its receipt and its result


@pytest.mark.parametrize("pool", ["prefork", "threads"])
@pytest.mark.parametrize("celery_deployment", ["redis", "rabbitmq"], indirect=True)
def test_messages_without_sweep_finish_every_kind_of_saga(celery_deployment, pool):
    celery_deployment.start_celery_worker(pool)

    assert run_load_and_audit(18) == []


def test_duplicate_and_stale_messages_have_no_effect(celery_deployment, monkeypatch):
    publish = Publisher._publish_message
    monkeypatch.setattr(Publisher, "_publish_message", lambda *args: [publish(*args) for _ in range(3)])
    celery_deployment.start_celery_worker("prefork")

    assert run_load_and_audit(27) == []


def test_published_messages_are_delivered_once_in_order(celery_deployment):
    celery_deployment.start_celery_worker()

    assert run_message_race(9) == []


def test_django_task_is_executed(celery_deployment, settings):
    settings.TASKS = {"default": {"BACKEND": "sagas.task_backend.SagasBackend"}}
    celery_deployment.start_celery_worker(TASKS=settings.TASKS)
    result = task(get_square).enqueue(7)

    wait_until(lambda: result.refresh() or result.is_finished)

    assert result.return_value == 49


def test_burst_of_commits_shares_messages(celery_deployment, redis):
    runs = [start_scenario("doubling", size) for size in range(200)]
    assert 0 < wait_until(lambda: redis.client.llen(celery_deployment.queue)) < 100
    celery_deployment.start_celery_worker()

    assert [wait_for_result(run) for run in runs] == [str(2 * size) for size in range(200)]


def test_activity_runs_only_on_worker_of_its_queue(celery_deployment, redis):
    celery_deployment.start_celery_worker()
    run = start_scenario("queued_activity")
    wait_until(lambda: redis.client.llen("heavy"))
    assert list(get_queryset(Job).values_list("queue", "lease_token")) == [("heavy", "")]

    heavy = celery_deployment.start_celery_worker("threads", "--queues=heavy")

    assert wait_for_result(run) == str(heavy.pid)


def test_slow_activity_does_not_block_other_runs_with_concurrency_one(celery_deployment):
    celery_deployment.start_celery_worker("prefork", "--concurrency=1")
    slow = start_scenario("blocking_activity")
    wait_for_records("blocked")

    assert wait_for_result(start_scenario("doubling", 3)) == "6"
    assert reload_run(slow).status == "running"


@pytest.mark.parametrize("broker_failure", ["down", "hanging", "emptied"])
@pytest.mark.urls("tests.apps.worker_app.urls")
def test_request_succeeds_and_is_processed_later_after_broker_failure(celery_deployment, redis, client, broker_failure):
    part = start_part()
    client.get("/")  # loads the URLs and the middleware
    {"down": redis.stop, "hanging": redis.process.suspend, "emptied": redis.flush_keys}[broker_failure]()

    started_at = time.monotonic()
    response = client.post(f"/parts/{part.pk}/approve/")

    assert time.monotonic() - started_at < 2
    assert (response.status_code, get_effects(part)) == (200, ["approved"])
    runner.get_publisher().flush_messages(timeout=30)
    redis.stop()
    redis.start()
    assert redis.client.keys() == []
    celery_deployment.start_beat(SAGAS=SHORT_LEASE)
    celery_deployment.start_celery_worker(SAGAS=SHORT_LEASE)
    assert wait_for_result(get_queryset(Run).get(workflow=CaseFlow.name)) == "2"


def test_sweep_resumes_run_after_web_process_crash_and_status_reports_missing_sweep(celery_deployment):
    def get_problems():
        status = celery_deployment.start_command("sagas", "status", "--json")
        return status.wait(), json.loads(status.output.splitlines()[0])["problems"]

    worker = celery_deployment.start_celery_worker(SAGAS=SHORT_LEASE)
    assert celery_deployment.start_python("-c", CRASH_BEFORE_PUBLISHING).wait() == -signal.SIGKILL
    assert get_problems() == (1, ["no_sweep"])
    run = get_queryset(Run).get(status="running")

    celery_deployment.start_beat(SAGAS=SHORT_LEASE)

    assert wait_for_result(run) == "10"
    assert get_problems() == (0, [])
    assert get_queryset(Heartbeat).filter(kind="sweep").count() == 1
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert set(get_queryset(Heartbeat).values_list("kind", "is_stopped")) == {("sweep", True), ("worker", True)}


def test_long_sleep_needs_no_message_and_survives_broker_flush(celery_deployment, redis):
    options = {"SAGAS": SHORT_LEASE, "CELERY_BROKER_TRANSPORT_OPTIONS": {"visibility_timeout": 1}}
    celery_deployment.start_beat(**options)
    first = celery_deployment.start_celery_worker(**options)
    run = wait_for_status(start_scenario("sleeping", 30 * 24 * 3600), "waiting")
    first.kill()
    redis.flush_keys()
    second = celery_deployment.start_celery_worker(**options)
    wait_until(lambda: count_sweeps(second) >= 4)
    assert "Task sagas.drain[" not in second.output
    assert len(external_state.read_records("replay")) == 1

    month = timedelta(days=30)
    get_queryset(Job).update(due_at=F("due_at") - month, ready_at=F("ready_at") - month)

    wait_for_status(run, "succeeded")
    assert len(external_state.read_records("replay")) == 2


@pytest.mark.parametrize(
    ("arguments", "celery_settings"),
    [
        (["--time-limit=1", "--soft-time-limit=0.5"], {}),
        ([], {"CELERY_TASK_ANNOTATIONS": {"*": {"time_limit": 1, "soft_time_limit": 0.5}}}),
    ],
    ids=["options", "annotations"],
)
def test_time_limits_do_not_interrupt_drain(celery_deployment, arguments, celery_settings):
    worker = celery_deployment.start_celery_worker("prefork", *arguments, **celery_settings)
    run = start_scenario("blocking_activity")
    wait_for_records("blocked")

    wait_for_status(start_scenario("sleeping", 2), "succeeded")
    external_state.set_flag("unblock")

    assert wait_for_result(run) == "1"
    assert "time limit" not in worker.output


def test_async_activities_run_concurrently_under_gevent(celery_deployment):
    runs = [start_scenario("async_activity", size) for size in range(6)]
    timed_out = start_scenario("hung_async_activity")
    celery_deployment.start_celery_worker("gevent")

    assert [wait_for_result(run) for run in runs] == [str(size) for size in range(6)]
    assert wait_for_result(timed_out) == "2"


def test_activities_do_not_exhaust_connection_pool(celery_deployment):
    check_activities_with_connection_pool(celery_deployment, celery_deployment.start_celery_worker)


def test_drain_with_fast_clock_fires_no_deadline_and_repeats_no_activity(celery_deployment):
    # Only the skewed process consumes messages.
    def start_worker(**settings):
        return (celery_deployment.start_celery_worker if settings else celery_deployment.start_worker)(**settings)

    check_worker_with_fast_clock(start_worker)


def test_unreadable_due_at_does_not_stop_sweep(celery_deployment, postgres):
    start_part()
    postgres.execute("UPDATE sagas_job SET due_at = '0001-01-01 BC', queue = 'unused'")
    celery_deployment.start_beat(SAGAS=SHORT_LEASE)
    worker = celery_deployment.start_celery_worker(SAGAS=SHORT_LEASE)

    wait_for_status(start_scenario("sleeping", 2), "succeeded")

    assert "raised unexpected" not in worker.output


def test_run_that_kills_pool_process_becomes_stuck_and_others_finish(celery_deployment):
    fatal, healthy = start_scenario("fatal_activity"), start_scenario("doubling", 8)
    celery_deployment.start_beat(SAGAS={"LEASE": 0.6})
    celery_deployment.start_celery_worker("prefork", SAGAS={"LEASE": 0.6})

    assert "5 times" in wait_for_status(fatal, "stuck").error
    assert wait_for_result(healthy) == "16"

    external_state.set_flag("fixed")
    wait_for_status(retry(fatal), "succeeded")


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_warm_shutdown_finishes_running_attempt(celery_deployment, pool):
    worker = celery_deployment.start_celery_worker(pool)
    run = start_scenario("blocking_activity")
    wait_for_records("blocked")
    worker.send_signal(signal.SIGTERM)
    worker.wait_for_output("Warm shutdown")

    external_state.set_flag("unblock")

    assert worker.wait() == 0
    assert (reload_run(run).status, run.item.result) == ("succeeded", "1")


def test_find_orphans_cancels_run_of_row_deleted_by_raw_sql(celery_deployment):
    run = PartFlow.run_for(start_part())
    get_queryset(Part).all()._raw_delete("primary")
    celery_deployment.start_beat(SAGAS=SHORT_LEASE)
    celery_deployment.start_celery_worker(SAGAS=SHORT_LEASE)

    current_app.send_task(current_app.conf.beat_schedule["sagas.find_orphans"]["task"])

    wait_for_status(run, "cancelled")
    assert "deleted" in get_queryset(HistoryEntry).get(kind="cancelled").reason


def test_short_lived_script_publishes_message_using_task_routes(celery_deployment, redis):
    routes = {"sagas.*": {"queue": "workflows"}}
    script = "import django; django.setup(); from tests.support import worker_utils; "
    script += "worker_utils.start_scenario('doubling', 6)"

    assert celery_deployment.start_python("-c", script, CELERY_TASK_ROUTES=routes).wait() == 0

    assert (redis.client.llen("workflows"), redis.client.llen(celery_deployment.queue)) == (1, 0)
    celery_deployment.start_celery_worker("threads", "--queues=workflows", CELERY_TASK_ROUTES=routes)
    assert wait_for_result(get_queryset(Run).get()) == "12"


def test_task_always_eager_publishes_nothing(celery_deployment, redis):
    current_app.conf.task_always_eager = True

    start_scenario("doubling")

    runner.get_publisher().flush_messages()
    assert redis.client.keys() == []
