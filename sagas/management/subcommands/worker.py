import os
import signal
import threading
from argparse import ArgumentParser
from typing import Any

from django.conf import settings
from django.core.checks import Tags
from django.core.management.base import BaseCommand, CommandError
from django.db import connections
from django.db.models import Q
from django.utils import autoreload

from sagas.conf import get_config
from sagas.models import Job, get_database_alias
from sagas.runners.periodic import record_stop
from sagas.runners.worker import Worker

HELP = "Run workflows, using only the database."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, default=get_config().THREADS, help="the maximum number of concurrent activities"
    )
    parser.add_argument(
        "--queues", metavar="A,B", help="take only the jobs of these queues; `default` is the unnamed one"
    )
    parser.add_argument("--until-idle", action="store_true", help="exit when nothing is due or in flight")
    parser.add_argument("--noreload", action="store_true", help="under DEBUG, do not restart when code changes")


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    if options["threads"] < 1:
        raise CommandError(f"--threads must be at least 1; got {options['threads']}.")
    connection = connections[get_database_alias()]
    if Job._meta.db_table not in connection.introspection.table_names():
        raise CommandError("The sagas tables do not exist yet. Run `manage.py migrate` first.")
    if not options["skip_checks"]:  # the checks that every command runs do not query the database
        command.check(tags=[Tags.database], databases=[connection.alias])
    worker = Worker(options["threads"], _parse_queues(options["queues"]))
    is_main_thread = threading.current_thread() is threading.main_thread()
    old_handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT) if is_main_thread}

    def stop_worker(signal_number: int, frame: object) -> None:
        worker.stop()
        signal.signal(signal_number, signal.SIG_DFL)  # a second signal terminates the process immediately

    for signal_number in old_handlers:
        signal.signal(signal_number, stop_worker)
    code_changed = threading.Event()
    if settings.DEBUG and not (options["noreload"] or options["until_idle"]):
        threading.Thread(target=_watch_code, args=(worker, code_changed), daemon=True).start()
    if options["verbosity"] and not options["until_idle"]:
        command.stdout.write(f"Worker {worker.name} is running. Stop it with Ctrl-C.")
        command.stdout.flush()
    try:
        worker.run_on_database_clock(options["until_idle"])
    finally:
        for signal_number, handler in old_handlers.items():
            signal.signal(signal_number, handler)
    if worker.is_stopping:
        record_stop(Q(name=worker.name))
    if code_changed.is_set():
        # Unlike runserver, this keeps the process id, so SIGTERM always reaches the process that holds the leases.
        connections.close_all()
        arguments = [str(each) for each in autoreload.get_child_arguments()]
        os.execv(arguments[0], arguments)


def _parse_queues(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if not all(names := [name.strip() for name in text.split(",")]):
        raise CommandError(f"--queues must be names separated by commas, such as default,mail; got {text!r}.")
    return [*names, ""] if "default" in names else names


def _watch_code(worker: Worker, code_changed: threading.Event) -> None:
    try:
        for _ in autoreload.StatReloader().tick():
            pass
    except SystemExit:  # how Django's reloader reports a change
        code_changed.set()
        worker.stop()
