"""The structured description of why a run, an activity or an undo is stuck."""

import sysconfig
import traceback
from dataclasses import dataclass, field, replace
from enum import StrEnum
from types import FrameType

from django.utils.translation import gettext, gettext_noop

from sagas.call_sites import is_library_frame, shorten_path
from sagas.errors import StructuredError
from sagas.serialization.references import sanitize_text

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MAX_MESSAGE_LENGTH = 4000


class FailureCode(StrEnum):
    """A ``UsageError`` supplies a code of its own instead."""

    EXCEPTION = "exception"
    WORKER_CRASHED = "worker_crashed"
    ACTIVITY_IN_DOUBT = "activity_in_doubt"
    ACTIVITY_NOT_CALLABLE = "activity_not_callable"
    RESULT_UNRECORDABLE = "result_unrecordable"
    UNDO_FAILED = "undo_failed"


_SUMMARIES: frozendict[str, str] = frozendict(
    {
        FailureCode.ACTIVITY_IN_DOUBT: gettext_noop(
            'The outcome of the activity "%(label)s" is unknown: it may have taken effect. Find out, then retry it or '
            "declare it failed. List the exceptions that do mean failure in fails_on."
        ),
        FailureCode.ACTIVITY_NOT_CALLABLE: gettext_noop('The activity "%(label)s" could not be called.'),
        FailureCode.RESULT_UNRECORDABLE: gettext_noop(
            'The activity "%(label)s" succeeded, but its result cannot be recorded. A retry does not call it again: '
            "it continues with the result, in which anything that cannot be recorded is replaced by its repr()."
        ),
        FailureCode.UNDO_FAILED: gettext_noop(
            'The undo of "%(label)s" failed, and the undos below it wait. Retry it, or skip it with a reason.'
        ),
    }
)


@dataclass(frozen=True, kw_only=True)
class FailureInfo:
    code: str
    message: str
    # Empty if the engine detected the error itself.
    exception_type: str = ""
    # The innermost frame of the project's code, as path:line.
    location: str = ""
    # The activity, undo, label or state concerned.
    subject: str = ""
    # What the failure means for the run, and how to fix it.
    summary: str = ""
    # The label in the summary.
    label: str = ""
    hint: str = ""
    traceback: str = ""
    # Recorded values, which are not part of `text`. Seeing them takes the permission sagas.view_values.
    values: dict[str, str] = field(default_factory=dict)
    # For the log. It is not stored.
    exception: BaseException | None = field(default=None, compare=False, repr=False)

    @property
    def fingerprint(self) -> str:
        """Equal for failures that have the same cause. It includes no message, so rewording regroups nothing."""
        prefix = f"{self.subject}: " if self.subject else ""
        return sanitize_text(prefix + self._add_location(self.exception_type or self.code), 255)

    @property
    def text(self) -> str:
        """All but the traceback, as one paragraph."""
        cause = f"{self._add_location(self.exception_type)}: {self.message}" if self.exception_type else self.message
        parts = (self.summary, self.hint, cause) if self.exception_type else (self.summary, cause, self.hint)
        return " ".join(filter(None, parts))

    @property
    def translated_text(self) -> str:
        """``text``, with its summary in the active language."""
        summary = gettext(_SUMMARIES[self.code]) % {"label": self.label} if self.label else self.summary
        return replace(self, summary=summary).text

    def summarize(self, code: FailureCode, label: str, subject: str) -> FailureInfo:
        """Return this as the failure of an activity or undo."""
        return replace(self, code=code, label=label, subject=subject, summary=_SUMMARIES[code] % {"label": label})

    def to_json(self) -> dict[str, object]:
        """The traceback is left out: it has a column, and a permission, of its own."""
        return {name: value for name, value in vars(self).items() if name not in ("traceback", "exception")}

    def _add_location(self, text: str) -> str:
        return f"{text} at {self.location}" if self.location else text


def _is_standard_library(frame: FrameType) -> bool:
    filename = frame.f_code.co_filename
    return filename.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in filename


def describe_exception(error: BaseException) -> FailureInfo:
    locations = [
        f"{shorten_path(frame.f_code.co_filename)}:{line_number}"
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not is_library_frame(frame) and not _is_standard_library(frame)
    ]
    location = locations[-1] if locations else ""
    traceback_text = sanitize_text("".join(traceback.format_exception(error))) if error.__traceback__ else ""
    if isinstance(error, StructuredError):
        return FailureInfo(
            code=error.code,
            message=sanitize_text(error.problem, _MAX_MESSAGE_LENGTH),
            location=error.location or location,
            subject=error.subject,
            values={name: sanitize_text(value) for name, value in error.values.items()},
            hint=sanitize_text(error.hint, _MAX_MESSAGE_LENGTH),
            traceback=traceback_text,
            exception=error,
        )
    return FailureInfo(
        code=FailureCode.EXCEPTION,
        message=sanitize_text(error, _MAX_MESSAGE_LENGTH),
        exception_type=type(error).__name__,
        location=location,
        traceback=traceback_text,
        exception=error,
    )
