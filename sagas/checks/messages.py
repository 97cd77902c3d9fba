"""Utilities that the checks share."""

import inspect
from annotationlib import Format
from collections.abc import Iterable
from difflib import get_close_matches

from django.core.checks import ERROR, WARNING, CheckMessage

from sagas.definition.workflows import WorkflowDefinition


def build_message(code: str, definition: WorkflowDefinition | None, problem: str, hint: str) -> CheckMessage:
    """``code`` is the id without its prefix: E for an error or W for a warning, and a number."""
    level = ERROR if code.startswith("E") else WARNING
    return CheckMessage(level, problem, hint=hint, obj=definition and definition.name, id=f"sagas.{code}")


def suggest_name(name: object, valid_names: Iterable[str]) -> str:
    spellings = {each.casefold(): each for each in valid_names}
    nearest = get_close_matches(str(name).strip().casefold(), spellings, n=1)
    return f"Did you mean {spellings[nearest[0]]!r}? " if nearest else ""


def can_call(function: object, argument_count: int, *, allow_async: bool = False) -> bool:
    """Whether the signature of ``function`` accepts ``argument_count`` positional arguments."""
    if not callable(function) or (inspect.iscoroutinefunction(function) and not allow_async):
        return False
    try:
        # A decorator may supply arguments of its own, so only the outermost signature is checked.
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF)
        signature.bind(*[None] * argument_count)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True


def is_declared(definition: WorkflowDefinition, declaration: object) -> bool:
    """Whether a state or event belongs to the workflow or to a base class. A subclass may redeclare it by name."""
    name = getattr(declaration, "name", "")
    is_known = name in definition.states or name in definition.events
    return is_known and any(vars(base).get(name) is declaration for base in definition.workflow.__mro__)
