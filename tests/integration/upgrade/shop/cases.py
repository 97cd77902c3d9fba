"""Expands scenarios into cases, and finishes the cases after the upgrade."""

import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from itertools import zip_longest

from sagas.models import Run
from sagas.testing import RunStuck, settle

from .models import Order

# A Monday. The release stops at this time.
SHUTDOWN_AT = datetime(2027, 1, 4, 9, tzinfo=UTC)
RESTART_AT = SHUTDOWN_AT + timedelta(hours=1)
DAY_COUNT = 4


class Progress(Enum):
    """What the release's worker does between the last action and the upgrade."""

    NOTHING = auto()
    ONE_PASS = auto()
    ALL_PASSES = auto()
    ONE_ATTEMPT = auto()
    SETTLE = auto()
    ERASE_VALUES = auto()


@dataclass
class Upgrade:
    """A point in a script at which the upgrade happens. Each one is a case, with an order of its own."""

    name: str
    progress: Progress = Progress.SETTLE


@dataclass
class Scenario:
    name: str
    workflow: type
    # Actions and `Upgrade` points. All due jobs are executed before each action.
    script: list
    expected_status: str
    expected_effects: list[str]
    order_fields: dict = field(default_factory=dict)
    # The time from the script's actions to the shutdown.
    age: timedelta = timedelta()
    # These apply only before the upgrade.
    failing_effect: str | None = None
    crashing_effect: str | None = None
    is_patch_deployed: bool = True
    # The effects with the current code, if they differ from those of the release.
    upgraded_effects: list[str] | None = None


@dataclass
class Case:
    name: str
    scenario: Scenario
    progress: Progress
    actions_before: list
    actions_after: list

    def get_order(self):
        return Order.objects.get(case_name=self.name)


def expand_scenarios(scenarios):
    for scenario in scenarios:
        for index, entry in enumerate(scenario.script):
            if isinstance(entry, Upgrade):
                before, after = (
                    list(filter(callable, part)) for part in (scenario.script[:index], scenario.script[index:])
                )
                yield Case(f"{scenario.name}-{entry.name}", scenario, entry.progress, before, after)


def execute_due_jobs():
    with suppress(RunStuck):  # The results report a stuck run for its own case.
        settle()


def finish_cases(cases, clock):
    """Execute the remaining actions of all `cases`, advance `clock` by DAY_COUNT days, and return results by name."""
    errors = {case.name: [] for case in cases}
    clock.move_to(RESTART_AT)
    execute_due_jobs()
    for actions in zip_longest(*(case.actions_after for case in cases)):
        clock.shift(timedelta(seconds=1))
        for case, action in zip(cases, actions, strict=True):
            if action is None:
                continue
            try:
                action(case.get_order())
            except Exception:
                errors[case.name].append(traceback.format_exc())
        clock.shift(timedelta(seconds=1))
        execute_due_jobs()
    for _ in range(DAY_COUNT):
        clock.shift(timedelta(days=1))
        execute_due_jobs()
    return {case.name: get_result(case.get_order(), errors[case.name]) for case in cases}


def get_result(order, action_errors):
    run = Run.objects.get(subject="shop.order.status", object_id=str(order.pk))
    parts = list(order.parts.order_by("pk"))
    part_runs = Run.objects.filter(subject="shop.part.status", object_id__in=[str(part.pk) for part in parts])
    unfinished_runs = [each for each in (run, *part_runs) if each.status not in ("succeeded", "failed", "cancelled")]
    history = run.history.order_by("pk").values_list("kind", "name", "source", "target", "actor_name")
    return {
        "errors": action_errors + [f"{each} is {each.status}: {each.error}" for each in unfinished_runs],
        "effects": list(order.effects.order_by("pk").values_list("text", flat=True)),
        "status": order.status,
        "run_status": run.status,
        "total": order.total,
        "parts": {part.name: part.status for part in parts},
        "history": [":".join(entry) for entry in history],
    }
