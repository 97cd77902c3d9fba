"""Every stored kind and status, with its groupings."""

from django.db.models import IntegerChoices, TextChoices
from django.utils.translation import gettext_lazy as _


class RunStatus(TextChoices):
    RUNNING = "running", _("Running")
    WAITING = "waiting", _("Waiting")
    UNWINDING = "unwinding", _("Unwinding")
    STUCK = "stuck", _("Stuck")
    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")


BUSY_RUN_STATUSES = (RunStatus.RUNNING, RunStatus.UNWINDING, RunStatus.STUCK)
UNFINISHED_RUN_STATUSES = (RunStatus.RUNNING, RunStatus.WAITING, RunStatus.UNWINDING, RunStatus.STUCK)
FINISHED_RUN_STATUSES = (RunStatus.SUCCEEDED, RunStatus.FAILED, RunStatus.CANCELLED)


class BodyStatus(TextChoices):
    """The status of the current visit's body. The column is blank if there is no body, or it has ended."""

    NOT_STARTED = "not_started"
    PARKED = "parked"
    RUNNABLE = "runnable"


class StepKind(TextChoices):
    ONCE = "once", _("Step")
    ITEMS = "items", _("Items of a map")
    EVENT = "event", _("Event kept for wait_for")
    # The remaining kinds are never displayed, and are deleted when the visit has ended.
    READS = "reads", _("Recorded reads")
    SNAPSHOT = "snapshot", _("Snapshot of the row")
    MARKER = "marker", _("Replay marker")


class LegKind(TextChoices):
    CHILD = "child", _("Child run")
    ACTIVITY = "activity", _("Activity")
    FUNCTION = "function", _("Function")
    TASK = "task", _("Task")
    SLEEP = "sleep", _("Sleep")
    EVENT = "event", _("Wait for an event")
    # The position of an undo from saga.add_undo(). `Leg.objects` excludes it.
    UNDO = "undo", _("Undo")


class LegStatus(TextChoices):
    QUEUED = "queued", _("Queued")
    RUNNING = "running", _("Running")
    STUCK = "stuck", _("Stuck")
    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")


UNSETTLED_LEG_STATUSES = (LegStatus.QUEUED, LegStatus.RUNNING, LegStatus.STUCK)


class Disposition(TextChoices):
    """What a join or scope did with a leg. The column is blank until then."""

    CANCELLED = "cancelled", _("Cancelled because it was no longer needed")
    SIBLING_FAILED = "sibling_failed", _("Cancelled because another branch failed")
    SCOPE_COMPLETED = "scope_completed", _("Cancelled because its scope completed first")
    SCOPE_UNWOUND = "scope_unwound", _("Unwound with its scope")
    VISIT_ENDED = "visit_ended", _("Cancelled because the run left the state")
    COMMITTED = "committed", _("Completed with its scope")
    DETACHED = "detached", _("Continues independently")


CANCELLING_DISPOSITIONS = frozenset(
    (
        Disposition.CANCELLED,
        Disposition.SIBLING_FAILED,
        Disposition.SCOPE_COMPLETED,
        Disposition.SCOPE_UNWOUND,
        Disposition.VISIT_ENDED,
    )
)


class JoinKind(TextChoices):
    ALL = "all", _("All legs")
    QUORUM = "quorum", _("Quorum")
    FIRST = "first", _("First to finish")
    GROUP = "group", _("Group")


class JoinDecision(TextChoices):
    MET = "met", _("Met")
    FAILED = "failed", _("Failed")
    TIMED_OUT = "timed_out", _("Timed out")
    ABANDONED = "abandoned", _("Abandoned")


class UndoStatus(TextChoices):
    REGISTERED = "registered", _("On the stack")
    RETAINED = "retained", _("Kept until the run ends")
    PENDING = "pending", _("Pending")
    RUNNING = "running", _("Running")
    STUCK = "stuck", _("Stuck")
    DONE = "done", _("Done")
    SKIPPED = "skipped", _("Skipped")


SCHEDULED_UNDO_STATUSES = (UndoStatus.PENDING, UndoStatus.RUNNING, UndoStatus.STUCK)
OPEN_UNDO_STATUSES = (UndoStatus.REGISTERED, UndoStatus.RETAINED, *SCHEDULED_UNDO_STATUSES)


