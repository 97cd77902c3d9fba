"""Load dump.json into the empty database at SHOP_DATABASE_URL, migrate it, finish its runs, and write a JSON report.

test_upgrade.py runs this script in a subprocess, because it needs other settings and starts from an earlier schema.
"""

import html
import io
import json
import os
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path
from uuid import uuid4

import django
import time_machine
from django.apps import apps
from django.core.management import CommandError, call_command
from django.db import connection
from django.db.migrations.exceptions import IrreversibleError
from django.db.migrations.recorder import MigrationRecorder
from django.urls import reverse
lazy from django.contrib.auth.models import Permission, User
lazy from shop import actions, cases, dump, scenarios

lazy from sagas.models import HistoryEntry, Job, Run


def attempt_rollback():
    """Return the names of the migrations that a refused rollback leaves applied, or None if it is not refused."""
    try:
        call_command("migrate", *dump.RELEASED_MIGRATION, verbosity=0)
    except IrreversibleError:
        return [name for app_label, name in MigrationRecorder(connection).applied_migrations() if app_label == "sagas"]
    finally:
        call_command("migrate", "sagas", verbosity=0)
    return None


def create_extreme_timers():
    """Store timers as the release did. On PostgreSQL, they fall outside the years 1 to 9999 in UTC."""
    jobs = dump.get_released_models(["sagas.Job"])["sagas.Job"].objects
    offset = timedelta(hours=8 if connection.vendor == "postgresql" else 0)
    for at in (datetime.min.replace(tzinfo=timezone(offset)), datetime.max.replace(tzinfo=timezone(-offset))):
        jobs.create(run_id=uuid4(), workflow="extreme", kind="timer", due_at=at, ready_at=at, data=at.timestamp())


def pop_extreme_timer_years():
    jobs = Job.objects.filter(workflow="extreme")
    years = sorted([job.due_at.year, job.ready_at.year, job.timer_start_at.year] for job in jobs)
    jobs.delete()
    return years


def get_invalid_choices():
    return [
        f"{field}={value!r}"
        for model in apps.get_app_config("sagas").get_models()
        for field in model._meta.concrete_fields
        if field.choices
        for value in set(model.objects.values_list(field.name, flat=True)) - {"", *dict(field.choices)}
    ]


def create_viewer():
    """Return a user who can view every run, and who lacks the permission sagas.view_traceback."""
    viewer = User.objects.create(username="viewer", is_staff=True)
    viewer.user_permissions.set(Permission.objects.filter(codename__in=["view_order", "view_part"]))
    return viewer


def check_compatibility():
    output = io.StringIO()
    try:
        call_command("sagas", "check", "--strict", stdout=output, stderr=output)
    except CommandError as error:
        return {"error": str(error), "output": output.getvalue()}
    return {"error": None, "output": output.getvalue()}


def get_pages(client, run):
    admin_response = client.get(reverse("admin:sagas_run_change", args=[run.pk]))
    api_response = client.get(f"/api/runs/{run.pk}/")
    return {
        "status_codes": [admin_response.status_code, api_response.status_code],
        "admin": html.unescape(admin_response.text),
        "api": api_response.json(),
    }


def main(report_path):
    os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
    django.setup()
    dump.create_released_schema()
    dump.load_tables(dump.read_dump()["tables"])
    create_extreme_timers()
    call_command("migrate", verbosity=0)
    extreme_timer_years = pop_extreme_timer_years()
    migrations_after_rollback = attempt_rollback()
    with time_machine.travel(cases.RESTART_AT, tick=False) as clock:
        client, viewer_client = actions.create_client(actions.get_user()), actions.create_client(create_viewer())
        runs_with_failures = [
            actions.get_run(case.get_order()) for case in scenarios.CASES if case.scenario.failing_effect
        ]
        report = {
            "migrations_after_rollback": migrations_after_rollback,
            "extreme_timer_years": extreme_timer_years,
            "invalid_choices": get_invalid_choices(),
            "check": check_compatibility(),
            "pages": {str(run.pk): get_pages(client, run) for run in Run.objects.all()},
            "viewer_pages": [get_pages(viewer_client, run) for run in runs_with_failures],
            "history": dump.read_table(HistoryEntry),
            "results": cases.finish_cases(scenarios.CASES, clock),
            "changed_results": {
                case.name: {"effects": effects}
                for case in scenarios.CASES
                if (effects := case.scenario.upgraded_effects)
            },
            "remaining_jobs": [str(job) for job in Job.objects.all()],
        }
    report_path.write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
