"""A `startproject` project outside the checkout, built from the README's code blocks."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.integration.deprecations import DEPRECATIONS_AS_ERRORS

ROOT = Path(__file__).parents[3]
README = (ROOT / "README.md").read_text()
UV = [sys.executable, "-m", "uv", "--quiet"]
# The statuses of the trip, its flight and its hotel.
BOOKED_STATUSES = ["booked", "confirmed", "confirmed"]


def run_command(*command, cwd=None, expected_status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("DJANGO_", "PYTHON"))}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result


def install_with_pip(venv, requirement):
    """Install `requirement` in a new virtual environment, and return its Python executable."""
    run_command(sys.executable, "-m", "venv", venv)
    run_command(venv / "bin/python", "-m", "pip", "install", "--no-compile", requirement)
    return venv / "bin/python"


def install_with_uv(venv, *arguments):
    run_command(*UV, "venv", "--python", sys.executable, venv)
    run_command(*UV, "pip", "install", "--python", venv, *arguments)
    return venv / "bin/python"


class Site:
    def __init__(self, directory, python):
        self.directory = directory
        self.python = python
        directory.mkdir()
        self.write_readme_files()

    def add_packages(self, *requirements):
        """Install packages in this project's directory, so that projects can share a virtual environment."""
        run_command(
            *UV, "pip", "install", "--python", self.python, "--no-deps", "--target", self.directory, *requirements
        )

    def write_readme_files(self):
        run_command(self.python, "-m", "django", "startproject", "mysite", self.directory)
        self.run_manage_py("startapp", "travel")
        for path, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", README, re.DOTALL):
            self.append_code(path, code)
        shutil.copy(Path(__file__).with_name("site_client.py"), self.directory)

    def run_readme_commands(self):
        for command in re.findall(r"^python manage\.py (.*)", README, re.MULTILINE):
            arguments = shlex.split(command, comments=True)
            self.run_manage_py(*arguments, *(["--until-idle"] if "worker" in arguments else []))

    def append_code(self, path, code):
        with (self.directory / path).open("a") as file:
            file.write(f"\n{code}")

    def replace_code(self, path, old, new):
        text = (self.directory / path).read_text()
        assert old in text
        (self.directory / path).write_text(text.replace(old, new))

    def run_python(self, *arguments, **options):
        return run_command(
            self.python, *arguments, cwd=self.directory, PYTHONWARNINGS=DEPRECATIONS_AS_ERRORS, **options
        )

    def run_manage_py(self, *arguments, expected_status=0):
        return self.run_python("manage.py", *arguments, expected_status=expected_status)

    def call_client(self, *names):
        """Call the functions `names` of site_client.py in the project, and return the last result."""
        return json.loads(self.run_python("site_client.py", *names).stdout.splitlines()[-1])

    def book_trip(self):
        self.run_readme_commands()
        return self.call_client("create_trip", "confirm_flight", "confirm_hotel")
