"""Starts the demo through make, as its users do."""

import os
import re
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.integration.deprecations import DEPRECATIONS_AS_ERRORS

ROOT = Path(__file__).parents[3]
TIMEOUT_SECONDS = 300  # Includes building a virtual environment.


@dataclass
class Demo:
    address: str
    username: str
    password: str
    output: str


def build_environment(data_directory, **extra):
    """Return this process's environment without the variables of the test project or of an enclosing make."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "MAKE", "PYTHON"))
    }
    return {**inherited, "SAGAS_DEMO_HOME": str(data_directory), "PYTHONWARNINGS": DEPRECATIONS_AS_ERRORS, **extra}


@contextmanager
def run_demo(target, venv, data_directory, port=0, **extra):
    with subprocess.Popen(
        ["make", target, f"VENV={venv}", f"PORT={port}"],
        cwd=ROOT,
        env=build_environment(data_directory, **extra),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as make:
        watchdog = threading.Timer(TIMEOUT_SECONDS, os.killpg, [make.pid, signal.SIGKILL])
        watchdog.start()
        try:
            yield parse_startup_output(make.stdout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(make.pid, signal.SIGINT)
            # The pipe closes only when make and all its descendants have exited.
            shutdown_output = make.stdout.read()
            print(shutdown_output)
            watchdog.cancel()
    assert make.returncode != -signal.SIGKILL, "Ctrl-C did not stop the demo."
    assert "Traceback" not in shutdown_output


def parse_startup_output(lines):
    output = ""
    for line in lines:
        output += line
        if "To reset the demo" in line:
            address, username, password = re.findall(r"(?:Address|Username|Password): +(\S+)", output)
            return Demo(address.removesuffix("/admin/"), username, password, output)
    raise AssertionError(f"The demo did not start:\n{output}")
