"""Refreshes a stale status before ``save()``, if the project's code could derive a column or a record from it."""

from collections.abc import Callable
from typing import Any

from django.db import router
from django.db.models import Model, QuerySet

from sagas import compat
from sagas.context import thread_state
from sagas.models import get_database_alias
from sagas.rows import writer
from sagas.rows.state import MISSING, get_row_state, override_row_state
from sagas.store.backends import get_connection
from sagas.tracking.fields import get_tracked_fields


class _StatusChanged(Exception):
    """A run changed the status between the read and the UPDATE, which therefore wrote nothing."""


def is_status_unchanged(row: Model, attname: str) -> bool:
    state = get_row_state(row)
    if state.writing_attname == attname or row._state.adding:
        return False
    return bool(state.loaded_statuses.get(attname, MISSING) == vars(row).get(attname, MISSING))


def save_with_current_status(save: Callable[..., object], row: Model, *args: Any, **options: Any) -> object:
    state = get_row_state(row)
    is_own_save = state.writing_attname is not None or state.expected_statuses is not None
    if row._state.adding or row.pk is None or is_own_save or thread_state.replay or not writer.is_save_observed(row):
        return save(*args, **options)
    alias, fields = options.get("using") or router.db_for_write(type(row), instance=row), get_tracked_fields(type(row))
    attnames = [each.attname for each in fields if each.attname in vars(row) and is_status_unchanged(row, each.attname)]
    if not attnames or alias != get_database_alias():
        return save(*args, **options)
    # Outside a transaction no lock lasts, so the UPDATE compares the statuses, and the save is repeated if they differ.
    is_atomic = get_connection(alias).in_atomic_block
    stored: QuerySet[Any] = QuerySet(type(row), using=alias).filter(pk=row.pk)
    while True:
        statuses = next(iter((stored.select_for_update() if is_atomic else stored).values(*attnames)), {})
        if stale_names := [name for name, value in statuses.items() if value != vars(row)[name]]:
            writer.refresh_columns(row, stale_names, alias)
        try:
            with override_row_state(row, expected_statuses={} if is_atomic else statuses):
                return save(*args, **options)
        except _StatusChanged:
            continue


def update_if_current(
    update: compat.Update, row: Model, queryset: QuerySet[Any], values: compat.ColumnValues
) -> object:
    statuses = get_row_state(row).expected_statuses or {}
    expected = {
        field.attname: statuses[field.attname]
        for field in queryset.model._meta.local_concrete_fields
        if field.attname in statuses
    }
    if not expected:
        return update(queryset, values)
    result = update(queryset.filter(**expected), values)
    if not result and queryset.filter(pk=row.pk).exclude(**expected).exists():
        raise _StatusChanged
    return result
