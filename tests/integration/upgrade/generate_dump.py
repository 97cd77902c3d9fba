"""Write dump.json by executing the scenarios of shop/scenarios.py on the released code, commit 372d8f5.

    git worktree add --detach ../release 372d8f5
    python tests/integration/upgrade/generate_dump.py ../release

Run it only after a change to the package `shop`. It is the only module here that imports internal names of sagas: those
of the release.
"""

import argparse
import io
import json
import logging
import os
import sys
import sysconfig
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import django
import time_machine
from django.apps import apps
from django.core.management import call_command
from django.db import connection
lazy from django.contrib.auth.models import User
lazy from sagas.store.wire import connect
lazy from shop import actions, cases, dump, scenarios, services, workflows
lazy from shop.models import Order

lazy import sagas
lazy from sagas import testing
lazy from sagas.engine import passes
lazy from sagas.models import Compensation, HistoryEntry, Job, Join, Leg, Run, Step


def execute_passes():
    while testing._pass_round(connect("default")):
        pass


def execute_worker(progress, order):
    # KeyboardInterrupt terminates the worker during an attempt, so that the job stays leased.
    with suppress(KeyboardInterrupt):
        match progress:
            case cases.Progress.ONE_PASS:
                passes.advance({actions.get_run(order).pk: []})
            case cases.Progress.ALL_PASSES:
                execute_passes()
            case cases.Progress.ONE_ATTEMPT:
                execute_passes()
                assert testing._activity_round(connect("default")), f"{order.case_name} has no due activity."
            case cases.Progress.SETTLE | cases.Progress.ERASE_VALUES:
                cases.execute_due_jobs()


def execute_until_upgrade(case, clock):
    scenario = case.scenario
    services.failing_effects = {scenario.failing_effect}
    services.crashing_effects = {scenario.crashing_effect}
    workflows.deployed_patches = {"fraud-check"} if scenario.is_patch_deployed else set()
    clock.move_to(cases.SHUTDOWN_AT - scenario.age - timedelta(minutes=1))
    order = Order.objects.create(case_name=case.name, **scenario.order_fields)
    scenario.workflow.start(order, actor=actions.get_user())
    for action in case.actions_before:
        execute_worker(cases.Progress.SETTLE, order)
        clock.shift(timedelta(seconds=1))
        action(case.get_order())
        clock.shift(timedelta(seconds=1))
    clock.shift(scenario.age)
    execute_worker(case.progress, order)
    if case.progress is cases.Progress.ERASE_VALUES:
        clock.shift(timedelta(seconds=10))
        call_command("sagas", "prune", "--older-than=1s", "--erase-values", stdout=io.StringIO(), stderr=io.StringIO())
        assert actions.get_run(order).values_erased, f"The values of {case.name} were not erased."
    services.failing_effects, services.crashing_effects, workflows.deployed_patches = set(), set(), {"fraud-check"}


def generate_tables(clock):
    """Execute each case in empty tables, because a worker would also execute the pending jobs of earlier cases."""
    models = [*apps.get_app_config("shop").get_models(), *apps.get_app_config("sagas").get_models()]
    tables = {model._meta.label: dump.read_table(model) for model in [User, *models]}
    for case in scenarios.CASES:
        execute_until_upgrade(case, clock)
        with connection.constraint_checks_disabled(), connection.cursor() as cursor:
            for model in models:
                tables[model._meta.label] += dump.read_table(model)[1:]
                cursor.execute(f"DELETE FROM {model._meta.db_table}")
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM auth_user")
    return tables


