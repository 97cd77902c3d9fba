"""The field values of a row: reading, comparing, assigning and encoding them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Model
from django.db.models.expressions import Combinable
from django.db.models.fields.files import FieldFile

from sagas.compat import is_file_stored

type FieldValues = dict[str, Any]

MISSING = sentinel("MISSING")
_IMMUTABLE_TYPES = frozenset((type(None), bool, int, str, UUID, datetime))


class RowState(NamedTuple):
    """What is tracked for one instance. It is immutable, because copies of the instance share it."""

    # Each tracked status as it was loaded or last saved.
    loaded_statuses: Mapping[str, object] = frozendict()
    # The assigned statuses that the save in progress has validated.
    checked_statuses: Mapping[str, object] = frozendict()
    # While the engine saves the row: the attname of the status that it writes, or "" for other columns.
    writing_attname: str | None = None
    # While the engine saves the row: its values before save() was called.
    values_before_save: Mapping[str, object] | None = None
    # While the project saves the row: the stored statuses that its UPDATE must still find.
    expected_statuses: Mapping[str, object] | None = None
    is_refreshing: bool = False
    # On `self.item` only: the expressions that user code has written with save().
    saved_expressions: Mapping[str, object] | None = None


_INITIAL_STATE = RowState()


def get_row_state(row: Model) -> RowState:
    return getattr(row._state, "sagas", _INITIAL_STATE)


def update_row_state(row: Model, **changes: Any) -> None:
    vars(row._state)["sagas"] = get_row_state(row)._replace(**changes)


@contextmanager
def override_row_state(row: Model, **changes: object) -> Iterator[None]:
    previous = get_row_state(row)
    update_row_state(row, **changes)
    try:
        yield
    finally:
        update_row_state(row, **{name: getattr(previous, name) for name in changes})


def record_loaded_status(row: Model, attname: str, value: object) -> None:
    # Runs for every instance that is loaded, so it avoids the slower update_row_state().
    loaded_statuses, *others = get_row_state(row)
    vars(row._state)["sagas"] = RowState({**loaded_statuses, attname: value}, *others)  # type: ignore[arg-type]


def get_values(row: Model) -> FieldValues:
    current = vars(row)
    return {
        field.attname: value if type(value) in _IMMUTABLE_TYPES else _copy_value(value)
        for field in row._meta.concrete_fields
        if (value := current.get(field.attname, MISSING)) is not MISSING
    }


def get_changes(row: Model, values: FieldValues) -> FieldValues:
    """Return the fields of ``row`` that differ from ``values``."""
    current = vars(row)
    return {
        name: _copy_value(new)
        for name, old in values.items()
        if (new := current.get(name, MISSING)) is not old and new is not MISSING and _is_different(new, old)
    }


def assign_values(row: Model, values: FieldValues) -> None:
    """Set the fields that differ, bypassing descriptors, and clear the related rows cached for them."""
    current = vars(row)
    changes = {
        name: _copy_value(new)
        for name, new in values.items()
        if (old := current.get(name, MISSING)) is not new and _is_different(old, new)
    }
    current.update(changes)
    for field in row._meta.concrete_fields if changes else ():
        if field.is_relation and field.attname in changes:
            row._state.fields_cache.pop(field.name, None)


def apply_snapshot(row: Model, values: FieldValues) -> None:
    """Assign ``values`` that came from the database: a status among them counts as loaded, not as assigned."""
    assign_values(row, values)
    for attname, status in get_row_state(row).loaded_statuses.items():
        if values.get(attname, status) is not status:
            record_loaded_status(row, attname, values[attname])


def track_saved_expressions(item: Model) -> None:
    set_saved_expressions(item, {})


def get_saved_expressions(item: Model) -> FieldValues:
    return dict(get_row_state(item).saved_expressions or {})


def set_saved_expressions(item: Model, expressions: Mapping[str, object]) -> None:
    update_row_state(item, saved_expressions=frozendict(expressions))


def exclude_saved_expressions(item: Model, changes: FieldValues) -> FieldValues:
    """Omit an ``F("count") + 1`` that user code has already saved, which would otherwise be applied twice."""
    if not (saved := get_saved_expressions(item)):
        return changes
    unsaved = {name: value for name, value in changes.items() if saved.pop(name, MISSING) is not value}
    set_saved_expressions(item, saved)
    return unsaved


def _is_different(first: object, second: object) -> bool:
    if type(first) in _IMMUTABLE_TYPES and type(second) in _IMMUTABLE_TYPES:
        return first != second
    # F("count") + 1, assigned twice, is two changes. Files compare by name, and a new upload may reuse the old name.
    return bool(first != second) or isinstance(first, Combinable) or _is_upload(first) or _is_upload(second)


def _is_upload(value: object) -> bool:
    return isinstance(value, FieldFile) and not is_file_stored(value)


def _copy_value(value: object) -> object:
    # Stored files, JSON and array values can be mutated in place.
    if isinstance(value, FieldFile) and is_file_stored(value):
        return value.name
    return copy.deepcopy(value) if isinstance(value, (list, dict)) else value
