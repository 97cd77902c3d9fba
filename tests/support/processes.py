"""Starts subprocesses of tests.apps.worker_app."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
APP_PATH = Path("tests/apps/worker_app")
TIMEOUT_SECONDS = 60
CELERY_WORKER = ["worker", "--loglevel=INFO", "--without-mingle", "--without-gossip", "--without-heartbeat"]


def wait_until(condition, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after timeout={timeout} seconds."
        time.sleep(0.02)
    return result


class Process:
    """A process group leader, so that kill() and suspend() affect its children and no other process."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
            self._popen = subprocess.Popen(list(map(str, command)), start_new_session=True, **streams, **options)
        self.pid = self._popen.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def is_alive(self):
        return self._popen.poll() is None

    def wait_for_output(self, text, count=1):
        wait_until(lambda: self.output.count(text) >= count or not self.is_alive)
        assert self.output.count(text) >= count, self.output
        return self

    def send_signal(self, number):
        self._popen.send_signal(number)

    def suspend(self):
        os.killpg(self.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        os.killpg(self.pid, signal.SIGCONT)

    def wait(self):
        return self._popen.wait(TIMEOUT_SECONDS)

    def kill(self):
        if self._popen.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()


class Deployment:
    """One deployment of tests.apps.worker_app: its settings, its directory and its processes."""

    def __init__(self, directory, **settings):
        self.directory = directory
        self.settings = {"EXTERNAL_STATE_DIRECTORY": str(directory), **settings}
        self.processes = []

    def build_environment(self, **settings):
        merged = {**self.settings, **settings, "SAGAS": self.settings.get("SAGAS", {}) | settings.get("SAGAS", {})}
        # These variables override Celery's settings, and could select a broker that the test did not start.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CELERY_")}
        return inherited | {
            "DJANGO_SETTINGS_MODULE": "tests.apps.worker_app.settings",
            "WORKER_APP_SETTINGS": json.dumps(merged),
            "PYTHONPATH": str(ROOT),
            "PYTHONUNBUFFERED": "1",
            "CELERY_SKIP_CHECKS": "1",
        }

    def start_python(self, *arguments, code=ROOT, **settings):
        log = self.directory / f"process-{len(self.processes)}.log"
        self.processes.append(
            Process([sys.executable, *arguments], log, cwd=code, env=self.build_environment(**settings))
        )
        return self.processes[-1]

    def start_command(self, *arguments, **options):
        return self.start_python("-m", "django", *arguments, **options)

    def migrate(self):
        process = self.start_command("migrate", "--run-syncdb", "--skip-checks", "--database", "primary")
        assert process.wait() == 0, process.output

    def start_workers(self, count, *arguments, **options):
        started = [self.start_command("sagas", "worker", *arguments, **options) for _ in range(count)]
        return [process.wait_for_output("is running") for process in started]

    def start_worker(self, *arguments, **options):
        return self.start_workers(1, *arguments, **options)[0]

    def start_celery(self, *arguments, **options):
        return self.start_python("-m", "celery", "--app", "tests.apps.worker_app.celery", *arguments, **options)

    def start_celery_worker(self, pool="threads", *arguments, **options):
        name = f"--hostname=worker{len(self.processes)}"
        process = self.start_celery(*CELERY_WORKER, name, f"--pool={pool}", "--concurrency=2", *arguments, **options)
        return process.wait_for_output(" ready.")

    def start_beat(self, **options):
        return self.start_celery("beat", "--schedule", self.directory / "schedule", **options)

    def copy_code(self, name, edit):
        """Copy the app and apply `edit` to workflows.py. Return a directory for the `code` argument."""
        code = self.directory / name
        shutil.copytree(ROOT / APP_PATH, code / APP_PATH, ignore=shutil.ignore_patterns("__pycache__"))
        for package in APP_PATH.parents[:-1]:
            (code / package / "__init__.py").touch()
        workflows = code / APP_PATH / "workflows.py"
        before = workflows.read_text()
        workflows.write_text(edit(before))
        return code

    def close(self):
        for process in self.processes:
            process.kill()


def build_primary_settings(database):
    """Settings in which the default alias is unusable, and routed reads go to an undefined alias."""
    return {
        "DATABASES": {"default": {}, "primary": database},
        "DATABASE_ROUTERS": ["tests.apps.worker_app.routers.ReplicaRouter"],
    }
