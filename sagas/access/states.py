"""Conditions that select the runs in a state, including those that store a former name of the state."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from django.db.models import Model, Q, QuerySet

from sagas.access.visibility import build_row_condition
from sagas.definition.workflows import WorkflowDefinition
from sagas.models import get_database_alias
from sagas.queries.runs import get_unfinished_states


def get_former_state_names(definitions: Collection[WorkflowDefinition]) -> dict[str, list[str]]:
    """Return the state names of unfinished runs that the code no longer declares, by workflow name."""
    names: dict[str, list[str]] = defaultdict(list)
    definitions_by_name = {definition.name: definition for definition in definitions}
    for workflow, state in sorted(get_unfinished_states()) if definitions else ():
        if workflow in definitions_by_name and definitions_by_name[workflow].get_state(state) is None:
            names[workflow].append(state)
    return names


def build_state_conditions(
    definition: WorkflowDefinition, names: Collection[str], former_names: Iterable[str]
) -> list[Q]:
    """Return one condition for each name that runs in the states ``names`` may store."""
    renamed = {old for old, new in definition.renamed.items() if new in names and old not in definition.states}
    known_names = {*names, *renamed}
    values = [definition.states[name].value for name in names if name in definition.states]
    rows: QuerySet[Model] = QuerySet(definition.model, using=get_database_alias())
    has_status = build_row_condition(definition, rows.filter(**{f"{definition.field.attname}__in": values}))
    by_status = [Q(state=name, finished_at=None) & has_status for name in former_names if name not in known_names]
    return [Q(state=name) for name in sorted(known_names)] + by_status
