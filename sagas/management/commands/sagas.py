import os
import pkgutil
import threading
from argparse import SUPPRESS
from importlib import import_module
from types import ModuleType
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from sagas.management import subcommands
from sagas.runners.pool import thread_abandoned

_EXIT_TIMEOUT = 3


def _import_subcommands() -> dict[str, ModuleType]:
    names = [each.name for each in pkgutil.iter_modules(subcommands.__path__)]
    return {name: import_module(f"{subcommands.__name__}.{name}") for name in names}


class Command(BaseCommand):
    help = "Runs and maintains workflows."

    def add_arguments(self, parser: CommandParser) -> None:
        parsers = parser.add_subparsers(dest="subcommand", required=True)
        for name, module in _import_subcommands().items():
            subparser = parsers.add_parser(name, help=module.HELP, description=module.HELP)
            # Django's own options are accepted after the subcommand too.
            for option in ("--settings", "--pythonpath"):
                subparser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
            subparser.add_argument("-v", "--verbosity", type=int, default=SUPPRESS, help=SUPPRESS)
            for flag in ("--skip-checks", "--traceback", "--no-color"):
                subparser.add_argument(flag, action="store_true", default=SUPPRESS, help=SUPPRESS)
            module.add_arguments(subparser)

    def run_from_argv(self, argv: list[str]) -> None:
        super().run_from_argv(argv)
        if thread_abandoned.is_set():
            # At exit, Python joins executor threads, such as the event loop of an abandoned `async def` attempt.
            timer = threading.Timer(_EXIT_TIMEOUT, os._exit, [0])
            timer.daemon = True
            timer.start()

    def handle(self, *args: Any, **options: Any) -> None:
        _import_subcommands()[options["subcommand"]].run_subcommand(self, **options)
