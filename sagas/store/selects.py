"""SELECTs that the ORM compiles once per model, because building a query costs more than executing it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum
from functools import cache
from itertools import batched
from typing import Any, NamedTuple
from uuid import UUID

import orjson
from django.conf import settings
from django.db.models import Field, JSONField, Model, QuerySet, UUIDField

from sagas import compat
from sagas.store.backends import Connection, Rows, Statement, get_backend, get_connection

_MAX_PARAMS = 1000
# Each number of keys is a statement of its own.
_MAX_PREPARED_KEYS = 3
# A cached plan may scan a small table, and compare each of its rows with every key.
MAX_PREPARED_ARRAY_SIZE = 64


class Lock(Enum):
    NONE = 0
    WAIT = 1
    SKIP = 2


def get_lock_clause(connection: Connection, lock: Lock) -> str:
    if lock is Lock.NONE or not connection.features.has_select_for_update:
        return ""
    # NO KEY allows other transactions to insert rows that reference the locked one.
    no_key = connection.features.has_select_for_no_key_update
    return " " + connection.ops.for_update_sql(skip_locked=lock is Lock.SKIP, no_key=no_key)


def split_params[T](values: Iterable[T]) -> Iterator[tuple[T, ...]]:
    """Split ``values`` into groups that fit in one statement."""
    return batched(values, _MAX_PARAMS, strict=False)


def build_placeholders(values: Collection[object]) -> str:
    return ",".join(["%s"] * len(values))


def format_uuid_array(keys: Iterable[object]) -> str:
    """Return the text of a PostgreSQL array. orjson formats a UUID many times as fast as ``str()`` does."""
    return f"{{{orjson.dumps(list(keys), default=str)[1:-1].decode()}}}"


def _load_json(text: str, column: object, connection: Connection) -> object:
    return orjson.loads(text)


class Table[M: Model]:
    """All rows of a model, including those that its managers filter out."""

    def __init__(self, model: type[M], connection: Connection) -> None:
        self.model = model
        self.alias = connection.alias
        self._is_engine_model = model._meta.app_label == "sagas"
        self.sql, self.params, columns, self._converters = compat.compile_select(QuerySet(model).order_by(), connection)
        self.fields: dict[str, Field[Any, Any]] = {field.attname: field for field in columns}
        self.columns = {field.attname: sql for field, sql in columns.items()}
        self.attnames = list(self.columns)
        self.pk = model._meta.pk.attname
        self.pk_index = self.attnames.index(self.pk)
        self._uuid_attnames = {
            field.attname
            for field in columns
            if get_backend(connection).supports_postgresql_syntax
            and type(getattr(field, "target_field", field)) is UUIDField
        }
        for index, field in enumerate(columns):
            if self._is_engine_model and type(field) is JSONField and not field.null:  # lists of names and integers
                self._converters[index] = [_load_json], field

    def select_where_in(
        self,
        connection: Connection,
        attname: str,
        values: Collection[object],
        suffix: str = "",
        params: Sequence[object] = (),
        lock: Lock = Lock.NONE,
    ) -> Select[M]:
        """Select the rows whose ``attname`` is in ``values``. ``suffix`` is further SQL, which takes ``params``."""
        if not values:
            return Select(self, [])
        is_key_lock = lock is Lock.WAIT and attname == self.pk and self._is_engine_model
        hint = get_backend(connection).primary_key_hint if is_key_lock else ""
        prefix, suffix = f"{self.sql}{hint} WHERE {self.columns[attname]}", suffix + get_lock_clause(connection, lock)
        if len(values) > _MAX_PREPARED_KEYS and attname in self._uuid_attnames and {*map(type, values)} == {UUID}:
            sql = f"{prefix} = ANY(%s::uuid[]) {suffix}"
            should_prepare = len(values) <= MAX_PREPARED_ARRAY_SIZE and not self.params
            arrays = map(format_uuid_array, split_params(values))
            return Select(self, [Statement(sql, [*self.params, each, *params], should_prepare) for each in arrays])
        should_prepare = len(values) <= _MAX_PREPARED_KEYS and not self.params
        statements = [
            Statement(
                f"{prefix} IN ({build_placeholders(keys)}) {suffix}", [*self.params, *keys, *params], should_prepare
            )
            for keys in split_params(self.fields[attname].get_db_prep_value(value, connection) for value in values)
        ]
        return Select(self, statements)

    def convert(self, connection: Connection, raw: Sequence[Any]) -> Sequence[Any]:
        values = list(raw)
        for index, (converters, column) in self._converters.items():
            for converter in converters:
                values[index] = converter(values[index], column, connection)
        return values

    def convert_value(self, connection: Connection, attname: str, value: object) -> Any:
        converters, column = self._converters.get(self.attnames.index(attname), ((), None))
        for converter in converters:
            value = converter(value, column, connection)
        return value

    def build(self, connection: Connection, raw: Sequence[Any]) -> M:
        values = self.convert(connection, raw)
        if self._is_engine_model:
            return compat.create_record(self.model, dict(zip(self.attnames, values, strict=True)))
        return self.model.from_db(self.alias, self.attnames, values)


class Select[M: Model](NamedTuple):
    """A SELECT that has not been executed yet."""

    table: Table[M]
    statements: list[Statement]

    def read(self, connection: Connection) -> list[M]:
        return execute_selects(connection, self)[0]

    def read_raw(self, connection: Connection) -> Rows:
        return [raw for rows in get_backend(connection).execute(self.statements) for raw in rows]


def execute_selects(connection: Connection, *selects: Select[Any]) -> list[list[Any]]:
    """Execute ``selects`` in order, and return the instances of each."""
    statements = [statement for select in selects for statement in select.statements]
    return build_instances(connection, selects, get_backend(connection).execute(statements) if statements else ())


def build_instances(connection: Connection, selects: Iterable[Select[Any]], rows: Iterable[Rows]) -> list[list[Any]]:
    """``rows`` are the results of the statements of ``selects``."""
    results = iter(rows)
    return [
        [select.table.build(connection, raw) for _ in select.statements for raw in next(results)] for select in selects
    ]


def get_table[M: Model](connection: Connection, model: type[M]) -> Table[M]:
    return _create_table(model, connection.alias, settings.USE_TZ)


@cache
def _create_table(model: type[Model], alias: str, use_tz: bool) -> Table[Any]:
    """``use_tz`` is part of the cache key, because the converters depend on it and a test may override it."""
    return Table(model, get_connection(alias))
