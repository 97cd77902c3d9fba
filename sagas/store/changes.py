"""The write buffer of a transaction, and the statements that flush it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from itertools import count
from typing import Any
from uuid import UUID, uuid7

import orjson
from django.db.models import Field, Model
from django.db.models.base import ModelState

from sagas import compat
from sagas.models import Join, Leg, Run, TaskAttempt
from sagas.store.backends import Connection, Rows, Statement, get_backend, get_connection
from sagas.store.selects import MAX_PREPARED_ARRAY_SIZE, build_placeholders, format_uuid_array, split_params

# Omitting these from an upsert makes it faster to plan.
_RECORD_COLUMNS = "id run_id visit position task_id rows_digest call_site created_at"
_IMMUTABLE_COLUMNS: frozendict[type[Model], str] = frozendict(
    {
        Run: "id workflow subject object_id generation actor_key started_at",
        Leg: f"{_RECORD_COLUMNS} label arguments_digest actor_key kind function arguments undo_function "
        "options undo_options undo_arguments group_id due_at scope_depth",
        Join: f"{_RECORD_COLUMNS} concurrency fail_fast",
        TaskAttempt: "id run_id worker_id started_at",
    }
)

_temporary_keys = count()  # of the records that the database numbers

type _Write = tuple[type[Model], Collection[Model], bool]  # the flag selects an upsert
type _Delete = tuple[type[Model], set[UUID]]


class ConditionFailed(Exception):
    """A conditional flush wrote nothing."""


class Changes:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.added: dict[type[Model], dict[Any, Any]] = defaultdict(dict)
        self.saved: dict[type[Model], dict[Any, Any]] = defaultdict(dict)
        self.removed: dict[type[Model], set[UUID]] = defaultdict(set)

    def add[M: Model](self, model: type[M], **values: Any) -> M:
        if "id" not in values and model._meta.auto_field is None:
            values["id"] = uuid7()
        key: Any = values["id"] if "id" in values else next(_temporary_keys)
        record = compat.create_record(model, {**_get_defaults(model), **values})
        if key in self.removed.get(model, ()):
            self.removed[model].remove(key)
            self.saved[model][key] = record
        else:
            self.added[model][key] = record
        return record

    def save(self, record: Model) -> None:
        if (key := vars(record)["id"]) not in self.added[type(record)]:
            self.saved[type(record)][key] = record

    def remove(self, model: type[Model], key: UUID) -> None:
        if self.added[model].pop(key, None) is None:
            self.saved[model].pop(key, None)
            self.removed[model].add(key)

    def get_pending[M: Model](self, model: type[M], key: UUID) -> M | None:
        return self.added[model].get(key) or self.saved[model].get(key)

    def detach(self) -> Changes:
        """Move the contents to a new buffer."""
        other = Changes(self.connection)
        self.added, other.added = other.added, self.added
        self.saved, other.saved = other.saved, self.saved
        self.removed, other.removed = other.removed, self.removed
        return other

    def merge(self, other: Changes) -> None:
        """Add the contents of ``other``, which concerns other records."""
        for model, records in other.added.items():
            self.added[model].update(records)
        for model, records in other.saved.items():
            self.saved[model].update(records)
        for model, keys in other.removed.items():
            self.removed[model].update(keys)

    def copy(self) -> Changes:
        """Return a buffer that later assignments to these records do not affect."""
        other = Changes(self.connection)
        other.merge(self)
        for records in (*other.added.values(), *other.saved.values()):
            records.update({key: compat.copy_record(record) for key, record in records.items()})
        return other

    def flush(self, is_last: bool = False, selects: Sequence[Statement] = ()) -> list[Rows]:
        """Return the rows of ``selects``, which follow the writes. ``is_last`` means that the transaction ends next."""
        writes: list[_Write] = [
            (model, records.values(), is_upsert)
            for is_upsert, buffer in ((False, self.added), (True, self.saved))
            for model, records in buffer.items()
            if records
        ]
        deletes = [(model, keys) for model, keys in self.removed.items() if keys]
        backend = get_backend(self.connection)
        if backend.supports_postgresql_syntax:
            statements = [self._build_cte(writes, deletes)] if writes or deletes else []
            results = backend.execute([*statements, *selects], is_last)[len(statements) :]
        else:
            self._execute_separately(writes, deletes)
            results = backend.execute(selects) if selects else []
        for changes in (self.added, self.saved, self.removed):
            changes.clear()
        return results

    def flush_conditionally(self, selects: Sequence[Statement], condition: Statement) -> list[Rows]:
        """End a transaction that only adds records, or raise ``ConditionFailed``. It requires PostgreSQL.

        Return the rows of ``selects``. They come first, so ``condition`` sees the commits that they have waited for.
        """
        assert not any([*self.saved.values(), *self.removed.values()])
        added = {model: records.values() for model, records in self.added.items() if records}
        sql = _build_conditional_insert(tuple(added), self.connection.alias, condition.sql)
        insert = Statement(sql, [*condition.params, *map(_encode_records, added.values())], should_prepare=True)
        *results, ((is_met,),) = get_backend(self.connection).execute([*selects, insert], is_last=True)
        self.added.clear()
        if not is_met:
            raise ConditionFailed
        return results

    def _execute_separately(self, writes: list[_Write], deletes: list[_Delete]) -> None:
        connection = self.connection
        with connection.cursor() as cursor:
            for model, records, is_upsert in writes:
                cursor.executemany(_build_insert(model, connection.alias, is_upsert), self._get_params(model, records))
            for model, keys in deletes:
                for ids in split_params(model._meta.pk.get_db_prep_value(key, connection) for key in keys):
                    delete = get_backend(connection).delete_sql.format(table=model._meta.db_table)
                    cursor.execute(f"{delete} WHERE id IN ({build_placeholders(ids)})", ids)

    def _get_params(self, model: type[Model], records: Collection[Model]) -> list[list[Any]]:
        fields = _get_written_fields(model)
        rows = [[vars(record)[field.attname] for field in fields] for record in records]
        for index, field in enumerate(fields):
            if field.get_internal_type() in ("UUIDField", "ForeignKey", "DateTimeField", "JSONField"):
                for row in rows:
                    if row[index] is not None:
                        row[index] = field.get_db_prep_value(row[index], self.connection)
        return rows

    def _build_cte(self, writes: list[_Write], deletes: list[_Delete]) -> Statement:
        parts = [
            (_build_insert(model, self.connection.alias, is_upsert), _encode_records(records))
            for model, records, is_upsert in writes
        ] + [
            (f"DELETE FROM {model._meta.db_table} WHERE id = ANY(%s::uuid[])", format_uuid_array(keys))
            for model, keys in deletes
        ]
        texts, params = zip(*sorted(parts), strict=True)  # a fixed order limits the statements to prepare
        should_prepare = all(len(keys) <= MAX_PREPARED_ARRAY_SIZE for _, keys in deletes)
        return Statement(_join_statements(texts), params, should_prepare)


def _encode_records(records: Collection[Model]) -> str:
    values = [vars(record) for record in records]
    return orjson.dumps(values, default=lambda value: None if type(value) is ModelState else str(value)).decode()


@cache
def _join_statements(statements: tuple[str, ...]) -> str:
    return f"WITH {', '.join(f'w{index} AS ({sql})' for index, sql in enumerate(statements))} SELECT 1"


@cache
def _build_conditional_insert(models: tuple[type[Model], ...], alias: str, condition: str) -> str:
    inserts = [f"{_build_insert(model, alias, False)} WHERE (TABLE guard)" for model in models]
    ctes = ", ".join(f"w{index} AS ({sql})" for index, sql in enumerate(inserts))
    return f"WITH guard AS (SELECT {condition}), {ctes} TABLE guard"


@cache
def _get_defaults(model: type[Model]) -> dict[str, object]:
    return {field.attname: None if field.primary_key else field.get_default() for field in model._meta.concrete_fields}


@cache
def _get_written_fields(model: type[Model]) -> list[Field[Any, Any]]:
    return [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]


@cache
def _build_insert(model: type[Model], alias: str, is_upsert: bool) -> str:
    connection, table = get_connection(alias), model._meta.db_table
    columns = [str(field.column) for field in _get_written_fields(model)]
    column_list = ", ".join(map(connection.ops.quote_name, columns))
    if not get_backend(connection).supports_postgresql_syntax:
        sql = f"INSERT INTO {table} ({column_list}) VALUES ({build_placeholders(columns)})"
    else:
        target, selected = (f"{table} ({column_list})", column_list) if model._meta.auto_field else (table, "*")
        sql = f"INSERT INTO {target} SELECT {selected} FROM json_populate_recordset(NULL::{table}, %s)"
    updated = [column for column in columns if column not in _IMMUTABLE_COLUMNS.get(model, "id").split()]
    return f"{sql} {compat.get_upsert_clause(connection, updated)}" if is_upsert else sql
