"""Times the admin's pages and the REST lists over a large history: ``python -m benchmarks.pages``.

It starts a temporary PostgreSQL server, creates a few runs with the engine and copies them with SQL. Each time covers a
complete request through Django's test client, including rendering. The exit status is 1 if a median exceeds TARGET_MS.
"""

import argparse
import os
import statistics
import sys
import time

import dj_database_url
import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.urls import include, path

from benchmarks import inbox
from benchmarks.cluster import start_postgresql
from tests.site import settings as test_site

TARGET_MS = 200
TEST_APPS = ("tests.apps.admin_app", "tests.apps.approvals")
# These ids increase with n, as UUIDv7 values do with time, and sort before any id that the engine generates.
ID = "('{prefix}' || lpad(to_hex(n), 30, '0'))::uuid"
RUN_ID = ID.format(prefix="00")
AGE = "now() - interval '2 days' - ({run_count} - n) * interval '10 seconds'"

urlpatterns = []


def configure_django(database_url):
    values = {name: getattr(test_site, name) for name in dir(test_site) if name.isupper()}
    apps = [app for app in test_site.INSTALLED_APPS if not app.startswith("tests.") or app in TEST_APPS]
    database = dj_database_url.parse(f"{database_url}/postgres")
    settings.configure(
        **values | {"INSTALLED_APPS": apps, "DATABASES": {"default": database}, "ROOT_URLCONF": __name__}
    )
    django.setup()
    from django.contrib import admin

    urlpatterns.extend([path("admin/", admin.site.urls), path("api/", include("sagas.api.urls"))])
    urlpatterns.append(path("inbox/", include("sagas.inbox.urls")))
    call_command("migrate", run_syncdb=True, verbosity=0)


def copy_row(original, numbers, condition="TRUE", **changes):
    """Insert a copy of a row for each n of the series, with SQL expressions in place of some columns."""
    meta = original._meta
    columns = [field.column for field in meta.concrete_fields if field is not meta.auto_field or "id" in changes]
    values = ", ".join(changes.get(column, f'original."{column}"') for column in columns)
    names = ", ".join(f'"{column}"' for column in columns)
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {meta.db_table} ({names}) SELECT {values} "
            f"FROM {meta.db_table} original, generate_series({numbers}) n WHERE original.id = %s AND {condition}",
            [original.pk],
        )


def seed_database(run_count, legs):
    """One run in ten is parked, one in 5,000 is stuck, and only old ones failed. Half belong to another team.

    Return the run with `legs` legs.
    """
    from sagas.models import Compensation, HistoryEntry, Join, Leg
    from tests.admin import factories
    from tests.admin.client import get_run

    claim, large_run = factories.create_submitted_claim(), get_run(factories.create_tour("Wide"))
    parked = get_run(claim)
    is_parked, is_stuck = "mod(n, 10) = 0", "mod(n, 5000) = 1"
    live_state = "(ARRAY['draft', 'review'])[mod(n / 20, 2) + 1]"
    is_old = f"n < {run_count // 10}"
    state = f"CASE WHEN {is_parked} OR {is_stuck} THEN {live_state} WHEN {is_old} THEN 'rejected' ELSE 'paid' END"
    outcome = f"CASE WHEN {is_old} THEN 'failed' ELSE 'succeeded' END"
    age, all_indexes = AGE.format(run_count=run_count), f"1, {run_count}"
    team = "(ARRAY['north', 'south'])[mod(n / 10, 2) + 1]"
    copy_row(claim, all_indexes, id="n + 10", title="'Claim ' || n", status=state, team=team)
    copy_row(
        parked,
        all_indexes,
        id=RUN_ID,
        object_id="(n + 10)::text",
        state=state,
        status=f"CASE WHEN {is_parked} THEN 'waiting' WHEN {is_stuck} THEN 'stuck' ELSE {outcome} END",
        outcome=f"CASE WHEN {is_parked} OR {is_stuck} THEN '' ELSE {outcome} END",
        error_fingerprint=f"CASE WHEN {is_stuck} THEN 'KeyError at flows.py:' || mod(n, 7) ELSE '' END",
        started_at=age,
        entered_at=age,
        finished_at=f"CASE WHEN NOT ({is_parked} OR {is_stuck}) THEN {age} END",
    )
    # Three entries for each run, with ids that increase with time and precede those of the original entries.
    first_id = f"3 * (n - {run_count} - 1)"
    for index, entry in enumerate(HistoryEntry.objects.filter(run=parked)):
        at = f"{age} - mod(n, 97) * interval '{2 - index} seconds'"
        copy_row(entry, all_indexes, id=f"{first_id} + {index}", run_id=RUN_ID, at=at)
    copy_row(entry, all_indexes, id=f"{first_id} + 2", run_id=RUN_ID, at=age, source="'review'", target=state)
    leg, undo = Leg.objects.get(run=large_run, label="deposit"), Compensation.objects.get(run=large_run)
    for record in (leg, undo, Join.objects.get(run=large_run)):
        copy_row(record, f"5, {run_count}, 5", id=RUN_ID, run_id=RUN_ID)
    own = {"id": ID.format(prefix="01"), "position": f"n + {large_run.last_position}", "label": "'part-' || n"}
    for record in (leg, undo):
        copy_row(record, f"1, {legs}", **own)
    type(large_run).objects.filter(id=large_run.id).update(last_position=large_run.last_position + legs)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    return large_run


