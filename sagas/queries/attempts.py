"""The idempotency key and the next attempt of an activity or an undo."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from uuid import UUID

from django.db.models import Q

from sagas.definition.activities import ActivityDefinition, find_limit
from sagas.enums import JobKind, LegKind, LegStatus
from sagas.errors import CodeMismatch
from sagas.models import Compensation, Job, Leg
from sagas.serialization.references import import_object


def get_idempotency_key(record: Leg | Compensation) -> str:
    """Return ``current_activity().idempotency_key`` of the record's attempts; empty if it is not an activity."""
    if isinstance(record, Leg):
        return str(record.id) if record.kind == LegKind.ACTIVITY else ""
    with suppress(CodeMismatch):
        if isinstance(import_object(record.function), ActivityDefinition):
            return str(record.job_id)
    return ""


def get_next_attempts(records: Iterable[Leg | Compensation]) -> dict[Leg | Compensation, datetime]:
    """Return the time of the next attempt for each of ``records`` that is waiting to be retried."""
    retrying = [record for record in records if record.attempts and record.status == LegStatus.RUNNING]
    keys = [record.id for record in retrying]
    jobs = Job.objects.filter(Q(id__in=keys) | Q(record_id__in=keys), run__in={record.run_id for record in retrying})
    waiting = jobs.filter(kind__in=(JobKind.ACTIVITY, JobKind.UNDO, JobKind.UNDO_RETRY), lease_token="")
    # A leg and its compensation have the same id, but only one of them can be running.
    due_times: dict[UUID, datetime | None] = {job.record_id or job.id: job.due_at for job in waiting.defer("arguments")}
    return {record: due_at for record in retrying if (due_at := due_times.get(record.id))}


def get_awaited_limits(records: Iterable[Leg | Compensation]) -> dict[Leg | Compensation, str]:
    """Return the name of the limit for each of ``records`` whose job is throttled."""
    candidates = {
        record.job_id if isinstance(record, Compensation) else record.id: (record, limit.name)
        for record in records
        if record.status == LegStatus.RUNNING and record.function and (limit := find_limit(record.function))
    }
    throttled_ids = Job.objects.filter(id__in=list(candidates), is_throttled=True).values_list("id", flat=True)
    return dict(candidates[job_id] for job_id in throttled_ids)
