"""The status guard on ``QuerySet.update()``, ``bulk_update()`` and upserts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.db import transaction
from django.db.models import Model, Q, QuerySet

from sagas import compat
from sagas.models import get_database_alias
from sagas.store.backends import get_backend, get_connection
from sagas.store.selects import split_params
from sagas.tracking import guards
from sagas.tracking.fields import StatusField, get_tracked_fields


@cache
def install_queryset_guards() -> None:
    """Django has no per-model hook for these methods. On an untracked model, each wrapper only delegates."""
    for name, hook in (("update", _update_rows), ("bulk_update", _bulk_update_rows), ("bulk_create", _create_rows)):
        compat.wrap_method(QuerySet, name, hook)


def _update_rows(update: Callable[..., int], queryset: QuerySet[Any], /, **values: object) -> int:
    fields = _get_written_fields(queryset, values)
    if not fields or queryset.query.is_sliced or queryset.query.combinator:  # Django rejects the last two
        return update(**values)
    with _reject_status_changes(queryset.model, fields, [Q(pk__in=queryset.values("pk"))]):
        return update(**values)


def _bulk_update_rows(
    bulk_update: Callable[..., int],
    queryset: QuerySet[Any],
    /,
    objs: Iterable[Model],
    fields: Collection[str],
    *args: Any,
    **kwargs: Any,
) -> int:
    if not _get_written_fields(queryset, fields):
        return bulk_update(objs, fields, *args, **kwargs)
    # It calls update() for each batch. Without a savepoint, StatusIsTracked would break the caller's transaction.
    with transaction.atomic(get_database_alias()):
        return bulk_update(objs, fields, *args, **kwargs)


def _create_rows(
    bulk_create: Callable[..., list[Model]],
    queryset: QuerySet[Any],
    /,
    objs: Iterable[Model],
    batch_size: int | None = None,
    ignore_conflicts: bool = False,
    update_conflicts: bool = False,
    update_fields: Collection[str] | None = None,
    unique_fields: Collection[str] | None = None,
) -> list[Model]:
    options = batch_size, ignore_conflicts, update_conflicts, update_fields, unique_fields
    if not (update_conflicts and (fields := _get_written_fields(queryset, update_fields))):
        return bulk_create(objs, *options)
    rows = list(objs)
    with _reject_status_changes(queryset.model, fields, _match_conflicts(queryset.model, rows, unique_fields)):
        return bulk_create(rows, *options)


def _get_written_fields(queryset: QuerySet[Any], names: Collection[str] | None) -> list[StatusField]:
    model: type[Model] = queryset.model
    fields = [field for field in get_tracked_fields(model) if field.name in (names or ())]
    # select_for_update() makes `db` the alias for writes.
    return fields if fields and queryset.select_for_update().db == get_database_alias() else []


def _match_conflicts(model: type[Model], rows: Sequence[Model], unique_fields: Collection[str] | None) -> Iterator[Q]:
    """Yield conditions that match at least the stored rows that an upsert of ``rows`` updates."""
    options = model._meta
    # MariaDB takes no unique_fields: a conflict on any unique key updates the row.
    all_keys = [
        *([field.name] for field in options.concrete_fields if field.unique),
        *options.unique_together,
        *(constraint.fields for constraint in options.total_unique_constraints),
    ]
    for names in [unique_fields] if unique_fields else all_keys:
        for batch in split_params(rows):
            yield Q(*((f"{name}__in", _get_literal_values(batch, name)) for name in names))


def _get_literal_values(rows: Iterable[Model], name: str) -> list[object]:
    values = [row.serializable_value(name) for row in rows]
    return [value for value in values if not hasattr(value, "resolve_expression")]


@contextmanager
def _reject_status_changes(model: type[Model], fields: list[StatusField], conditions: Iterable[Q]) -> Iterator[None]:
    """Roll the block back if it changes the status of a row that matches one of ``conditions`` and has a live run.

    The statuses are compared afterwards, because only the database can evaluate an expression.
    """
    connection = get_connection(get_database_alias())
    # The lock prevents a run from starting or advancing during the block.
    no_key = connection.features.has_select_for_no_key_update
    rows: QuerySet[Model] = QuerySet(model, using=connection.alias).select_for_update(no_key=no_key).order_by("pk")

    def read_statuses(field: StatusField, conditions: Iterable[Q]) -> dict[str, object]:
        statuses = rows.values_list("pk", field.attname)
        return {str(pk): status for condition in conditions for pk, status in statuses.filter(condition)}

    with transaction.atomic(connection.alias):
        get_backend(connection).acquire_write_lock()
        conditions = list(conditions)
        before = {field: read_statuses(field, conditions) for field in fields}
        live_runs = {field: guards.get_live_runs(field, before[field]) for field in fields}
        yield
        for field, runs in live_runs.items():
            after = read_statuses(field, (Q(pk__in=keys) for keys in split_params(runs)))
            for object_id, run in runs.items():
                guards.check_status_change(field, before[field][object_id], after.get(object_id), run)
