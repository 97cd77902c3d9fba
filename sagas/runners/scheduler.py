"""When a worker claims jobs, and how many. The scheduler does no I/O, and reads time only from ``clock``."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from uuid import UUID

from sagas.enums import ACTIVITY_CLASSES, PASS_CLASSES
from sagas.models import Job
from sagas.store.leases import ClaimLimit

PASS_CLAIM_SIZE = 64
# A pass gets as many runs as fit in PASS_SECONDS at the previous pass's rate, since other workflows wait for it.
MAX_RUNS_PER_PASS, PASS_SECONDS = 256, 0.2
# Bulk classes go first in one claim out of this many, so that small runs cannot starve them.
BULK_CLAIM_INTERVAL = 4
# STREAM_RUN_COUNT runs within STREAM_SECONDS are a stream. Its claims are STREAM_DELAY apart, to form batches.
STREAM_RUN_COUNT, STREAM_SECONDS, STREAM_DELAY = 12, 0.4, 0.035
# The delay between a claim and the poll that finds the timers and retries that its passes created.
FOLLOW_UP_DELAY = 0.02
# Without notifications, the delay between polls is this fraction of the time since the last job, up to POLL.
POLL_BACKOFF_FACTOR, MIN_POLL_DELAY = 0.02, 0.01
MIN_BUSY_DELAY, MAX_BUSY_DELAY = 0.002, 0.2
# A claim that skips a backlog has to read it. The next one waits for a multiple of its duration: a small one if it
# reached its limit, and otherwise a large one and at least MIN_SCAN_DELAY.
FULL_SCAN_FACTOR, EMPTY_SCAN_FACTOR, MIN_SCAN_DELAY = 2, 15, 0.2
MAX_EXCLUDED_COUNT = 100
# SQLite does not queue for its write lock: a blocked writer retries at intervals of up to 0.1 s, until its timeout.
# So a busy worker pauses briefly after every few claims, and for longer than that interval once per period.
WRITER_PAUSE_CLAIM_COUNT, SHORT_WRITER_PAUSE = 8, 0.005
WRITER_PAUSE_PERIOD, LONG_WRITER_PAUSE = 1.25, 0.12


def get_scan_delay(claim_seconds: float) -> float:
    return max(MIN_SCAN_DELAY, EMPTY_SCAN_FACTOR * claim_seconds)


class RoundRobin:
    """Shares claims between (workflow, function) keys of equal priority. The function of a pass job is empty.

    A round begins with a claim of the oldest jobs. While claims reach their limit, each excludes the keys of the
    round's earlier claims. Without a backlog no claim reaches its limit, so nothing is excluded.
    """

    def __init__(self) -> None:
        self.excluded: frozenset[tuple[str, str]] = frozenset()  # by the current claim
        self.backlog_priority: int | None = None  # the highest priority that may still have due jobs
        self._served: set[tuple[str, str]] = set()
        self._last_round: set[tuple[str, str]] = set()  # no other key had a backlog when it ended
        self._last_round_until = self._paused_until = 0.0

    def begin_claim(self, now: float) -> frozenset[tuple[str, str]]:
        is_repeat = now < self._last_round_until and self._served >= self._last_round
        if is_repeat or len(self._served) > MAX_EXCLUDED_COUNT:
            self._served = set()
        self.excluded = frozenset(self._served if now >= self._paused_until else ())
        return self.excluded

    def begin_limit(self, classes: Sequence[int], job_count: int, now: float) -> ClaimLimit:
        excluded = self.begin_claim(now)
        return ClaimLimit(classes, job_count, excluded, self.backlog_priority if excluded else None)

    def record_claim(self, jobs: Collection[Job], limit: int, now: float, claim_seconds: float) -> bool:
        """Return whether due jobs may remain."""
        if not limit:
            return True
        if is_full := len(jobs) >= limit:
            if (priority := min(job.priority for job in jobs)) != self.backlog_priority:
                self.backlog_priority, self._served = priority, set()
            self._served |= {(job.workflow, job.function) for job in jobs if job.priority == priority}
            if self.excluded:
                self._paused_until = now + FULL_SCAN_FACTOR * claim_seconds
        else:
            if self.excluded:
                self._last_round, self._last_round_until = self._served, now + get_scan_delay(claim_seconds)
            else:
                self.backlog_priority = None
            self._served = set()
        return is_full or bool(self.excluded)


class ClaimScheduler:
    """Other threads may call ``notify`` and ``is_streaming``. The remaining methods belong to the worker's thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.claim_count = 0
        self.runs_per_pass = MAX_RUNS_PER_PASS
        self.is_saturated = False  # whether the last claim reached one of its limits
        self.has_activity_backlog = False
        self.busy_delay = 0.0  # before the next pass of runs that another transaction has locked
        self.polls_after_work = False  # for a worker that gets no notifications
        self.claim_requested = threading.Event()
        self.claim_requested.set()
        self._clock = clock
        self._last_work_at = float("-inf")
        self._recent_runs: dict[UUID, float] = {}  # when each was claimed
        self._poll_at = self._delayed_until = self._spare_claim_at = self._claim_started_at = 0.0
        self._pause_period, self._pass_seconds = 0.0, 0.0  # the time spent in passes during that period
        self._pass_turns, self._activity_turns = RoundRobin(), RoundRobin()

    @property
    def activity_backlog_priority(self) -> int | None:
        return self._activity_turns.backlog_priority

    def notify(self) -> bool:
        """Request a claim. Return False if one is already requested."""
        if self.claim_requested.is_set():
            return False
        self.claim_requested.set()
        return True

    def is_streaming(self) -> bool:
        return self._clock() < self._delayed_until + STREAM_DELAY

    def get_claim_delay(self) -> float:
        return max(self._delayed_until, 0 if self.claim_requested.is_set() else self._poll_at) - self._clock()

    def begin_poll(self, poll_seconds: float) -> bool:
        """Schedule the next poll, and return whether a claim was requested."""
        now = self._clock()
        if self.polls_after_work:
            poll_seconds = min(max((now - self._last_work_at) * POLL_BACKOFF_FACTOR, MIN_POLL_DELAY), poll_seconds)
        self._poll_at = now + poll_seconds
        if is_requested := self.claim_requested.is_set():
            self.claim_requested.clear()
        return is_requested

    def poll_within(self, seconds: float) -> None:
        self._poll_at = min(self._poll_at, self._clock() + seconds)

    def get_activity_limit(self, free_slots: int, result_count: int) -> int:
        """Reserve a slot for each result's run, which saves a replay. Every second claim may take one regardless."""
        return max(free_slots - result_count, min(free_slots, 1) if self.claim_count % 2 else 0)

    def begin_claim(self, activity_limit: int, pending_run_count: int = 0) -> tuple[ClaimLimit, ClaimLimit]:
        """Return the limits for pass jobs and for activity jobs."""
        self.claim_count += 1
        self._claim_started_at = now = self._clock()
        step = -1 if self.claim_count % BULK_CLAIM_INTERVAL == 0 else 1
        capacity = max(self.runs_per_pass - pending_run_count, 1)
        pass_limit = min(2 ** (capacity.bit_length() - 1), PASS_CLAIM_SIZE)  # few values, for prepared statements
        return (
            self._pass_turns.begin_limit(PASS_CLASSES[::step], pass_limit, now),
            self._activity_turns.begin_limit(ACTIVITY_CLASSES[::step], activity_limit, now),
        )

    def record_claim(self, jobs: Collection[Job], limits: tuple[ClaimLimit, ClaimLimit]) -> None:
        now, (pass_limit, activity_limit) = self._clock(), (limit.job_count for limit in limits)
        seconds = now - self._claim_started_at
        pass_jobs, activity_jobs = (
            [job for job in jobs if not job.is_activity],
            [job for job in jobs if job.is_activity],
        )
        has_pass_backlog = self._pass_turns.record_claim(pass_jobs, pass_limit, now, seconds)
        self.has_activity_backlog = self._activity_turns.record_claim(activity_jobs, activity_limit, now, seconds)
        if has_pass_backlog or (self.has_activity_backlog and len(activity_jobs) < activity_limit):
            self.notify()
        self.is_saturated = has_pass_backlog or self.has_activity_backlog
        self._record_runs([job.run_id for job in jobs], self.is_saturated)

    def begin_spare_claim(self) -> bool:
        """Return whether a claim for a spare thread is due."""
        self._claim_started_at = self._clock()
        return self._claim_started_at >= self._spare_claim_at

    def record_empty_spare_claim(self) -> None:
        self._spare_claim_at = self._clock() + get_scan_delay(self._clock() - self._claim_started_at)

    def record_pass(self, advanced_count: int, seconds: float, has_more_work: bool, free_slots: int) -> None:
        """``advanced_count`` excludes the runs that were busy."""
        self._pass_seconds += seconds
        if advanced_count:
            self.runs_per_pass = max(min(int(advanced_count * PASS_SECONDS / (seconds or 1e-6)), MAX_RUNS_PER_PASS), 1)
        self.busy_delay = 0 if advanced_count else min(max(2 * self.busy_delay, MIN_BUSY_DELAY), MAX_BUSY_DELAY)
        if has_more_work or (self.has_activity_backlog and free_slots > 0):
            self.notify()

    def take_writer_pause(self) -> float:
        """Return how long to leave SQLite's write lock free. The workers of one machine share the same periods."""
        if (period := self._clock() // WRITER_PAUSE_PERIOD) != self._pause_period:
            was_busy = self._pass_seconds > WRITER_PAUSE_PERIOD / 4
            self._pause_period, self._pass_seconds = period, 0.0
            if was_busy:
                return LONG_WRITER_PAUSE
        return 0 if self.claim_count % WRITER_PAUSE_CLAIM_COUNT else SHORT_WRITER_PAUSE

    def _record_runs(self, run_ids: Collection[UUID], is_saturated: bool) -> None:
        now = self._clock()
        self._recent_runs = {run_id: at for run_id, at in self._recent_runs.items() if now - at < STREAM_SECONDS}
        self._last_work_at = now if run_ids else self._last_work_at
        self._recent_runs.update(dict.fromkeys(run_ids, now))
        is_stream = len(self._recent_runs) >= STREAM_RUN_COUNT and not is_saturated
        self._delayed_until = now + STREAM_DELAY if is_stream else 0
        self.poll_within(FOLLOW_UP_DELAY)
