"""Records the occurrences of schedules and starts their runs, under the lock of each schedule's row."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import batched, islice, takewhile
from typing import NamedTuple
from uuid import UUID, uuid5

from django.db.models import QuerySet
from django.dispatch import receiver
from django.utils.translation import gettext as _

from sagas.actors import Actor, find_user, get_user_key
from sagas.definition import registry
from sagas.definition.datetimes import add_duration, to_engine_time, to_utc
from sagas.definition.schedules import Cron, Overlap
from sagas.definition.workflows import WorkflowDefinition
from sagas.engine.batch import RunBatch, begin_transaction
from sagas.engine.lifecycle import create_function_run, scheduled_run_finished
from sagas.enums import UNFINISHED_RUN_STATUSES, OccurrenceStatus, OccurrenceTrigger, SkipReason
from sagas.errors import CannotStart, InvalidBackfill
from sagas.models import Occurrence, Run, Schedule
from sagas.serialization import codec
from sagas.store.clock import get_now
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

MAX_BACKFILL_COUNT = 10_000
# Runners poll, so an occurrence that is this late has not been missed, whatever `catch_up` is.
_MIN_CATCH_UP = timedelta(minutes=1)
# The limits of one transaction.
_MAX_RECORDED_COUNT, _MAX_STARTED_COUNT = 2_000, 100
_IDS_PER_QUERY = 500
_NAMESPACE = UUID("6f1d5b0e-6c0b-4c56-9d53-0a6d2f3f8a41")


class BackfillResult(NamedTuple):
    queued_count: int
    # The occurrences in the period that had already been queued or started.
    existing_count: int


def get_cron(definition: WorkflowDefinition) -> Cron:
    assert definition.schedule is not None
    return definition.schedule


def advance_schedules() -> bool:
    """Record and start whatever is due. Return whether anything changed. Without a schedule it executes no query."""
    if not (definitions := registry.get_scheduled_definitions()):
        return False
    stored, now, has_changed = Schedule.objects.in_bulk(), get_now(), False
    for definition in definitions:
        try:
            if _has_work(definition, stored.get(definition.name), now):
                has_changed |= _advance_schedule(definition)
        except Exception as error:
            if is_transient_error(error):
                raise
            logger.exception("The schedule of %s could not be advanced.", definition.name)
    return has_changed


def _has_work(definition: WorkflowDefinition, schedule: Schedule | None, now: datetime) -> bool:
    cron = get_cron(definition)
    if schedule is None or not schedule.is_defined_by(cron):
        return True
    if (next_at := cron.get_next_occurrence(schedule.recorded_until)) is not None and next_at <= now:
        return True
    can_start = schedule.has_queued_occurrences and schedule.paused_at is None
    return can_start and (cron.overlap == Overlap.ALLOW or not _get_live_occurrences(definition).exists())


def _advance_schedule(definition: WorkflowDefinition) -> bool:
    with _lock_schedule(definition) as locked:
        return locked.record_due_occurrences() | locked.start_queued_occurrences()


@receiver(scheduled_run_finished)
def _start_next_occurrence(definition: WorkflowDefinition, **kwargs: object) -> None:
    """Without this, a queue would advance by only one run per poll."""
    if Schedule.objects.filter(pk=definition.name, has_queued_occurrences=True, paused_at=None).exists():
        _advance_schedule(definition)


def _get_live_occurrences(definition: WorkflowDefinition) -> QuerySet[Occurrence]:
    live_runs = Run.objects.filter(status__in=UNFINISHED_RUN_STATUSES, workflow=definition.name, finished_at=None)
    return Occurrence.objects.filter(run__in=live_runs.values("id"))


@contextmanager
def _lock_schedule(definition: WorkflowDefinition) -> Iterator[LockedSchedule]:
    cron, rows = get_cron(definition), Schedule.objects.filter(pk=definition.name)
    if not rows.exists():
        values = {"expression": cron.expression, "time_zone": cron.zone_name, "recorded_until": get_now()}
        Schedule.objects.bulk_create([Schedule(pk=definition.name, **values)], ignore_conflicts=True)
    with begin_transaction() as batch:
        locked = LockedSchedule(batch, definition, rows.select_for_update().get())
        yield locked
        locked.schedule.save(using=batch.unit.connection.alias, force_update=True)


class LockedSchedule:
    def __init__(self, batch: RunBatch, definition: WorkflowDefinition, schedule: Schedule) -> None:
        self.schedule = schedule
        self.now = batch.unit.now
        self.cron = get_cron(definition)
        self.queued = Occurrence.objects.filter(workflow=definition.name, status=OccurrenceStatus.QUEUED)
        self._batch = batch
        self._definition = definition

    def record_due_occurrences(self) -> bool:
        schedule, cron = self.schedule, self.cron
        # A changed schedule applies from now on. Until now the stored one did, so a deploy loses no occurrence.
        previous = cron if schedule.is_defined_by(cron) else Cron(schedule.expression, schedule.time_zone)
        occurrences = () if previous.problems else previous.iter_occurrences(schedule.recorded_until)
        times = list(islice(takewhile(lambda time: time <= self.now, occurrences), _MAX_RECORDED_COUNT))
        if len(times) == _MAX_RECORDED_COUNT:
            schedule.recorded_until = times[-1]
        else:
            schedule.recorded_until = max(schedule.recorded_until, self.now)
            schedule.expression, schedule.time_zone = cron.expression, cron.zone_name
        missed_before = add_duration(self.now, -max(cron.catch_up, _MIN_CATCH_UP))
        backfilled, new_occurrences = self.fetch_occurrences(times), []
        is_overlapping = bool(times) and cron.overlap == Overlap.SKIP and self.has_unfinished_occurrence()
        for time in (time for time in times if time not in backfilled):
            reason = SkipReason.MISSED if time < missed_before else SkipReason.OVERLAP if is_overlapping else None
            if schedule.paused_at is not None and time >= schedule.paused_at:
                reason = SkipReason.PAUSED
            new_occurrences.append(self.build_occurrence(time, OccurrenceTrigger.SCHEDULE, reason))
            is_overlapping |= reason is None and cron.overlap == Overlap.SKIP
        Occurrence.objects.bulk_create(new_occurrences)
        return bool(times)

    def has_unfinished_occurrence(self) -> bool:
        """A backfill does not count: it delays a regular occurrence, and does not cause it to be skipped."""
        candidates = self.queued, _get_live_occurrences(self._definition)
        return any(each.exclude(trigger=OccurrenceTrigger.BACKFILL).exists() for each in candidates)

    def can_start_now(self) -> bool:
        return self.cron.overlap == Overlap.ALLOW or not _get_live_occurrences(self._definition).exists()

    def build_occurrence(
        self, time: datetime, trigger: OccurrenceTrigger, reason: SkipReason | None = None, actor: Actor | None = None
    ) -> Occurrence:
        self.schedule.has_queued_occurrences |= reason is None
        return Occurrence(
            id=_get_occurrence_id(self._definition, to_utc(time).isoformat()),
            workflow=self._definition.name,
            scheduled_at=time,
            trigger=trigger,
            status=OccurrenceStatus.QUEUED if reason is None else OccurrenceStatus.SKIPPED,
            skip_reason=reason or "",
            actor_key=get_user_key(actor),
        )

    def fetch_occurrences(self, times: Iterable[datetime]) -> dict[datetime, Occurrence]:
        ids = (_get_occurrence_id(self._definition, to_utc(time).isoformat()) for time in times)
        chunks = batched(ids, _IDS_PER_QUERY, strict=False)
        return {each.scheduled_at: each for chunk in chunks for each in Occurrence.objects.filter(id__in=chunk)}

    def start_queued_occurrences(self) -> bool:
        schedule = self.schedule
        if not schedule.has_queued_occurrences or schedule.paused_at is not None or not self.can_start_now():
            return False
        limit = _MAX_STARTED_COUNT if self.cron.overlap == Overlap.ALLOW else 1
        occurrences = list(self.queued.order_by("scheduled_at")[: limit + 1])
        schedule.has_queued_occurrences = len(occurrences) > limit
        for occurrence in occurrences[:limit]:
            self.start_occurrence(occurrence)
        return bool(occurrences)

    def start_occurrence(self, occurrence: Occurrence) -> None:
        unit, scheduled_at = self._batch.unit, self.cron.to_argument(occurrence.scheduled_at)
        arguments, key = codec.encode(((scheduled_at,), {})), f"{scheduled_at:%Y-%m-%d %H:%M}"
        locked_run = create_function_run(
            unit, self._definition, find_user(occurrence.actor_key), arguments=arguments, key=key
        )
        locked_run.pass_state.is_bulk = occurrence.trigger == OccurrenceTrigger.BACKFILL
        occurrence.run_id, occurrence.status = self._batch.add(locked_run).run.id, OccurrenceStatus.STARTED
        unit.changes.save(occurrence)


def _get_occurrence_id(definition: WorkflowDefinition, key: str) -> UUID:
    return uuid5(_NAMESPACE, f"{definition.name} {key}")


def pause_schedule(definition: WorkflowDefinition, actor: Actor | None = None) -> bool:
    """Skip later occurrences, and start no queued one. Return false if the schedule was already paused."""
    with _lock_schedule(definition) as locked:
        if was_active := locked.schedule.paused_at is None:
            locked.schedule.paused_at, locked.schedule.actor_key = locked.now, get_user_key(actor)
    return was_active


def resume_schedule(definition: WorkflowDefinition) -> bool:
    """Return false if the schedule was not paused."""
    with _lock_schedule(definition) as locked:
        if was_paused := locked.schedule.paused_at is not None:
            while locked.record_due_occurrences():  # as skipped, in case no worker has done so
                pass
            locked.schedule.paused_at, locked.schedule.actor_key = None, ""
            locked.start_queued_occurrences()
    return was_paused


def run_schedule_now(definition: WorkflowDefinition, key: str, actor: Actor | None = None) -> tuple[Occurrence, bool]:
    """Add an occurrence for the current time, even while paused. Return it, and false if ``key`` is a repetition."""
    occurrence_id = _get_occurrence_id(definition, f"manual {get_user_key(actor)} {key!a}")
    with _lock_schedule(definition) as locked:
        if (occurrence := Occurrence.objects.filter(id=occurrence_id).first()) is not None:
            return occurrence, False
        if not (can_start := locked.can_start_now()) and locked.cron.overlap == Overlap.SKIP:
            problem = _("The schedule of %(name)s has a live run, and does not allow overlap.") % {
                "name": definition.name
            }
            raise CannotStart(_("%(problem)s Wait for that run, or cancel it.") % {"problem": problem})
        occurrence = locked.build_occurrence(locked.now, OccurrenceTrigger.MANUAL, actor=actor)
        occurrence.id = occurrence_id
        occurrence.save(force_insert=True)
        if can_start:
            locked.start_occurrence(occurrence)
    return occurrence, True


def backfill_schedule(
    definition: WorkflowDefinition, start: datetime, end: datetime, actor: Actor | None = None
) -> BackfillResult:
    """Queue the occurrences from ``start`` to ``end``, inclusive, that were skipped or never recorded."""
    times = _get_backfill_times(get_cron(definition), to_engine_time(start), to_engine_time(end))
    with _lock_schedule(definition) as locked:
        recorded = locked.fetch_occurrences(times)
        skipped_ids = [each.id for each in recorded.values() if each.status == OccurrenceStatus.SKIPPED]
        for chunk in batched(skipped_ids, _IDS_PER_QUERY, strict=False):
            Occurrence.objects.filter(id__in=chunk).delete()
        missing = [time for time in times if time not in recorded or recorded[time].status == OccurrenceStatus.SKIPPED]
        occurrences = [locked.build_occurrence(time, OccurrenceTrigger.BACKFILL, actor=actor) for time in missing]
        Occurrence.objects.bulk_create(occurrences, _MAX_RECORDED_COUNT)
        locked.start_queued_occurrences()
    return BackfillResult(len(missing), len(times) - len(missing))


def _get_backfill_times(cron: Cron, start: datetime, end: datetime) -> list[datetime]:
    first, last = (cron.to_argument(time).isoformat(" ", "minutes") for time in (start, end))
    if end > get_now():
        raise InvalidBackfill(_("The end (%(last)s) is in the future. Give a time that has passed.") % {"last": last})
    if start > end:
        raise InvalidBackfill(
            _("The start (%(first)s) is later than the end (%(last)s). Swap them.") % {"first": first, "last": last}
        )
    occurrences = cron.iter_occurrences(add_duration(start, -timedelta(microseconds=2)))
    times = list(islice(takewhile(lambda time: time <= end, occurrences), MAX_BACKFILL_COUNT + 1))
    if len(times) > MAX_BACKFILL_COUNT:
        problem = _("There are more than %(limit)s occurrences from %(first)s to %(last)s.") % {
            "limit": format(MAX_BACKFILL_COUNT, ","),
            "first": first,
            "last": last,
        }
        raise InvalidBackfill(_("%(problem)s Give a shorter period.") % {"problem": problem})
    if not times:
        raise InvalidBackfill(
            _("There is no occurrence from %(first)s to %(last)s. Give a longer period.")
            % {"first": first, "last": last}
        )
    return times


def skip_queued_occurrences(definition: WorkflowDefinition, actor: Actor | None = None) -> int:
    """Mark the queued occurrences as skipped, for example after a mistaken backfill. Return their number."""
    with _lock_schedule(definition) as locked:
        locked.schedule.has_queued_occurrences = False
        values = {"status": OccurrenceStatus.SKIPPED, "skip_reason": SkipReason.OPERATOR}
        return locked.queued.update(actor_key=get_user_key(actor), **values)
