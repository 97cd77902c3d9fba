"""What a replay needs in order to execute the ``finally`` blocks of a body whose visit has ended."""

import json
import sys
from typing import NamedTuple, Self

from sagas.replay.journal import Journal, MarkerKey
from sagas.replay.source import count_exception_handlers
from sagas.replay.tasks import Task


class VisitEnded(BaseException):
    """Raised at the wait where a body was parked when an event, a timer or a cancellation ended its visit."""


class CleanupAbandoned(Exception):
    """The rest of the cleanup cannot be executed."""


class CleanupInfo(NamedTuple):
    state: str
    visit: int
    # The position of the last record when the visit ended.
    position: int
    # The fields of self.item that the ending event assigned.
    protected_fields: list[str]
    is_restart: bool = False

    @classmethod
    def load(cls, journal: Journal) -> Self | None:
        marker = journal.markers.get(MarkerKey.for_cleanup())
        return cls(**json.loads(marker.value)) if marker else None

    def save(self, journal: Journal) -> None:
        journal.set_marker(MarkerKey.for_cleanup(), json.dumps(self._asdict()))


def has_cleanup_code(task: Task) -> bool:
    """Return whether a parked task is inside a ``try`` or ``with`` block. The engine unwinds a scope by itself."""
    counts = {frame.f_code: count_exception_handlers(frame) for frame in task.iter_frames()}
    return sum(counts.values()) > sum(scope.task is task and scope.code in counts for scope in task.scopes)


def is_handling_visit_end() -> bool:
    error = sys.exception()
    while error is not None and not isinstance(error, VisitEnded):
        error = error.__context__
    return error is not None
