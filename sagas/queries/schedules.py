"""The state of schedules, as the admin, the REST API and ``sagas check`` report it."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice

from django.db.models import Q, QuerySet

from sagas.definition import registry
from sagas.definition.schedules import Cron
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import OccurrenceStatus
from sagas.models import Occurrence, Schedule
from sagas.queries.pagination import Keyset
from sagas.store.clock import get_now

LATEST_OCCURRENCE_FIRST = Keyset(Occurrence, "-scheduled_at", "-id")
_NEXT_COUNT = 5


@dataclass
class ScheduleSummary:
    definition: WorkflowDefinition
    cron: Cron
    # None until a worker has seen the schedule.
    schedule: Schedule | None

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def paused_at(self) -> datetime | None:
        return self.schedule.paused_at if self.schedule else None

    @property
    def occurrences(self) -> QuerySet[Occurrence]:
        return Occurrence.objects.filter(workflow=self.name).select_related("run")

    @cached_property
    def next_times(self) -> list[datetime]:
        """The first is in the past if no worker has recorded it yet. A paused schedule has none."""
        after = self.schedule.recorded_until if self.schedule and self.schedule.is_defined_by(self.cron) else get_now()
        return [] if self.paused_at else list(islice(self.cron.iter_occurrences(after), _NEXT_COUNT))

    @cached_property
    def last_started(self) -> Occurrence | None:
        return self.occurrences.filter(status=OccurrenceStatus.STARTED).order_by("-scheduled_at").first()

    @cached_property
    def queued_count(self) -> int:
        return self.occurrences.filter(status=OccurrenceStatus.QUEUED).count()

    @cached_property
    def skipped_count(self) -> int:
        return self.occurrences.filter(status=OccurrenceStatus.SKIPPED).count()


def get_schedule_summaries() -> list[ScheduleSummary]:
    stored, definitions = Schedule.objects.in_bulk(), sorted(registry.definitions.items())
    return [ScheduleSummary(each, each.schedule, stored.get(name)) for name, each in definitions if each.schedule]


def find_schedule_summary(name: str) -> ScheduleSummary | None:
    return next((summary for summary in get_schedule_summaries() if summary.name == name), None)


def get_abandoned_schedules() -> QuerySet[Schedule]:
    """Return the schedules that are paused or have a queue, and that the code no longer declares."""
    names = [definition.name for definition in registry.get_scheduled_definitions()]
    return Schedule.objects.filter(Q(paused_at__isnull=False) | Q(has_queued_occurrences=True)).exclude(pk__in=names)
