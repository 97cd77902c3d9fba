"""The public names keep their types under both checkers."""

import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).with_name("sample.py")
ROOT = SAMPLE.parents[2]


def run_type_checker(*command):
    result = subprocess.run([sys.executable, "-m", *command, SAMPLE], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_mypy_infers_asserted_types_and_reports_marked_errors():
    run_type_checker("mypy", "--follow-imports=silent")


@pytest.mark.install  # pyright needs Node.js, and fetches it if there is none
def test_pyright_infers_asserted_types_and_reports_marked_errors():
    run_type_checker("pyright", "--pythonpath", sys.executable)
