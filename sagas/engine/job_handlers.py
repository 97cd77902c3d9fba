"""The handler of each kind of job."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import NamedTuple

from sagas.engine import compensation, legs, messages, timers, transitions, work_items
from sagas.engine.locked_run import LockedRun
from sagas.enums import HistoryKind, JobKind, RunStatus
from sagas.errors import WorkflowCancelled, WorkflowError
from sagas.models import Compensation, Job, Join, Leg

CANCELLED_BY_PARENT = "its parent cancelled it"


class Stage(IntEnum):
    """When in a pass a job is handled."""

    ATTEMPT = auto()  # not in a pass: a worker executes it, and passes its result to one
    INPUT = auto()  # first, even if the pass then makes it stuck
    BEFORE_BODY = auto()
    AFTER_BODY = auto()  # the handler removes or reschedules the job itself


class JobHandler(NamedTuple):
    stage: Stage
    handle: Callable[[LockedRun, Job], None] = lambda locked_run, job: None
    # The model of the record that the handler needs. Its id is `job.record_id`, or else `job.id`.
    record_model: type[Leg | Join | Compensation] | None = None
    # Whether `due_at` is a retry delay, which settle() skips.
    is_retry: bool = False
    # Whether the job waits for a deadline that has an earlier `ready_at`.
    is_ordered: bool = False


def _settle_child(locked_run: LockedRun, job: Job) -> None:
    leg = locked_run.journal.legs[job.record_id or job.id]
    if not leg.is_settled:
        error_type = WorkflowCancelled if job.name == RunStatus.CANCELLED else WorkflowError
        error = None if job.name == RunStatus.SUCCEEDED else error_type(job.message)
        legs.settle_leg(locked_run, leg, job.arguments, error, job.ready_at)
        leg.value = job.arguments or leg.value  # a durable function's error keeps its class


def _cancel_run(locked_run: LockedRun, job: Job) -> None:
    if not locked_run.run.outcome:
        transitions.apply_transition(locked_run, RunStatus.CANCELLED, HistoryKind.CANCELLED, reason=CANCELLED_BY_PARENT)


def _settle_sleep(locked_run: LockedRun, job: Job) -> None:
    if not (leg := locked_run.journal.legs[job.id]).is_settled:
        legs.settle_leg(locked_run, leg, "null", at=max(job.ready_at or leg.created_at, leg.created_at))


def _expire_join(locked_run: LockedRun, job: Job) -> None:
    if not (join := locked_run.journal.joins[job.id]).decision:
        join.expired = True
        locked_run.journal.save(join)
        legs.notify_join(locked_run, join)


def _retry_undo(locked_run: LockedRun, job: Job) -> None:
    compensation.reschedule_undo(locked_run, locked_run.journal.undos[job.record_id or job.id])


JOB_HANDLERS: frozendict[str, JobHandler] = frozendict(
    {
        JobKind.ACTIVITY: JobHandler(Stage.ATTEMPT, record_model=Leg, is_retry=True),
        JobKind.UNDO: JobHandler(Stage.ATTEMPT, record_model=Compensation, is_retry=True),
        JobKind.NOTIFICATION: JobHandler(Stage.ATTEMPT, is_retry=True),
        JobKind.WORK_ITEM_DUE: JobHandler(Stage.BEFORE_BODY, work_items.report_overdue_item),
        JobKind.CHILD_FINISHED: JobHandler(Stage.INPUT, _settle_child, Leg, is_ordered=True),
        JobKind.ADVANCE: JobHandler(Stage.BEFORE_BODY),
        JobKind.CANCEL: JobHandler(Stage.BEFORE_BODY, _cancel_run, is_ordered=True),
        JobKind.SLEEP: JobHandler(Stage.BEFORE_BODY, _settle_sleep, Leg, is_ordered=True),
        JobKind.JOIN_TIMEOUT: JobHandler(Stage.BEFORE_BODY, _expire_join, Join, is_ordered=True),
        JobKind.UNDO_RETRY: JobHandler(Stage.BEFORE_BODY, _retry_undo, Compensation, is_retry=True),
        JobKind.RESCHEDULE_TIMERS: JobHandler(
            Stage.BEFORE_BODY, lambda locked_run, job: timers.reschedule_timers(locked_run)
        ),
        JobKind.COLLECT_MESSAGES: JobHandler(
            Stage.BEFORE_BODY,
            lambda locked_run, job: messages.collect_messages(locked_run, job.ready_at),
            is_ordered=True,
        ),
        JobKind.TIMER: JobHandler(Stage.AFTER_BODY, timers.fire_timer, is_ordered=True),
    }
)
RETRY_JOB_KINDS = tuple(kind for kind, handler in JOB_HANDLERS.items() if handler.is_retry)


def handle_jobs(locked_run: LockedRun, jobs: list[Job], stage: Stage) -> None:
    for job in jobs:
        if (handler := JOB_HANDLERS[job.kind]).stage is stage:
            if stage is not Stage.AFTER_BODY:
                locked_run.unit.changes.remove(Job, job.id)
            handler.handle(locked_run, job)
