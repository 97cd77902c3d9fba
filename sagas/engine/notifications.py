"""Schedules the mail about a work item. Its jobs have no leg, so they neither delay a run nor make it stuck."""

import logging
from typing import Any

from django.db.models import Q, QuerySet

from sagas.actors import has_groups, select_active_users
from sagas.definition.datetimes import add_duration
from sagas.engine.attempts import AttemptResult, Completed, NotStarted
from sagas.engine.locked_run import LockedRun
from sagas.enums import HistoryKind, JobKind, NotificationKind, ParticipantRole
from sagas.models import Job, Participant, WorkItem
from sagas.serialization import codec

logger = logging.getLogger("sagas")

# Stored in jobs.
_SEND_FUNCTION = "sagas.services.notifications:send_notification"


def select_candidates(item: WorkItem) -> QuerySet[Any]:
    """Select the active users who are candidates for ``item`` and are not excluded."""
    participants = list(Participant.objects.filter(item=item.id))
    candidates = [each for each in participants if each.role == ParticipantRole.CANDIDATE]
    condition = Q(pk__in=[each.user_id for each in candidates])
    if has_groups():
        condition |= Q(groups__in=[each.group_id for each in candidates])
        condition |= Q(groups__name__in=[each.group_name for each in candidates])
    excluded_keys = [each.user_id for each in participants if each.role == ParticipantRole.EXCLUDED]
    return select_active_users().filter(condition).exclude(pk__in=excluded_keys)


def enqueue_notifications(locked_run: LockedRun, item: WorkItem, kind: NotificationKind) -> None:
    """Each recipient gets a job of their own, so that a retry repeats nobody else's mail."""
    if item.assignment is None or not item.assignment.notify:
        return
    if item.assignee_id is not None and WorkItem.objects.filter(pk=item.id).filter_assigned().exists():
        keys = [item.assignee_id]
    else:
        keys = list(select_candidates(item).order_by("pk").values_list("pk", flat=True).distinct())
    call = {"function": _SEND_FUNCTION, "arguments": codec.encode(((item.id, kind.value), {}))}
    for key in keys:
        locked_run.add_job(JobKind.NOTIFICATION, None, name=f"{kind} notification", actor_key=str(key), **call)


def record_attempt(locked_run: LockedRun, job: Job, result: AttemptResult) -> None:
    if isinstance(result, NotStarted):
        return
    job.attempt_count += 1
    if not isinstance(result, Completed):
        if delay := result.retry_policy and result.retry_policy.get_delay(job.attempt_count):
            job.due_at = add_duration(locked_run.unit.now, delay)
            return
        recipient = locked_run.get_user(job.actor_key)
        name = recipient.get_username()[:200] if recipient else ""
        locked_run.add_history(HistoryKind.MAIL_FAILED, name, reason=result.failure.fingerprint)
        logger.error("The %s of run %s was not sent: %s", job.name, job.run_id, result.failure.text)
    locked_run.unit.changes.remove(Job, job.id)
