"""Writing a tracked row: only the columns that changed, and through the model's ``save()`` if code observes it."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db.models import Field, Model, QuerySet
from django.db.models.signals import post_save, pre_save

from sagas import compat
from sagas.actors import Actor
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import UsageError
from sagas.models import FunctionCall
from sagas.rows import fsm
from sagas.rows.state import (
    FieldValues,
    assign_values,
    get_changes,
    get_row_state,
    get_values,
    override_row_state,
    record_loaded_status,
)
from sagas.store.backends import Connection, Statement, get_backend, get_connection

# A subclass that overrides none of these, such as FSMField, is written like Django's own field.
_PREPARING_METHODS = ("pre_save", "get_prep_value", "get_db_prep_value", "get_db_prep_save")


def copy_row[M: Model](row: M) -> M:
    """Return a newly loaded instance, so that what ``__init__()`` attaches, such as a field tracker, is not shared."""
    values = get_values(row)
    return type(row).from_db(row._state.db, list(values), list(values.values()))


def refresh_columns(row: Model, attnames: Collection[str], alias: str | None) -> None:
    """The base manager is bypassed, because it may hide the row."""
    with suppress(ObjectDoesNotExist):
        row.refresh_from_db(using=alias, fields=list(attnames), from_queryset=QuerySet(type(row), using=alias))


def copy_columns(row: Model, stored: Model, attnames: Collection[str]) -> None:
    """Give the caller's ``row`` the values of ``attnames`` in ``stored``, and of the fields that any write changes."""
    attnames = [*attnames, *_get_auto_now_attnames(type(row)), *get_generated_attnames(type(row))]
    values = {attname: vars(stored)[attname] for attname in attnames if attname in vars(stored)}
    if not compat.has_default_refresh(type(row)) and (changes := get_changes(row, values)):
        refresh_columns(row, changes, stored._state.db)
    assign_values(row, values)
    for attname in get_row_state(stored).loaded_statuses.keys() & values:
        record_loaded_status(row, attname, values[attname])
    compat.reset_fsm_initial_state(row)


def write_status(
    definition: WorkflowDefinition,
    row: Model,
    value: object,
    cause: str,
    actor: Actor | None,
    connection: Connection,
    other_attnames: Iterable[str] = (),
) -> FieldValues:
    attname = definition.field.attname
    changed = {attname, *other_attnames}
    if fsm.is_fsm_field(definition.field) and fsm.is_transition_observed(definition.field):
        before = get_values(row)
        with override_row_state(row, writing_attname=attname):
            fsm.make_transition(definition, row, value, cause, actor)
        changed.update(get_changes(row, before))  # django-fsm's receivers rely on the save that follows
    else:
        vars(row)[attname] = value
    return save_columns(row, changed, connection, attname)


def write_status_with(
    definition: WorkflowDefinition, row: Model, value: object, save: Callable[[], None]
) -> FieldValues:
    """Call the project's ``save_status()``, and return the other fields that it changed."""
    attname, before = definition.field.attname, get_values(row)
    with override_row_state(row, writing_attname=attname):
        save()
    rows: QuerySet[Any] = QuerySet(type(row), using=row._state.db)
    if (stored := rows.filter(pk=row.pk).values_list(attname, flat=True).first()) != value:
        problem = f"{definition.workflow.__name__}.save_status({value!r}) left {attname}={stored!r} in the database."
        raise UsageError(problem, "Assign the value to self.item, and save it.", code="status_not_saved")
    assign_values(row, {attname: value})
    record_loaded_status(row, attname, value)
    return {name: new for name, new in get_changes(row, before).items() if name != attname}


