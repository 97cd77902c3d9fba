"""Starts and inspects the runs of tests.apps.worker_app."""

from datetime import timedelta
from unittest.mock import Mock

import pytest
from django.db import connections, transaction
from django.utils import timezone

from sagas import retry
from sagas.enums import ACTIVITY_CLASSES, FINISHED_RUN_STATUSES
from sagas.models import Job, Run, get_database_alias
from sagas.services.passes import advance_runs, get_lease_end
from sagas.store import leases
from sagas.testing import RunStuck, replace_activity, settle
from tests.apps.worker_app import external_state
from tests.apps.worker_app.effects import get_subject
from tests.apps.worker_app.models import Case, Effect, Part
from tests.apps.worker_app.scenarios import hang_in_first_attempt
from tests.apps.worker_app.workflows import CaseFlow, PartFlow
from tests.support.audit import Audit
from tests.support.load_generator import LoadGenerator, get_queryset
from tests.support.processes import TIMEOUT_SECONDS, build_primary_settings, wait_until


def start_scenario(scenario, size=1):
    return CaseFlow.start(Case.objects.create(scenario=scenario, size=size))


def start_part(**values):
    part = Part.objects.create(**values)
    PartFlow.start(part)
    return part


def reload_run(run):
    return get_queryset(Run).get(pk=run.pk)


def wait_for_status(run, status):
    """Wait for `status`. Fail immediately if the run finishes or becomes stuck instead."""
    wait_until(lambda: reload_run(run).status in (status, "stuck", *FINISHED_RUN_STATUSES))
    run = reload_run(run)
    assert run.status == status, run.error
    return run


def wait_for_result(run):
    return wait_for_status(run, "succeeded").item.result


def get_effects(row):
    return list(get_queryset(Effect).filter(subject=get_subject(row)).order_by("pk").values_list("name", flat=True))


def wait_for_records(topic, count=1):
    wait_until(lambda: len(external_state.read_records(topic)) >= count)
    return external_state.read_records(topic)


def run_load_and_audit(order_count):
    """Place orders of every kind, send concurrent events to each, and return the audit's violations."""
    return Audit(LoadGenerator(order_count).run_load(TIMEOUT_SECONDS)).violations


def suspend_between_transactions(process):
    """Only PostgreSQL releases the locks of a suspended process, so suspend it while this process holds them."""
    connection = connections[get_database_alias()]
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("BEGIN EXCLUSIVE")
            process.suspend()
            cursor.execute("COMMIT")
    else:
        with transaction.atomic(connection.alias):
            list(get_queryset(Job).select_for_update())
            process.suspend()


def check_activities_with_connection_pool(deployment, start_worker):
    """Block more activities than a default pool has connections, for longer than a lease."""
    runs = [start_scenario("hung_without_timeout") for _ in range(8)]
    database = {**deployment.settings["DATABASES"]["primary"], "OPTIONS": {"pool": True}}
    start_worker(SAGAS={"LEASE": 1.5}, **build_primary_settings(database))
    wait_for_records("hung", 8)

    deadline = timezone.now() + timedelta(seconds=2)
    wait_until(lambda: get_queryset(Job).filter(due_at__gt=deadline).count() == 8)
    external_state.set_flag("unblock")

    assert [wait_for_result(run) for run in runs] == ["1"] * 8


def check_worker_with_fast_clock(start_worker):
    part, blocked = start_part(deadline=timezone.now() + timedelta(minutes=5)), start_scenario("blocking_activity")
    holder = start_worker()
    wait_for_records("blocked")
    start_worker(CLOCK_OFFSET_SECONDS=600)
    suspend_between_transactions(holder)  # so that the other worker executes the next run

    assert wait_for_result(start_scenario("doubling")) == "2"
    assert (PartFlow.run_for(part).state, len(external_state.read_records("blocked"))) == ("pending", 1)

    holder.resume()
    external_state.set_flag("unblock")
    assert wait_for_result(blocked) == "1"


def create_stuck_undo_activity():
    """Return a run whose undo is an activity, and is stuck."""
    run = start_scenario("hung_undo")
    with replace_activity(hang_in_first_attempt, Mock(side_effect=ConnectionError)), pytest.raises(RunStuck):
        settle()
    return reload_run(run)


def retry_and_lease_attempt(run):
    """Retry the stuck activity or undo of ``run``, and lease its job as a worker would. Return the job."""
    advance_runs({retry(run).id: []})
    now, job_filter, limits = timezone.now(), leases.JobFilter([run.workflow]), [leases.ClaimLimit(ACTIVITY_CLASSES, 1)]
    (job,) = leases.claim_jobs(connections[get_database_alias()], job_filter, limits, "token", now, get_lease_end(now))
    return job
