from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from sagas.checks.source import analyze_workflows
from sagas.definition import registry
from sagas.management.cli import escape_control_characters, find_stored_name, format_count, show_progress
from sagas.models import Run
from sagas.queries.schedules import get_abandoned_schedules
from sagas.services.compatibility import (
    CompatibilityResult,
    check_compatibility,
    count_undeliverable_messages,
    get_unfinished_runs,
)

HELP = "Replay the live runs against the current code, without changing them. Exits 1 if any would become stuck."

_MAX_LISTED_RUNS = 10
_INCOMPATIBLE, _INCONCLUSIVE = "Incompatible", "Inconclusive"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workflow", nargs="?", help="The name or class name of a workflow. Default: every workflow.")
    parser.add_argument("--all", action="store_true", help=f"List every run, not {_MAX_LISTED_RUNS} per cause.")
    parser.add_argument("--strict", action="store_true", help="Also exit 1 if a result is inconclusive.")


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    name = options["workflow"]
    if name is not None:
        name = find_stored_name(name, get_unfinished_runs()[0])
    report = Report(name, options["all"], options["traceback"])
    total = sum(runs.count() for runs in get_unfinished_runs(name))
    with show_progress(total, "run", options["verbosity"], "Nothing was changed.") as add_progress:
        for results in check_compatibility(name):
            for result in results:
                report.add_result(result)
            add_progress(len(results))
    command.stdout.write("\n".join(map(escape_control_characters, report.format_lines())))
    for schedule in get_abandoned_schedules() if name is None else get_abandoned_schedules().filter(pk=name):
        loss = "is paused, and under another name would be active" if schedule.paused_at else "has queued occurrences"
        hint = f'If its function was renamed or moved, use @durable(name="{schedule}").'
        command.stderr.write(f"Warning: this code does not declare the schedule {schedule}, which {loss}. {hint}")
    message_counts = count_undeliverable_messages(name)
    for (workflow, event), count in sorted(message_counts.items()):
        problem = (
            f"{workflow} has no event {event} with a correlation_field, which {format_count(count, 'message')} need."
        )
        hint = f'Declare its new name, as in renamed = {{"{event}": "new_name"}}, or None to let them expire.'
        command.stdout.write(f"{_INCOMPATIBLE}: {problem} {hint}")
    if report.incompatible_count:
        raise CommandError(f"This code is incompatible with {format_count(report.incompatible_count, 'run')}.")
    if message_counts:
        raise CommandError(f"This code is incompatible with {format_count(sum(message_counts.values()), 'message')}.")
    if report.inconclusive_count and options["strict"]:
        raise CommandError(f"The check is inconclusive for {format_count(report.inconclusive_count, 'run')}.")


@dataclass
class RunGroup:
    sample_message: str
    run_count: int = 0
    listed_runs: list[str] = field(default_factory=list)


class Report:
    def __init__(self, workflow: str | None, list_all: bool, show_tracebacks: bool) -> None:
        self.run_count = self.incompatible_count = self.inconclusive_count = 0
        self._list_all = list_all
        self._show_tracebacks = show_tracebacks
        self._groups: dict[tuple[str, str, str], RunGroup] = {}  # by heading, workflow and fingerprint
        definitions = [each for each in registry.definitions.values() if workflow in (None, each.name)]
        patches = [(each.name, patch) for each in definitions for patch in analyze_workflows([each]).patch_names]
        self._unpatched_counts = Counter(dict.fromkeys(patches, 0))

    def add_result(self, result: CompatibilityResult) -> None:
        self.run_count += 1
        for fingerprint, failure in result.failures.items():
            message = f"{failure.text}\n\n{failure.traceback}" if self._show_tracebacks else failure.text
            self._add_to_group(_INCOMPATIBLE, result.run, fingerprint, message)
        if result.failures:
            self.incompatible_count += 1
        elif reason := result.inconclusive_reason:
            self.inconclusive_count += 1
            self._add_to_group(_INCONCLUSIVE, result.run, reason, reason)
        for patch, is_patched in result.patches.items():
            self._unpatched_counts[result.run.workflow, patch] += not is_patched

    def _add_to_group(self, heading: str, run: Run, fingerprint: str, message: str) -> None:
        group = self._groups.setdefault((heading, run.workflow, fingerprint), RunGroup(message))
        group.run_count += 1
        if self._list_all or group.run_count <= _MAX_LISTED_RUNS:
            group.listed_runs.append(f"run {run.id}, row {run.object_id}, {run.status} in {run.state}")

    def format_lines(self) -> Iterator[str]:
        ordered = sorted(self._groups.items(), key=lambda item: (item[0][0] == _INCONCLUSIVE, -item[1].run_count))
        for (heading, workflow, _), group in ordered:
            yield f"{heading}: {format_count(group.run_count, 'run')} of {workflow}"
            yield from (f"  {line}" for line in group.sample_message.splitlines())
            yield from (f"    {line}" for line in group.listed_runs)
            if unlisted_count := group.run_count - len(group.listed_runs):
                yield f"    and {unlisted_count:,} more (--all lists them)"
            yield ""
        partly_replayed = {workflow for _, workflow, _ in self._groups}
        for (workflow, patch), count in sorted(self._unpatched_counts.items()):
            if count:
                advice = f"returns False in {format_count(count, 'live run')}. Keep it."
            elif workflow in partly_replayed:
                advice = "may return False in the runs above. Keep it."
            else:
                advice = "returns False in no live run. You can remove it and its old branch."
            yield f'patched("{patch}") in {workflow}: {advice}'
        inconclusive = f", {self.inconclusive_count:,} inconclusive" if self.inconclusive_count else ""
        yield f"Checked {format_count(self.run_count, 'run')}: {self.incompatible_count:,} incompatible{inconclusive}."
