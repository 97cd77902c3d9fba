"""Database defaults and options that affect the engine."""

import pytest
from django.core.checks import run_checks
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import OperationalError, connection, connections, transaction
from psycopg import IsolationLevel

from sagas.access.visibility import build_row_condition
from sagas.models import Run
from sagas.store.backends import set_default_options
from tests.apps.services_app.models import Archive, CodedPaper
from tests.apps.services_app.workflows import CodedFlow

pytestmark = pytest.mark.django_db(transaction=True)
requires_sqlite = pytest.mark.skipif(connection.vendor != "sqlite", reason="requires SQLite")
requires_server = pytest.mark.skipif(connection.vendor == "sqlite", reason="SQLite has no isolation levels")


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def get_check_ids(**options):
    return [message.id for message in run_checks(app_configs=[], **options) if message.id.startswith("sagas")]


@requires_sqlite
def test_sqlite_transaction_that_reads_first_can_still_write():
    writer = connections.create_connection("default")
    with transaction.atomic(), writer.cursor() as cursor:
        Archive.objects.count()
        cursor.execute("PRAGMA busy_timeout = 0")
        with pytest.raises(OperationalError, match="locked"):
            cursor.execute("BEGIN IMMEDIATE")
        Archive.objects.create()
    writer.close()

    assert Archive.objects.count() == 1


@requires_sqlite
@pytest.mark.parametrize("options", [{}, {"transaction_mode": "DEFERRED"}, {"transaction_mode": None, "timeout": 1}])
def test_sqlite_defaults_apply_only_to_unset_options(monkeypatch, options):
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", dict(options))

    set_default_options("default")

    assert connection.settings_dict["OPTIONS"] == {"transaction_mode": "IMMEDIATE", "timeout": 20} | options


@requires_server
@pytest.mark.parametrize(
    ("level", "expected"),
    [("read committed", []), ("repeatable read", ["sagas.E006"]), ("serializable", ["sagas.E006"])],
)
def test_isolation_level_in_settings_is_checked_without_query(monkeypatch, django_assert_num_queries, level, expected):
    value = level if connection.vendor == "mysql" else IsolationLevel[level.upper().replace(" ", "_")]
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", value)
    assert get_check_ids(databases=["default"]) == expected

    with django_assert_num_queries(0):
        assert get_check_ids() == expected


@requires_server
def test_isolation_level_of_server_is_checked(monkeypatch):
    assert get_check_ids(databases=["default"]) == []
    try:
        if connection.vendor == "mysql":
            monkeypatch.setitem(connection.settings_dict["OPTIONS"], "isolation_level", None)
            execute_sql("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        else:
            execute_sql("SET default_transaction_isolation = 'repeatable read'")

        assert get_check_ids(databases=["default"]) == ["sagas.E006"]
        with pytest.raises(SystemCheckError, match="E006"):
            call_command("sagas", "worker", "--until-idle", skip_checks=False)
    finally:
        connection.close()


@pytest.fixture(params=["utf8mb4_bin", "utf8mb4_nopad_bin"])
def distinct_keys(request):
    """Keys that differ only in ways that MariaDB's default collation ignores."""
    alter_sql = f"ALTER TABLE {CodedPaper._meta.db_table} MODIFY code varchar(40)"
    if connection.vendor == "mysql":
        execute_sql(f"{alter_sql} COLLATE {request.param}")
        request.addfinalizer(lambda: (execute_sql(f"DELETE FROM {CodedPaper._meta.db_table}"), execute_sql(alter_sql)))
    return ["pi_Ab", "pi_aB", "pi_áB", *(["pi_Ab "] if "nopad" in request.param else [])]


def test_keys_that_differ_in_case_accent_or_padding_have_separate_runs(distinct_keys):
    rows = [CodedPaper.objects.create(code=key) for key in distinct_keys]
    runs = [CodedFlow.start(row) for row in rows]

    CodedFlow.submit.send(rows[0])

    assert [CodedFlow.run_for(row) for row in rows] == runs
    assert [run.item.status for run in runs] == ["review"] + ["draft"] * (len(rows) - 1)
    condition = build_row_condition(CodedFlow.workflow_definition, CodedPaper.objects.filter(status="review"))
    assert list(Run.objects.filter(condition)) == runs[:1]
