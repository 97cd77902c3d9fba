"""Assigns passes to transactions, and repeats a pass that failed in a batch."""

import logging
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from uuid import UUID, uuid4

from sagas.conf import get_config
from sagas.context import in_default_context, is_user_interrupt
from sagas.definition.datetimes import add_duration
from sagas.engine import garbage, ordering
from sagas.engine.batch import RunBatch, begin_transaction
from sagas.engine.locked_run import LockedRun
from sagas.engine.locking import LockResult, ResultsByRun, lock_runs
from sagas.engine.replay_cache import ReplayCache, should_cache
from sagas.engine.unit_of_work import StateKey
from sagas.enums import SchedulingClass
from sagas.models import Job, get_database_alias
from sagas.services.batching import PassKind
from sagas.services.pass_transactions import BatchPass, advance_run, record_failure
from sagas.services.worker_context import Exclusion, WorkerContext
from sagas.store.backends import get_backend, get_connection
from sagas.store.leases import RESERVATION
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

# After a pass has timed out on a lock, this many of its kind get transactions of their own.
_PASSES_AFTER_LOCK_TIMEOUT = 100


@dataclass
class PassResult:
    busy_run_ids: set[UUID] = field(default_factory=set)  # not completely handled: the caller passes them again
    eager_jobs: list[Job] = field(
        default_factory=list
    )  # activity jobs written already leased to the caller, or reserved
    has_more_work: bool = False  # a committed transaction left a due job unleased
    # Set instead of raising when a worker loses its connection, so that `eager_jobs` still reach it.
    connection_error: Exception | None = None
    interrupted_run_id: UUID | None = None


@in_default_context
def advance_runs(results_by_run: ResultsByRun, worker: WorkerContext | None = None, free_slots: int = 0) -> PassResult:
    """Record attempt results and advance the runs. Without ``worker``, each run is replayed in its own transaction."""
    executor = _PassExecutor(worker, free_slots)
    if worker is None:
        for run_id, results in results_by_run.items():
            executor.advance_single(run_id, {run_id: results})
        return executor.result
    remaining = dict(results_by_run)
    while executor.result.connection_error is None and (selected := worker.select_runs(remaining)):
        for run_id in selected.keys() - executor.advance_selected(selected, worker):
            del remaining[run_id]
        executor.result.busy_run_ids -= remaining.keys()
    executor.result.busy_run_ids.update(remaining)
    return executor.result


@in_default_context
def advance_selected_runs(selected: ResultsByRun, worker: WorkerContext, free_slots: int) -> PassResult:
    """Advance the result of ``worker.select_runs()``. A run that needs a transaction of its own is reported as busy."""
    executor = _PassExecutor(worker, free_slots)
    excluded_ids = executor.advance_selected(selected, worker)
    executor.result.busy_run_ids |= excluded_ids
    return executor.result


def get_lease_end(now: datetime) -> datetime:
    return add_duration(now, timedelta(seconds=get_config().LEASE))


