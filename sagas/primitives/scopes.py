"""Saga scopes: the legs that succeeded in a scope are undone unless it completes."""

from collections.abc import Callable, Iterable
from types import TracebackType, coroutine
from typing import Any, Self, TypedDict, Unpack, overload

from django.db.models import Model

from sagas.call_sites import get_call_site
from sagas.errors import WorkflowError
from sagas.primitives import scope_rules
from sagas.primitives.groups import Branch, Map, MapArguments, Parallel, Undo
from sagas.primitives.handles import Handle
from sagas.primitives.joins import Wait
from sagas.primitives.legs import Call, add_undo, start_leg
from sagas.replay.cleanup import VisitEnded
from sagas.replay.driver import Replay, get_replay
from sagas.replay.tasks import ScopeState

_exit_scope = coroutine(scope_rules.exit_scope)


class GroupOptions(TypedDict, total=False):
    concurrency: int | None
    fail_fast: bool


def begin_saga() -> Saga:
    """Return a scope for ``async with``. Leaving it without ``complete()`` undoes the legs that succeeded."""
    return Saga(get_replay("begin_saga()"))


class Saga:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._scope = ScopeState(replay.task, get_call_site())

    @overload
    def run[M: Model](self, label: str, work: M, undo: Undo[M] = None, workflow: type | None = None) -> Handle[M]: ...
    @overload
    def run[T](self, label: str, work: Call[T], undo: Undo[T] = None) -> Handle[T]: ...
    def run(self, label: str, work: object, undo: object = None, workflow: type | None = None) -> Handle[object]:
        """Start a leg. If it succeeds and the scope does not complete, ``undo`` is called with its result."""
        replay = scope_rules.check_scope_open(self._scope, "saga.run")
        return start_leg(replay, label, work, undo, workflow, self._scope)

    @overload
    def parallel[A, B](self, a: Branch[A], b: Branch[B], /, **options: Unpack[GroupOptions]) -> Wait[tuple[A, B]]: ...
    @overload
    def parallel[A, B, C](
        self, a: Branch[A], b: Branch[B], c: Branch[C], /, **options: Unpack[GroupOptions]
    ) -> Wait[tuple[A, B, C]]: ...
    @overload
    def parallel[A, B, C, D](
        self, a: Branch[A], b: Branch[B], c: Branch[C], d: Branch[D], /, **options: Unpack[GroupOptions]
    ) -> Wait[tuple[A, B, C, D]]: ...
    @overload
    def parallel[A, B, C, D, E](
        self, a: Branch[A], b: Branch[B], c: Branch[C], d: Branch[D], e: Branch[E], /, **options: Unpack[GroupOptions]
    ) -> Wait[tuple[A, B, C, D, E]]: ...
    @overload
    def parallel[A, B, C, D, E, F](
        self,
        a: Branch[A],
        b: Branch[B],
        c: Branch[C],
        d: Branch[D],
        e: Branch[E],
        f: Branch[F],
        /,
        **options: Unpack[GroupOptions],
    ) -> Wait[tuple[A, B, C, D, E, F]]: ...
    @overload
    def parallel[T](self, *branches: Branch[T], **options: Unpack[GroupOptions]) -> Wait[tuple[T, ...]]: ...
    def parallel(self, *branches: object, concurrency: int | None = None, fail_fast: bool = False) -> Wait[object]:
        """Execute different branches concurrently. Awaiting the group gives their results by position."""
        return Parallel(self._scope, branches, concurrency, fail_fast)

    @overload
    def map[Item, M: Model](
        self,
        label: str,
        fn: Callable[[Item], M],
        items: Iterable[Item],
        undo: Undo[M] = None,
        concurrency: int | None = None,
        fail_fast: bool = False,
        workflow: type | None = None,
    ) -> Wait[list[M]]: ...
    @overload
    def map[Item, T](
        self,
        label: str,
        fn: Callable[[Item], Call[T]],
        items: Iterable[Item],
        undo: Undo[T] = None,
        concurrency: int | None = None,
        fail_fast: bool = False,
    ) -> Wait[list[T]]: ...
    def map(
        self,
        label: str,
        fn: Callable[[Any], object],
        items: Iterable[object],
        undo: object = None,
        concurrency: int | None = None,
        fail_fast: bool = False,
        workflow: type | None = None,
    ) -> Wait[object]:
        """Execute ``fn(item)`` as a branch for each item. Awaiting the group gives their results by position."""
        return Map(self._scope, MapArguments(label, fn, items, undo, workflow), concurrency, fail_fast)

    def add_undo(self, label: str, undo: Callable[[], object]) -> None:
        """Push an undo that belongs to no leg, for example before the step that needs it. It gets no result."""
        add_undo(scope_rules.check_scope_open(self._scope, "saga.add_undo"), label, undo, self._scope)

    def complete(self, keep: bool = False) -> None:
        """Commit the scope's legs. With ``keep``, they are still undone if the run later fails or is cancelled."""
        scope_rules.complete_scope(scope_rules.check_scope_open(self._scope, "saga.complete"), self._scope, keep)

    async def __aenter__(self) -> Self:
        scope_rules.enter_scope(get_replay("begin_saga()"), self._scope)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        replay = self._replay
        if not replay.guard.is_alive or not isinstance(error, Exception | VisitEnded | None):
            return
        if error is not None:
            if not isinstance(error, (WorkflowError, VisitEnded)):
                raise replay.guard.abort(error)
            replay.task.pending.clear()
        await _exit_scope(replay, self._scope)