def get_page_urls(large_run):
    runs, statistics_url = "/admin/sagas/run/", "/admin/sagas/overview/admin_app.ClaimFlow/"
    return {
        "inbox": "/admin/sagas/inbox/",
        "overview": "/admin/sagas/overview/",
        **{f"where work waits, {days} days": f"{statistics_url}?days={days}" for days in (1, 7, 30, 365)},
        "runs": runs,
        "runs, stuck": f"{runs}?status__exact=stuck",
        "runs, in one state": f"{runs}?workflow=admin_app.ClaimFlow&state=review&status__exact=unfinished",
        "runs, failed long ago": f"{runs}?workflow=admin_app.ClaimFlow&status__exact=failed",
        "runs, succeeded": f"{runs}?status__exact=succeeded",
        "runs, of a rare workflow": f"{runs}?workflow=admin_app.TourFlow",
        "runs, search": f"{runs}?q=50",
        "legs": "/admin/sagas/leg/",
        "legs, stuck": "/admin/sagas/leg/?status__exact=stuck",
        "joins": "/admin/sagas/join/",
        "compensations": "/admin/sagas/compensation/",
        "the large run": f"{runs}{large_run.id}/change/",
        "the large run's row": f"/admin/admin_app/tour/{large_run.object_id}/change/",
        "REST runs": "/api/runs/",
        "REST runs, waiting": "/api/runs/?status=waiting&workflow=admin_app.ClaimFlow",
        "REST runs, failed long ago": "/api/runs/?status=failed&workflow=admin_app.ClaimFlow",
        "REST inbox": "/api/inbox/",
        "REST the large run": f"/api/runs/{large_run.id}/",
    }


def measure_request_times(client, url, repeats, slow_statements):
    """Exclude the first request, which warms the caches. Record statements that exceed half of TARGET_MS."""

    def record_slow_statement(execute, sql, params, many, context):
        start_time = time.perf_counter()
        result = execute(sql, params, many, context)
        if time.perf_counter() - start_time > TARGET_MS / 2000:
            slow_statements[sql] = params
        return result

    times = []
    for _ in range(repeats + 1):
        start_time = time.perf_counter()
        with connection.execute_wrapper(record_slow_statement):
            status = client.get(url).status_code
        times.append((time.perf_counter() - start_time) * 1000)
        if status != 200:
            raise SystemExit(f"{url} returned status {status}; expected 200.")
    return times[1:]


def print_query_plans(slow_statements):
    with connection.cursor() as cursor:
        for sql, params in slow_statements.items():
            cursor.execute(f"EXPLAIN ANALYZE {sql}", params)
            print("", *(line for (line,) in cursor.fetchall()), sep="\n")


def measure_inbox(options, slow_statements):
    """Add the work items, and print the times of their pages. Return whether each median is within its target."""
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    user, item = inbox.seed_work_items(options.items, copy_row)
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
    client, medians = Client(), []
    client.force_login(user)
    print(f"\n{options.items:,} open work items and {inbox.USER_COUNT:,} users. Load {os.getloadavg()[0]:.1f}.\n")
    print("| Page | Time | Queries |\n| --- | --- | --- |")
    for name, url in inbox.get_page_urls(item).items():
        times = measure_request_times(client, url, options.repeats, slow_statements)
        with CaptureQueriesContext(connection) as queries:
            client.get(url)
        medians.append(statistics.median(times))
        print(f"| {name} | {medians[-1]:.0f} ({min(times):.0f}) | {len(queries)} |", flush=True)
    return max(medians) <= inbox.TARGET_MS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--legs", type=int, default=10_000, help="number of legs of the large run")
    parser.add_argument("--items", type=int, default=100_000, help="number of open work items")
    parser.add_argument("--only-items", action="store_true", help="time only the pages of work items")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--explain", action="store_true", help="print the plans of slow statements")
    options = parser.parse_args()
    with start_postgresql() as database_url:
        configure_django(database_url)
        from tests.admin.client import StaffClient

        large_run = seed_database(options.runs, options.legs)
        users = [
            StaffClient("root", is_superuser=True),
            StaffClient("clerk", "change_claim", "change_booking", "view_tour"),
        ]
        print(f"{options.runs:,} runs, a tenth of them parked, and one run of {options.legs:,} legs.")
        print(f"Median (least) of {options.repeats}, in ms. {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.\n")
        print("| Page | Sees every row | Sees half of the rows |\n| --- | --- | --- |")
        slowest, slow_statements = 0, {}
        for name, url in () if options.only_items else get_page_urls(large_run).items():
            samples = [measure_request_times(user.client, url, options.repeats, slow_statements) for user in users]
            slowest = max(slowest, *map(statistics.median, samples))
            cells = " | ".join(f"{statistics.median(times):.0f} ({min(times):.0f})" for times in samples)
            print(f"| {name} | {cells} |", flush=True)
        is_inbox_fast = measure_inbox(options, slow_statements)
        if options.explain:
            print_query_plans(slow_statements)
        connection.close()
    return int(slowest > TARGET_MS or not is_inbox_fast)


if __name__ == "__main__":
    sys.exit(main())
