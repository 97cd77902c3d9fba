"""Data that the release (commit 372d8f5, format 1) wrote is migrated, and its runs finish as on the release.

shop/scenarios.py defines the cases and their expected effects, and generate_dump.py writes dump.json.
"""

import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from django.db import connection, connections

from .shop.dump import get_rows, read_dump

DUMP = read_dump()
TABLES = DUMP["tables"]
RUNS = get_rows(TABLES, "sagas.Run")
DIRECTORY = Path(__file__).parent
TIMEOUT_SECONDS = 300

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def database_url(django_db_blocker, tmp_path_factory):
    """The URL of an empty database on the server that SAGAS_TEST_DB names."""
    if connection.vendor == "sqlite":
        yield f"sqlite:///{tmp_path_factory.mktemp('upgrade') / 'database.sqlite3'}"
        return

    def execute_statement(sql):
        server_connection = connections.create_connection("default")
        with django_db_blocker.unblock(), server_connection.temporary_connection() as cursor:
            cursor.execute(sql)

    database_name = f"test_sagas_upgrade_{os.getpid()}"
    execute_statement(f"CREATE DATABASE {database_name}")
    yield urlsplit(os.environ["SAGAS_TEST_DB"])._replace(path=f"/{database_name}").geturl()
    execute_statement(f"DROP DATABASE {database_name}")


@pytest.fixture(scope="module")
def report(database_url, tmp_path_factory):
    report_path = tmp_path_factory.mktemp("upgrade") / "report.json"
    process = subprocess.run(
        [sys.executable, "-W", "error::DeprecationWarning", DIRECTORY / "run_upgrade.py", report_path],
        env=os.environ | {"SHOP_DATABASE_URL": database_url, "PYTHONPATH": str(DIRECTORY.parents[2])},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(report_path.read_text())


def get_api_records(report, collection):
    return [record for pages in report["pages"].values() for record in pages["api"][collection]]


def select_fields(records, *field_names):
    return {record["id"]: [record[name] for name in field_names] for record in records}


@pytest.mark.parametrize("case_name", DUMP["results"])
def test_run_finishes_with_same_effects_and_history_as_on_release(report, case_name):
    assert report["results"][case_name] == DUMP["results"][case_name] | report["changed_results"].get(case_name, {})


def test_no_job_remains_after_all_runs_finish(report):
    assert report["remaining_jobs"] == []


def test_extreme_timers_are_limited_to_the_readable_range(report):
    assert report["extreme_timer_years"] == [[1000] * 3, [9000] * 3]


def test_every_stored_enum_value_is_a_current_choice(report):
    assert report["invalid_choices"] == []


def test_rollback_is_refused_before_it_reverts_any_part_of_format_conversion(report):
    assert "0006_remove_encoded_fields" in report["migrations_after_rollback"]


def test_check_command_reports_no_incompatible_run(report):
    # A finished run is checked while it has an enqueued activity.
    run_ids_with_jobs = {job["run_id"] for job in get_rows(TABLES, "sagas.Job")}
    expected_count = sum(run["finished_at"] is None or run["id"] in run_ids_with_jobs for run in RUNS)
    assert report["check"]["error"] is None, report["check"]["output"]
    assert f"Checked {expected_count} runs" in report["check"]["output"]


def test_admin_page_and_api_detail_render_for_every_run(report):
    status_codes = {run_id: pages["status_codes"] for run_id, pages in report["pages"].items()}
    assert status_codes == {run["id"]: [200, 200] for run in RUNS}


def test_api_returns_stored_runs_with_errors_and_tracebacks(report):
    field_names = ("workflow", "object_id", "state", "status", "visit", "error")
    api_runs = [pages["api"] for pages in report["pages"].values()]
    assert select_fields(api_runs, *field_names, "parent") == select_fields(RUNS, *field_names, "parent_id")
    assert {run["id"]: datetime.fromisoformat(run["entered_at"]) for run in api_runs} == {
        run["id"]: datetime.fromisoformat(run["entered_at"]) for run in RUNS
    }


@pytest.mark.parametrize(
    ("collection", "model_label", "field_names"),
    [
        ("legs", "sagas.Leg", ("label", "kind", "status", "attempts", "error")),
        ("joins", "sagas.Join", ("kind", "total", "needed", "succeeded", "failed", "decision")),
        ("compensations", "sagas.Compensation", ("label", "attempts", "error")),
    ],
)
def test_api_returns_stored_records_with_errors_and_tracebacks(report, collection, model_label, field_names):
    expected = select_fields(get_rows(TABLES, model_label), *field_names)
    assert select_fields(get_api_records(report, collection), *field_names) == expected


def test_api_returns_stored_undo_functions(report):
    expected = {undo["id"]: [undo["undo"].partition(" ")[0]] for undo in get_rows(TABLES, "sagas.Compensation")}
    assert select_fields(get_api_records(report, "compensations"), "function") == expected


def test_admin_page_of_stuck_run_shows_traceback(report):
    stuck_runs = [run for run in RUNS if run["status"] == "stuck"]
    assert stuck_runs
    for run in stuck_runs:
        traceback = run["error"][run["error"].index("Traceback (most recent call last)") :]
        assert traceback.strip() in report["pages"][run["id"]]["admin"]


def test_tracebacks_are_hidden_from_user_without_permission(report):
    assert report["viewer_pages"]
    for pages in report["viewer_pages"]:
        assert pages["status_codes"] == [200, 200]
        assert "most recent call last" not in json.dumps(pages)


def test_history_is_unchanged(report):
    field_names = ("run_id", "at", "kind", "name", "source", "target", "actor_key", "actor_name", "reason", "data")
    expected = select_fields(get_rows(TABLES, "sagas.HistoryEntry"), *field_names)
    assert select_fields(get_rows(report, "history"), *field_names) == expected


def test_history_entries_of_stuck_undos_are_marked(report):
    entries = [entry for entry in get_rows(report, "history") if entry["kind"] == "stuck"]
    stuck_undos = [undo for undo in get_rows(TABLES, "sagas.Compensation") if undo["status"] == "stuck"]
    stuck_legs = [leg for leg in get_rows(TABLES, "sagas.Leg") if leg["status"] == "stuck"]
    marks = {(entry["run_id"], entry["name"]): entry["is_undo"] for entry in entries}
    assert {marks[undo["run_id"], undo["label"]] for undo in stuck_undos} == {True}
    assert {marks[leg["run_id"], leg["label"]] for leg in stuck_legs} == {False}
