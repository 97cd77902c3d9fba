"""The field values of a row, as stored text."""

from functools import cache
from typing import Any

from django.db import router
from django.db.models import Field, Model

from sagas.errors import Unrecordable
from sagas.rows.state import FieldValues
from sagas.serialization import codec
from sagas.serialization.renames import get_all_names
from sagas.store.backends import get_connection
from sagas.store.row_cache import RowCache
from sagas.store.selects import get_table


def encode_values(row: Model, values: FieldValues) -> str:
    """Encode three mappings by attname: plain values, serializer strings, and database values.

    A custom field may encrypt its value, so that is stored in the form that the database has.
    """
    model, database_values = row.__class__, {}
    for field in _get_custom_fields(model):
        if (value := values.get(field.attname)) is not None and not hasattr(value, "resolve_expression"):
            prepared = field.get_db_prep_save(value, get_connection(router.db_for_write(model)))
            # A driver wraps binary data, as psycopg's Binary and memoryview do.
            if isinstance(
                prepared := getattr(prepared, "obj", prepared)
                if type(prepared).__name__ in ("Binary", "memoryview")
                else prepared,
                str | bytes,
            ):
                database_values[field.attname] = str.__str__(prepared) if isinstance(prepared, str) else prepared
    values = (
        {name: value for name, value in values.items() if name not in database_values} if database_values else values
    )
    try:
        return codec.encode((values, {}, database_values), limited=False)
    except Unrecordable:
        recordable, strings = {}, {}
        for field in row._meta.concrete_fields:
            if field.attname in values:
                try:
                    codec.encode(values[field.attname], limited=False)
                    recordable[field.attname] = values[field.attname]
                except Unrecordable:
                    strings[field.attname] = field.value_to_string(row)
        return codec.encode((recordable, strings, database_values), limited=False)


def decode_values(model: type[Model], text: str) -> FieldValues:
    """Omit the fields that ``model`` no longer has."""
    parts: list[FieldValues] = [*codec.decode(text, lambda label, key: RowCache().fetch(label, key)), {}]
    # Format 1 has no database values.
    values, strings, database_values = (rename_values(model, part) for part in parts[:3])
    if strings or database_values:
        connection = get_connection(router.db_for_write(model))
        table = get_table(connection, model)
        values |= {name: table.fields[name].to_python(string) for name, string in strings.items()}
        values |= {name: table.convert_value(connection, name, value) for name, value in database_values.items()}
    return values


def rename_values(model: type[Model], values: FieldValues) -> FieldValues:
    """Return ``values``, which were stored by attname, for the fields that ``model`` has now."""
    fields = _get_fields_by_attname(model)
    if values.keys() <= fields.keys():
        return values
    renamed = {name: value for name, value in values.items() if name in fields}
    for field in (field for attname, field in fields.items() if attname not in values):
        if former_name := next((name for name in get_all_attnames(field) if name in values), None):
            renamed[field.attname] = values[former_name]
    return renamed


def get_all_attnames(field: Field[Any, Any]) -> list[str]:
    """Return the field's attname, and then its former ones."""
    names = get_all_names(f"{field.model._meta.label_lower}.{field.name}")
    return [name.rpartition(".")[2] + field.attname.removeprefix(field.name) for name in names]


@cache
def _get_fields_by_attname(model: type[Model]) -> dict[str, Field[Any, Any]]:
    return {field.attname: field for field in model._meta.concrete_fields}


@cache
def _get_custom_fields(model: type[Model]) -> list[Field[Any, Any]]:
    converters = {field: getattr(field, "from_db_value", None) for field in model._meta.concrete_fields}
    return [field for field, convert in converters.items() if convert and not convert.__module__.startswith("django.")]
