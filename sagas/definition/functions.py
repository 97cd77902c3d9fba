"""The declaration of a ``@durable`` function, and the states of its workflow."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from enum import StrEnum, auto
from typing import Any

from sagas.definition.schedules import Cron
from sagas.errors import CodeMismatch


class FunctionState(StrEnum):
    SCHEDULED = auto()
    RUNNING = auto()
    SUCCEEDED = auto()


class FunctionDefinition:
    def __init__(self, func: Callable[..., Any], schedule: Cron | None) -> None:
        self.func = func
        self.schedule = schedule
        self.signature = inspect.signature(func, follow_wrapped=False, annotation_format=Format.FORWARDREF)

    @property
    def valid_schedule(self) -> Cron | None:
        """A system check reports an invalid one."""
        return self.schedule if isinstance(self.schedule, Cron) and not self.schedule.problems else None

    def get_argument_error(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            return str(error)
        return ""

    def check_stored_arguments(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
        if reason := self.get_argument_error(args, kwargs):
            name = self.func.__name__
            problem = f"The run has stored a call of {name} that no longer matches its signature: {reason}."
            hint = "Keep the existing parameters, and give new ones a default."
            raise CodeMismatch(problem, hint, code="signature_changed", subject=name)
