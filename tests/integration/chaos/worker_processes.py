"""Workers forked from a process that has loaded Django, so that hundreds can be started and killed."""

import multiprocessing
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import celery.apps.worker  # noqa: F401  (loaded once, before the forks)
import django
import kombu.transport.redis  # noqa: F401
import psutil
import time_machine
from celery.signals import worker_ready
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from tests.apps.worker_app.celery import app
from tests.support.processes import CELERY_WORKER, wait_until

django.setup()

_fork_context = multiprocessing.get_context("forkserver")
_fork_context.set_forkserver_preload([__name__, "sagas.management.subcommands.worker"])


class WorkerOptions(NamedTuple):
    celery_pool: str | None  # None for the database worker
    clock_offset_seconds: float
    has_connection_pool: bool


def _run_worker(pool, clock_offset_seconds, has_connection_pool, ready):
    os.setsid()
    connections.settings["primary"]["OPTIONS"]["pool"] = has_connection_pool
    if clock_offset_seconds:
        time_machine.travel(time.time() + clock_offset_seconds).start()
    log = os.open(Path(settings.EXTERNAL_STATE_DIRECTORY, "workers.log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    if pool is None:
        # The command prints one line when it is ready.
        stdout = SimpleNamespace(write=lambda line: ready.send(True))
        call_command("sagas", "worker", "--threads=8", stdout=stdout)
    else:
        worker_ready.connect(lambda **kwargs: ready.send(True), weak=False)
        options = [f"--pool={pool}", "--concurrency=2", f"--hostname=worker{os.getpid()}", "--loglevel=WARNING"]
        app.worker_main(["--quiet", *CELERY_WORKER, *options])


class WorkerProcess:
    def __init__(self, options):
        self.options = options
        self._ready, child_end = _fork_context.Pipe(duplex=False)
        self._process = _fork_context.Process(target=_run_worker, args=(*options, child_end))
        self._process.start()
        self._ready_at = None
        self.resume_at = None
        wait_until(lambda: not self.is_alive or os.getpgid(self._process.pid) == self._process.pid)

    @property
    def is_alive(self):
        return self._process.is_alive()

    @property
    def has_started(self):
        with suppress(EOFError):
            if self._ready_at is None and self._ready.poll() and self._ready.recv():
                self._ready_at = time.monotonic()
        return self._ready_at is not None

    @property
    def is_working(self):
        return self.has_started and time.monotonic() > self._ready_at + 0.5 and self.resume_at is None

    def suspend(self, seconds):
        os.killpg(self._process.pid, signal.SIGSTOP)
        self.resume_at = time.monotonic() + seconds

    def resume(self):
        os.killpg(self._process.pid, signal.SIGCONT)
        self.resume_at = None

    def kill_child(self, choose):
        """Kill one process of a prefork pool, which Celery replaces. Return whether there was one."""
        children = [each for each in psutil.Process(self._process.pid).children() if each.status() != "zombie"]
        if children:
            choose(children).kill()
        return bool(children)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._ready.close()
