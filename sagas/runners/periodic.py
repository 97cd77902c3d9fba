"""Maintenance that a worker does at fixed intervals."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from django.db import Error
from django.db.models import Q

from sagas import telemetry
from sagas.enums import HeartbeatKind
from sagas.models import Heartbeat
from sagas.queries.health import get_health
from sagas.store import code_versions
from sagas.store.clock import get_now

HEARTBEAT_INTERVAL, ORPHAN_SCAN_INTERVAL, SCHEDULE_INTERVAL = 30, 3600, 1
BUDGET_CHECK_INTERVAL = 10
MESSAGE_SWEEP_INTERVAL = 10


@dataclass
class PeriodicTask:
    function: Callable[[], object]
    interval: float
    due_at: float = 0.0

    def run_if_due(self) -> None:
        if time.monotonic() >= self.due_at:
            self.due_at = time.monotonic() + self.interval / 10  # applies if the function raises
            self.function()
            self.due_at = time.monotonic() + self.interval


def register_code_versions() -> None:
    code_versions.register_loaded_versions(get_now())


def get_worker_name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


def record_heartbeat(name: str = "", kind: HeartbeatKind = HeartbeatKind.WORKER) -> None:
    name, now = name or get_worker_name(), get_now()
    if not Heartbeat.objects.filter(name=name).update(seen_at=now, is_stopped=False):
        Heartbeat.objects.bulk_create([Heartbeat(name=name, kind=kind, seen_at=now)], ignore_conflicts=True)
        Heartbeat.objects.filter(seen_at__lt=now - timedelta(days=1)).delete()


def record_gauges() -> None:
    if telemetry.is_metering():
        health, instruments = get_health(), telemetry.get_instruments()
        instruments.backlog_age.set((health.measured_at - (health.oldest_due_at or health.measured_at)).total_seconds())
        instruments.stuck_runs.set(health.stuck_count)


def record_stop(heartbeats: Q) -> None:
    """Mark ``heartbeats`` as stopped, so that pages need not wait for them to expire."""
    with suppress(Error):  # If the database is unavailable, they expire as after a crash.
        Heartbeat.objects.filter(heartbeats).update(is_stopped=True)
