"""Routes the ORM's reads and the clock to the replay that is executing on this thread."""

from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import Any

from django.db.models import Model, QuerySet
from django.db.models.sql.constants import MULTI

from sagas import compat
from sagas.context import thread_state
from sagas.replay.identity import describe_value
from sagas.replay.session import ReplaySession


def install_hooks() -> None:
    """Called by the first replay, after other packages have patched the ORM, so that these hooks are outermost."""
    compat.install_read_hooks(_read, _iterate, _evaluate, _get_now)


def _get_recording_session() -> ReplaySession | None:
    session = thread_state.replay
    return session if isinstance(session, ReplaySession) and session.is_in_recorded_code() else None


def _read(
    execute: Callable[..., object], compiler: object, result_type: str = MULTI, *args: Any, **kwargs: Any
) -> object:
    if (
        thread_state.replay is None
        or not compat.OrmRead.is_read(compiler, result_type)
        or not (session := _get_recording_session())
    ):
        return execute(result_type, *args, **kwargs)
    read = compat.OrmRead(compiler, result_type, describe_value)
    return session.reads.read_orm(session.get_read_context(), read, partial(execute, result_type, *args, **kwargs))


def _iterate(iterate: Callable[[], Iterator[Model]], iterable: Any) -> Iterator[Model]:
    session = thread_state.replay and _get_recording_session()
    return session.track_queried_rows(iterate(), iterable.queryset) if isinstance(session, ReplaySession) else iterate()


def _evaluate(evaluate: Callable[[], None], queryset: QuerySet[Any]) -> None:
    if (observer := thread_state.query_observer) is not None and not compat.is_evaluated(queryset):
        observer(queryset)
    evaluate()


def _get_now(get_now: Callable[[], datetime]) -> datetime:
    session = thread_state.replay and _get_recording_session()
    return session.read_clock(get_now) if isinstance(session, ReplaySession) else get_now()
