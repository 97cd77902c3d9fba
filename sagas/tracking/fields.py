"""The descriptor of a tracked field, and the tracked fields and workflows of each model."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from django.db.models import Field, Model
from django.db.models.query_utils import DeferredAttribute

from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.rows.state import get_row_state, record_loaded_status

type StatusField = Field[Any, Any]


class StatusAttribute(DeferredAttribute):
    """Records the status that an instance was loaded with, to distinguish a stale status from an assigned one."""

    def __init__(self, field: StatusField) -> None:
        super().__init__(field)
        self._set_original = getattr(vars(field.model)[field.attname], "__set__", None)  # django-fsm's

    def __set__(self, row: Model, value: object) -> None:
        values, attname = vars(row), self.field.attname
        is_refreshing = get_row_state(row).is_refreshing
        if attname in values:
            if is_refreshing:
                del values[attname]  # a protected field accepts only its first value
            elif values[attname] == value:
                return
        if self._set_original is None:
            values[attname] = value
        else:
            self._set_original(row, value)
        if row._state.adding or is_refreshing:
            record_loaded_status(row, attname, value)

    def fetch_many(self, instances: Iterable[Model]) -> None:
        attname = self.field.attname
        deferred_rows = [row for row in instances if attname not in vars(row)]
        super().fetch_many(instances)
        for row in deferred_rows:
            if attname in vars(row):
                record_loaded_status(row, attname, vars(row)[attname])


def track_field(field: StatusField) -> None:
    if not _is_tracked(field):
        setattr(field.model, field.attname, StatusAttribute(field))
    for function in (get_tracked_fields, get_autostart_definitions, get_message_definitions, get_row_timer_fields):
        function.cache_clear()


def _is_tracked(field: StatusField) -> bool:
    return isinstance(vars(field.model).get(field.attname), StatusAttribute)


@cache
def get_tracked_fields(model: type[Model]) -> list[StatusField]:
    return [field for field in model._meta.concrete_fields if _is_tracked(field)]


def _get_definitions(model: type[Model]) -> list[WorkflowDefinition]:
    """Return the workflows on the tracked fields of ``model``, whichever proxy or subclass declares them."""
    return [
        definition
        for definition in registry.definitions.values()
        for field in get_tracked_fields(model)
        if issubclass(definition.model, field.model) and definition.workflow.tracks == field.name
    ]


@cache
def get_autostart_definitions(model: type[Model]) -> list[WorkflowDefinition]:
    """A workflow on the nearest class comes first, and so gets the field."""
    inherited = [each for each in _get_definitions(model) if each.workflow.autostart and issubclass(model, each.model)]
    return sorted(inherited, key=lambda definition: model.__mro__.index(definition.model))


@cache
def get_message_definitions(model: type[Model]) -> list[WorkflowDefinition]:
    return [definition for definition in _get_definitions(model) if definition.correlation_fields]


@cache
def get_row_timer_fields(model: type[Model]) -> list[StatusField]:
    """Return the fields whose workflows have a timer that reads its due time from the row."""
    return list({definition.field: None for definition in _get_definitions(model) if definition.has_row_timers})