class _PassExecutor:
    def __init__(self, worker: WorkerContext | None, free_slots: int) -> None:
        self._worker = worker
        self._free_slots = free_slots
        self._connection = get_connection(get_database_alias())
        self.result = PassResult()

    def advance_selected(self, selected: ResultsByRun, worker: WorkerContext) -> set[UUID]:
        """Return the runs that were left for transactions of their own."""
        for run_id in selected:
            if (exclusion := worker.exclusions.pop(run_id, None)) and exclusion.has_failed and len(selected) == 1:
                with worker.policy.count_execution(exclusion.kind.state) if exclusion.kind else nullcontext():
                    self.advance_single(run_id, selected, exclusion.kind)
                if run_id in self.result.busy_run_ids:  # otherwise it would fail in a batch once more
                    worker.exclusions.setdefault(run_id, exclusion)
                return set()
        return self._advance_batch(selected, worker) if selected else set()

    def _advance_batch(self, results_by_run: ResultsByRun, worker: WorkerContext) -> set[UUID]:
        batch_pass, session = BatchPass(worker), self._connection.connection
        try:
            self._execute(
                results_by_run,
                lambda batch, locked: batch_pass.advance(batch, locked, is_alone=len(results_by_run) == 1),
                worker.savepoint_states,
            )
            errors = batch_pass.errors
        except BaseException as error:
            if is_user_interrupt(error):
                raise
            errors = dict.fromkeys(results_by_run, error)
        for run_id in batch_pass.excluded_ids:
            worker.exclusions[run_id] = Exclusion(batch_pass.kinds[run_id])
        lock_holders = self._get_lock_holders(session) if any(map(is_transient_error, errors.values())) else None
        for run_id, cause in errors.items():
            worker.fallback_counts[type(cause).__name__] += 1
            message = "The pass of run %s was rolled back, and is repeated in a transaction of its own: %r"
            logger.info(message, run_id, cause, extra=_get_log_context(run_id))
            exclusion = Exclusion(kind := batch_pass.kinds.get(run_id), has_failed=True)
            if is_transient_error(cause):
                exclusion.lock_holders = lock_holders or set()
                if kind is not None:
                    worker.policy.require_passes(kind, _PASSES_AFTER_LOCK_TIMEOUT)
            worker.exclusions[run_id] = exclusion
        return batch_pass.excluded_ids | errors.keys()

    def advance_single(self, run_id: UUID, results_by_run: ResultsByRun, kind: PassKind | None = None) -> None:
        worker, result, session = self._worker, self.result, self._connection.connection
        try:
            try:
                self._execute(results_by_run, _advance_only_run)
            except BaseException as error:
                # Without a worker, an exception that is meant to end the caller, such as a test's failure, reaches it.
                is_recorded = not is_user_interrupt(error) if worker else isinstance(error, Exception | SystemExit)
                if is_transient_error(error) or not is_recorded:
                    raise
                self._record_failure(results_by_run, error)
        except Exception as error:
            if worker is None:
                raise
            if not is_transient_error(error):
                logger.exception("Run %s could not be marked stuck.", run_id, extra=_get_log_context(run_id))
                return  # its jobs are claimed again when their leases end
            result.busy_run_ids.add(run_id)
            if not self._is_session_usable(session):
                result.connection_error, result.interrupted_run_id = error, run_id
            else:
                logger.info("Run %s will be tried again: %s", run_id, error, extra=_get_log_context(run_id))
                lock_holders = self._get_lock_holders(session) or set()
                worker.exclusions[run_id] = Exclusion(kind, True, worker.backoff_seconds, lock_holders)

    def _record_failure(self, results_by_run: ResultsByRun, error: BaseException) -> None:
        def mark_stuck(batch: RunBatch, locked: LockResult) -> Collection[LockedRun]:
            for locked_run in batch.runs.values():
                record_failure(locked_run, locked, error, may_defer=self._worker is not None)
            return ()

        self._execute(results_by_run, mark_stuck)

    def _is_session_usable(self, session: object) -> bool:
        """Django reconnects after a failed rollback, so a usable connection may be a new one."""
        return session is not None and self._connection.connection is session and self._connection.is_usable()

    def _get_lock_holders(self, session: object) -> set[str] | None:
        try:
            return get_backend(self._connection).get_lock_holders() if self._is_session_usable(session) else None
        except Exception as error:
            if not is_transient_error(error):
                raise
            return None

    def _execute(
        self,
        results_by_run: ResultsByRun,
        advance: Callable[[RunBatch, LockResult], Collection[LockedRun]],
        savepoint_states: set[StateKey] | None = None,
    ) -> None:
        """Execute one transaction. ``advance`` returns the runs that may be cached."""
        garbage.collect_if_due()
        worker, batch = self._worker, None
        eager_jobs: list[Job] = []
        advanced_runs: Collection[LockedRun] = ()
        try:
            with begin_transaction(savepoint_states) as batch:
                unit = batch.unit
                if worker is not None:
                    unit.monitor.backend.limit_lock_waits()
                    batch.before_flush = lambda: eager_jobs.extend(self._dispatch_eagerly(batch, worker))
                locked = lock_runs(batch, results_by_run, worker.replay_cache if worker else ReplayCache())
                advanced_runs = advance(batch, locked)
                for locked_run in advanced_runs:
                    if worker is None or not should_cache(locked_run):
                        locked_run.discard_replay()
        except BaseException:
            for locked_run in (*advanced_runs, *(batch.runs.values() if batch else ())):
                locked_run.discard_replay()
            raise
        self.result.busy_run_ids |= locked.busy_run_ids
        self.result.eager_jobs += eager_jobs
        self.result.has_more_work |= bool(unit.queues_with_work)
        for locked_run in advanced_runs:
            if worker is not None and should_cache(locked_run):
                worker.replay_cache.put(locked_run)

    def _dispatch_eagerly(self, batch: RunBatch, worker: WorkerContext) -> list[Job]:
        """Write new activity jobs already leased to this worker, which saves claiming them."""
        free_slots = max(self._free_slots - len(self.result.eager_jobs), 0)
        jobs = [
            job for job in batch.unit.changes.added[Job].values() if job.scheduling_class == SchedulingClass.ACTIVITY
        ]
        jobs = [job for job in jobs if worker.queues is None or job.queue in worker.queues]
        jobs = [job for job in jobs if worker.min_eager_priority is None or job.priority >= worker.min_eager_priority]
        jobs = sorted(jobs, key=lambda job: -job.priority)[:free_slots]
        lease_token, lease_end = uuid4().hex if jobs else "", get_lease_end(batch.unit.now)
        for job in jobs:
            if job.budget_key:
                job.due_at = batch.unit.now + RESERVATION
            else:
                job.lease_token, job.leased_at, job.due_at = lease_token, batch.unit.now, lease_end
        return jobs


def _advance_only_run(batch: RunBatch, locked: LockResult) -> Collection[LockedRun]:
    for run_id, locked_run in batch.runs.items():
        ordered = ordering.record_input(locked_run, locked.jobs_by_run[run_id], locked.attempts_by_run[run_id])
        advance_run(locked_run, ordered, locked)
    return batch.runs.values()


def _get_log_context(run_id: UUID) -> dict[str, str]:
    return {"run": str(run_id), "workflow": "", "step": ""}
