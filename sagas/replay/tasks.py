"""The in-memory state of a replay's coroutines, legs and scopes."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from dataclasses import dataclass, field
from datetime import datetime
from itertools import takewhile
from types import CodeType, CoroutineType, FrameType
from typing import Any
from uuid import UUID

from django.db.models import Model

from sagas.call_sites import format_call_site, is_library_frame
from sagas.enums import LegKind, LegStatus
from sagas.errors import UsageError
from sagas.models import Leg
from sagas.replay.identity import Identifiable
from sagas.replay.journal import Journal
from sagas.rows.state import FieldValues

type TaskCoroutine = CoroutineType[object, None, object]


class Pending(Identifiable):
    """An object that a body has created and must await."""

    _registry: dict[int, Pending] | None = None

    @property
    def is_registered(self) -> bool:
        return self._registry is not None

    def register(self, task: Task) -> None:
        self._registry = task.pending
        task.pending[id(self)] = self

    def unregister(self) -> None:
        if self._registry is not None:
            self._registry.pop(id(self), None)
            self._registry = None

    def get_unawaited_error(self) -> UsageError | None:
        """Return the error to report if the task ends now."""
        raise NotImplementedError


class Task:
    """The body itself, which has no leg, or one of its tasks."""

    def __init__(
        self, coroutine: TaskCoroutine, leg: Leg | None, item_values: FieldValues, is_new: bool, context: Context
    ) -> None:
        self.coroutine = coroutine
        self.leg = leg
        self.id = leg.id if leg else None
        self.context = context
        # `self.item`, as this task last saw or saved it.
        self.item_values = item_values
        self.snapshot_number = 1
        # The code since the last wait is a segment. It is named after that wait, and is new in its first execution.
        self.segment = "start"
        self.is_new = is_new
        # Rows also expire when the task starts another, so this is part of the key under which they are recorded.
        self.last_spawned_position = 0
        self.source_digest = ""  # of the code that started the task
        self.is_watching = False
        # The current wait: the position of its record, and a function that returns when it could end.
        self.wait_position = 0
        self.get_ready_time: Callable[[], tuple[float, int] | None] | None = None
        # The rows of other tasks that it has changed, each with a function that reverts that.
        self.borrowed_rows: dict[int, tuple[Model, Callable[[], list[str]]]] = {}
        # Whether VisitEnded has been raised in the task, and how often the task has caught it and continued.
        self.is_interrupted = False
        self.suppressed_count = 0
        self.wait_counts: dict[int, int] = defaultdict(int)  # by record position
        self.scopes: list[ScopeState] = []
        self.actor_key = leg.actor_key if leg else ""
        self.pending: dict[int, Pending] = {}
        # The `settled_at` and `sequence_number` of the latest leg that the task waited for.
        self.last_completion: tuple[datetime, int] | None = None

    @property
    def is_suspended(self) -> bool:
        return self.coroutine.cr_frame is not None

    @property
    def segment_key(self) -> tuple[UUID | None, str]:
        return self.id, self.segment

    def iter_frames(self) -> Iterator[FrameType]:
        """Yield the frames of the project's code in which the task is suspended, outermost first."""
        awaited: Any = self.coroutine
        while frame := getattr(awaited, "cr_frame", None) or getattr(awaited, "gi_frame", None):
            if not is_library_frame(frame):
                yield frame
            awaited = awaited.cr_await if inspect.iscoroutine(awaited) else awaited.gi_yieldfrom

    def get_wait_site(self) -> str:
        frames = list(self.iter_frames())
        return format_call_site(frames[-1]) if frames else ""

    def release(self) -> None:
        """Break the reference cycles of a task that will not be resumed."""
        self.pending.clear()
        self.borrowed_rows.clear()
        self.scopes, self.get_ready_time = [], None

    def record_completions(self, legs: Iterable[Leg]) -> None:
        """Tasks that finish in one pass are ordered by when their legs settled, not by the order of their replay."""
        for leg in legs if self.leg else ():
            if leg.settled_at is not None and leg.kind != LegKind.FUNCTION:
                completion = leg.settled_at, leg.sequence_number
                self.last_completion = max(completion, self.last_completion or completion)


class LegState(Pending):
    """A leg at the current point of the replay. Its record may already show what happened later."""

    def __init__(self, leg: Leg, label: str, scope: ScopeState | None = None) -> None:
        self.leg = leg
        self.label = label
        self.scope = scope  # the scope on which run() was called
        self.is_result_available = False
        self.has_lost = False

    @property
    def has_succeeded(self) -> bool:
        return self.leg.status == LegStatus.SUCCEEDED and not self.has_lost

    def get_unawaited_error(self) -> UsageError | None:
        leg = self.leg
        if leg.is_awaited or leg.join_id:
            return None
        if leg.kind in (LegKind.SLEEP, LegKind.EVENT):
            problem = f"The wait at {leg.call_site} ({self.label}) was never awaited."
            return UsageError(problem, "Write `await` before it.", code="not_awaited", subject=self.label)
        problem = f'The leg "{self.label}" (started at {leg.call_site}) was never joined.'
        return UsageError(problem, "Await it, or pass it to when_all().", code="not_joined", subject=self.label)


@dataclass(eq=False)
class ScopeState:
    task: Task
    call_site: str
    depth: int = 0
    code: CodeType | None = None  # of the function that entered the scope
    is_interrupted: bool = False  # whether it was open when its visit ended
    outer: ScopeState | None = None
    is_open: bool = False
    is_complete: bool = False
    keep: bool = False
    # The legs started in this scope, or in an inner scope that completed.
    legs: list[LegState] = field(default_factory=list)
    completed_in_tasks: list[ScopeState] = field(default_factory=list)

    def get_legs_to_commit(self, journal: Journal) -> list[Leg]:
        """A scope that has completed leaves its legs to an outer one, unless a task between the two is detached."""
        tasks = [leg, *journal.iter_ancestor_tasks(leg)] if (leg := self.task.leg) else []

        def is_enclosed_by(outer: ScopeState) -> bool:
            between = takewhile(lambda task: task.id != outer.task.id, tasks)
            return outer.is_open and not any(task.is_detached for task in between)

        if not self.keep and any(map(is_enclosed_by, self.task.scopes[: self.depth - 1])):
            return []
        # An unfinished task is about to be cancelled, with all of its legs.
        settled = journal.iter_settled(state.leg for state in self.legs)
        return [leg for leg in settled if leg.scope_depth >= self.depth]
