"""Prepares the demo's database, then runs its worker and its server until interrupted."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, suppress
from functools import partial

from django.conf import settings
from django.core.management import BaseCommand, CommandError, call_command
from kombu.exceptions import OperationalError

from project import celery_app
from project.demo import data
from project.demo.tour import TOUR_STEPS
from project.paths import BASE_DIRECTORY, DATA_DIRECTORY, get_or_create_secret

HOST = "127.0.0.1"
WORKER_COMMANDS = {
    "database": [["manage.py", "sagas", "worker"]],
    "celery": [
        ["-m", "celery", "--quiet", "--app", "project", "worker", "--pool", "threads", "--concurrency", "10"],
        ["-m", "celery", "--quiet", "--app", "project", "beat"],
    ],
}


class Command(BaseCommand):
    help = __doc__

    def add_arguments(self, parser):
        parser.add_argument("--port", type=int, default=8000, help="If it is in use, a free port is selected.")

    def handle(self, *, port, **options):
        runner = settings.SAGAS["RUNNER"]
        if runner == "celery":
            require_broker()
        password = get_or_create_secret("password", 8)
        call_command("migrate", verbosity=0)
        data.load_demo_data(password)
        port = select_port(port)
        os.environ["SAGAS_DEMO_URL"] = f"http://{HOST}:{port}"

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.default_int_handler)
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            workers = [start_process(stack, command) for command in WORKER_COMMANDS[runner]]
            # The autoreloader serves from a child process, which can survive termination and keep the port bound.
            server = start_process(
                stack, ["manage.py", "runserver", "--noreload", f"{HOST}:{port}"], stdout=subprocess.DEVNULL
            )
            processes = [*workers, server]
            monitor_processes(processes, until=lambda: is_listening(port))
            self.print_instructions(f"http://{HOST}:{port}", password, runner)
            monitor_processes(processes, until=lambda: False)

    def print_instructions(self, address, password, runner):
        self.stdout.write(self.style.SUCCESS(f"\nThe demo is running, on the {runner} runner.") + "\n\n")
        self.stdout.write(f"  Address:  {address}/admin/\n  Username: {data.USERNAME}\n  Password: {password}\n\n")
        for number, step in enumerate(TOUR_STEPS, 1):
            self.stdout.write(f"{number}. {step.title}: {address}{step.path}")
            self.stdout.write(textwrap.indent(textwrap.fill(step.instructions, 100), "   "))
        self.stdout.write("\nThe reviewers finance, legal and sales, and all other users, have the same password.")
        self.stdout.write(f"Mail is written to {DATA_DIRECTORY / 'mail'}")
        self.stdout.write(f"Press Ctrl-C to stop. To reset the demo, delete {DATA_DIRECTORY}")
        self.stdout.flush()


def require_broker():
    with celery_app.connection_for_write() as connection:
        try:
            connection.ensure_connection(max_retries=0)
        except OperationalError as error:
            raise CommandError(
                f"Cannot connect to the broker at {connection.as_uri()} ({error}). Start it, set "
                "CELERY_BROKER_URL to another broker, or run `make demo`, which requires no broker."
            ) from None


def select_port(preferred_port):
    if not 0 <= preferred_port <= 65535:
        raise CommandError(f"--port must be an integer from 0 to 65535; got {preferred_port}.")
    try:
        test_socket = socket.create_server((HOST, preferred_port))
    except OSError:
        test_socket = socket.create_server((HOST, 0))
    with test_socket:
        return test_socket.getsockname()[1]


def is_listening(port):
    with socket.socket() as test_socket:
        return test_socket.connect_ex((HOST, port)) == 0


def start_process(stack, command, **streams):
    """Run Python with the arguments in `command`, and terminate it when `stack` closes."""
    # Only this process handles SIGINT. A child process that is still starting would print a traceback.
    ignore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    process = stack.enter_context(
        subprocess.Popen([sys.executable, *command], cwd=BASE_DIRECTORY, preexec_fn=ignore_sigint, **streams)
    )
    stack.callback(process.terminate)
    return process


def monitor_processes(processes, until):
    while not until():
        for process in processes:
            if process.poll() is not None:
                raise CommandError(f"`{' '.join(process.args[1:])}` exited with status {process.returncode}.")
        time.sleep(0.1)
