"""Schedules on real workers. SAGAS_SCHEDULE_PERIOD=60 runs the long form, with a real every-minute schedule."""

import os
import time
from datetime import timedelta
from itertools import pairwise

import pytest
from django.db import connections
from django.utils import timezone

from sagas import Overlap
from sagas.models import Occurrence, Run, Schedule
from tests.apps.worker_app.models import Effect
from tests.runners.test_celery import celery_deployment, redis  # noqa: F401
from tests.support.processes import wait_until

pytestmark = [pytest.mark.services, pytest.mark.processes]

PERIOD = timedelta(seconds=float(os.environ.get("SAGAS_SCHEDULE_PERIOD", 1)))
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "sagas"]
INSTALLED_APPS += ["tests.apps.worker_app", "tests.apps.schedule_app"]


def wait_for_next_occurrence():
    last_count = Occurrence.objects.count()
    wait_until(lambda: Occurrence.objects.count() > last_count, 60 + PERIOD.total_seconds())


@pytest.mark.parametrize("runner", ["postgres", "celery"])
def test_each_occurrence_is_run_once_or_skipped_despite_kills_and_database_restart(request, postgres, runner):
    deployment = request.getfixturevalue(f"{runner}_deployment")
    deployment.settings |= {"INSTALLED_APPS": INSTALLED_APPS, "SCHEDULE_PERIOD_SECONDS": PERIOD.total_seconds()}
    deployment.settings["SAGAS"]["LEASE"] = 1.5
    start_worker = deployment.start_celery_worker if runner == "celery" else deployment.start_worker
    if runner == "celery":
        deployment.start_beat()
    workers = [start_worker(), start_worker()]
    wait_until(lambda: Schedule.objects.count() == len(Overlap))
    wait_for_next_occurrence()

    workers[0].kill()
    workers[0] = start_worker()
    wait_for_next_occurrence()
    connections["primary"].close()
    postgres.stop()
    time.sleep(1.1 * PERIOD.total_seconds())  # so that an occurrence passes during the outage
    postgres.start()
    wait_for_next_occurrence()
    workers[1].kill()
    wait_for_next_occurrence()
    end = timezone.now() - timedelta(seconds=0.1)
    occurrences = Occurrence.objects.filter(scheduled_at__lte=end).order_by("scheduled_at")
    wait_until(lambda: not Schedule.objects.filter(recorded_until__lte=end - PERIOD).exists())
    unfinished = occurrences.exclude(status="skipped").exclude(run__status="succeeded")
    wait_until(lambda: not unfinished.exists(), 60 + PERIOD.total_seconds())

    for overlap in Overlap:
        recorded = list(occurrences.filter(workflow=f"schedule_app.reconcile_{overlap}").select_related("run"))
        times, started = [each.scheduled_at for each in recorded], [each for each in recorded if each.run]
        effects = [float(effect.name) for effect in Effect.objects.using("primary").filter(subject=overlap)]
        print(overlap, [each.skip_reason or each.status for each in recorded])
        assert {later - earlier for earlier, later in pairwise(times)} == {PERIOD}
        assert times[-1] > end - 2 * PERIOD
        assert sorted(each for each in effects if each <= times[-1].timestamp()) == [
            each.scheduled_at.timestamp() for each in started
        ]
        assert {each.skip_reason for each in recorded} <= ({"", "overlap"} if overlap == Overlap.SKIP else {""})
        if overlap != Overlap.ALLOW:
            assert all(earlier.run.finished_at <= later.run.started_at for earlier, later in pairwise(started))
    assert not Run.objects.exclude(id__in=Occurrence.objects.filter(status="started").values("run")).exists()
