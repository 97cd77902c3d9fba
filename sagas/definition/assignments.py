"""The declaration that makes a state a person's work."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sagas.definition.business_time import BusinessTime


@dataclass(frozen=True)
class Assignment:
    """Each visit to the state opens a work item. The system checks report invalid arguments."""

    assignee: Callable[[Any], object] | None = None
    candidates: str | Sequence[str] | Callable[[Any], Iterable[object]] = ()
    exclude: Callable[[Any], Iterable[object]] | None = None
    due: timedelta | BusinessTime | Callable[[Any], datetime | timedelta | BusinessTime | None] | None = None
    priority: int | Callable[[Any], int] = 0
    fields: Sequence[str] = ()
    template_name: str | None = None
    notify: bool = True
