"""The behavior of Django and other libraries that sagas/compat.py depends on."""

import ast
import asyncio
import copy
import pickle
import re
from functools import partial
from pathlib import Path
from uuid import uuid4

import greenlet
import pytest
from django.core.files.base import ContentFile
from django.db import connection, connections, models, transaction
from django.db.models.deletion import Collector
from django.tasks import TaskResult
from django.test import RequestFactory
from django.test.utils import CaptureQueriesContext, isolate_apps
from django_fsm import transition
from rest_framework.request import Request

from sagas import compat
from sagas.models import Run
from tests.apps.services_app.models import Archive, ConcurrentPaper, FsmPaper, FsmProxy, Paper, UuidPaper
from tests.apps.tenants.models import Expense

pytestmark = pytest.mark.django_db

PACKAGE = Path(compat.__file__).parent


@pytest.mark.django_db(transaction=True)
def test_commit_callbacks_can_be_counted_truncated_and_wrapped():
    calls = []
    with transaction.atomic():
        for name in ("first", "second", "third"):
            transaction.on_commit(partial(calls.append, name))
        assert compat.count_commit_callbacks(connection) == 3
        compat.truncate_commit_callbacks(connection, 2)
        compat.wrap_commit_callbacks(connection, lambda callback: lambda: (calls.append("wrapper"), callback()))

    assert calls == ["wrapper", "first", "wrapper", "second"]


