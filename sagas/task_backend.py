"""A backend for ``django.tasks``. Each task is the run of a durable function that calls it in an activity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from traceback import format_exception
from typing import Any, TypedDict
from uuid import UUID

from django.tasks import DEFAULT_TASK_QUEUE_NAME, TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import Task, TaskError
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from sagas import compat
from sagas.context import is_user_interrupt
from sagas.enums import RunStatus
from sagas.errors import WorkflowCancelled, WorkflowError
from sagas.functions import durable
from sagas.models import Run, TaskAttempt, get_database_alias
from sagas.models.results import build_row_fetcher
from sagas.primitives.activities import activity
from sagas.replay.driver import get_replay
from sagas.runners.periodic import get_worker_name
from sagas.serialization import codec
from sagas.serialization.references import sanitize_text
from sagas.services.functions import StartOptions, start_function
from sagas.store import reads
from sagas.store.backends import get_connection
from sagas.store.changes import Changes
from sagas.store.clock import get_now
from sagas.store.selects import build_instances

type AnyTask = Task[..., Any]
type AnyResult = TaskResult[..., Any]

_OPTION_NAMES = ("priority", "queue_name", "run_after", "takes_context")


class TaskRequest(TypedDict):
    path: str
    # The fields of the Task.
    options: dict[str, Any]
    args: list[object]
    kwargs: dict[str, object]


class SagasBackend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def enqueue[**P, T](
        self, task: Task[P, T], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> TaskResult[P, T]:
        """Enqueue the task in the caller's transaction. The result's id is that of its run."""
        self.validate_task(task)
        request = TaskRequest(
            path=task.module_path,
            options={"backend": self.alias, **{name: getattr(task, name) for name in _OPTION_NAMES}},
            args=[normalize_json(value) for value in args],
            kwargs={name: normalize_json(value) for name, value in kwargs.items()},
        )
        options = StartOptions(priority=int(task.priority), run_after=task.run_after, label=task.module_path)
        run = start_function(execute_task.workflow_definition, (request,), {}, options)
        result = _build_result(task, request, run, [])
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> AnyResult:
        try:
            run_id = UUID(str(result_id))
        except ValueError:
            raise TaskResultDoesNotExist(result_id) from None
        request, run, attempts = _fetch_task(run_id, Changes(get_connection(get_database_alias())))
        return _build_result(_load_task(request["path"], request["options"]), request, run, attempts)


@durable
async def execute_task(request: TaskRequest) -> object:
    queue = request["options"]["queue_name"]
    call = call_task if queue == DEFAULT_TASK_QUEUE_NAME else call_task.using(queue=queue)
    return await call(get_replay("execute_task()").journal.run.id, request["path"], request["options"])


@activity
def call_task(run_id: UUID, path: str, options: dict[str, Any]) -> object:
    """The task's own exception is final. The activity is retried only if the task cannot be loaded or recorded."""
    task, changes = _load_task(path, options), Changes(get_connection(get_database_alias()))
    attempt = changes.add(TaskAttempt, run_id=run_id, worker_id=get_worker_name(), started_at=get_now())
    request, run, attempts = _fetch_task(run_id, changes)
    earlier = [each for each in attempts if each.id != attempt.id]
    if (finished := _get_finished_attempt(earlier)) is not None:  # a worker crashed after the task had finished
        changes.remove(TaskAttempt, attempt.id)
        changes.flush()
        attempt = finished
    else:
        _execute_attempt(task, request, run, [*earlier, attempt], changes)
    if attempt.exception_class_path:
        raise WorkflowError(f"{request['path']} raised {attempt.exception_class_path}.")
    return _decode_value(attempt.return_value)


def _execute_attempt(
    task: AnyTask, request: TaskRequest, run: Run, attempts: list[TaskAttempt], changes: Changes
) -> None:
    attempt, sender, result = attempts[-1], type(task.get_backend()), _build_result(task, request, run, attempts)

    def record_finish() -> None:
        attempt.finished_at = get_now()
        changes.save(attempt)
        changes.flush()
        task_finished.send_robust(sender, task_result=_build_result(task, request, run, attempts))

    task_started.send_robust(sender, task_result=result)
    try:
        context = [TaskContext(task_result=result)] if task.takes_context else []
        attempt.return_value = codec.encode(normalize_json(task.call(*context, *result.args, **result.kwargs)))
    except BaseException as error:
        if is_user_interrupt(error):
            raise
        attempt.exception_class_path = _get_class_path(type(error))
        attempt.traceback = sanitize_text("".join(format_exception(error)))
        record_finish()  # here, because Django's receiver logs the exception that is being handled
    else:
        record_finish()


def _fetch_task(run_id: UUID, changes: Changes) -> tuple[TaskRequest, Run, list[TaskAttempt]]:
    """Flush ``changes`` in the same round trip."""
    selects = reads.select_task_records(changes.connection, run_id)
    results = changes.flush(selects=[statement for select in selects for statement in select.statements])
    runs, calls, attempts = build_instances(changes.connection, selects, results)
    if not (runs and calls and calls[0].workflow == execute_task.name and calls[0].arguments):
        raise TaskResultDoesNotExist(str(run_id))
    (request,), _ = _decode_value(calls[0].arguments)
    return request, runs[0], attempts


def _load_task(path: str, options: dict[str, Any]) -> AnyTask:
    target = import_string(path)
    # The name is that of a plain function if task() was called on it, and not applied as a decorator.
    return replace(target, **options) if isinstance(target, Task) else Task(func=target, **options)


def _get_finished_attempt(attempts: list[TaskAttempt]) -> TaskAttempt | None:
    return next((attempt for attempt in attempts if attempt.finished_at is not None), None)


def _decode_value(text: str) -> Any:
    return codec.decode(text, build_row_fetcher(text))


def _get_class_path(cls: type) -> str:
    return sanitize_text(f"{cls.__module__}.{cls.__qualname__}", 255)


def _build_result[**P, T](
    task: Task[P, T], request: TaskRequest, run: Run, attempts: list[TaskAttempt]
) -> TaskResult[P, T]:
    finished, errors = _get_finished_attempt(attempts), []
    if finished is not None and finished.exception_class_path:
        errors.append(TaskError(exception_class_path=finished.exception_class_path, traceback=finished.traceback))
    elif finished is None and not run.is_live:  # an operator ended the run
        error_class = WorkflowCancelled if run.outcome == RunStatus.CANCELLED else WorkflowError
        errors.append(TaskError(exception_class_path=_get_class_path(error_class), traceback=run.message))
    if errors or finished is not None:
        status = TaskResultStatus.FAILED if errors else TaskResultStatus.SUCCESSFUL
    else:
        status = TaskResultStatus.RUNNING if attempts and run.status != RunStatus.STUCK else TaskResultStatus.READY
    result: TaskResult[P, T] = TaskResult(
        task=task,
        id=str(run.id),
        status=status,
        enqueued_at=run.started_at,
        started_at=attempts[0].started_at if attempts else None,
        last_attempted_at=attempts[-1].started_at if attempts else None,
        finished_at=finished.finished_at if finished else run.finished_at,
        args=request["args"],
        kwargs=request["kwargs"],
        backend=request["options"]["backend"],
        errors=errors,
        worker_ids=[attempt.worker_id for attempt in attempts],
    )
    if finished is not None and not errors:
        compat.set_task_return_value(result, _decode_value(finished.return_value))
    return result
