"""Installed only in the subprocesses of the schedule tests."""

from datetime import timedelta
from itertools import count

from django.conf import settings

from sagas import Cron, Overlap, activity, durable, once, sleep
from tests.apps.worker_app.models import Effect

PERIOD = timedelta(seconds=settings.SCHEDULE_PERIOD_SECONDS)


class FastCron(Cron):
    """Replaces a minute with PERIOD, which must divide it."""

    def iter_occurrences(self, after):
        minute = after.replace(second=0, microsecond=0)
        return (minute + PERIOD * index for index in count((after - minute) // PERIOD + 1))


@activity
def call_provider():
    pass


def define_function(overlap):
    async def reconcile(scheduled_at):
        await call_provider()
        once("record", Effect.objects.create, subject=overlap.value, name=str(scheduled_at.timestamp()))
        await sleep(PERIOD / 4)

    reconcile.__qualname__ = reconcile.__name__ = f"reconcile_{overlap}"
    cron_class = Cron if timedelta(minutes=1) == PERIOD else FastCron
    return durable(schedule=cron_class("* * * * *", overlap=overlap))(reconcile)


FUNCTIONS = [define_function(overlap) for overlap in Overlap]
