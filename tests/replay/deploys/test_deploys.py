"""A deploy under parked runs: ``before/`` is a project, and ``after/`` has the files that the deploy adds or replaces.

Each version executes in a process of its own, on one database. Between the two, every price increases by 100, the
order's total changes from 10 to 99, and the actor is deleted.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.upgrade.test_upgrade import TIMEOUT_SECONDS, database_url  # noqa: F401

DIRECTORY = Path(__file__).parent

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def report(database_url, tmp_path_factory):  # noqa: F811
    project_directory = tmp_path_factory.mktemp("deploy")
    environment = os.environ | {
        "BILLING_DATABASE_URL": database_url,
        "DJANGO_SETTINGS_MODULE": "settings",
        "PYTHONPATH": str(DIRECTORY.parents[2]),
    }
    for version in ("before", "after"):
        shutil.copytree(DIRECTORY / version, project_directory, dirs_exist_ok=True)
        command = [sys.executable, "-B", project_directory / "main.py"]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(
    ("workflow_name", "expected_effects"),
    [
        # The last three values are those of the added columns.
        ("Columns", ["10 10 99 20 120 7 7 3"]),
        ("Queries", ["10 10 True [20, 10] [20, 10] [40, 20] 30 2 1 110"]),
        ("Calls", ["reserve bolt", "charge bolt 10", "reserve nut", "charge nut 20", "nut cog"]),
        ("Assignment", ["True"]),
        ("ReadAdded", ["120 10"]),
        ("ReadRemoved", ["10"]),
        ("ActorDeleted", ["ann True"]),
        ("Parent", ["completed"]),
    ],
)
def test_parked_run_finishes_with_the_values_that_it_read(report, workflow_name, expected_effects):
    assert report["results"][workflow_name] == {"status": "succeeded", "error": "", "effects": expected_effects}


def test_migration_renames_the_subject_of_runs_in_both_directions(report):
    assert report["subjects"] == [["billing.purchase.stage"], ["billing.order.status"], ["billing.purchase.stage"]]


def test_idempotency_keys_match_after_the_tracked_model_and_field_are_renamed(report):
    assert report["replay_header"] == "true"
    assert report["results"]["Keys"]["effects"] == ["comment", "comment", "keys"]


def test_moved_undo_is_called_through_its_alias(report):
    expected = {"status": "cancelled", "error": "", "effects": ["reserve bolt", "release bolt"]}
    assert report["results"]["UndoMoved"] == expected


def test_moved_undo_without_alias_makes_the_run_stuck(report):
    result = report["results"]["UndoMovedWithoutAlias"]
    assert (result["status"], result["effects"]) == ("stuck", ["reserve bolt"])
    assert "`cancel_reservation = new_name` in billing.services" in result["error"]


def test_changed_read_makes_the_run_stuck_until_it_is_retried_with_reread(report):
    result = report["results"]["ReadChanged"]
    assert (result["status"], result["effects"]) == ("stuck", [])
    assert "reread=True" in result["error"]
    assert report["results_after_reread"]["ReadChanged"] == {"status": "succeeded", "error": "", "effects": ["110"]}


def test_check_reports_exactly_the_runs_that_become_stuck(report):
    stuck_names = {name for name, result in report["results"].items() if result["status"] == "stuck"}
    assert report["check"].keys() == stuck_names == {"ReadChanged", "UndoMovedWithoutAlias"}
