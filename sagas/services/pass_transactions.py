"""A pass's transaction: it records what has happened to some runs, and advances each of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from uuid import UUID

from sagas import telemetry
from sagas.engine import compensation, failures, host, ordering, status_conflicts, timers, transitions
from sagas.engine.attempts import MAX_CRASH_COUNT
from sagas.engine.batch import RunBatch
from sagas.engine.isolation import RunIsolator
from sagas.engine.locked_run import DEFERRAL_DELAY, LockedRun, reload_rows
from sagas.engine.locking import LockResult
from sagas.engine.ordering import OrderedInput
from sagas.engine.replay_cache import should_cache
from sagas.enums import HistoryKind, JobKind, RunStatus
from sagas.errors import CodeMismatch, UsageError
from sagas.models import Job
from sagas.serialization.failures import FailureCode, describe_exception
from sagas.services.batching import MAX_REQUIRED_PASSES, PassKind
from sagas.services.worker_context import WorkerContext

# After this long a batch advances no more runs, because it holds the locks on all of their rows.
_MAX_BATCH_SECONDS = 0.5
# On SQLite, a constraint check that takes more CPU time than this costs more than a separate commit.
_MAX_CHECK_SECONDS = 0.005


class BatchPass:
    """Advances the runs of a ``BatchedTransaction``. It leaves a pass that may be slow, unless that is its only one."""

    def __init__(self, worker: WorkerContext) -> None:
        self.kinds: dict[UUID, PassKind] = {}
        self.excluded_ids: set[UUID] = set()
        self.errors: dict[UUID, BaseException] = {}
        self._worker = worker
        self._started_at = time.monotonic()
        self._paused: list[LockedRun] = []

    def advance(self, batch: RunBatch, locked: LockResult, is_alone: bool) -> list[LockedRun]:
        """Return the runs that the transaction changes. ``is_alone`` means that it has locked no other run."""
        locked_runs, isolator = list(batch.runs.values()), RunIsolator(batch)
        self.errors = isolator.errors
        try:
            with nullcontext() if is_alone else batch.unit.monitor.avoid_deadlocks(self._started_at):
                deadline = time.monotonic() + _MAX_BATCH_SECONDS
                for index, each in enumerate(locked_runs):
                    if not index or time.monotonic() < deadline:
                        self._execute_phase(isolator, each, partial(self._begin_pass, each, locked, is_alone))
                self._resume_paused_runs(isolator, deadline)
                isolator.close()
        except BaseException:
            isolator.discard_replays()
            raise
        committed_runs = isolator.get_committed_runs()
        locked.busy_run_ids.update({each.run.id for each in locked_runs} - {each.run.id for each in committed_runs})
        return committed_runs

    def _begin_pass(self, locked_run: LockedRun, locked: LockResult, is_alone: bool) -> bool | None:
        run, policy = locked_run.run, self._worker.policy
        ordered = ordering.record_input(locked_run, locked.jobs_by_run[run.id], locked.attempts_by_run[run.id])
        kind = self.kinds[run.id] = PassKind.for_run(locked_run, ordered.jobs)
        if not (is_fast := policy.is_fast(kind)):
            if not (is_alone and policy.has_capacity(kind.state)):
                self.excluded_ids.add(run.id)
                return None
            locked_run.unit.has_savepoints = True
        with self._measure_duration(kind), nullcontext() if is_fast else policy.count_execution(kind.state):
            if is_paused := advance_run(locked_run, ordered, locked, defers_undos=not is_alone):
                self._paused.append(locked_run)
        return is_paused

    def _resume_paused_runs(self, isolator: RunIsolator, deadline: float) -> None:
        """An undo invalidates every row that has been read. So all undos go first, and the bodies share one read."""
        for index, each in enumerate(self._paused):
            if not index or time.monotonic() < deadline:
                self._execute_phase(isolator, each, partial(self._start_undos, each))
        paused = [each for each in self._paused if isolator.is_unfinished(each)]
        reload_rows(paused)
        for each in paused:
            if time.monotonic() < deadline:
                self._execute_phase(isolator, each, partial(self._run_body, each))

    def _start_undos(self, locked_run: LockedRun) -> bool:
        with self._measure_duration(self.kinds[locked_run.run.id]):
            compensation.start_pending_undos(locked_run)
        return True

    def _run_body(self, locked_run: LockedRun) -> bool:
        with self._measure_duration(self.kinds[locked_run.run.id]):
            return host.run_body(locked_run)

    def _execute_phase(self, isolator: RunIsolator, locked_run: LockedRun, phase: Callable[[], bool | None]) -> None:
        def call_phase() -> bool | None:
            if (is_paused := phase()) is False and not should_cache(locked_run):
                locked_run.discard_replay()
            return is_paused

        run = locked_run.run
        if isolator.is_unfinished(locked_run):
            isolator.execute_phase(locked_run, call_phase, (run.workflow, run.state) in self._worker.savepoint_states)
            if isolator.check_seconds > _MAX_CHECK_SECONDS and run.id in self.kinds:
                self._worker.policy.require_passes(self.kinds[run.id], MAX_REQUIRED_PASSES)

    @contextmanager
    def _measure_duration(self, kind: PassKind) -> Iterator[None]:
        started_at = time.monotonic()
        try:
            yield
        finally:
            self._worker.policy.record_duration(kind, time.monotonic() - started_at)


def advance_run(locked_run: LockedRun, ordered: OrderedInput, locked: LockResult, defers_undos: bool = False) -> bool:
    """Return whether the body waits for undos that have been left to the caller."""
    if not telemetry.is_tracing():
        return _advance_run(locked_run, ordered, locked, defers_undos)
    run = locked_run.run
    # The latest input, such as the last leg of a join, is the cause of the pass.
    jobs = [*(job for job, _ in locked.attempts_by_run[run.id]), *locked.jobs_by_run[run.id]]
    locked_run.pass_state.trace_context = next((job.trace_context for job in reversed(jobs) if job.trace_context), "")
    with locked_run.start_span("pass", f"{run.workflow}.{run.state}"):
        locked_run.adopt_current_span()
        return _advance_run(locked_run, ordered, locked, defers_undos)


def _advance_run(locked_run: LockedRun, ordered: OrderedInput, locked: LockResult, defers_undos: bool) -> bool:
    run = locked_run.run
    if locked_run.pass_state.crash_count >= MAX_CRASH_COUNT and not run.is_body_stuck:
        problem = f"A worker crashed {MAX_CRASH_COUNT} times during this run's pass."
        raise UsageError(problem, "Find the cause of the crashes, and retry the run.", code=FailureCode.WORKER_CRASHED)
    if locked_run.row is None and not run.outcome:
        transitions.apply_transition(
            locked_run, RunStatus.CANCELLED, HistoryKind.CANCELLED, reason="its row was deleted"
        )
    if not status_conflicts.mark_stuck_if_conflicting(locked_run):
        status_conflicts.resume_activities(locked_run, ordered.jobs)
    if ordered.has_late_attempts:
        locked.busy_run_ids.add(run.id)
    jobs = ordering.postpone_late_jobs(locked_run, ordered, locked.jobs_by_run[run.id])
    return ordering.advance_in_order(locked_run, jobs, defers_undos)


def record_failure(locked_run: LockedRun, locked: LockResult, error: BaseException, may_defer: bool) -> None:
    """The pass was rolled back. Its jobs are kept for the retry, or for a worker with newer code."""
    run_id = locked_run.run.id
    ordered = ordering.record_input(
        locked_run, locked.jobs_by_run[run_id], locked.attempts_by_run[run_id], will_advance=False
    )
    jobs = ordered.jobs + ordered.late_jobs
    if locked_run.groups_to_fill:
        locked_run.wake_body()  # a later pass fills them by replaying the body
    deferral_count = max((job.deferral_count for job in jobs), default=0)
    if may_defer and isinstance(error, CodeMismatch) and locked_run.can_defer(deferral_count):
        locked_run.pass_state.has_advance_job = True
        locked_run.add_job(JobKind.ADVANCE, deferral_count=deferral_count + 1).due_at = (
            locked_run.unit.now + DEFERRAL_DELAY
        )
    else:
        failures.mark_run_stuck(locked_run, describe_exception(error))
    for job in jobs:
        if job.kind == JobKind.ADVANCE:
            locked_run.unit.changes.remove(Job, job.id)
        else:
            timers.suspend_job(locked_run, job)
    locked_run.discard_replay()
