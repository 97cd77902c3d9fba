"""The worker's loop: it claims jobs, executes passes on its own thread, and submits activities to a pool."""

import gc
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import chain, islice, zip_longest
from uuid import UUID, uuid4

from django.db import Error, connections, reset_queries
from django.db.models import Q

from sagas.conf import get_config
from sagas.context import AbortSignal, is_user_interrupt
from sagas.definition import registry
from sagas.engine.attempts import NotStarted
from sagas.engine.locking import ResultsByRun
from sagas.engine.status_conflicts import find_conflicting_runs
from sagas.enums import ACTIVITY_CLASSES, PASS_CLASSES, JobKind, SchedulingClass
from sagas.models import Budget, Job, get_database_alias
from sagas.runners import listener, periodic
from sagas.runners.lease_renewer import LeaseSet, renew_leases
from sagas.runners.limiter import Limiter
from sagas.runners.pool import ActivityPool
from sagas.runners.scheduler import ClaimScheduler
from sagas.runners.standby import LoopThreads
from sagas.runners.threads import start_thread
from sagas.services import assignments, messages, orphans, passes, schedules
from sagas.services.batching import BatchPolicy
from sagas.services.worker_context import WorkerContext
from sagas.store import leases
from sagas.store.backends import Connection, get_backend
from sagas.store.clock import get_now, synchronize_clock, use_database_clock
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

_GC_THRESHOLD = 20_000
# A job with this crash_count may cause the crashes. A worker leases the jobs of one such run at a time, so that the
# next crash identifies the run.
_POISON_CRASH_COUNT, _POISON_RELEASE_DELAY = 2, timedelta(seconds=0.05)
_IDLE_RETRY_HORIZON = timedelta(seconds=10)
_IDLE_POLL_DELAY, _STOPPING_DELAY, _RECONNECT_DELAY = 0.05, 0.1, 0.5


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """A batch allocates many short-lived objects. At the default threshold, collection takes a fifth of its time."""
    previous = gc.get_threshold()[0]
    if is_low := 0 < previous < _GC_THRESHOLD:
        gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        if is_low:
            gc.set_threshold(previous)


class StopPolicy:
    """Decides when ``Worker.run`` returns."""

    stops_after_error = False

    def should_stop(self, worker: Worker) -> bool:
        """Called before each iteration. True has the effect of ``worker.stop()``."""
        return False

    def can_claim_while_stopping(self, worker: Worker) -> bool:
        """Whether a worker that waits for its attempts still claims passes, and activities for spare threads."""
        return False

    def is_idle(self, worker: Worker) -> bool:
        """For ``until_idle=True``: whether no job is due, leased by any worker, or about to be retried or admitted."""
        now = get_now()
        is_retry = Q(scheduling_class__in=ACTIVITY_CLASSES) | Q(kind=JobKind.UNDO_RETRY)
        is_pending = Q(due_at__lte=now) | ~Q(lease_token="") | (is_retry & Q(due_at__lte=now + _IDLE_RETRY_HORIZON))
        due_budgets = Budget.objects.filter(due_at__lte=now + _IDLE_RETRY_HORIZON)
        is_throttled = Q(is_throttled=True, budget_key__in=due_budgets.values("key"))
        is_pending = (is_pending & Q(due_at__isnull=False)) | is_throttled
        jobs, queues = Job.objects.filter(workflow__in=list(registry.definitions)), worker.job_filter.queues
        return not (jobs if queues is None else jobs.filter(queue__in=queues)).filter(is_pending).exists()