@pytest.mark.django_db(transaction=True)
def test_cancelled_commit_callback_keeps_its_index():
    calls = []
    with transaction.atomic():
        for name in ("first", "second", "third"):
            transaction.on_commit(partial(calls.append, name))
        compat.cancel_commit_callbacks(connection, range(1, 2))
        assert compat.count_commit_callbacks(connection) == 3

    assert calls == ["first", "third"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_record_without_state_is_a_stored_instance(duplicate):
    run = duplicate(compat.create_record(Run, {"id": (key := uuid4())}))

    assert (run.pk, run._state.adding, run._state.db) == (key, False, "default")


def test_atomic_depth_counts_blocks_without_savepoints():
    depth = compat.get_atomic_depth(connection)

    with transaction.atomic(), transaction.atomic(savepoint=False):
        assert compat.get_atomic_depth(connection) == depth + 2


def test_every_cursor_creation_is_observed():
    new_connection, calls = connections.create_connection("default"), []
    compat.observe_cursor_creation(new_connection, lambda: calls.append("cursor"))
    try:
        new_connection.cursor().close()
        new_connection.cursor().close()
    finally:
        new_connection.close()

    assert len(calls) >= 2


def test_queryset_instance_is_owner_of_related_manager():
    archive = Archive.objects.create()

    assert compat.get_queryset_instance(archive.paper_set.filter(title="")) is archive
    assert compat.get_queryset_instance(Paper.objects.all()) is None


def test_related_caches_are_cleared(django_assert_num_queries):
    Paper.objects.create(archive=Archive.objects.create())
    archive, paper = Archive.objects.prefetch_related("paper_set").get(), Paper.objects.select_related("archive").get()

    compat.clear_related_caches(archive)
    compat.clear_related_caches(paper)

    with django_assert_num_queries(2):
        assert (list(archive.paper_set.all()), paper.archive) == ([paper], archive)


def test_http_request_is_unwrapped():
    request = RequestFactory().get("/")

    assert compat.get_http_request(Request(request)) is request


def test_compiled_select_and_converters_return_values_of_orm():
    paper = UuidPaper.objects.create(due="2027-01-01T00:00Z")
    sql, params, columns, converters = compat.compile_select(UuidPaper.objects.all(), connections["default"])
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        values = list(cursor.fetchone())
    for index, (functions, column) in converters.items():
        for function in functions:
            values[index] = function(values[index], column, connection)

    paper.refresh_from_db()
    assert values == [getattr(paper, field.attname) for field in columns]


def test_query_params_are_values_of_filters():
    assert tuple(compat.get_query_params(Paper.objects.filter(count=1).filter(title="draft"))) == (1, "draft")


def test_upsert_clause_updates_only_listed_columns():
    paper = Paper.objects.create(title="old", count=1)
    clause = compat.get_upsert_clause(connections["default"], ["title"])

    with connection.cursor() as cursor:
        sql = f"INSERT INTO {Paper._meta.db_table} (id, title, count, status) VALUES (%s, 'new', 2, '') {clause}"
        cursor.execute(sql, [paper.pk])

    assert Paper.objects.values_list("title", "count").get() == ("new", 1)


def test_created_instance_equals_instance_from_database():
    values = {field.attname: field.get_default() for field in Run._meta.concrete_fields}
    expected = Run.from_db("default", list(values), list(values.values()))

    actual = compat.create_instance(Run, values, "default")

    assert vars(actual._state) == vars(expected._state)
    assert {**vars(actual), "_state": None} == {**vars(expected), "_state": None}


@pytest.fixture
def model():
    """An untracked model on the table of ``Paper``."""
    with isolate_apps("tests.apps.services_app"):

        class Untracked(models.Model):
            title = models.CharField(max_length=100)
            count = models.IntegerField(default=0)
            status = models.CharField(max_length=20)

            class Meta:
                app_label, db_table = "services_app", Paper._meta.db_table

        yield Untracked


def test_model_hooks_are_called_once_and_can_omit_columns(model):
    calls = []

    def record_call(name, method, row, *args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    def omit_title(update, row, queryset, values):
        return update(queryset, {field: value for field, value in values.items() if field.name != "title"})

    row = model.objects.create(title="old", status="draft")
    for _ in range(2):
        save, refresh, clean = (partial(record_call, name) for name in ("save", "refresh", "clean"))
        compat.install_model_hooks(model, save, omit_title, refresh, clean)
    row.title, row.count = "new", 1

    row.save()
    row.refresh_from_db()
    row.full_clean()

    assert (calls, row.title, row.count) == (["save", "refresh", "clean"], "old", 1)
    assert compat.has_default_save(row)


@pytest.mark.parametrize("name", ["save", "save_base", "_save_table", "_do_update"])
def test_override_of_each_method_that_save_calls_is_detected(model, name):
    row, calls = model.objects.create(), []

    def record_call(*args, **kwargs):
        calls.append(name)
        return getattr(models.Model, name)(*args, **kwargs)

    setattr(model, name, record_call)
    row.save()

    assert (calls, compat.has_default_save(row)) == ([name], False)


def test_delete_hook_is_called_for_model_and_subclasses_and_is_not_a_field(model):
    class EarlierProxy(model):
        class Meta:
            app_label, proxy = "services_app", True

    fields, collected = model._meta.get_fields(), []
    for _ in range(2):
        compat.install_delete_hook(model, lambda rows: collected.append(type(rows[0])))

    class LaterProxy(EarlierProxy):
        class Meta:
            app_label, proxy = "services_app", True

    for each in (model, EarlierProxy, LaterProxy):
        each.objects.create()
        each.objects.all().delete()

    assert collected == [model, EarlierProxy, LaterProxy]
    assert model._meta.get_fields() == LaterProxy._meta.get_fields() == fields
    assert Collector.add.__module__ == Collector.can_fast_delete.__module__ == Collector.__module__


def test_fsm_transitions_are_collected_for_subclasses(monkeypatch):
    field = FsmPaper._meta.get_field("status")
    monkeypatch.setattr(field, "transitions", {})
    monkeypatch.setattr(FsmPaper, "shred", transition(field, "*", "shredded")(lambda row: None), raising=False)

    assert compat.can_collect_fsm_transitions(field)
    compat.collect_fsm_transitions(field, FsmPaper)

    assert "shred" in field.transitions[FsmProxy]


def test_fsm_initial_state_is_reset():
    row = ConcurrentPaper.objects.create()
    ConcurrentPaper.objects.update(status="review")
    vars(row)["status"] = "review"

    compat.reset_fsm_initial_state(row)
    row.title = "saved"
    row.save()

    assert ConcurrentPaper.objects.get().title == "saved"


@pytest.mark.django_db
def test_preserve_transaction_state_discards_callbacks_and_rollback_request():
    with compat.preserve_transaction_state(connection):
        transaction.on_commit(print)
        transaction.set_rollback(True)
    assert (compat.count_commit_callbacks(connection), transaction.get_rollback()) == (0, False)


@pytest.mark.django_db(transaction=True)
@pytest.mark.skipif(connection.vendor != "postgresql", reason="concerns psycopg and autocommit")
def test_atomic_block_without_autocommit_does_not_commit():
    with transaction.atomic():
        assert compat.will_commit_on_exit(connection)
    transaction.set_autocommit(False)
    try:
        with transaction.atomic():
            assert not compat.will_commit_on_exit(connection)
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@pytest.mark.django_db(transaction=True)
@pytest.mark.skipif(connection.vendor != "postgresql", reason="concerns psycopg")
def test_wait_for_results_returns_one_result_per_statement():
    connection.ensure_connection()
    connection.connection.pgconn.send_query(b"SELECT 1; SELECT 2")

    assert [result.get_value(0, 0) for result in compat.wait_for_results(connection.connection)] == [b"1", b"2"]


@pytest.mark.django_db(transaction=True)
@pytest.mark.skipif(connection.vendor != "postgresql", reason="concerns psycopg")
def test_adapter_tables_change_when_adapter_is_registered():
    connection.close()
    connection.cursor().close()
    driver = connection.connection
    tables = compat.get_adapter_tables(driver)
    assert compat.get_adapter_tables(driver) == tables

    driver.adapters.register_loader("numeric", driver.adapters.get_loader(driver.adapters.types["text"].oid, 0))

    assert compat.get_adapter_tables(driver) != tables
    connection.close()


@pytest.mark.skipif(connection.vendor != "postgresql", reason="concerns psycopg")
def test_wrapped_cursor_is_observed_and_logged():
    class Cursor(compat.LoggedCursor):
        def execute(self, sql, params):
            self.query = b"bound query"

    observed = []

    def observe_sql(execute, sql, *args):
        observed.append(sql)
        return execute(sql, *args)

    with CaptureQueriesContext(connection) as queries, connection.execute_wrapper(observe_sql):
        compat.wrap_cursor(connections["default"], Cursor()).execute("query", [])

    assert (observed, [query["sql"] for query in queries]) == (["query"], ["bound query"])


def test_transaction_of_test_case_is_recognized():
    assert compat.is_in_test_case(connection)


@pytest.mark.django_db(transaction=True)
def test_ordinary_transaction_is_not_that_of_test_case():
    with transaction.atomic():
        assert not compat.is_in_test_case(connection)


def test_each_greenlet_has_its_own_event_loop_and_task():
    async def get_task():
        return asyncio.current_task()

    async def switch_greenlet():
        task = asyncio.current_task()
        other_task = greenlet.greenlet(lambda: asyncio.run(get_task())).switch()
        assert other_task.get_loop() is not asyncio.get_running_loop()
        assert asyncio.current_task() is task

    previous_tracer = greenlet.gettrace()
    compat.make_asyncio_greenlet_local()
    try:
        asyncio.run(switch_greenlet())
    finally:
        greenlet.settrace(previous_tracer)


def test_assigned_file_is_not_stored_until_its_row_is_saved(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    expense = Expense(receipt=ContentFile(b"scan", "scan.txt"))
    assert not compat.is_file_stored(expense.receipt)
    expense.save()
    assert compat.is_file_stored(expense.receipt)


# Documented by Django or by the standard library, in spite of the underscore.
DOCUMENTED_NAMES = {
    "_exit",
    "_fields",
    "_meta",
    "_state",
    "_default_manager",
    "_base_manager",
    "_asdict",
    "_replace",
    "_getframe",
}
# A method of Celery, and a type alias that exists only in django-stubs.
OTHER_NAMES = {"_get_current_object", "_StrOrPromise"}
UNDOCUMENTED_NAMES = {
    *("run_on_commit", "atomic_blocks", "savepoint_ids", "commit_on_exit", "needs_rollback", "create_cursor"),
    *("get_compiler", "on_conflict_suffix_sql", "private_fields"),
}


def find_private_names(source):
    """Return the private attributes and imports that ``source`` uses and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr")]
    used = {
        *(node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls")),
        *(argument.value for node in calls for argument in node.args[1:2] if isinstance(argument, ast.Constant)),
        *(node.name.rpartition(".")[2] for node in nodes if isinstance(node, ast.alias)),
    }
    defined = {
        *(node.name for node in nodes if isinstance(node, ast.FunctionDef)),
        *(node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"),
    }
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    return (private - defined - DOCUMENTED_NAMES - OTHER_NAMES) | (used & UNDOCUMENTED_NAMES)


def test_private_names_are_used_only_in_compat():
    sources = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}

    names_by_file = {str(path): names for path, source in sources.items() if (names := find_private_names(source))}

    assert {"_request", "_update_initial_state", "run_on_commit"} <= names_by_file.pop("compat.py")
    assert names_by_file == {}


def test_only_backends_and_migrations_test_database_vendor():
    directories = {path.parent for path in PACKAGE.rglob("*.py") if re.search(r"\.vendor\b", path.read_text())}

    assert directories == {PACKAGE / "store" / "backends", PACKAGE / "migrations"}


def test_task_result_returns_value_that_was_set():
    fields = dict.fromkeys(("task", "id", "enqueued_at", "started_at", "finished_at", "last_attempted_at", "backend"))
    result = TaskResult(status="SUCCESSFUL", args=[], kwargs={}, errors=[], worker_ids=[], **fields)

    compat.set_task_return_value(result, 5)

    assert result.return_value == 5
