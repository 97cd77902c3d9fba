"""The public exceptions."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Self

from django.core.exceptions import BadRequest, PermissionDenied


class WorkflowError(Exception):
    """A business failure. It is recorded, it unwinds scopes, and a body may catch it."""

    @property
    def message(self) -> str:
        return str(self.__dict__.get("message", self))

    @message.setter
    def message(self, message: str) -> None:
        self.__dict__["message"] = message

    def __init__(self, *args: object, message: str | None = None) -> None:
        super().__init__(*(args if message is None else (message, *args)))


class WorkflowCancelled(WorkflowError):
    """The awaited child run, leg or task was cancelled."""


class ActivityError(WorkflowError):
    """An activity exhausted its retries on an exception in ``fails_on``, or an operator declared it failed."""


class AbortError(WorkflowError):
    """An activity stopped because its signal was set."""


class JoinError(WorkflowError):
    """Too many legs of a join failed. ``errors`` holds their errors in start order."""

    def __init__(self, message: str = "", errors: Sequence[WorkflowError] = ()) -> None:
        super().__init__(message)
        self.errors = list(errors)


class JoinTimeout(WorkflowError):
    """A join's timeout expired, and its unsettled legs were cancelled."""


class RetryAfter(Exception):
    """Raised by an activity whose call had no effect. It is attempted again after ``seconds``, using no retry."""

    def __init__(self, seconds: timedelta | float) -> None:
        number = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not isinstance(number, int | float) or not abs(number) <= timedelta.max.days:
            problem = f"seconds of RetryAfter must be a timedelta or a number below 1e9; got {seconds!r}."
            raise UsageError(problem, "Convert a header's value with float().", code="invalid_delay")
        super().__init__(number)
        # A delay that was computed from a provider's reset time may already have passed.
        self.seconds = max(number, 0)


class OperationRejected(Exception):
    """The engine rejected a request and changed nothing. ``code`` is stable, for programs."""

    code = "refused"


class EventRefused(OperationRejected):
    code = "event_refused"


class EventNotAllowed(EventRefused):
    """The run's state or a condition does not allow the event, or the row has no live run."""

    code = "event_not_allowed"


class EventForbidden(EventRefused, PermissionDenied):
    """The actor may not send this event."""

    code = "event_forbidden"


class EventInvalid(EventRefused):
    """The event's data did not validate. ``errors`` maps each field to its messages."""

    code = "event_invalid"

    def __init__(self, message: str, errors: Mapping[str, Sequence[str]] | None = None) -> None:
        super().__init__(message)
        self.errors = {name: list(messages) for name, messages in (errors or {"__all__": [message]}).items()}


class CannotStart(OperationRejected):
    code = "cannot_start"


class InvalidBackfill(OperationRejected):
    code = "invalid_backfill"


class CannotCancel(OperationRejected):
    code = "cannot_cancel"


class CannotAssign(OperationRejected):
    """A work item cannot be claimed, released or assigned as requested."""

    code = "cannot_assign"


class CannotRepair(OperationRejected):
    """The run, activity or undo is not stuck."""

    code = "cannot_repair"


class CannotRestart(OperationRejected):
    """``steps`` names the finished steps that a restart would repeat, if that is the reason."""

    code = "cannot_restart"

    def __init__(self, message: str, steps: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.steps = list(steps)


class StructuredError(Exception):
    """An error that the engine detected. ``code`` is stable; ``problem`` and ``hint`` may be reworded."""

    code = "error"

    def __init__(self, problem: str = "", hint: str = "", *, code: str = "", subject: str = "") -> None:
        super().__init__(f"{problem} {hint}".strip())
        self.problem = problem
        self.hint = hint
        self.code = code or self.code
        # The label, state or import path that distinguishes this error from others with the same code.
        self.subject = subject
        # The line of the project's code, as path:line, if the traceback does not include it.
        self.location = ""
        # Recorded values that explain the error. Seeing them takes the permission sagas.view_values.
        self.values: dict[str, str] = {}

    def add_context(self, context: str) -> Self:
        """Return a copy whose ``problem`` starts with ``context``."""
        return type(self)(f"{context} {self.problem}", self.hint, code=self.code, subject=self.subject)


class StatusIsTracked(StructuredError, BadRequest):
    """Code assigned the status of a row whose run is live. If a view does not catch it, the response is a 400."""

    code = "status_is_tracked"


class UsageError(StructuredError):
    """The package was used in a way that cannot work. Inside a run, it makes the run stuck."""

    code = "usage_error"


class Unrecordable(UsageError):
    """A value or function cannot be stored and loaded without change."""

    code = "unrecordable"


class CodeMismatch(UsageError):
    """A run's stored data does not match the code that this process has loaded."""

    code = "code_mismatch"
