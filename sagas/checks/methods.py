"""Checks of how bodies, handlers and timers are declared."""

import inspect
from collections.abc import Iterator
from datetime import timedelta

from django.core.checks import CheckMessage

from sagas.checks.messages import build_message, can_call, is_declared
from sagas.definition.business_time import BusinessTime
from sagas.definition.declarations import MethodBinding, MethodKind
from sagas.definition.workflows import WorkflowDefinition


def check_methods(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    # Keyed by class too, since a subclass may replace its base class's body or handler.
    method_names: dict[tuple[type, str, str], str] = {}
    for base, name, binding in definition.bindings:
        owner = binding.owner.name
        subject = f"The {binding.kind} {name}()"
        state = definition.states.get(owner)
        if not is_declared(definition, binding.owner):
            problem = f"{subject} is attached to {binding.owner!r}, which is not part of this workflow."
            yield build_message("E401", definition, problem, "Use a state or event of this class or a base class.")
        elif binding.kind is not MethodKind.HANDLER and state is not None and state.outcome:
            problem = f"{subject} is on the terminal {owner}, so it would never be called."
            yield build_message("E402", definition, problem, "Move it to an earlier state, or connect to run_finished.")
        if binding.kind is MethodKind.TIMER:
            yield from _check_schedule(definition, subject, binding)
        elif (first := method_names.setdefault((base, binding.kind, owner), name)) != name:
            problem = f"{owner} has both {first}() and {name}() as its {binding.kind}, and only the last would run."
            yield build_message("E403", definition, problem, "Decorate one of them, and call the other from it.")
        yield from _check_signature(definition, subject, binding.kind, getattr(definition.workflow, name))


def _check_signature(
    definition: WorkflowDefinition, subject: str, kind: MethodKind, method: object
) -> Iterator[CheckMessage]:
    parameters = ("self", "data") if kind is MethodKind.HANDLER else ("self",)
    if kind is not MethodKind.BODY and inspect.iscoroutinefunction(method):
        problem = f"{subject} is an async def, but a {kind} runs in one transaction and cannot wait."
        hint = "Remove `async`. Wait in a state's body, or call .enqueue() on an activity."
        yield build_message("E404", definition, problem, hint)
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        problem = f"{subject} contains `yield`, so calling it runs none of its code."
        yield build_message("E405", definition, problem, "Return the next state instead.")
    elif not can_call(method, len(parameters), allow_async=True):
        signature = f"({', '.join(parameters)})"
        yield build_message("E405", definition, f"{subject} has the wrong parameters.", f"Declare {signature}.")


def _check_schedule(definition: WorkflowDefinition, subject: str, binding: MethodBinding) -> Iterator[CheckMessage]:
    when, every = binding.when, binding.every
    is_valid = when >= timedelta(0) if isinstance(when, timedelta) else can_call(when, 1)
    if not is_valid and not isinstance(when, BusinessTime):
        hint = "Pass a non-negative timedelta, or a synchronous function f(row) that returns a datetime."
        yield build_message("E406", definition, f"{subject} cannot fire after {when!r}.", hint)
    is_positive = every > timedelta(0) if isinstance(every, timedelta) else isinstance(every, BusinessTime)
    if every is not None and (not is_positive or every == BusinessTime()):
        hint = "Set every= to a positive timedelta, such as timedelta(days=1)."
        yield build_message("E406", definition, f"{subject} cannot repeat every {every!r}.", hint)
