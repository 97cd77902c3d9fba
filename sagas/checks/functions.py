"""Checks of how durable functions and their schedules are declared."""

import inspect
from collections.abc import Iterator

from django.core.checks import CheckMessage

from sagas.checks.messages import build_message
from sagas.definition.schedules import Cron
from sagas.definition.workflows import WorkflowDefinition


def check_function(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    if (function := definition.function) is None:
        return
    func, schedule = function.func, function.schedule
    if not inspect.iscoroutinefunction(func):
        hint = "Declare it with `async def`, and return its result instead of yielding it."
        yield build_message("E801", definition, f"@durable is on {func.__name__}(), which is not an async def.", hint)
    if func.__qualname__ != func.__name__:
        problem = f"@durable is on {func.__qualname__}(), which is not at the top level of its module."
        yield build_message("E802", definition, problem, "Move it there, so that every worker defines it.")
    if schedule is None:
        return
    if not isinstance(schedule, Cron):
        yield build_message("E803", definition, f"schedule cannot be {schedule!r}.", 'Use Cron("0 3 * * *").')
    else:
        yield from (build_message("E803", definition, problem, hint) for problem, hint in schedule.problems)
    if function.get_argument_error((None,), {}):
        problem = f"{func.__name__}() has a schedule, so it is called with the time of the occurrence only."
        yield build_message("E804", definition, problem, "Declare (scheduled_at), and give other parameters a default.")
