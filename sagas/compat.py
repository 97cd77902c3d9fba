"""Every use of a private name of Django or another library. tests/test_compat.py has the contract tests."""

import asyncio
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial, wraps
from importlib import import_module
from inspect import signature
from operator import attrgetter
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal

from django.core.exceptions import FieldDoesNotExist
from django.db import router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper
from django.db.models import F, Field, ForeignObjectRel, Lookup, Model, QuerySet
from django.db.models.base import ModelState
from django.db.models.constants import OnConflict
from django.db.models.expressions import BaseExpression, Col, ColPairs, Ref
from django.db.models.fields.files import FieldFile
from django.db.models.query import ModelIterable, RawModelIterable
from django.db.models.sql import AggregateQuery, Query
from django.db.models.sql.compiler import SQLCompiler, SQLDeleteCompiler, SQLUpdateCompiler
from django.db.models.sql.constants import MULTI, SINGLE
from django.db.models.sql.where import ExtraWhere
from django.http import HttpRequest
from django.utils.timezone import now as django_now
from django.utils.tree import Node
lazy import greenlet
lazy from psycopg import generators as psycopg_generators

type Callback = Callable[[], object]
type Hook = Callable[..., Any]
type ColumnValues = dict[Field[Any, Any], object]
type Update = Callable[[QuerySet[Any], ColumnValues], object]

_hooked_models: set[type[Model]] = set()
_models_with_save_hook: set[type[Model]] = set()
_wrapped_methods: dict[Hook, Hook] = {}  # by wrapper
_get_save_methods = attrgetter("save", "save_base", "_save_table", "_do_update")


def count_commit_callbacks(connection: BaseDatabaseWrapper) -> int:
    return len(connection.run_on_commit)


def truncate_commit_callbacks(connection: BaseDatabaseWrapper, count: int) -> None:
    """Discard all ``on_commit()`` callbacks but the first ``count``."""
    del connection.run_on_commit[count:]


def cancel_commit_callbacks(connection: BaseDatabaseWrapper, indexes: range) -> None:
    """Disable these ``on_commit()`` callbacks. The later ones keep their indexes."""
    for index in indexes:
        connection.run_on_commit[index] = (set(), lambda: None, False)


def wrap_commit_callbacks(connection: BaseDatabaseWrapper, wrapper: Callable[[Callback], Callback]) -> None:
    entries: list[Any] = connection.run_on_commit
    entries[:] = [(savepoint_ids, wrapper(callback), robust) for savepoint_ids, callback, robust in entries]


