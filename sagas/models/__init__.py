"""The tables. Applications may read them; only the engine writes to them."""

from sagas.models.assignments import Delegation, Participant, WorkItem
from sagas.models.base import get_database_alias
from sagas.models.bulk import BulkItem, BulkOperation
from sagas.models.events import IdempotencyKey, Message
from sagas.models.functions import FunctionCall, Occurrence, Schedule, TaskAttempt
from sagas.models.history import HistoryEntry, LateResult
from sagas.models.jobs import CodeVersion, Heartbeat, Job
from sagas.models.journal import Compensation, Join, JournalRecord, Leg, Step, VisitRecord
from sagas.models.limits import Budget, RateToken
from sagas.models.runs import Run

__all__ = [
    "CodeVersion",
    "Budget",
    "BulkItem",
    "BulkOperation",
    "Compensation",
    "FunctionCall",
    "Delegation",
    "Heartbeat",
    "Message",
    "HistoryEntry",
    "IdempotencyKey",
    "Job",
    "Join",
    "JournalRecord",
    "LateResult",
    "Leg",
    "Occurrence",
    "Participant",
    "RateToken",
    "Run",
    "Schedule",
    "Step",
    "TaskAttempt",
    "VisitRecord",
    "WorkItem",
    "get_database_alias",
]