def save_columns(row: Model, attnames: Iterable[str], connection: Connection, status_attname: str = "") -> FieldValues:
    """Return the other fields that the project's code changed during the save, which were written too."""
    columns = tuple(sorted({*attnames, *_get_auto_now_attnames(type(row))}))
    if can_skip_save(row, {name: vars(row).get(name) for name in columns}, status_attname) and (
        update := _compile_update(type(row), columns, connection.alias)
    ):
        sql, fields = update
        params = [field.get_db_prep_save(field.pre_save(row, False), connection) for field in fields]
        # A prepared parameter keeps its type through a migration, and could round a decimal or a datetime.
        should_prepare = all(isinstance(param, str | int | None) for param in params)
        params.append(row._meta.pk.get_db_prep_value(row.pk, connection))
        get_backend(connection).defer_update(Statement(sql, params, should_prepare))
        if status_attname:
            record_loaded_status(row, status_attname, vars(row)[status_attname])
        return {}
    before = get_values(row)
    with override_row_state(row, writing_attname=status_attname, values_before_save=before):
        row.save(using=connection.alias, update_fields=columns, **compat.get_save_options(type(row)))
    return {name: value for name, value in get_changes(row, before).items() if name not in columns}


def get_derived_values(row: Model, fields: Iterable[Field[Any, Any]]) -> compat.ColumnValues:
    """Return the ``fields`` that ``save()``, a receiver or ``Field.pre_save()`` changed during the engine's save."""
    before = get_row_state(row).values_before_save or {}
    fields = [field for field in fields if field.attname in before and not (field.primary_key or field.generated)]
    computed = {field: field.pre_save(row, False) for field in fields if field in _get_computing_fields(type(row))}
    changes = get_changes(row, dict(before))
    return {
        **{field: field.pre_save(row, False) for field in fields if field.attname in changes and field not in computed},
        **{field: value for field, value in computed.items() if value != before[field.attname]},
    }


@cache
def _get_computing_fields(model: type[Model]) -> list[Field[Any, Any]]:
    """Return the fields whose ``pre_save()`` is defined outside Django."""
    return [field for field in model._meta.concrete_fields if not field.pre_save.__module__.startswith("django.")]


@cache
def _get_auto_now_attnames(model: type[Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields if getattr(field, "auto_now", False)]


@cache
def get_generated_attnames(model: type[Model]) -> list[str]:
    return [field.attname for field in model._meta.concrete_fields if field.generated]


def is_save_observed(row: Model) -> bool:
    model = type(row)
    has_receivers = pre_save.has_listeners(model) or post_save.has_listeners(model)
    return has_receivers or bool(_get_computing_fields(model)) or not compat.has_default_save(row)


def can_skip_save(row: Model, values: FieldValues, status_attname: str) -> bool:
    """Return whether ``save()`` would do nothing but write these literal values."""
    if isinstance(row, FunctionCall):  # like the engine's other records, it is written without signals
        return True
    tracked = get_row_state(row).loaded_statuses
    if len(tracked) != 1 or any(name != status_attname and name in values for name in tracked):
        return False  # another workflow's timers may change, or user code assigned the status
    return not is_save_observed(row) and not any(hasattr(value, "resolve_expression") for value in values.values())


@cache
def _compile_update(
    model: type[Model], attnames: tuple[str, ...], alias: str
) -> tuple[str, list[Field[Any, Any]]] | None:
    """Return ``None`` if a column needs the ORM's compiler."""
    options = (model._meta.concrete_model or model)._meta
    fields = [field for field in options.concrete_fields if field.attname in attnames]
    names = [str(name) for name in (options.db_table, options.pk.column, *(field.column for field in fields))]
    is_plain = all(
        all(getattr(field, name).__module__ == Field.__module__ for name in _PREPARING_METHODS)
        and not field.primary_key
        and not (field.generated or field.is_relation)
        and not hasattr(field, "get_placeholder_sql")
        for field in fields
    )
    if options.parents or not is_plain or not all(name.isidentifier() for name in names):
        return None
    table, key, *columns = map(get_connection(alias).ops.quote_name, names)
    return f"UPDATE {table} SET {', '.join(f'{column} = %s' for column in columns)} WHERE {key} = %s", fields
