from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from sagas.definition.workflows import WorkflowDefinition
from sagas.management.cli import escape_control_characters, find_workflow, format_count, show_progress
from sagas.services.adoption import Adoption, AdoptionPlan

HELP = "Start runs for existing rows, each in its current state. Safe to interrupt and to repeat."

_MAX_LISTED_FAILURES = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("workflow", help="The name or class name of a workflow.")
    parser.add_argument("--state", action="append", default=[], help="Only the rows in this state. May be repeated.")
    parser.add_argument(
        "--again", action="store_true", help="Include rows whose last run ended in a non-terminal state."
    )
    parser.add_argument("--dry-run", action="store_true", help="Print the plan without starting any run.")
    parser.add_argument("--yes", "-y", "--noinput", "--no-input", action="store_true", help="Do not prompt.")


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    definition = find_workflow(options["workflow"])
    states = [options["state"]] if isinstance(options["state"], str) else options["state"]
    adoption = Adoption(definition, {_find_state_name(definition, raw_value) for raw_value in states}, options["again"])
    plan = adoption.build_plan()
    command.stdout.write("\n".join(_format_plan(definition, plan)))
    if not plan.start_counts or options["dry_run"]:
        command.stdout.write("Nothing was started.")
        return
    if not options["yes"]:
        _require_confirmation(f"Start {format_count(plan.start_counts.total(), 'run')}? [y/N] ")
    started_count = failed_count = 0
    resume_hint = "No run was partially started. Run the command again to continue."
    with show_progress(plan.start_counts.total(), "row", options["verbosity"], resume_hint) as add_progress:
        for batch in adoption.start_runs():
            started_count += batch.started_count
            for key, error in batch.failures.items():
                failed_count += 1
                if failed_count <= _MAX_LISTED_FAILURES:
                    message = f"Row {key} did not start: {type(error).__name__}: {error}"
                    command.stderr.write(escape_control_characters(message))
            add_progress(batch.started_count + len(batch.failures))
    command.stdout.write(f"Started {format_count(started_count, 'run')}.")
    if failed_count:
        raise CommandError(
            f"{format_count(failed_count, 'row')} did not start. Fix the cause, and run the command again."
        )


def _find_state_name(definition: WorkflowDefinition, raw_value: str) -> str:
    states = {name: state for name, state in definition.states.items() if not state.outcome}
    normalized = raw_value.strip().casefold()
    matches = [name for name, state in states.items() if normalized in (name.casefold(), str(state.value).casefold())]
    if raw_value in states or len(matches) == 1:
        return raw_value if raw_value in states else matches[0]
    raise CommandError(f"--state {raw_value!r} does not match one non-terminal state. Use one of {', '.join(states)}.")


def _format_plan(definition: WorkflowDefinition, plan: AdoptionPlan) -> Iterator[str]:
    rows = format_count(plan.start_counts.total(), "row")
    yield f"{definition.name} would start for {rows} of {definition.model._meta.label}."
    for name in filter(plan.start_counts.get, definition.states):
        body = definition.bodies.get(name)
        effect = f"the body {body.__name__}() will run for each, from its first line" if body else "no body runs"
        yield f"  {plan.start_counts[name]:,} in {name}: {effect}"
        for timer in definition.timers.get(name, {}).values():
            when = "on the row's date, or now if that is past" if callable(timer.when) else f"{timer.when} from now"
            yield f"      the timer {timer.name} fires {when}"
    for count, reason in (
        (plan.live_count, "with a live run"),
        (plan.terminal_count, "in a terminal state"),
        (plan.ended_count, "whose run has ended (--again states another)"),
        (plan.unknown_count, f"with an unknown status, such as {', '.join(map(repr, plan.unknown_values))}"),
    ):
        if count:
            yield f"Skipped: {format_count(count, 'row')} {reason}."


def _require_confirmation(question: str) -> None:
    try:
        answer = input(question)
    except EOFError, KeyboardInterrupt:
        raise CommandError("No input was received, so nothing was started. Pass --yes to skip the prompt.") from None
    if answer.strip().casefold() not in ("y", "yes"):
        raise CommandError("Nothing was started.")
