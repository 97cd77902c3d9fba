"""Checks of the model and the field that a workflow tracks."""

from collections.abc import Iterator
from typing import Any

from django.core.checks import CheckMessage
from django.db import models, router
from django.db.backends.base.operations import BaseDatabaseOperations

from sagas.checks.messages import build_message, suggest_name
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import UsageError
from sagas.models import get_database_alias

_STRING_TYPES = ("CharField", "SlugField", "TextField")
_INTEGER_RANGES = BaseDatabaseOperations.integer_field_ranges


def check_column(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    model, field = definition.model, _find_field(definition)
    if isinstance(model._meta.pk, models.CompositePrimaryKey):
        problem = f"{model._meta.label} has a composite primary key, which a run cannot reference."
        yield build_message("E201", definition, problem, "Track a model that has a single-column primary key.")
    if (alias := router.db_for_write(model)) != get_database_alias():
        problem = f"{model._meta.label} is routed to the database {alias!r}, and sagas.Run to {get_database_alias()!r}."
        hint = "Route both to one database in DATABASE_ROUTERS, so that a row and its run change in one transaction."
        yield build_message("E202", definition, problem, hint)
    for relation in model._meta.concrete_fields:
        if getattr(relation.remote_field, "on_delete", None) is models.DB_CASCADE:
            problem = (
                f"{model._meta.label}.{relation.name} has on_delete=DB_CASCADE, with which the database deletes rows "
                "that have a live run."
            )
            yield build_message("E208", definition, problem, "Use CASCADE, which protects those rows, or PROTECT.")
    tracks = definition.workflow.tracks
    if field is None:
        names = [each.name for each in model._meta.concrete_fields]
        hint = f"{suggest_name(tracks, names)}Set tracks to the name of the status field."
        yield build_message("E203", definition, f"{model._meta.label} has no field {tracks!r} to track.", hint)
    elif field.primary_key or field.get_internal_type() not in (*_STRING_TYPES, *_INTEGER_RANGES):
        kind = "primary key" if field.primary_key else type(field).__name__
        problem = f"{model._meta.label}.{tracks} is a {kind}, which cannot be tracked."
        yield build_message("E204", definition, problem, "Track a string or integer field.")
    else:
        yield from _check_values(definition, field)
        yield from _check_autostart(definition, field)


def _find_field(definition: WorkflowDefinition) -> models.Field[Any, Any] | None:
    try:
        return definition.field
    except UsageError:
        return None


def _check_values(definition: WorkflowDefinition, field: models.Field[Any, Any]) -> Iterator[CheckMessage]:
    column = f"{definition.model._meta.label}.{field.name}"
    choices = [value for value, _ in field.flatchoices]
    for name, state in definition.states.items():
        if hint := _get_value_hint(field, state.value):
            yield build_message(
                "E205", definition, f"{column} cannot store {state.value!r}, the value of {name}.", hint
            )
        elif choices and state.value not in choices:
            problem = f"{state.value!r}, the value of {name}, is not among the choices of {column}."
            hint = f"{suggest_name(state.value, map(str, choices))}Add it to the choices, or set value= on the state."
            yield build_message("E206", definition, problem, hint)


def _get_value_hint(field: models.Field[Any, Any], value: object) -> str:
    if field.get_internal_type() in _STRING_TYPES:
        if not isinstance(value, str) or not value:
            return "Set value= on the state to a non-empty string."
        if field.max_length is not None and len(value) > field.max_length:
            return f"Increase the field's max_length from {field.max_length} to {len(value)}, or shorten value=."
        return ""
    minimum, maximum = _INTEGER_RANGES[field.get_internal_type()]
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
        return f"Set value= on the state to an integer from {minimum} to {maximum}."
    return ""


def _check_autostart(definition: WorkflowDefinition, field: models.Field[Any, Any]) -> Iterator[CheckMessage]:
    if definition.workflow.autostart is not True:
        return
    for other in registry.definitions.values():
        if other is definition:
            return  # a conflict is reported for the later workflow
        is_related = issubclass(definition.model, other.model) or issubclass(other.model, definition.model)
        if other.workflow.autostart is True and is_related and _find_field(other) is field:
            problem = f"{other.name} and {definition.name} both have autostart=True for {definition.subject}."
            yield build_message("E207", definition, problem, "A field has one live run. Remove autostart from one.")
