import json
from argparse import ArgumentParser
from datetime import datetime, timedelta
from typing import Any

from django.core.management.base import BaseCommand, CommandError
from django.core.serializers.json import DjangoJSONEncoder

from sagas.conf import get_config
from sagas.management.cli import escape_control_characters, format_count, parse_duration
from sagas.models import Run, WorkItem
from sagas.queries.health import (
    LONG_ATTEMPT_THRESHOLD,
    AttemptGroup,
    Health,
    get_health,
    get_long_attempt_groups,
    get_unattended_since,
)
from sagas.queries.stuck import StuckGroup, get_stuck_groups

HELP = "Show the backlog, the stuck runs and when workers were last seen. Exits 1 if something needs attention."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--max-lag", default="5min", metavar="AGE", help="How long work may be due. Default: 5min.")
    parser.add_argument(
        "--max-attempt", default="5min", metavar="AGE", help="How long an attempt may run. Default: 5min."
    )


def run_subcommand(command: BaseCommand, **options: Any) -> None:
    max_lag = parse_duration("--max-lag", options["max_lag"])
    max_attempt = parse_duration("--max-attempt", options["max_attempt"])
    health = get_health()
    attempts = get_long_attempt_groups(min(max_attempt, LONG_ATTEMPT_THRESHOLD))
    groups = get_stuck_groups(Run.objects.all(), limit=10) if health.stuck_count else []
    problems = _find_problems(health, max_lag)
    if attempts and (duration := health.measured_at - attempts[0].oldest_started_at) > max_attempt:
        problems["long_attempts"] = (
            f"An attempt has been running for {_format_duration(duration)}: abandon it from the admin's overview, "
            "and give its activity a timeout."
        )
    if unactionable_count := WorkItem.objects.filter_unactionable().count():
        problems["unactionable_work_items"] = (
            f"Nobody can act on {format_count(unactionable_count, 'work item')}: assign from the admin's overview, "
            "or add a member to the candidate group."
        )
    command.stdout.write(
        _format_json(health, groups, attempts, problems) if options["json"] else _format_text(health, groups, attempts)
    )
    if problems:
        raise CommandError(" ".join(problems.values()))


def _find_problems(health: Health, max_lag: timedelta) -> dict[str, str]:
    is_celery = get_config().RUNNER == "celery"
    problems = {}
    if get_unattended_since() is not None:
        start = "a Celery worker" if is_celery else "`manage.py sagas worker`"
        problems["unattended"] = f"Work is due and no worker has been seen recently: start {start}."
    elif health.lag > max_lag:
        cause = "the workers are overloaded, or none handles its workflow or queue"
        problems["lagging"] = f"Work has been due for {_format_duration(health.lag)}: {cause}."
    if is_celery and not health.has_sweep:
        problems["no_sweep"] = (
            "The sweep has not run recently, so timers and lost messages are delayed: start Celery beat."
        )
    if health.stuck_count:
        problems["stuck"] = (
            f"{format_count(health.stuck_count, 'run')} stuck: fix the cause, then retry from the admin."
        )
    return problems


def _format_json(
    health: Health, groups: list[StuckGroup], attempts: list[AttemptGroup], problems: dict[str, str]
) -> str:
    metrics = {
        "ok": not problems,
        "problems": list(problems),
        "due": health.due_count,
        "oldest_due_at": health.oldest_due_at,
        "lag_seconds": round(health.lag.total_seconds(), 3),
        "stuck": health.stuck_count,
        "stuck_by_cause": [group._asdict() for group in groups],
        "long_attempts": [group._asdict() for group in attempts],
        "late_results": health.late_result_count,
        "worker_seen_at": health.worker_seen_at,
        "sweep_seen_at": health.sweep_seen_at,
    }
    return json.dumps(metrics, cls=DjangoJSONEncoder)


def _format_text(health: Health, groups: list[StuckGroup], attempts: list[AttemptGroup]) -> str:
    def format_age(seen_at: datetime | None) -> str:
        return "never" if seen_at is None else f"{_format_duration(health.measured_at - seen_at)} ago"

    oldest = f", the oldest for {_format_duration(health.lag)}" if health.due_count else ""
    lines = [f"Due:     {format_count(health.due_count, 'job')}{oldest}"]
    lines.append(f"Stuck:   {format_count(health.stuck_count, 'run')}")
    for group in groups:
        lines += [f"         {group.runs:,} of {group.workflow}: {group.cause}", f"           {group.message}"]
    for index, (workflow, function, count, started_at) in enumerate(attempts):
        heading = "" if index else "Running:"
        lines.append(f"{heading:9}{count:,} of {function} in {workflow}, the oldest started {format_age(started_at)}")
    if health.late_result_count:
        lines.append(f"Late:    {format_count(health.late_result_count, 'result')} to acknowledge in the admin")
    lines.append(f"Worker:  last seen {format_age(health.worker_seen_at)}")
    if get_config().RUNNER == "celery" or health.sweep_seen_at:
        lines.append(f"Sweep:   last seen {format_age(health.sweep_seen_at)}")
    return "\n".join(map(escape_control_characters, lines))


def _format_duration(duration: timedelta) -> str:
    return str(timedelta(seconds=max(round(duration.total_seconds()), 0)))
