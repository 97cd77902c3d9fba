"""Applies a run's jobs and attempt results in the order of their times, however late they are handled.

A timer or a join's timeout is a deadline. A pass takes the input up to the first deadline, and leaves the rest.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from sagas.definition import registry
from sagas.engine import activities, progress, timers
from sagas.engine.attempts import AttemptResult
from sagas.engine.job_handlers import JOB_HANDLERS, Stage, handle_jobs
from sagas.engine.locked_run import LockedRun
from sagas.enums import BodyStatus, JobKind
from sagas.models import Job
from sagas.store import reads

type Attempt = tuple[Job, AttemptResult]  # with the stored job

DEADLINE_KINDS = (JobKind.TIMER, JobKind.JOIN_TIMEOUT)
# These jobs are no input to the body.
_UNTIMED_KINDS = (JobKind.TIMER, JobKind.RESCHEDULE_TIMERS, JobKind.WORK_ITEM_DUE)
# How long a deadline waits for a descendant's job that a worker has leased.
_RECHECK_DELAY = timedelta(seconds=0.1)


class OrderedInput(NamedTuple):
    jobs: list[Job]  # to handle in this pass
    late_jobs: list[Job]
    has_late_attempts: bool = False


def record_input(
    locked_run: LockedRun, jobs: list[Job], attempts: Sequence[Attempt] = (), will_advance: bool = True
) -> OrderedInput:
    """Record the attempts and finished children that precede the first deadline. ``jobs`` is sorted by ``ready_at``."""
    now, deadline = locked_run.unit.now, get_deadline(locked_run, jobs)
    cutoff = _get_time(deadline) if deadline else now
    late_jobs = [job for job in jobs if deadline and JOB_HANDLERS[job.kind].is_ordered and _get_time(job) > cutoff]
    jobs = _exclude_jobs(jobs, late_jobs)
    # The deadline of a stuck run does not fire, and a result cannot wait in memory until the run is retried.
    can_wait = deadline is not None and will_advance and not locked_run.run.is_body_stuck
    current = [(job, result) for job, result in attempts if not can_wait or (result.finished_at or cutoff) <= cutoff]
    for job, result in current:
        activities.record_attempt(locked_run, job, result)
    handle_jobs(locked_run, jobs, Stage.INPUT)
    times = [_get_time(job) for job in jobs if job.kind not in _UNTIMED_KINDS]
    times += [result.finished_at or now for _, result in current]
    locked_run.pass_state.effective_at = min(max(times, default=now), max(cutoff, locked_run.run.entered_at), now)
    jobs = [job for job in jobs if JOB_HANDLERS[job.kind].stage is not Stage.INPUT]
    return OrderedInput(jobs, late_jobs, len(current) < len(attempts))


def get_deadline(locked_run: LockedRun, jobs: list[Job]) -> Job | None:
    run = locked_run.run
    # A body that has not started may be waiting for late input to finish the previous visit's unwinding.
    can_fire = run.body_status != BodyStatus.NOT_STARTED
    for job in jobs:
        if job.kind == JobKind.JOIN_TIMEOUT or (job.kind == JobKind.TIMER and job.visit == run.visit and can_fire):
            return job
    return None


def advance_in_order(locked_run: LockedRun, jobs: list[Job], defers_undos: bool = False) -> bool:
    """Handle ``jobs`` around the body. Return whether the body waits for undos that have been left to the caller."""
    handle_jobs(locked_run, jobs, Stage.BEFORE_BODY)
    has_other_work = locked_run.run.held_event_count or any(job.kind == JobKind.TIMER for job in jobs)
    is_paused = progress.advance_run(locked_run, defers_undos and not has_other_work)
    handle_jobs(locked_run, jobs, Stage.AFTER_BODY)
    return is_paused


def postpone_late_jobs(locked_run: LockedRun, ordered: OrderedInput, read_jobs: list[Job]) -> list[Job]:
    """Leave the late jobs for the next pass, and the deadline too if earlier work remains. Return the rest."""
    jobs, late_jobs, due_at = ordered.jobs, ordered.late_jobs, locked_run.unit.now
    if locked_run.run.is_body_stuck:
        for job in late_jobs:
            timers.suspend_job(locked_run, job)
        return jobs
    if (deadline := get_deadline(locked_run, jobs)) is not None:
        # The body goes first in a pass of its own, because it may cancel legs and wait for them.
        will_run_body = locked_run.run.body_status == BodyStatus.RUNNABLE or any(
            job.kind == JobKind.SLEEP for job in jobs
        )
        earlier = None if will_run_body else _find_earlier_job(locked_run, deadline, read_jobs)
        if will_run_body or earlier:
            deadlines = [job for job in jobs if job.kind in DEADLINE_KINDS]
            jobs, late_jobs = _exclude_jobs(jobs, deadlines), deadlines + late_jobs
        if earlier:
            due_at = due_at + _RECHECK_DELAY if earlier.lease_token else max(due_at, earlier.due_at or due_at)
    for job in late_jobs:
        job.lease_token, job.due_at = "", due_at
        locked_run.unit.changes.save(job)
    return jobs


def _find_earlier_job(locked_run: LockedRun, deadline: Job, read_jobs: list[Job]) -> Job | None:
    """Return a job that may finish a child before ``deadline``, and that no worker has handled yet."""
    run, journal = locked_run.run, locked_run.journal
    if run.last_position == run.visit_start_position:
        return None
    if journal.is_fully_loaded and not any(leg.child_id and not leg.is_settled for leg in journal.legs.values()):
        return None
    return reads.fetch_earlier_job(run, _get_time(deadline), registry.definitions, {job.id for job in read_jobs})


def _exclude_jobs(jobs: list[Job], excluded: list[Job]) -> list[Job]:
    excluded_ids = {job.id for job in excluded}
    return [job for job in jobs if job.id not in excluded_ids]


def _get_time(job: Job) -> datetime:
    assert job.ready_at is not None
    return job.ready_at
