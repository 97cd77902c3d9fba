from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.db.models import ProtectedError, RestrictedError
from django.utils import timezone

from sagas.management.cli import find_stored_name, format_count, parse_duration, show_progress
from sagas.services.pruning import get_expired_roots, prune_runs

HELP = "Remove finished runs, a whole tree at a time. The tracked rows are kept."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--older-than", required=True, metavar="AGE", help="The time since a run finished, such as 90d."
    )
    parser.add_argument("--workflow", help="Only the trees whose root run belongs to this workflow.")
    parser.add_argument(
        "--erase-values", action="store_true", help="Erase values, reasons and errors, and keep the history."
    )
    parser.add_argument("--dry-run", action="store_true", help="Count the runs without changing them.")


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    now = timezone.now()
    cutoff = now - parse_duration("--older-than", options["older_than"])
    erase, dry_run, name = options["erase_values"], options["dry_run"], options["workflow"]
    if name is not None:
        name = find_stored_name(name, get_expired_roots(now))
    tree_count = run_count = retained_count = 0
    resume_hint = "No tree was partially pruned. Run the command again to continue."
    total = get_expired_roots(cutoff, name, erase=erase).count()
    with show_progress(total, "tree", options["verbosity"], resume_hint) as add_progress:
        try:
            for batch in prune_runs(cutoff, name, erase=erase, dry_run=dry_run):
                tree_count += batch.tree_count
                run_count += batch.run_count
                retained_count += batch.retained_tree_count
                add_progress(batch.tree_count + batch.retained_tree_count)
        except (ProtectedError, RestrictedError) as error:
            hint = "Make that foreign key SET_NULL, or use --erase-values."
            raise CommandError(f"Stopped after {format_count(run_count, 'run')}. {error.args[0]} {hint}") from None
    verbs = ("Erased the values of", "Would erase the values of") if erase else ("Removed", "Would remove")
    counts = f"{format_count(run_count, 'run')} in {format_count(tree_count, 'tree')}"
    command.stdout.write(f"{verbs[dry_run]} {counts} finished before {cutoff.isoformat(' ', 'seconds')}.")
    if retained_count:
        command.stdout.write(
            f"Kept {format_count(retained_count, 'tree')} with a live or newer run, pending work or a late result."
        )
