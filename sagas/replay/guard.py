"""Aborts a replay, even if its body catches every exception."""

import sys
import threading
from functools import cache
from types import CodeType, FrameType

from sagas.call_sites import get_call_site, is_library_frame
from sagas.errors import StructuredError

_MAX_CAUGHT_ABORTS = 100
# The threads in which every line of the instrumented functions raises ReplayAborted.
_forced_threads: dict[int, list[CodeType]] = {}


class ReplayAborted(BaseException):
    """Stops a body that cannot continue. Catching it has no effect: the guard has stored the cause."""


class ReplayGuard:
    def __init__(self) -> None:
        self.is_alive = True
        self.fatal_error: BaseException | None = None
        # Non-zero while the engine executes on behalf of the body.
        self.engine_depth = 0
        # The driver's frame that has resumed the current task.
        self.driver_frame: FrameType | None = None
        self._abort_count = 0

    def abort(self, error: BaseException | None = None) -> ReplayAborted:
        """Fail the pass with ``error``, whatever the body does with the returned exception."""
        if self.is_alive:
            self.is_alive, self.fatal_error = False, error
            if isinstance(error, StructuredError) and error.__traceback__ is None:
                error.location = error.location or get_call_site()
        self._abort_count += 1
        if self._abort_count > _MAX_CAUGHT_ABORTS:
            self._force_exit()
        return ReplayAborted()

    def raise_if_aborted(self) -> None:
        if not self.is_alive:
            raise self.abort()

    def reset_forced_exit(self) -> None:
        self._abort_count = 0
        for code in _forced_threads.pop(threading.get_ident(), ()):
            if not any(code in codes for codes in list(_forced_threads.values())):
                sys.monitoring.set_local_events(_get_tool_id(), code, 0)

    def _force_exit(self) -> None:
        """A loop that keeps catching ``ReplayAborted`` gets the next one from inside its own handler."""
        codes = _forced_threads.setdefault(threading.get_ident(), [])
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self.driver_frame:
            if not is_library_frame(frame):
                codes.append(frame.f_code)
                sys.monitoring.set_local_events(_get_tool_id(), frame.f_code, sys.monitoring.events.LINE)
            frame = frame.f_back


@cache
def _get_tool_id() -> int:
    # Ids 0 to 2 and 5 are reserved for debuggers, coverage, profilers and optimizers.
    tool_id = next(each for each in (4, 3, 5, 2) if sys.monitoring.get_tool(each) is None)
    sys.monitoring.use_tool_id(tool_id, "django-sagas")
    sys.monitoring.register_callback(tool_id, sys.monitoring.events.LINE, _abort_at_line)
    return tool_id


def _abort_at_line(code: CodeType, line_number: int) -> None:
    if code in _forced_threads.get(threading.get_ident(), ()):
        raise ReplayAborted
