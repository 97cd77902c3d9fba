"""Backlog and worker metrics. Each is read from an index, so finished and parked runs add no cost."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Count, Max, Min, QuerySet
from django.db.models.functions import Greatest

from sagas.definition.datetimes import MIN_DATETIME, to_engine_time
from sagas.enums import ACTIVITY_CLASSES, HeartbeatKind, RunStatus, SchedulingClass
from sagas.models import Heartbeat, Job, Run
from sagas.queries.late_results import select_late_results
from sagas.store.clock import get_now

# How long work may be due before a missing worker is reported.
LAG_THRESHOLD = timedelta(seconds=30)
# The same, if the last worker was stopped cleanly. It allows for a restart.
STOPPED_LAG_THRESHOLD = timedelta(seconds=3)
# Three missed heartbeats.
HEARTBEAT_TIMEOUT = timedelta(seconds=90)
# An attempt that has been running for this long is listed.
LONG_ATTEMPT_THRESHOLD = timedelta(minutes=1)


@dataclass(frozen=True)
class Health:
    measured_at: datetime
    # The jobs that a worker could claim now.
    due_count: int
    oldest_due_at: datetime | None
    stuck_count: int
    late_result_count: int
    worker_seen_at: datetime | None
    sweep_seen_at: datetime | None

    @property
    def lag(self) -> timedelta:
        return self.measured_at - (self.oldest_due_at or self.measured_at)

    @property
    def has_sweep(self) -> bool:
        return self.sweep_seen_at is not None and self.measured_at - self.sweep_seen_at <= HEARTBEAT_TIMEOUT


class AttemptGroup(NamedTuple):
    workflow: str
    function: str
    attempts: int
    oldest_started_at: datetime


def get_health() -> Health:
    now = get_now()
    backlog = _select_due_jobs(now).aggregate(count=Count("*"), oldest=Min(_build_readable_due_at()))
    seen_at = dict(Heartbeat.objects.values_list("kind").annotate(Max("seen_at")))
    stuck_count = Run.objects.filter(status=RunStatus.STUCK).count()
    late_count = select_late_results().count()
    worker_seen_at, sweep_seen_at = seen_at.get(HeartbeatKind.WORKER), seen_at.get(HeartbeatKind.SWEEP)
    return Health(now, backlog["count"], backlog["oldest"], stuck_count, late_count, worker_seen_at, sweep_seen_at)


def get_unattended_since() -> datetime | None:
    """Return the oldest ``due_at`` if jobs are overdue and no worker is running. It does not scan the backlog."""
    now = get_now()
    overdue = _select_due_jobs(now - STOPPED_LAG_THRESHOLD)
    if not overdue.exists():
        return None
    if Heartbeat.objects.filter(is_stopped=False, seen_at__gte=now - HEARTBEAT_TIMEOUT).exists():
        return None
    if not Heartbeat.objects.order_by("-seen_at").values_list("is_stopped", flat=True).first():
        overdue = _select_due_jobs(now - LAG_THRESHOLD)
    due_times = overdue.order_by("due_at").values_list(_build_readable_due_at(), flat=True)
    oldest = [due_times.filter(scheduling_class=each).first() for each in SchedulingClass.values]
    return min(filter(None, oldest), default=None)


def select_long_attempts(min_duration: timedelta = LONG_ATTEMPT_THRESHOLD) -> QuerySet[Job]:
    """Select the activity jobs with an unexpired lease that is older than ``min_duration``."""
    now = get_now()
    leased = Job.objects.filter(scheduling_class__in=ACTIVITY_CLASSES, due_at__gt=now).exclude(lease_token="")
    return leased.filter(leased_at__lt=now - min_duration)


def get_long_attempt_groups(min_duration: timedelta, limit: int = 10) -> list[AttemptGroup]:
    groups = select_long_attempts(min_duration).values_list("workflow", "function")
    oldest_first = groups.annotate(attempts=Count("*"), oldest=Min("leased_at")).order_by("oldest")
    return [AttemptGroup(*group) for group in oldest_first[:limit]]


def _select_due_jobs(until: datetime) -> QuerySet[Job]:
    # Listing every scheduling_class lets the (scheduling_class, due_at) index skip the timers that are not due.
    return Job.objects.filter(scheduling_class__in=SchedulingClass.values, due_at__lte=until)


def _build_readable_due_at() -> Greatest:
    """The driver cannot read a datetime before the year 1."""
    return Greatest("due_at", to_engine_time(MIN_DATETIME))
