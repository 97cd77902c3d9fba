"""The join functions that a body calls, with their result types."""

from collections.abc import Coroutine, Iterable
from datetime import timedelta
from typing import Any, overload

from sagas.definition.business_time import BusinessTime
from sagas.enums import JoinKind
from sagas.primitives.handles import Handle
from sagas.primitives.joins import JoinWait, Losers, Wait
from sagas.primitives.legs import ActivityWork, FunctionWork

type Joinable[T] = Handle[T] | ActivityWork[T] | FunctionWork[T] | Coroutine[Any, Any, T]
type Joinables[T] = Joinable[T] | Iterable[Joinable[T]]
type Timeout = timedelta | BusinessTime | None


@overload
def when_all[T](handles: Iterable[Joinable[T]], /, *, timeout: Timeout = None) -> Wait[list[T]]: ...
@overload
def when_all[A](a: Joinable[A], /, *, timeout: Timeout = None) -> Wait[tuple[A]]: ...
@overload
def when_all[A, B](a: Joinable[A], b: Joinable[B], /, *, timeout: Timeout = None) -> Wait[tuple[A, B]]: ...
@overload
def when_all[A, B, C](
    a: Joinable[A], b: Joinable[B], c: Joinable[C], /, *, timeout: Timeout = None
) -> Wait[tuple[A, B, C]]: ...
@overload
def when_all[A, B, C, D](
    a: Joinable[A], b: Joinable[B], c: Joinable[C], d: Joinable[D], /, *, timeout: Timeout = None
) -> Wait[tuple[A, B, C, D]]: ...
@overload
def when_all[A, B, C, D, E](
    a: Joinable[A], b: Joinable[B], c: Joinable[C], d: Joinable[D], e: Joinable[E], /, *, timeout: Timeout = None
) -> Wait[tuple[A, B, C, D, E]]: ...
@overload
def when_all[A, B, C, D, E, F](
    a: Joinable[A],
    b: Joinable[B],
    c: Joinable[C],
    d: Joinable[D],
    e: Joinable[E],
    f: Joinable[F],
    /,
    *,
    timeout: Timeout = None,
) -> Wait[tuple[A, B, C, D, E, F]]: ...
@overload
def when_all[T](*handles: Joinable[T], timeout: Timeout = None) -> Wait[tuple[T, ...]]: ...
def when_all(*handles: object, timeout: Timeout = None) -> Wait[object]:
    """Wait until every handle has settled, and give the results in argument order."""
    return JoinWait("when_all", JoinKind.ALL, handles, timeout=timeout)


def when_any[T](*handles: Joinables[T], losers: Losers = Losers.CANCEL, timeout: Timeout = None) -> Wait[Handle[T]]:
    """Give the handle that succeeds first."""
    return JoinWait("when_any", JoinKind.QUORUM, handles, 1, losers, timeout)


def when[T](
    n: int, /, *handles: Joinables[T], losers: Losers = Losers.CANCEL, timeout: Timeout = None
) -> Wait[list[Handle[T]]]:
    """Give the first ``n`` handles that succeed, in that order."""
    return JoinWait("when", JoinKind.QUORUM, handles, n, losers, timeout, returns_list=True)


def first_finished[T](*handles: Joinables[T]) -> Wait[Handle[T]]:
    """Give the handle that settles first, whether it succeeded or failed. The others continue."""
    return JoinWait("first_finished", JoinKind.FIRST, handles, 1)
