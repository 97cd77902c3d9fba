"""The Celery runner. A message only names a queue; its task executes the jobs that are due in the database."""

import atexit
import logging
import socket
import threading
import time
from collections.abc import Collection, Mapping
from datetime import timedelta
from functools import cache, partial
from uuid import UUID

from celery import current_app, shared_task
from celery.concurrency import get_implementation
from celery.signals import worker_init, worker_shutdown, worker_shutting_down
from celery.worker import WorkController
from django.core.signals import setting_changed
from django.db import Error, connections
from django.db.models import Min, Q
from django.db.models.functions import Greatest
from django.dispatch import receiver

from sagas import compat
from sagas.conf import get_config
from sagas.definition.limits import limits_by_activity
from sagas.engine.unit_of_work import work_due
from sagas.enums import HeartbeatKind, SchedulingClass
from sagas.models import Heartbeat, Job, get_database_alias
from sagas.runners import periodic
from sagas.runners.limiter import Limiter
from sagas.runners.publisher import DRAIN_TASK, MESSAGE_EXPIRY, Publisher
from sagas.runners.threads import ThreadCache
from sagas.runners.worker import StopPolicy, Worker
from sagas.services.assignments import schedule_outdated_runs
from sagas.services.batching import BatchPolicy
from sagas.services.messages import sweep_messages
from sagas.services.orphans import schedule_orphaned_runs
from sagas.services.schedules import advance_schedules
from sagas.store import leases
from sagas.store.clock import get_now, synchronize_clock, use_database_clock
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

# How long a drain claims jobs before it returns its slot to the project's other tasks.
_DRAIN_SECONDS = 5.0
# After a saturated claim, a drain requests another for a second process, at most once in this many seconds.
_SCALE_OUT_INTERVAL = 0.5

# By queue. A second worker in the same process would only compete for the GIL.
_active_workers: dict[str, Worker] = {}
_drain_threads = ThreadCache("sagas-drain")
_batch_policy = BatchPolicy()  # outlives each task's worker
_heartbeat_task = periodic.PeriodicTask(periodic.record_heartbeat, periodic.HEARTBEAT_INTERVAL)
# Part of the sweep and not of beat's schedule, so that it is executed promptly after a deploy.
_work_item_task = periodic.PeriodicTask(schedule_outdated_runs, periodic.ORPHAN_SCAN_INTERVAL)


def get_sweep_interval() -> float:
    return min(get_config().LEASE / 3, 30)


@cache
def get_publisher() -> Publisher:
    # Celery's current app is thread-local, so it is resolved once, at startup.
    publisher = Publisher(current_app._get_current_object())  # type: ignore[attr-defined]
    atexit.register(publisher.flush_messages)
    return publisher


def install_runner() -> None:
    """Request drains after commits, and add the periodic tasks to beat's schedule."""
    app = get_publisher().app
    work_due.connect(_request_drains)
    worker_init.connect(_support_gevent)
    worker_shutting_down.connect(_stop_workers)
    worker_shutdown.connect(_record_stop)
    for task, interval in (
        ("sagas.sweep", get_sweep_interval()),
        ("sagas.find_orphans", periodic.ORPHAN_SCAN_INTERVAL),
    ):
        app.add_periodic_task(interval, app.signature(task), name=task, expires=MESSAGE_EXPIRY, ignore_result=True)


@receiver(setting_changed)
def _uninstall_runner(setting: str, value: object, **kwargs: object) -> None:
    if setting == "SAGAS" and not (isinstance(value, Mapping) and value.get("RUNNER") == "celery"):
        work_due.disconnect(_request_drains)


def _request_drains(queues: Collection[str], **kwargs: object) -> None:
    if not get_publisher().app.conf.task_always_eager:  # an eager project has no broker, and its tests call settle()
        for queue in queues:
            if not _wake_worker(queue):
                get_publisher().request_drain(queue)


def _wake_worker(queue: str) -> bool:
    if (worker := _active_workers.get(queue)) is not None:
        worker.notify()
    return worker is not None


def _support_gevent(sender: WorkController, **kwargs: object) -> None:
    if get_implementation(sender.pool_cls).is_green:  # type: ignore[attr-defined]
        compat.make_asyncio_greenlet_local()


def _stop_workers(**kwargs: object) -> None:
    for worker in list(_active_workers.values()):
        worker.stop()


def _record_stop(**kwargs: object) -> None:
    # The pool's processes have their own heartbeats. Any worker that is still running records the next sweep.
    periodic.record_stop(Q(name__startswith=f"{socket.gethostname()}:") | Q(kind=HeartbeatKind.SWEEP))


