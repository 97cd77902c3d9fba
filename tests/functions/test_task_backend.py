from datetime import timedelta
from uuid import UUID, uuid4

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from django.tasks import TaskResultStatus, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone

from sagas import WorkflowCancelled, cancel, durable, once, sleep
from sagas.models import Job, Run, TaskAttempt
from sagas.services.passes import advance_runs
from sagas.task_backend import SagasBackend, call_task
from sagas.testing import settle
from tests.admin.client import StaffClient
from tests.apps.functions_app import tasks
from tests.apps.functions_app.workflows import calls, multiply
from tests.runners.conftest import CONNECTION_KEYS, create_deployment

TASKS = {"default": {"BACKEND": "sagas.task_backend.SagasBackend", "QUEUES": ["default", "mail"]}}


@pytest.fixture(autouse=True)
def task_backend(settings):
    settings.TASKS = TASKS


def settle_and_refresh(result):
    settle()
    result.refresh()
    return result


def test_task_is_executed_and_its_result_can_be_fetched(transactional_db, drain):
    result = tasks.add.enqueue(2, second=3)
    assert (result.status, result.attempts, result.started_at, calls) == (TaskResultStatus.READY, 0, None, [])
    assert tasks.add.get_result(result.id) == result

    drain()
    result.refresh()

    assert (result.status, result.return_value, result.errors) == (TaskResultStatus.SUCCESSFUL, [5], [])
    assert (result.args, result.kwargs, result.attempts, result.backend) == ([2], {"second": 3}, 1, "default")
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert Run.objects.get(id=result.id).result == [5]


def test_enqueue_is_rolled_back_with_callers_transaction():
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        result = tasks.add.enqueue(1)
        raise ZeroDivisionError

    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_async_task_context_and_undecorated_function():
    results = [async_to_sync(tasks.echo_later.aenqueue)({"a": 1}), tasks.describe_context.enqueue()]
    results.append(task(tasks.undecorated).enqueue())

    assert [settle_and_refresh(each).return_value for each in results] == [
        {"a": 1},
        [1, "RUNNING", "RUNNING"],
        "called",
    ]


@pytest.mark.parametrize(
    ("kind", "error_class"), [("error", ValueError), ("exit", SystemExit), ("unserializable", TypeError)]
)
def test_exception_fails_task_without_retry_and_is_logged(kind, error_class, caplog):
    result = settle_and_refresh(tasks.fail.enqueue(kind))

    [error] = result.errors
    assert (result.status, error.exception_class, calls) == (TaskResultStatus.FAILED, error_class, [kind])
    assert error.traceback.startswith("Traceback")
    assert Run.objects.get().status == "failed"
    assert [record.exc_info[0] for record in caplog.records if record.name == "django.tasks" and record.exc_info] == [
        error_class
    ]


def test_run_page_shows_traceback_only_with_permission():
    settle_and_refresh(tasks.fail.enqueue("error"))
    viewer = StaffClient("viewer", "view_function_runs", "view_values")
    developer = StaffClient("developer", "view_function_runs", "view_traceback")

    assert ["secret" in user.open_page(Run.objects.get()).text for user in (viewer, developer)] == [False, True]


def test_signals_follow_stored_status(connect_receiver):
    observed = []

    def record_signal(sender, task_result, **kwargs):
        observed.append((sender, task_result.status, tasks.add.get_result(task_result.id).status))

    for signal in (task_enqueued, task_started, task_finished):
        connect_receiver(signal, record_signal)
    settle_and_refresh(tasks.add.enqueue(1))

    assert observed == [(SagasBackend, status, status) for status in ("READY", "RUNNING", "SUCCESSFUL")]


def test_priority_and_queue_reach_activity():
    results = [tasks.add.enqueue(1), tasks.add.using(priority=-5, queue_name="mail").enqueue(2)]

    advance_runs({run_id: [] for run_id in Run.objects.values_list("id", flat=True)})

    assert [Job.objects.values_list("priority", "queue").get(run=each.id) for each in results] == [
        (0, ""),
        (-5, "mail"),
    ]
    assert tasks.add.get_result(results[1].id).task == tasks.add.using(priority=-5, queue_name="mail")


def test_deferred_task_waits_and_can_be_cancelled(advance_clock):
    deferred = tasks.add.using(run_after=timezone.now() + timedelta(hours=1))
    kept, cancelled = deferred.enqueue(1), deferred.enqueue(2)
    cancel(Run.objects.get(id=cancelled.id))
    assert settle_and_refresh(kept).status == TaskResultStatus.READY

    advance_clock(hours=1)

    assert (settle_and_refresh(kept).return_value, calls) == ([2], [1])
    assert [error.exception_class for error in settle_and_refresh(cancelled).errors] == [WorkflowCancelled]


def test_crash_repeats_task_only_if_it_had_not_finished():
    result = tasks.add.enqueue(1)
    TaskAttempt.objects.create(run_id=result.id, worker_id="crashed", started_at=timezone.now())
    call_task.func(UUID(result.id), tasks.add.module_path, {})

    assert (settle_and_refresh(result).attempts, result.worker_ids[0], calls) == (2, "crashed", [1])


def test_step_enqueues_task_once():
    @durable
    async def enqueue_and_wait():
        result = once("enqueue", tasks.add.enqueue, 1)
        await sleep(timedelta(0))
        return result.id

    started = enqueue_and_wait.start()
    settle()

    assert (tasks.add.get_result(started.result).return_value, calls) == ([2], [1])


def test_invalid_task_stores_nothing():
    with pytest.raises(TypeError, match="Unsupported type"):
        tasks.add.enqueue(timezone.now())
    with pytest.raises(InvalidTask):
        tasks.add.using(queue_name="unknown")

    assert not Run.objects.exists()


def test_unknown_foreign_and_pruned_results_do_not_exist(run_command):
    result = settle_and_refresh(tasks.add.enqueue(1))
    with pytest.raises(TaskResultMismatch):
        tasks.fail.get_result(result.id)
    run_command("prune", "--older-than", "0d", "--erase-values")

    for result_id in ("not a uuid", str(uuid4()), str(multiply.start(1).id), result.id):
        with pytest.raises(TaskResultDoesNotExist):
            tasks.add.get_result(result_id)
    assert TaskAttempt.objects.get().return_value == ""


@pytest.mark.processes
def test_worker_executes_task_whose_module_it_has_not_imported(transactional_db, tmp_path, settings):
    databases = {"default": {key: connection.settings_dict[key] for key in CONNECTION_KEYS}}
    apps = ["django.contrib.auth", "django.contrib.contenttypes", "sagas", "tests.apps.functions_app"]
    result = tasks.add.using(queue_name="mail").enqueue(2)

    with create_deployment(tmp_path, settings, DATABASES=databases, TASKS=TASKS, INSTALLED_APPS=apps) as deployment:
        worker = deployment.start_worker()
        assert Run.objects.get(id=result.id).wait(60).result == [3]

    result.refresh()
    assert result.worker_ids[0].endswith(f":{worker.pid}")
