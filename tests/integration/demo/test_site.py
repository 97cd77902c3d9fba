"""The demo has its own settings, so the tests in its apps run in a subprocess."""

import re
import socket
import subprocess
import sys

from tests.integration.demo.demo_process import ROOT, build_environment


def run_manage_py(data_directory, *arguments, **extra):
    return subprocess.run(
        [sys.executable, "manage.py", *arguments],
        cwd=ROOT,
        env=build_environment(data_directory, **extra),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )


def test_demo_project_tests_pass(tmp_path):
    result = run_manage_py(tmp_path, "test", "project")
    assert result.returncode == 0, result.stdout
    test_count = sum(path.read_text().count("def test_") for path in ROOT.glob("project/*/tests.py"))
    assert re.search(rf"Ran {test_count} tests", result.stdout)
    assert "System check identified no issues" in result.stdout


def test_celery_demo_reports_unavailable_broker(tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        broker = f"redis://127.0.0.1:{unused_socket.getsockname()[1]}/0"
        result = run_manage_py(tmp_path, "demo", SAGAS_DEMO_RUNNER="celery", CELERY_BROKER_URL=broker)
    assert result.returncode == 1
    assert "Cannot connect to the broker at" in result.stdout
    assert broker.removeprefix("redis://") in result.stdout
    assert "make demo" in result.stdout