def assert_coverage():
    """Assert that the loaded tables contain every stored enum value, and each state that no enum value identifies."""
    for model, field_name, expected_values in [
        (Run, "status", Run.Status.values),
        (Run, "body", ["", "due", "parked", "woken"]),
        (Step, "kind", Step.Kind.values),
        (Leg, "kind", Leg.Kind.values),
        (Leg, "status", Leg.Status.values),
        (Leg, "fate", ["", *Leg.Fate.values]),
        (Join, "kind", Join.Kind.values),
        (Join, "decision", ["", *Join.Decision.values]),
        (Compensation, "status", Compensation.Status.values),
        (Job, "kind", Job.Kind.values),
        (HistoryEntry, "kind", set(HistoryEntry.Kind.values) - {"activity_failed"}),
    ]:
        missing_values = set(expected_values) - set(model.objects.values_list(field_name, flat=True))
        assert not missing_values, f"No {model.__name__} has {field_name} in {missing_values}."
    querysets = {
        "leased activity": Job.objects.filter(kind="activity", abort=False).exclude(token=""),
        "leased activity with a cancellation": Job.objects.filter(kind="activity", abort=True).exclude(token=""),
        "leased undo": Job.objects.filter(kind="undo").exclude(token=""),
        "activity in doubt": Job.objects.filter(in_doubt=True, due_at__isnull=False),
        "activity retried by staff": Job.objects.filter(forgiven__gt=0),
        "activity with an actor": Job.objects.filter(kind="activity").exclude(actor_key=""),
        "enqueued activity": Job.objects.filter(queue="mail", due_at__isnull=False),
        "timer with no date": Job.objects.filter(kind="timer", ready_at=None),
        "overdue timer": Job.objects.filter(kind="timer", ready_at__lt=cases.SHUTDOWN_AT),
        "queued activity": Leg.objects.filter(kind="activity", status="queued"),
        "queued function": Leg.objects.filter(kind="function", status="queued"),
        "nested task": Leg.objects.filter(kind="task", status="running", task__isnull=False),
        "stuck function undo": Compensation.objects.filter(status="stuck", undo__contains="revert_effect"),
        "stuck activity undo": Compensation.objects.filter(status="stuck", undo__contains="refund"),
        "undo of a group": Compensation.objects.filter(status="owed", group__isnull=False),
        "consumed event": Step.objects.filter(kind="event", taken=True),
        "unconsumed event": Step.objects.filter(kind="event", taken=False),
        "failed step": Step.objects.filter(failed=True),
        "step with assignments": Step.objects.exclude(assigned=""),
        "stuck body": Run.objects.filter(faulted=True, error__contains="Traceback"),
        "held event": Run.objects.exclude(held=""),
        "idempotency key": Run.objects.filter(receipts__isnull=False),
        "grandchild": Run.objects.filter(depth=2, finished_at=None),
        "erased tree": Run.objects.filter(parent__values_erased=True),
    }
    missing_states = [name for name, queryset in querysets.items() if not queryset.exists()]
    assert not missing_states, f"The dump lacks {missing_states}."


def assert_expected_results(results):
    mismatches = [
        f"{case.name}: {result}"
        for case, result in zip(scenarios.CASES, results.values(), strict=True)
        if (result["errors"], result["status"], result["effects"])
        != ([], case.scenario.expected_status, case.scenario.expected_effects)
    ]
    assert not mismatches, "The release has unexpected results:\n" + "\n".join(mismatches)


def format_dump(tables, results, release_directory):
    """Return JSON with one line for each row and result, and without local directories in the tracebacks."""

    def format_value(value):
        return json.dumps(value, separators=(",", ":"))

    table_texts = [f'"{label}":[\n' + ",\n".join(map(format_value, rows)) + "]" for label, rows in tables.items()]
    result_texts = [f'"{name}":{format_value(result)}' for name, result in results.items()]
    text = '{"tables":{\n' + ",\n".join(table_texts) + '},\n"results":{\n' + ",\n".join(result_texts) + "}}\n"
    for directory in (sysconfig.get_path("purelib"), release_directory, Path(__file__).resolve().parent):
        text = text.replace(f"{directory}/", "")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release_directory", type=Path, help="a checkout of commit 372d8f5")
    release_directory = parser.parse_args().release_directory.resolve()
    if not (release_directory / "sagas/store/wire.py").exists():
        parser.error(f"release_directory must be a checkout of commit 372d8f5; got {release_directory}.")
    sys.path.insert(0, str(release_directory))
    os.environ.update(DJANGO_SETTINGS_MODULE="shop.settings", SHOP_DATABASE_URL="sqlite://:memory:")
    django.setup()
    assert Path(sagas.__file__).is_relative_to(release_directory), f"sagas was imported from {sagas.__file__}."
    logging.disable()
    dump.create_released_schema()
    with time_machine.travel(cases.SHUTDOWN_AT, tick=False) as clock:
        User.objects.create(username=actions.USERNAME, is_staff=True, is_superuser=True)
        tables = generate_tables(clock)
        dump.load_tables(tables)
        assert_coverage()
        results = cases.finish_cases(scenarios.CASES, clock)
    assert_expected_results(results)
    dump.DUMP_PATH.write_text(format_dump(tables, results, release_directory))
    print(f"Wrote {len(results)} cases with {len(tables['sagas.Run']) - 1} runs to {dump.DUMP_PATH}.")


if __name__ == "__main__":
    main()