class Worker:
    def __init__(
        self,
        threads: int | None = None,
        queues: Collection[str] | None = None,
        stop_policy: StopPolicy | None = None,
        periodic_tasks: Sequence[periodic.PeriodicTask] = (),
        batch_policy: BatchPolicy | None = None,
    ) -> None:
        self.name = periodic.get_worker_name()
        self.job_filter = leases.JobFilter(registry.definitions, queues)
        self.is_stopping = False
        self._stop_policy = stop_policy or StopPolicy()
        self._context = WorkerContext(queues, backoff_seconds=1, policy=batch_policy or BatchPolicy())
        self.limiter = Limiter(self.notify)
        self._periodic_tasks = periodic_tasks or [
            periodic.PeriodicTask(self.limiter.request_check, periodic.BUDGET_CHECK_INTERVAL),
            periodic.PeriodicTask(periodic.record_heartbeat, periodic.HEARTBEAT_INTERVAL),
            periodic.PeriodicTask(periodic.record_gauges, periodic.HEARTBEAT_INTERVAL),
            periodic.PeriodicTask(orphans.schedule_orphaned_runs, periodic.ORPHAN_SCAN_INTERVAL),
            periodic.PeriodicTask(schedules.advance_schedules, periodic.SCHEDULE_INTERVAL),
            periodic.PeriodicTask(assignments.schedule_outdated_runs, periodic.ORPHAN_SCAN_INTERVAL),
            periodic.PeriodicTask(messages.sweep_messages, periodic.MESSAGE_SWEEP_INTERVAL),
            periodic.PeriodicTask(self._context.discard_expired_entries, periodic.HEARTBEAT_INTERVAL),
        ]
        # Before the first pass, so that this code is not taken to be newer than code that is deployed later.
        version_task = periodic.PeriodicTask(periodic.register_code_versions, periodic.HEARTBEAT_INTERVAL)
        self._periodic_tasks = [version_task, *self._periodic_tasks]
        self._wakeup = threading.Event()
        self._reset_state(threads or get_config().THREADS)

    def _reset_state(self, thread_limit: int) -> None:
        self.scheduler = ClaimScheduler()
        self.pool = ActivityPool(thread_limit, self._wakeup.set)
        self._leases = LeaseSet()
        self._pending_runs: ResultsByRun = {}
        self._pass_jobs: dict[UUID, list[Job]] = {}  # by run id
        self._run_ids_in_pass: set[UUID] = set()
        self._threads = LoopThreads()

    @property
    def _connection(self) -> Connection:
        return connections[get_database_alias()]

    def stop(self) -> None:
        """Stop claiming, finish the attempts that have started, and return from ``run``. Safe in a signal handler."""
        self.is_stopping = True

    def notify(self) -> None:
        if self.scheduler.notify():
            self._wakeup.set()

    @use_database_clock()
    def run_on_database_clock(self, until_idle: bool = False) -> None:
        self.run(until_idle)

    @_raise_gc_threshold()
    def run(self, until_idle: bool = False) -> None:
        """Follows ``timezone.now()``, so that a test can mock the time."""
        start_thread("sagas-leases", renew_leases, self._leases)
        self.scheduler.polls_after_work = not (until_idle or listener.can_listen())
        if not until_idle and listener.can_listen():
            arguments = self.notify, self.scheduler.is_streaming, self._leases.closed
            start_thread("sagas-listener", listener.run_listener, *arguments)
        # Another thread could neither write beside SQLite's writer nor see a test's uncommitted rows.
        if not (get_backend(self._connection).has_single_writer or self._connection.in_atomic_block):
            start_thread("sagas-supervisor", self._threads.supervise, partial(self._run_standby_loop, self._threads))
        try:
            while True:
                try:
                    self._run_periodic_tasks()
                    if not self.run_iteration():
                        if self.is_stopping or (until_idle and self._stop_policy.is_idle(self)):
                            return
                        if until_idle:
                            self.scheduler.poll_within(_IDLE_POLL_DELAY)
                    self._wait_for_work()
                except BaseException as error:
                    self._recover_from_error(error, until_idle)
        finally:
            self._shut_down()

    def _run_standby_loop(self, threads: LoopThreads) -> None:
        context = self._context.copy_for_thread()
        while threads.is_standby_needed():
            try:
                self._run_periodic_tasks()
                with threads.lock:
                    # A thread that has finished its pass has the cached replays, which this one would load again.
                    if threads.is_standby_needed():
                        self._run_locked_iteration(context)
                if threads.is_standby_needed():
                    self._wait_for_work()
            except BaseException as error:
                self._recover_from_error(error, until_idle=False)
        context.evict_runs(list(context.replay_cache))
        self._wakeup.set()

    def _run_periodic_tasks(self) -> None:
        with self._threads.lock:
            if self._stop_policy.should_stop(self):
                self.stop()
            if self._can_claim():
                synchronize_clock(self._connection)
            for task in self._periodic_tasks:
                task.run_if_due()

    def run_iteration(self) -> bool:
        """Collect results, claim jobs and execute one pass. Return whether the worker has unfinished work."""
        with self._threads.lock:
            return self._run_locked_iteration(self._context)

    def _run_locked_iteration(self, context: WorkerContext) -> bool:
        self._wakeup.clear()
        reset_queries()
        for result in self.pool.collect_results():
            self._pending_runs.setdefault(result.job.run_id, []).append(result)
        if self.is_stopping or self.pool.free_slots < 0:  # negative if attempts that were accepted as fast are slow
            self._release_jobs(self.pool.withdraw_jobs(0 if self.is_stopping else self.pool.thread_limit))
        self.limiter.resume_jobs()
        if (can_claim := self._can_claim()) and self.scheduler.get_claim_delay() <= 0:
            self._claim_jobs()
        needs_spare = can_claim and (self.is_stopping or self.pool.is_blocked)
        if needs_spare and self.pool.has_spare_thread and self.scheduler.begin_spare_claim():
            self._claim_spare_job()
        if self._pending_runs:
            context.poll_lock_holders()
            self._execute_pass(self._select_runs(context), context)
        self.limiter.resume_jobs()
        will_claim = self.scheduler.claim_requested.is_set() and not self.is_stopping
        return bool(self._pending_runs or self.pool.in_flight or self._threads.pass_count or will_claim)

    def _can_claim(self) -> bool:
        return not self.is_stopping or self._stop_policy.can_claim_while_stopping(self)

    def _get_free_slots(self) -> int:
        return 0 if self.is_stopping else self.pool.free_slots

    def _wait_for_work(self) -> None:
        if self._pending_runs:
            seconds = self.scheduler.busy_delay
        else:
            seconds = _STOPPING_DELAY if self.is_stopping else self.scheduler.get_claim_delay()
        if get_backend(self._connection).has_single_writer:
            time.sleep(self.scheduler.take_writer_pause())
        if (seconds := min(seconds, self.pool.collect_interval, self.limiter.get_delay())) > 0:
            self._wakeup.wait(seconds)

    def _claim_jobs(self) -> None:
        scheduler, now = self.scheduler, get_now()
        activity_limit = scheduler.get_activity_limit(
            self._get_free_slots(), sum(map(len, self._pending_runs.values()))
        )
        if not scheduler.begin_poll(get_config().POLL):
            classes = SchedulingClass.values if activity_limit > 0 else PASS_CLASSES
            if (due_at := leases.get_next_due_time(self._connection, self.job_filter, classes, now)) is None:
                return
            if due_at > now:
                scheduler.poll_within((due_at - now).total_seconds())
                return
        limits = scheduler.begin_claim(activity_limit, len(self._pending_runs))
        scheduler.record_claim(jobs := self._lease_jobs(*limits), limits)
        self._accept_jobs(self._release_extra_poison_jobs(jobs))

    def _claim_spare_job(self) -> None:
        """Claim one job of a function that has no thread."""
        excluded = {(None, job.function) for job in self.pool.in_flight.values()}
        jobs = self._release_extra_poison_jobs(self._lease_jobs(leases.ClaimLimit(ACTIVITY_CLASSES, 1, excluded)))
        if not jobs:
            self.scheduler.record_empty_spare_claim()
        self._accept_jobs(jobs, is_spare=True)

    def _lease_jobs(self, *limits: leases.ClaimLimit) -> list[Job]:
        now = get_now()
        jobs = leases.claim_jobs(self._connection, self.job_filter, limits, uuid4().hex, now, passes.get_lease_end(now))
        conflicting_ids = find_conflicting_runs(self._connection, jobs)
        blocked = [job for job in jobs if job.is_activity and job.run_id in conflicting_ids]
        for job in self._iter_admitted_jobs(blocked):
            self._leases.add_job(job)
            self._pending_runs.setdefault(job.run_id, []).append(NotStarted(job))
        return [job for job in jobs if job not in blocked]

    def _iter_admitted_jobs(self, jobs: list[Job]) -> Iterator[Job]:
        """Yield the leased jobs first, so that they do not wait for the admission of the reserved ones."""
        reserved = [job for job in jobs if not job.lease_token]
        yield from [job for job in jobs if job.lease_token]
        yield from self.limiter.admit_jobs(reserved)

    def _accept_jobs(self, jobs: list[Job], is_spare: bool = False) -> None:
        for job in self._iter_admitted_jobs(jobs):
            self._leases.add_job(job, abort_signal := AbortSignal() if job.is_activity else None)
            if abort_signal:
                self.pool.submit_job(job, abort_signal, is_spare)
            else:
                self._pass_jobs.setdefault(job.run_id, []).append(job)
                self._pending_runs.setdefault(job.run_id, [])

    def _release_jobs(self, jobs: list[Job], delay: timedelta = timedelta()) -> None:
        self._leases.remove_jobs(jobs)
        self.limiter.release_slots(jobs)
        leases.release_leases(self._connection, [job for job in jobs if job.lease_token], get_now() + delay)

    def _release_extra_poison_jobs(self, jobs: list[Job]) -> list[Job]:
        """Return the jobs that remain leased."""
        if not (poison_jobs := [job for job in jobs if job.crash_count >= _POISON_CRASH_COUNT]):
            return jobs
        held = (job for job, _ in self._leases.get_leases() if job.crash_count >= _POISON_CRASH_COUNT)
        first = next(held, poison_jobs[0])
        extra = [job for job in poison_jobs if job is not first and (job.is_activity or job.run_id != first.run_id)]
        self._release_jobs(extra, _POISON_RELEASE_DELAY)
        return [job for job in jobs if job not in extra]

    def _select_runs(self, context: WorkerContext) -> ResultsByRun:
        """Return the pending runs of the next pass. If not all fit, take by priority, then by workflow in turn."""
        # Two threads that alternate on one run would each find it locked when they repeat a failed pass.
        available = {run_id: each for run_id, each in self._pending_runs.items() if run_id not in self._run_ids_in_pass}
        ready_runs = context.select_runs(available)
        if len(ready_runs) <= self.scheduler.runs_per_pass:
            return ready_runs
        by_workflow: dict[str, list[UUID]] = defaultdict(list)
        priorities: dict[UUID, int] = {}
        for run_id, attempts in ready_runs.items():
            jobs = [attempts[0].job] if attempts else self._pass_jobs.get(run_id)
            by_workflow[jobs[0].workflow if jobs else ""].append(run_id)
            priorities[run_id] = jobs[0].priority if jobs else 0
        interleaved = filter(None, chain.from_iterable(zip_longest(*sorted(by_workflow.values(), key=len))))
        run_ids = sorted(interleaved, key=lambda run_id: -priorities[run_id])
        return {run_id: self._pending_runs[run_id] for run_id in islice(run_ids, self.scheduler.runs_per_pass)}

    def _execute_pass(self, batch: ResultsByRun, context: WorkerContext) -> None:
        started_at, free_slots = time.monotonic(), self._get_free_slots()
        context.min_eager_priority = self.scheduler.activity_backlog_priority
        # Another thread may add results and jobs for these runs during the pass.
        jobs_by_run = {run_id: self._pass_jobs.pop(run_id, []) for run_id in batch}
        for run_id in batch:
            del self._pending_runs[run_id]
        self._run_ids_in_pass.update(batch)
        try:
            with self._threads.release_lock_for_pass():
                result = passes.advance_selected_runs(batch, context, free_slots)
        except BaseException as error:
            if is_user_interrupt(error):
                raise
            logger.exception("A pass failed. The jobs of its runs are claimed again when their leases expire.")
            result = passes.PassResult()
        finally:
            self._run_ids_in_pass.difference_update(batch)
        self._accept_jobs(result.eager_jobs)
        for run_id, attempts in batch.items():
            jobs = jobs_by_run[run_id]
            # The lease of an interrupted run expires, so a run that always breaks the connection becomes stuck.
            if run_id not in result.busy_run_ids or (run_id == result.interrupted_run_id and not attempts):
                self._leases.remove_jobs([*jobs, *(attempt.job for attempt in attempts)])
                self.limiter.release_slots(attempt.job for attempt in attempts)
            else:
                # Last, so that it does not delay other runs.
                self._pending_runs[run_id] = attempts + self._pending_runs.pop(run_id, [])
                if jobs:
                    self._pass_jobs.setdefault(run_id, []).extend(jobs)
        if self.is_stopping:
            released_jobs: list[Job] = []
            for run_id in [run_id for run_id, attempts in self._pending_runs.items() if not attempts]:
                del self._pending_runs[run_id]
                released_jobs += self._pass_jobs.pop(run_id, [])
            self._release_jobs(released_jobs)
        advanced_count, seconds = len(batch) - len(result.busy_run_ids), time.monotonic() - started_at
        self.scheduler.record_pass(advanced_count, seconds, result.has_more_work, self._get_free_slots())
        if result.connection_error is not None:
            raise result.connection_error

    def _recover_from_error(self, error: BaseException, until_idle: bool) -> None:
        if is_transient_error(error):
            logger.warning("The database is unavailable. The worker will reconnect: %s", error)
        elif is_user_interrupt(error) or (until_idle and not self._stop_policy.stops_after_error):
            raise error  # with until_idle=True, a permanent error would otherwise prevent run() from returning
        else:
            logger.error("An iteration of the worker failed.", exc_info=error)
        connections.close_all()
        if self._stop_policy.stops_after_error:
            self.stop()
        self.scheduler.notify()
        time.sleep(_RECONNECT_DELAY)

    def _shut_down(self) -> None:
        self._wakeup.set()
        self._threads.close()
        self._leases.close()
        self._context.evict_runs(list(self._context.replay_cache))
        try:
            self._release_jobs(self.pool.withdraw_jobs())
        except Error as error:
            logger.warning("Leases could not be released, and will expire instead: %s", error)
        self.pool.close()
        self._reset_state(self.pool.thread_limit)
