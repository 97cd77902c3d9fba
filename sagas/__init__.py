"""Durable workflows for Django projects, with no new server."""

# Django imports this package before models can be imported.
lazy from sagas.context import current_activity, current_actor
lazy from sagas.definition.assignments import Assignment
lazy from sagas.definition.business_time import BusinessTime
lazy from sagas.definition.declarations import Cancelled, Failure, State, Success, condition
lazy from sagas.definition.limits import Limit
lazy from sagas.definition.schedules import Cron, Overlap
lazy from sagas.errors import (
    AbortError,
    ActivityError,
    CannotAssign,
    CannotCancel,
    CannotRepair,
    CannotRestart,
    CannotStart,
    EventForbidden,
    EventInvalid,
    EventNotAllowed,
    EventRefused,
    JoinError,
    JoinTimeout,
    RetryAfter,
    StatusIsTracked,
    UsageError,
    WorkflowCancelled,
    WorkflowError,
)
lazy from sagas.functions import durable
lazy from sagas.primitives.activities import activity
lazy from sagas.primitives.groups import branch
lazy from sagas.primitives.handles import Handle
lazy from sagas.primitives.join_functions import first_finished, when, when_all, when_any
lazy from sagas.primitives.joins import Losers
lazy from sagas.primitives.legs import run, sleep, start_task, wait_for
lazy from sagas.primitives.scopes import Saga, begin_saga
lazy from sagas.primitives.steps import once, patched, run_as
lazy from sagas.serialization.objects import register_codec
lazy from sagas.workflow import Event, Workflow, abandon_attempt, assign, cancel, claim, release, restart, retry

__all__ = [
    "AbortError",
    "ActivityError",
    "Assignment",
    "BusinessTime",
    "Cancelled",
    "CannotAssign",
    "CannotCancel",
    "CannotRepair",
    "CannotRestart",
    "CannotStart",
    "Cron",
    "Event",
    "EventForbidden",
    "EventInvalid",
    "EventNotAllowed",
    "EventRefused",
    "Failure",
    "Handle",
    "JoinError",
    "JoinTimeout",
    "Limit",
    "Losers",
    "Overlap",
    "RetryAfter",
    "Saga",
    "State",
    "StatusIsTracked",
    "Success",
    "UsageError",
    "Workflow",
    "WorkflowCancelled",
    "WorkflowError",
    "abandon_attempt",
    "activity",
    "assign",
    "begin_saga",
    "branch",
    "cancel",
    "claim",
    "condition",
    "current_activity",
    "current_actor",
    "durable",
    "first_finished",
    "once",
    "patched",
    "register_codec",
    "release",
    "restart",
    "retry",
    "run",
    "run_as",
    "sleep",
    "start_task",
    "wait_for",
    "when",
    "when_all",
    "when_any",
]
