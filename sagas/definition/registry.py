"""The workflows that this process has loaded."""

from difflib import get_close_matches

from django.db.models import Model

from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import UsageError

definitions: dict[str, WorkflowDefinition] = {}
# Definitions that were replaced by a later one with the same name. A system check reports them.
duplicates: list[WorkflowDefinition] = []


class UnknownWorkflow(LookupError):
    pass


def register_definition(definition: WorkflowDefinition) -> None:
    if definition.name in definitions:
        duplicates.append(definitions[definition.name])
    definitions[definition.name] = definition


def find_definition(query: str) -> WorkflowDefinition:
    """Match ``query`` to a name or a unique class name, ignoring case and surrounding whitespace."""
    if query in definitions:
        return definitions[query]
    normalized = query.strip().casefold()
    matches = [name for name in definitions if normalized in (name.casefold(), name.rpartition(".")[2].casefold())]
    if len(matches) == 1:
        return definitions[matches[0]]
    if matches:
        raise UnknownWorkflow(f"{query!r} is ambiguous: it matches {' or '.join(sorted(matches))}. Use the full name.")
    spellings = {form.casefold(): name for name in definitions for form in (name, name.rpartition(".")[2])}
    nearest = get_close_matches(normalized[:200], spellings, n=1)
    hint = f"Did you mean {spellings[nearest[0]]}?" if nearest else f"Defined workflows: {sorted(definitions)}."
    raise UnknownWorkflow(f"There is no workflow named {query[:200]!r}. {hint}")


def get_scheduled_definitions() -> list[WorkflowDefinition]:
    return [definition for definition in definitions.values() if definition.schedule is not None]


def get_definitions_for_model(model: type[Model]) -> list[WorkflowDefinition]:
    """Return the workflows declared on ``model``, on its parent models, or on a proxy of one of those."""
    return [each for each in definitions.values() if issubclass(model, each.model._meta.concrete_model or Model)]


def get_definition_for_row(row: Model) -> WorkflowDefinition:
    """Return the workflow for a leg on ``row``: the one that is declared on the first class in its MRO."""
    candidates = get_definitions_for_model(type(row))
    for model in type(row).__mro__:
        if declared := [definition for definition in candidates if definition.model is model]:
            candidates = declared
            break
    if len(candidates) == 1:
        return candidates[0]
    name = type(row).__name__
    if not candidates:
        problem = f"No workflow tracks {name}, so its rows cannot be legs."
        raise UsageError(problem, f"Declare a Workflow[{name}].", code="untracked_model", subject=name)
    problem = f"{' and '.join(each.name for each in candidates)} track {name}."
    raise UsageError(problem, "Select one with workflow=.", code="ambiguous_workflow", subject=name)