@contextmanager
def preserve_transaction_state(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Discard the ``on_commit()`` callbacks that the block registers, and a rollback that it requests."""
    callback_count, needs_rollback = count_commit_callbacks(connection), connection.needs_rollback
    try:
        yield
    finally:
        truncate_commit_callbacks(connection, callback_count)
        connection.needs_rollback = needs_rollback


def will_commit_on_exit(connection: BaseDatabaseWrapper) -> bool:
    """Return false if the outermost atomic block was entered with autocommit off."""
    return connection.commit_on_exit


def wait_for_results(driver: Any) -> list[Any]:
    """Return the results of the query that was sent on a psycopg connection. It cooperates with gevent and Ctrl-C."""
    results: list[Any] = driver.wait(psycopg_generators.execute(driver.pgconn))
    return results


def get_adapter_tables(driver: Any) -> list[object]:
    """Once a cursor has been created, registering an adapter replaces one of these."""
    return [*driver.adapters._loaders, *driver.adapters._dumpers.values()]


def create_driver_cursor(connection: BaseDatabaseWrapper) -> Any:
    """Return an unwrapped cursor, which has Django's loader for the connection's time zone."""
    return connection.create_cursor()


class LoggedCursor:
    """A driver's cursor, as far as Django's query log is concerned."""

    query = b""

    @property
    def _query(self) -> object:
        return self


def wrap_cursor(connection: BaseDatabaseWrapper, cursor: LoggedCursor) -> CursorWrapper:
    """Return ``cursor`` with the execute wrappers, logging and error translation of ``connection.cursor()``."""
    wrapper: CursorWrapper = connection._prepare_cursor(cursor)  # type: ignore[attr-defined]
    return wrapper


def is_in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Return whether the transaction is that of a ``TestCase``, which never commits."""
    return any(vars(block)["_from_testcase"] for block in connection.atomic_blocks[:1])


def get_atomic_depth(connection: BaseDatabaseWrapper) -> int:
    return len(connection.atomic_blocks)


def observe_cursor_creation(connection: BaseDatabaseWrapper, observer: Callback) -> None:
    """Call ``observer`` for each new cursor, including those whose ``callproc()`` bypasses execute wrappers."""
    create_cursor = connection.create_cursor

    def create_observed_cursor(name: str | None = None) -> object:
        observer()
        return create_cursor(name)

    vars(connection)["create_cursor"] = create_observed_cursor


def get_queryset_instance(queryset: QuerySet[Any]) -> Model | None:
    """Return the row whose related manager created ``queryset``."""
    instance: Model | None = vars(queryset)["_hints"].get("instance")
    return instance


def clear_related_caches(row: Model) -> None:
    row._state.fields_cache.clear()
    vars(row).pop("_prefetched_objects_cache", None)


def get_http_request(request: Any) -> HttpRequest:
    """Return the request that a REST framework request wraps. Authentication has set its ``user``."""
    http_request: HttpRequest = request._request
    return http_request


def compile_select(
    queryset: QuerySet[Any], connection: BaseDatabaseWrapper
) -> tuple[str, Sequence[object], dict[Field[Any, Any], str], dict[int, Any]]:
    """Return the SQL, its parameters, each field's column, and ``(converters, column)`` by column index."""
    compiler = queryset.query.get_compiler(connection=connection)
    sql, params = compiler.as_sql()
    columns = {column.target: column_sql for column, (column_sql, _), _ in compiler.select}
    return sql, params, columns, compiler.get_converters([column for column, _, _ in compiler.select])


def get_query_params(queryset: QuerySet[Any]) -> Sequence[object]:
    return tuple(queryset.query.clone().get_compiler(queryset.db).as_sql()[1])


def get_upsert_clause(connection: BaseDatabaseWrapper, columns: Sequence[str]) -> str:
    """Return the suffix that makes an INSERT update ``columns`` of the row with the same ``id``."""
    return connection.ops.on_conflict_suffix_sql((), OnConflict.UPDATE, columns, ["id"])


def create_instance[M: Model](model: type[M], values: dict[str, Any], alias: str) -> M:
    """Create a stored instance from ``values``, by attname, without the cost of ``Model.__init__()``."""
    state = values["_state"] = ModelState()
    state.adding = False
    state.db = alias
    return create_record(model, values)


def create_record[M: Model](model: type[M], values: dict[str, Any]) -> M:
    """Like ``create_instance()``, but ``values`` must have a ``_state`` unless ``model`` has ``LazyStateMixin``."""
    instance = model.__new__(model)
    instance.__dict__ = values
    return instance


class LazyStateMixin:
    """A pass creates the engine's records in large numbers, and seldom needs their ``ModelState``."""

    if not TYPE_CHECKING:

        @cached_property
        def _state(self):
            state = ModelState()
            state.adding, state.db = False, router.db_for_write(type(self))
            return state

        def __getstate__(self):
            vars(self)["_state"] = self._state
            return super().__getstate__()


def copy_record[M: Model](record: M) -> M:
    """Return a shallow copy of one of the engine's records, at less cost than ``copy.copy()``."""
    return create_record(type(record), dict(vars(record)))


def install_model_hooks(model: type[Model], save: Hook, update: Hook, refresh: Hook, clean: Hook) -> None:
    """Wrap four methods of ``model``, once. Each hook takes the wrapped method, the row and the method's arguments.

    ``update`` takes an ``Update``, the row, a queryset and the ``ColumnValues`` that ``save()`` is about to write.
    """

    def adapt_update(
        inner: Hook, row: Model, base_qs: Any, using: str, pk_val: object, values: Any, *args: Any, **kwargs: Any
    ) -> object:
        def execute_update(queryset: QuerySet[Any], columns: ColumnValues) -> object:
            return inner(
                queryset, using, pk_val, [(key, None, value) for key, value in columns.items()], *args, **kwargs
            )

        return update(execute_update, row, base_qs, {field: value for field, _, value in values})

    if _hooked_models.isdisjoint(model.__mro__):
        _hooked_models.add(model)
        hooks = {"save_base": save, "_do_update": adapt_update, "refresh_from_db": refresh, "clean_fields": clean}
        for name, hook in hooks.items():
            wrap_method(model, name, hook)


def install_save_hook(model: type[Model], hook: Hook) -> None:
    """Wrap ``save()`` outside every override of it, in ``model`` and its subclasses."""
    for each in iter_subclasses(model):
        if each not in _models_with_save_hook and (each is model or "save" in vars(each)):
            _models_with_save_hook.add(each)
            wrap_method(each, "save", hook)


def wrap_method(cls: type, name: str, hook: Hook) -> None:
    """Make the method call ``hook`` with the original bound method, the instance and the arguments."""
    own_method = vars(cls).get(name)

    @wraps(getattr(cls, name))
    def call_hook(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = own_method.__get__(instance) if own_method else getattr(super(cls, instance), name)
        return hook(inner, instance, *args, **kwargs)

    _wrapped_methods[call_hook] = getattr(cls, name)
    setattr(cls, name, call_hook)


def has_default_save(row: Model) -> bool:
    """Return whether no code, apart from the hooks above, overrides a method that ``row.save()`` calls."""
    return "save" not in vars(row) and _are_same_methods(_get_save_methods(type(row)), _get_save_methods(Model))


@lru_cache(maxsize=1000)
def _are_same_methods(methods: tuple[Hook, ...], expected: tuple[Hook, ...]) -> bool:
    return tuple(map(_unwrap_hooks, methods)) == expected


def has_default_refresh(model: type[Model]) -> bool:
    """Return false if code other than these hooks observes ``refresh_from_db()``, as a field tracker does."""
    return _unwrap_hooks(model.refresh_from_db) is Model.refresh_from_db


@cache
def loads_subclasses(model: type[Model]) -> bool:
    """Return whether the base manager builds instances in its own way, as that of django-polymorphic does."""
    return model._base_manager.all()._iterable_class is not ModelIterable


@cache
def get_save_options(model: type[Model]) -> dict[str, Any]:
    """Without this argument, the ``save()`` of django-safedelete restores a deleted row."""
    methods = [_unwrap_hooks(vars(each)["save"]) for each in model.__mro__ if "save" in vars(each)]
    is_accepted = any("keep_deleted" in signature(each, annotation_format=Format.STRING).parameters for each in methods)
    return {"keep_deleted": True} if is_accepted else {}


def set_history_user(row: Model, user: object) -> None:
    """Tell django-simple-history who changes ``row``. With ``None``, it asks its middleware."""
    if isinstance(user, Model) and hasattr(row._meta, "simple_history_manager_attribute"):
        vars(row)["_history_user"] = user
    else:
        vars(row).pop("_history_user", None)


def _unwrap_hooks(method: Hook) -> Hook:
    return _unwrap_hooks(_wrapped_methods[method]) if method in _wrapped_methods else method


def install_delete_hook(model: type[Model], hook: Callable[[Sequence[Model]], None]) -> None:
    """Call ``hook`` with the rows of ``model``, or of a subclass, that a deletion collects."""
    for each in iter_subclasses(model):
        _DeleteHook(hook).contribute_to_class(each, _DeleteHook.name)


class _DeleteHook:
    """A private field, as ``GenericRelation`` is. It disables fast deletes, and new subclasses inherit it."""

    name = "sagas_delete_hook"
    is_relation = editable = False

    def __init__(self, hook: Callable[[Sequence[Model]], None]) -> None:
        self.hook = hook

    def contribute_to_class(self, model: type[Model], name: str) -> None:
        options: Any = model._meta
        if not options.abstract and not any(isinstance(field, _DeleteHook) for field in options.private_fields):
            options.private_fields.append(self)
            # Code that iterates over get_fields() expects real fields.
            get_fields = options._get_fields
            options._get_fields = lambda **kwargs: tuple(field for field in get_fields(**kwargs) if field is not self)

    def bulk_related_objects(self, rows: Sequence[Model], using: str) -> list[Model]:
        self.hook(rows)
        return []


def iter_subclasses[M: Model](model: type[M]) -> Iterator[type[M]]:
    """Yield ``model`` and its descendants."""
    yield model
    for subclass in model.__subclasses__():
        yield from iter_subclasses(subclass)


def collect_fsm_transitions(field: Field[Any, Any], model: type[Model]) -> None:
    for each in iter_subclasses(model):
        field._collect_transitions(sender=each)  # type: ignore[attr-defined]


def can_collect_fsm_transitions(field: Field[Any, Any]) -> bool:
    return hasattr(field, "_collect_transitions")


def reset_fsm_initial_state(row: Model) -> None:
    """Tell django-fsm's ``ConcurrentTransitionMixin`` that the status of ``row`` is the stored one."""
    if update_initial_state := getattr(row, "_update_initial_state", None):
        update_initial_state()


def make_asyncio_greenlet_local() -> None:
    """Give each greenlet of this thread its own running event loop and current task.

    asyncio stores both per OS thread. Under gevent, every greenlet would see the loop of an ``async def`` activity,
    so Django would reject its queries and no second loop could start.
    """
    swap_task = vars(asyncio.tasks)["_swap_current_task"]

    def switch_state(event: Literal["switch", "throw"], greenlets: tuple[greenlet.greenlet, greenlet.greenlet]) -> None:
        origin, target = greenlets
        if (loop := asyncio._get_running_loop()) is not None:
            vars(origin)["sagas_asyncio_state"] = loop, swap_task(loop, None)
        loop, task = vars(target).pop("sagas_asyncio_state", (None, None))
        asyncio._set_running_loop(loop)
        if loop is not None:
            swap_task(loop, task)
        if previous_tracer is not None:
            previous_tracer(event, greenlets)

    previous_tracer = greenlet.settrace(switch_state)


def is_file_stored(file: FieldFile) -> bool:
    """Return false for an upload that was assigned to a file field and has not been saved yet."""
    return bool(vars(file)["_committed"])


def exclude_from_cacheops(models: Iterable[type[Model]]) -> None:
    """Override the ``CACHEOPS`` setting, which django-cacheops may have read already."""
    profiles = import_module("cacheops.conf").prepare_profiles()
    profiles.update({model._meta.label_lower: None for model in models})


# Recording a body's reads


@cache
def install_read_hooks(read: Hook, iterate: Hook, evaluate: Hook, now: Hook) -> None:
    """Wrap the ORM's reads and the clock. Each hook takes the wrapped callable first.

    ``read`` takes a compiler and its arguments, ``iterate`` an iterable of instances, and ``evaluate`` a queryset.
    """
    wrap_method(SQLCompiler, "execute_sql", read)
    wrap_method(ModelIterable, "__iter__", iterate)
    wrap_method(RawModelIterable, "__iter__", iterate)
    wrap_method(QuerySet, "_fetch_all", evaluate)
    # Replacing the code, and not the attribute, also covers `from django.utils.timezone import now` and field defaults.
    namespace = django_now.__globals__
    namespace["_sagas_now"] = partial(now, FunctionType(django_now.__code__, namespace))
    django_now.__code__ = (lambda: _sagas_now()).__code__  # type: ignore[name-defined]  # noqa: F821


def is_evaluated(queryset: QuerySet[Any]) -> bool:
    return queryset._result_cache is not None


def reset_queryset(queryset: QuerySet[Any]) -> None:
    vars(queryset).update(_result_cache=None, _prefetch_done=False)


def save_related_caches(row: Model) -> Callback:
    """Return a function that restores the related and prefetched rows that ``row`` has now."""
    related, prefetched = dict(row._state.fields_cache), dict(vars(row).get("_prefetched_objects_cache", {}))

    def restore() -> None:
        row._state.fields_cache = related
        vars(row)["_prefetched_objects_cache"] = prefetched

    return restore


def install_instance_hooks(model: type[Model], get_observer: Callable[[int], Any]) -> None:
    """Route four methods of each instance of ``model`` to the observer that ``get_observer(id(instance))`` returns.

    Its methods ``assign``, ``save``, ``refresh`` and ``update`` take the wrapped method, the row and the arguments.
    """
    if "__setattr__" not in vars(model) or vars(model)["__setattr__"] not in _wrapped_methods:
        set_attribute: Hook = model.__setattr__

        # This is called for every field of every new instance, so it avoids the generic wrapper.
        def assign(row: Model, name: str, value: object) -> None:
            if (observer := get_observer(id(row))) is None or row.__class__ is not model:
                set_attribute(row, name, value)
            else:
                observer.assign(set_attribute, row, name, value)

        _wrapped_methods[assign] = set_attribute
        model.__setattr__ = assign  # type: ignore[assignment]
    for name, hook_name in (("save", "save"), ("refresh_from_db", "refresh"), ("_do_update", "update")):
        # Checked on each call, because ending a mock.patch() can remove the wrapper.
        if getattr(vars(model).get(name), "observed_model", None) is not model:
            wrap_method(model, name, partial(_call_observer, model, get_observer, hook_name))
            vars(model)[name].observed_model = model


def _call_observer(
    model: type[Model],
    get_observer: Callable[[int], Any],
    name: str,
    inner: Hook,
    row: Model,
    /,
    *args: Any,
    **kwargs: Any,
) -> object:
    if (observer := get_observer(id(row))) is None or row.__class__ is not model:
        return inner(*args, **kwargs)
    if name != "update":
        return getattr(observer, name)(inner, row, *args, **kwargs)
    queryset, using, pk_val, values, update_fields, *rest = args

    def execute_update(columns: ColumnValues) -> object:
        triples = [(field, None, value) for field, value in columns.items()]
        return inner(queryset, using, pk_val, triples, update_fields, *rest, **kwargs)

    return observer.update(execute_update, row, {field: value for field, _, value in values}, update_fields is not None)


def set_class(row: Model, cls: type[Model]) -> None:
    object.__setattr__(row, "__class__", cls)


@cache
def get_lazy_class(model: type[Model], load: Callable[[Model], None]) -> type[Model]:
    """Return a subclass whose instances call ``load`` before any attribute but the primary key is used.

    Unlike a row with deferred fields, such a row is complete for ``save()``, ``vars()``, copies and descriptors.
    """
    passive_names = frozenset(("_meta", "_state", "pk", "_get_pk_val", "_is_pk_set", model._meta.pk.attname))

    def get_attribute(row: Model, name: str) -> object:
        if name == "__class__":
            return model
        if name in passive_names:
            return object.__getattribute__(row, name)
        load(row)
        return getattr(row, name)

    def set_attribute(row: Model, name: str, value: object) -> None:
        load(row)
        setattr(row, name, value)

    namespace = {"__getattribute__": get_attribute, "__setattr__": set_attribute, "__module__": model.__module__}
    # ModelBase.__new__() would register the subclass as a model.
    return type.__new__(type(model), model.__name__, (model,), {**namespace, "__slots__": ()})


class OrmRead:
    """A SELECT of the ORM, described without its SQL. Model and field names are enclosed by ``NAME_DELIMITER``."""

    NAME_DELIMITER = "\x01"
    # The attributes, other than source expressions, that distinguish two expressions of one class.
    _ATTRIBUTES = (
        "value",
        "sql",
        "params",
        "connector",
        "key_name",
        "kind",
        "tzinfo",
        "descending",
        "distinct",
        "extra",
    )

    def __init__(self, compiler: Any, result_type: str, describe_value: Callable[[object], str]) -> None:
        self._compiler = compiler
        self._is_single = result_type == SINGLE
        self._describe_value = describe_value
        self.alias: str = compiler.connection.alias
        self.table: str = compiler.query.model._meta.db_table if compiler.query.model else ""
        self._rename: Callable[[str], str] = str

    @staticmethod
    def is_read(compiler: object, result_type: str) -> bool:
        return result_type in (MULTI, SINGLE) and not isinstance(compiler, SQLUpdateCompiler | SQLDeleteCompiler)

    def get_key(self, rename: Callable[[str], str] = str) -> str:
        """Describe the query. ``rename`` replaces the names in a description."""
        self._rename = rename
        try:
            return rename(self._describe_query(self._compiler.query, ()))
        finally:
            self._rename = str

    def iter_chunks(self, result: Any) -> Iterator[Sequence[Sequence[object]]]:
        return iter([[result]] if result else []) if self._is_single else iter(result)

    def build_result(self, chunks: Iterable[Sequence[Sequence[object]]]) -> object:
        return next((row for chunk in chunks for row in chunk), None) if self._is_single else chunks

    def get_columns(self) -> list[str]:
        """Describe the selected columns, and prepare the compiler to convert their values."""
        return [self._describe(column, (self._compiler.query,)) for column in self._get_select()]

    def defer_columns(self, indexes: Iterable[int]) -> bool:
        """Defer the fields of these columns, and return true, if the query loads instances that can do without them."""
        query, select = self._compiler.query, self._get_select()
        columns = [select[index] for index in indexes]
        is_deferrable = all(type(column) is Col and not column.target.primary_key for column in columns)
        if not (is_deferrable and query.default_cols and query.deferred_loading[1]):
            return False
        paths = [[*self._get_join_fields(column.alias, (query,)), column.target] for column in columns]
        self._compiler.query, self._compiler.select = query.chain(), None
        # The link to a parent model is not part of a lookup.
        names = (
            [field.name for field in path if not getattr(field.remote_field, "parent_link", False)] for path in paths
        )
        self._compiler.query.add_deferred_loading(map("__".join, names))
        return True

    def get_default(self, index: int) -> object:
        """Return the value that a migration gave a new column of ``values()``. Raise if the query named the column."""
        query, column = self._compiler.query, self._get_select()[index]
        if query.default_cols or type(column) is not Col or len(query.select) < len(query.model._meta.concrete_fields):
            raise LookupError(index)
        return column.target.get_db_prep_save(column.target.get_default(), self._compiler.connection)

    def _get_select(self) -> list[Any]:
        compiler, query = self._compiler, self._compiler.query
        if isinstance(query, AggregateQuery):
            return list(query.annotation_select.values())
        if compiler.select is None:
            reference_counts = query.alias_refcount.copy()
            compiler.setup_query()
            query.reset_refcounts(reference_counts)
        columns = [column for column, _, _ in compiler.select[: compiler.col_count]]
        return [part for column in columns for part in (column.get_cols() if type(column) is ColPairs else (column,))]

    def _describe_query(self, query: Any, outer_queries: tuple[Any, ...]) -> str:
        if isinstance(query, AggregateQuery):
            return f"aggregate {self._describe_query(query.inner_query, outer_queries)}"
        queries, options = (query, *outer_queries), query.model and query.model._meta
        parts = [
            query.where,
            query.combined_queries,
            () if query.default_cols or not isinstance(query.group_by, tuple) else query.group_by,
            [self._describe_ordering(options, each) if type(each) is str else each for each in query.order_by],
            # The default columns of a subquery change with the model, so only those that it names are described.
            query.select if outer_queries and not query.default_cols else (),
        ]
        flags = (
            query.default_cols,
            query.distinct,
            query.standard_ordering,
            query.combinator,
            query.low_mark,
            query.high_mark,
        )
        return f"{_describe_model(options.concrete_model) if options else ''}{flags}{self._describe(parts, queries)}"

    def _describe_ordering(self, options: Any, ordering: str) -> str:
        parts = ["-"] * ordering.startswith("-")
        for name in ordering.removeprefix("-").split("__"):
            try:
                field = options.get_field(name)
                parts.append(_describe_field(field))
                options = (field.related_model or field.model)._meta
            except FieldDoesNotExist:
                parts.append(name)
        return _Description("".join(parts))

    def _describe(self, node: Any, queries: tuple[Any, ...]) -> str:
        cls = type(node)
        if cls is Col:
            path = "".join(map(_describe_field, self._get_join_fields(node.alias, queries)))
            return path + _describe_field(node.target)
        if cls is list or cls is tuple:
            return f"({','.join([self._describe(each, queries) for each in node])})"
        if cls is _Description:
            return str(node)
        if isinstance(node, Node):
            # Q() sorts its keywords, so renaming a field can reorder the conditions.
            children = sorted((self._describe(each, queries) for each in node.children), key=self._rename)
            return f"{node.connector}{node.negated}({','.join(children)})"
        if isinstance(node, Lookup):
            # The order of an `in` list may be that of a set, which varies by process.
            is_list = node.lookup_name == "in" and isinstance(node.rhs, Collection)
            rhs = (
                sorted(self._describe(each, queries) for each in node.rhs)
                if is_list
                else [self._describe(node.rhs, queries)]
            )
            return f"{self._describe(node.lhs, queries)}{node.lookup_name}({','.join(rhs)})"
        if isinstance(node, Query):
            return self._describe_query(node, queries)
        if cls is Ref:
            return self._describe(node.source, queries)
        if isinstance(node, F):
            return self._describe_ordering(queries[0].model._meta, vars(node)["name"])
        if isinstance(node, BaseExpression):
            values = [vars(node)[name] for name in self._ATTRIBUTES if name in vars(node)]
            return (
                f"{cls.__name__}{self._describe(node.get_source_expressions(), queries)}{self._describe_value(values)}"
            )
        return self._describe_value((node.sqls, node.params) if cls is ExtraWhere else node)

    def _get_join_fields(self, alias: str | None, queries: tuple[Any, ...]) -> list[Any]:
        for query in queries:
            if (join := query.alias_map.get(alias)) is not None:
                return (
                    [*self._get_join_fields(join.parent_alias, queries), join.join_field] if join.parent_alias else []
                )
        return []


class _Description(str):
    """Text that describes a node already."""


@cache
def _describe_model(model: Any) -> str:
    if owner := model._meta.auto_created:  # the table of a ManyToManyField is named after that field
        return next(_describe_field(field) for field in owner._meta.many_to_many if field.remote_field.through is model)
    return f"{OrmRead.NAME_DELIMITER}{model._meta.label_lower}{OrmRead.NAME_DELIMITER}"


@cache
def _describe_field(field: Any) -> str:
    if isinstance(field, ForeignObjectRel):
        return f"<{_describe_field(field.field)}"
    if not hasattr(field, "model"):  # an output field, or the join of a GenericRelation
        return _describe_field(field.field) if hasattr(field, "field") else type(field).__name__
    if (options := field.model._meta).auto_created:
        return f"{_describe_model(field.model)}{options.fields.index(field)}"
    return f"{OrmRead.NAME_DELIMITER}{options.label_lower}.{field.name}{OrmRead.NAME_DELIMITER}"


def replace_cursor(cursor_wrapper: Any, cursor: object) -> None:
    """Make a cursor of Django fetch its rows from ``cursor``."""
    cursor_wrapper.cursor = cursor


def set_task_return_value(result: object, value: object) -> None:
    """A ``TaskResult`` is frozen, and its constructor takes no return value."""
    object.__setattr__(result, "_return_value", value)
