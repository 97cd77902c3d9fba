"""Argument parsing, output formatting and progress reporting for the subcommands."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.conf import settings
from django.core.management.base import CommandError
from django.db import InterfaceError, OperationalError, reset_queries
from django.db.models import QuerySet
from tqdm import tqdm

from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.models import Run

_SIGINT_EXIT_CODE = 130
_MAX_DURATION = timedelta(days=365 * 1000)
_UNITS = {
    spelling: unit
    for spellings, unit in (
        ("s sec secs second seconds", timedelta(seconds=1)),
        ("min mins minute minutes", timedelta(minutes=1)),
        ("h hr hrs hour hours", timedelta(hours=1)),
        ("d day days", timedelta(days=1)),
        ("w week weeks", timedelta(weeks=1)),
        ("y year years", timedelta(days=365)),
    )
    for spelling in spellings.split()
}
_FORMAT_HINT = "Use a number and a unit: 45s, 30min, 12h, 90d, 6w or 2y."


def parse_duration(option: str, raw_value: str | timedelta) -> timedelta:
    if isinstance(raw_value, timedelta):
        raw_value = f"{raw_value.total_seconds():f}s"
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", str(raw_value).casefold())
    if match and match[2] == "m":
        raise CommandError(f"{option} {raw_value!r} could mean minutes or months. {_FORMAT_HINT}")
    if not match or match[2] not in _UNITS:
        raise CommandError(f"{option} {raw_value!r} is not a duration. {_FORMAT_HINT}")
    if float(match[1]) > _MAX_DURATION / _UNITS[match[2]]:
        raise CommandError(f"{option} {raw_value!r} is too long. The maximum is 1000y.")
    return float(match[1]) * _UNITS[match[2]]


def find_workflow(raw_value: str) -> WorkflowDefinition:
    try:
        return registry.find_definition(raw_value)
    except registry.UnknownWorkflow as error:
        raise CommandError(str(error)) from None


def find_stored_name(raw_value: str, runs: QuerySet[Run]) -> str:
    """Return a workflow's name as stored in ``runs``. The code may no longer define that workflow."""
    stored = runs.values_list("workflow", flat=True).distinct()
    matches = [name for name in stored if name.casefold() == raw_value.strip().casefold()]
    return matches[0] if len(matches) == 1 else find_workflow(raw_value).name


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: str) -> str:
    """Stored text may contain a user's control characters, which a terminal would interpret."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


@contextmanager
def show_progress(total: int, unit: str, verbosity: int, resume_hint: str) -> Iterator[Callable[[int], None]]:
    """Yield a function to call after each batch. It updates a progress bar if standard error is a terminal."""
    with tqdm(total=total, unit=unit, file=sys.stderr, disable=None if verbosity else True, leave=False) as bar:

        def add_progress(count: int) -> None:
            bar.update(count)
            if settings.DEBUG:  # the query log would retain thousands of long statements
                reset_queries()

        try:
            yield add_progress
        except KeyboardInterrupt:
            raise CommandError(f"Interrupted. {resume_hint}", returncode=_SIGINT_EXIT_CODE) from None
        except (InterfaceError, OperationalError) as error:
            raise CommandError(f"Database error: {error}. {resume_hint}") from error