class DrainPolicy(StopPolicy):
    """Stops the worker of one task when no job is due, or at its deadline."""

    stops_after_error = True

    def __init__(self, queue: str) -> None:
        self.queue = queue
        self.stop_requested = threading.Event()
        self._deadline = time.monotonic() + _DRAIN_SECONDS
        self._attempts_at_deadline: set[tuple[UUID, str]] = set()
        self._scale_out_at = 0.0

    def is_idle(self, worker: Worker) -> bool:
        return True  # a job that is due later gets its own task

    def should_stop(self, worker: Worker) -> bool:
        if worker.is_stopping or self.stop_requested.is_set() or self._is_expired(worker):
            if _unregister_worker(self.queue, worker):
                get_publisher().request_drain(self.queue)
            return True
        if worker.scheduler.is_saturated and time.monotonic() > self._scale_out_at:
            worker.scheduler.is_saturated, self._scale_out_at = False, time.monotonic() + _SCALE_OUT_INTERVAL
            get_publisher().request_drain(self.queue)
        return False

    def can_claim_while_stopping(self, worker: Worker) -> bool:
        # Otherwise, hung attempts could occupy every Celery slot with a drain that executes nothing.
        return not self.stop_requested.is_set() and worker.pool.count_attempts_older_than(_DRAIN_SECONDS) > 0

    def _is_expired(self, worker: Worker) -> bool:
        if time.monotonic() < self._deadline:
            self._attempts_at_deadline = set(worker.pool.in_flight)
            return False
        # A slow attempt occupies the Celery slot in any case, so the worker keeps claiming until it ends.
        return self._attempts_at_deadline.isdisjoint(worker.pool.in_flight)


def _unregister_worker(queue: str, worker: Worker) -> bool:
    return _active_workers.get(queue) is worker and _active_workers.pop(queue) is worker


@use_database_clock()
def _run_drain(policy: DrainPolicy) -> None:
    queue = policy.queue
    for connection in connections.all(initialized_only=True):  # of the thread's previous drain
        if connection.connection is not None and not connection.is_usable():
            connection.close()
    worker = Worker(queues=[queue], stop_policy=policy, periodic_tasks=[_heartbeat_task], batch_policy=_batch_policy)
    if _active_workers.setdefault(queue, worker) is not worker and _wake_worker(queue):
        return
    if limits_by_activity:
        worker.limiter.request_check()
    try:
        try:
            worker.run(until_idle=True)
        finally:
            _unregister_worker(queue, worker)
        # After unregistering, so that this query finds a job whose notification reached the worker too late.
        connection, now = connections[get_database_alias()], get_now()
        due_at = leases.get_next_due_time(connection, worker.job_filter, SchedulingClass.values, now)
        if due_at is not None and (delay := (due_at - now).total_seconds()) < get_sweep_interval():
            get_publisher().request_drain(queue, delay)
        _request_budget_check(worker.limiter, queue)
    except Error as error:
        if not is_transient_error(error):
            raise
        connections.close_all()
        logger.warning("The database is unavailable. The next sweep will request a drain: %s", error)


def _request_budget_check(limiter: Limiter, queue: str) -> None:
    """A drain of any queue resumes the throttled jobs of all queues."""
    if (delay := limiter.get_delay()) < get_sweep_interval():
        get_publisher().request_drain(queue, delay)


@shared_task(name=DRAIN_TASK, ignore_result=True, acks_late=False)
def drain_queue(queue: str = "") -> None:
    """Execute the due jobs of ``queue``."""
    if limits_by_activity and (worker := _active_workers.get(queue)) is not None:
        worker.limiter.request_check()
    if _wake_worker(queue):
        return
    policy = DrainPolicy(queue)
    # Celery raises exceptions in the task's thread to interrupt it, so user code runs on other threads.
    try:
        _drain_threads.submit(partial(_run_drain, policy)).result()
    finally:
        policy.stop_requested.set()  # a cold shutdown does not wait for attempts
    get_publisher().flush_messages()


@shared_task(name="sagas.sweep", ignore_result=True, acks_late=False)
@use_database_clock()
def sweep_queues() -> None:
    """Sweep schedules and messages. Request a drain for the timers, retries and leases that end by the next sweep."""
    synchronize_clock(connections[get_database_alias()])
    now, interval = get_now(), timedelta(seconds=get_sweep_interval())
    # After downtime the accumulated sweeps arrive together, and one is enough.
    if Heartbeat.objects.filter(name=HeartbeatKind.SWEEP, seen_at__range=(now - interval / 2, now)).exists():
        return
    periodic.record_heartbeat(HeartbeatKind.SWEEP, HeartbeatKind.SWEEP)
    periodic.record_gauges()
    advance_schedules()
    _work_item_task.run_if_due()
    limiter = Limiter()
    limiter.request_check()
    limiter.resume_jobs()
    _request_budget_check(limiter, "")
    sweep_messages()
    jobs = Job.objects.filter(scheduling_class__in=SchedulingClass.values, due_at__lte=now + interval)
    # Greatest() excludes values that the driver cannot read, such as a datetime before year 1.
    for queue, due_at in jobs.values_list("queue").annotate(first_due_at=Greatest(Min("due_at"), now)):
        get_publisher().request_drain(queue, (due_at - now).total_seconds())
    get_publisher().flush_messages()


@shared_task(name="sagas.find_orphans", ignore_result=True, acks_late=False)
@use_database_clock()
def find_orphans() -> None:
    synchronize_clock(connections[get_database_alias()])
    schedule_orphaned_runs()