class HistoryKind(TextChoices):
    STARTED = "started", _("Started")
    EVENT = "event", _("Event")
    HELD = "held", _("Event held")
    DROPPED = "dropped", _("Event never applied")
    BODY = "body", _("Body ended")
    TIMER = "timer", _("Timer")
    CANCELLED = "cancelled", _("Cancelled")
    STUCK = "stuck", _("Stuck")
    RETRIED = "retried", _("Retried")
    RESTARTED = "restarted", _("Restarted")
    UNDO_SKIPPED = "undo_skipped", _("Undo skipped")
    ACTIVITY_FAILED = "activity_failed", _("Activity failed")
    CLEANUP_SKIPPED = "cleanup_skipped", _("Cleanup skipped")
    LATE_RESULT = "late_result", _("Late result")
    ACKNOWLEDGED = "acknowledged", _("Late result acknowledged")
    ABANDONED = "abandoned", _("Attempt abandoned")
    CLAIMED = "claimed", _("Claimed")
    RELEASED = "released", _("Released")
    ASSIGNED = "assigned", _("Assigned")
    MAIL_FAILED = "mail_failed", _("Mail not sent")


SENT_EVENT_KINDS = (HistoryKind.EVENT, HistoryKind.HELD)


class MessageStatus(TextChoices):
    PENDING = "pending", _("Pending")
    DELIVERED = "delivered", _("Delivered")
    REJECTED = "rejected", _("Rejected")
    EXPIRED = "expired", _("Expired")


class JobKind(TextChoices):
    ADVANCE = "advance"
    CHILD_FINISHED = "child_finished"
    CANCEL = "cancel"
    RESCHEDULE_TIMERS = "reschedule_timers"
    COLLECT_MESSAGES = "collect_messages"
    TIMER = "timer"
    SLEEP = "sleep"
    JOIN_TIMEOUT = "join_timeout"
    UNDO_RETRY = "undo_retry"
    ACTIVITY = "activity"
    UNDO = "undo"
    WORK_ITEM_DUE = "work_item_due"
    NOTIFICATION = "notification"


# These jobs are executed outside any transaction. All others are handled in a pass.
ACTIVITY_JOB_KINDS = frozenset((JobKind.ACTIVITY, JobKind.UNDO, JobKind.NOTIFICATION))


class SchedulingClass(IntegerChoices):
    """The jobs of a large fan-out get a bulk class, so that they do not delay small runs."""

    PASS = 0
    BULK_PASS = 1
    ACTIVITY = 2
    BULK_ACTIVITY = 3


PASS_CLASSES = (SchedulingClass.PASS, SchedulingClass.BULK_PASS)
ACTIVITY_CLASSES = (SchedulingClass.ACTIVITY, SchedulingClass.BULK_ACTIVITY)


class OccurrenceStatus(TextChoices):
    QUEUED = "queued", _("Queued")
    STARTED = "started", _("Started")
    SKIPPED = "skipped", _("Skipped")


class OccurrenceTrigger(TextChoices):
    SCHEDULE = "schedule", _("Schedule")
    MANUAL = "manual", _("Run now")
    BACKFILL = "backfill", _("Backfill")


class SkipReason(TextChoices):
    OVERLAP = "overlap", _("An earlier run had not finished")
    MISSED = "missed", _("No worker ran within the catch-up period")
    PAUSED = "paused", _("The schedule was paused")
    OPERATOR = "operator", _("It was removed from the queue")


class WorkItemStatus(TextChoices):
    OPEN = "open", _("Open")
    COMPLETED = "completed", _("Completed")
    CANCELLED = "cancelled", _("Cancelled")


class ParticipantRole(TextChoices):
    ASSIGNEE = "assignee"
    CANDIDATE = "candidate"
    EXCLUDED = "excluded"


class NotificationKind(TextChoices):
    OPENED = "opened"
    ASSIGNED = "assigned"
    OVERDUE = "overdue"


class HeartbeatKind(TextChoices):
    WORKER = "worker"
    SWEEP = "sweep"


class RepairAction(TextChoices):
    CANCEL = "cancel"
    RETRY = "retry"
    RESTART = "restart"
    RETRY_ACTIVITY = "retry_activity"
    FAIL_ACTIVITY = "fail_activity"
    RETRY_UNDO = "retry_undo"
    SKIP_UNDO = "skip_undo"
    ABANDON_ACTIVITY = "abandon_activity"
    ABANDON_UNDO = "abandon_undo"
    ACKNOWLEDGE_RESULT = "acknowledge_result"
