"""The records of a run that have been loaded or created in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import Self
from uuid import UUID

from sagas.conf import get_config
from sagas.enums import SCHEDULED_UNDO_STATUSES, LegKind, StepKind, UndoStatus
from sagas.errors import UsageError
from sagas.models import Compensation, Join, JournalRecord, Leg, Run, Step, VisitRecord
from sagas.replay.changed_positions import UNKNOWN_POSITION, Ranges, append_entry
from sagas.store.changes import Changes

# A journal of up to this many records is cheap to read and to replay.
SMALL_JOURNAL_SIZE = 40
# Ids in `Journal.changed_ids` that stand for the progress of undos, and for the arrival of an event.
UNWINDING_ID, EVENTS_ID = UUID(int=0), UUID(int=1)
_RECORD_OVERHEAD_BYTES = 2000
_get_position = attrgetter("position")


class MarkerKey(str):
    """The label of a marker step. The formats are stored and matched on replay, so they must not be reworded."""

    ASSIGNMENTS_PREFIX = "assigned after "

    @classmethod
    def for_wait(cls, record: Leg | Join, name: str = "") -> Self:
        return cls(f"{name} at {record.position}")

    @classmethod
    def for_repeated_wait(cls, record: Leg | Join, wait_count: int, task_id: UUID | None) -> Self:
        return cls.for_wait(record, f"wait {wait_count} by {task_id}")

    @classmethod
    def for_scope_exit(cls, first_leg: Leg, depth: int, is_complete: bool) -> Self:
        return cls.for_wait(first_leg, f"{'left' if is_complete else 'unwound'} scope {depth}")

    @classmethod
    def for_function_assignments(cls, leg: Leg) -> Self:
        return cls.for_wait(leg, "assigned by the leg")

    @classmethod
    def for_assignments(cls, segment: str) -> Self:
        return cls(cls.ASSIGNMENTS_PREFIX + segment)

    @classmethod
    def for_cleanup(cls) -> Self:
        return cls("cleanup")

    @classmethod
    def for_interruption(cls, segment: str, task_id: UUID | None) -> Self:
        return cls(f"interrupted in {task_id} after {segment}")

    @classmethod
    def for_patch(cls, name: str, task_id: UUID | None) -> Self:
        return cls(f"patched {name[:140]} in {task_id}")


class Journal:
    def __init__(self, run: Run, changes: Changes, now: datetime) -> None:
        self.run = run
        self.changes = changes
        self.now = now
        # Whether all the records of the visit, and all open undos, are loaded.
        self.is_fully_loaded = not run.last_position
        self.steps: dict[UUID, Step] = {}
        self.legs: dict[UUID, Leg] = {}
        self.joins: dict[UUID, Join] = {}
        self.undos: dict[UUID, Compensation] = {}
        self._undo_ids: dict[int, UUID] = {}  # by position
        self.markers: dict[str, Step] = {}
        self.legs_by_position: dict[int, Leg] = {}
        self._legs_by_task: dict[UUID | None, list[Leg]] = defaultdict(list)
        # The legs and joins that have changed since the replay last ran.
        self.changed_ids: list[UUID] = []
        self._unconsumed_events: dict[UUID, Step] = {}
        # While a cleanup executes: the visit to which its records belong.
        self.cleanup_visit = 0
        # An estimate of the memory that the records use.
        self.byte_count = 0
        self._changed_positions: set[int] = set()
        self._byte_counts: dict[int, int] = {}  # by position

    def load(self, record: JournalRecord) -> None:
        """A record that is already loaded is kept, because it may have unwritten changes."""
        if isinstance(record, Leg):
            if self.legs.setdefault(record.id, record) is record:
                self.legs_by_position[record.position] = record
                self._legs_by_task[record.task_id].append(record)
        elif isinstance(record, Step):
            if self.steps.setdefault(record.id, record) is record and record.kind == StepKind.MARKER:
                self.markers[record.label] = record
            self._index_event(self.steps[record.id])
        elif isinstance(record, Join):
            self.joins.setdefault(record.id, record)
        else:
            self.undos.setdefault(record.id, record)
            self._undo_ids[record.position] = record.id
        self._count_bytes(record)

    def merge_tail(self, records: list[JournalRecord], ranges: Ranges) -> tuple[list[VisitRecord], list[VisitRecord]]:
        """Replace the records in ``ranges`` with the stored ones. Return the new and the changed."""
        # An undo that is no longer open is not among `records`.
        for position in chain.from_iterable(range(first, last + 1) for first, last in ranges):
            if (undo_id := self._undo_ids.pop(position, None)) is not None:
                self.undos.pop(undo_id, None)
        new_records: list[VisitRecord] = []
        changed_records: list[VisitRecord] = []
        for record in sorted(records, key=_get_position):
            if not isinstance(record, Compensation):
                loaded = self.steps.get(record.id) or self.legs.get(record.id) or self.joins.get(record.id)
                if loaded is not None:
                    vars(loaded).update(vars(record))  # the replay refers to this instance
                (changed_records if loaded else new_records).append(record := loaded or record)
            self.load(record)
        return new_records, changed_records

    def publish_changes(self) -> None:
        """Note in the run which records this transaction changed, for the workers that have cached its journal."""
        run, positions, self._changed_positions = self.run, self._changed_positions, set()
        if positions and run.last_position - run.visit_start_position > SMALL_JOURNAL_SIZE:
            run.changed_positions = append_entry(run.changed_positions, run.version, positions)

    def _count_bytes(self, record: JournalRecord) -> None:
        if type(record) is Leg or type(record) is Step:
            count = _RECORD_OVERHEAD_BYTES + len(record.value) + (len(record.arguments) if type(record) is Leg else 0)
            self.byte_count += count - self._byte_counts.get(record.position, 0)
            self._byte_counts[record.position] = count

    def _index_event(self, step: Step) -> None:
        if step.kind == StepKind.EVENT and not step.is_consumed:
            self._unconsumed_events[step.id] = step

    def iter_unconsumed_events(self) -> Iterator[Step]:
        """Yield the visit's events that no ``wait_for`` has consumed, in the order of their arrival."""
        if not self._unconsumed_events:
            return iter(())
        events = (step for step in self._unconsumed_events.values() if step.position > self.run.visit_start_position)
        self._unconsumed_events = {step.id: step for step in events if not step.is_consumed}
        return iter(sorted(self._unconsumed_events.values(), key=_get_position))

    def release_event(self, step: Step) -> None:
        step.is_consumed = False
        self._index_event(step)
        self.save(step)

    def get_children(self, task_id: UUID | None) -> list[Leg]:
        return self._legs_by_task[task_id]

    def has_record(self, model: type[Leg | Join | Compensation], record_id: UUID) -> bool:
        return record_id in (self.legs if model is Leg else self.joins if model is Join else self.undos)

    def add[R: (Step, Leg, Join)](self, model: type[R], **values: object) -> R:
        run = self.run
        run.last_position += 1
        if run.last_position - run.visit_start_position > get_config().MAX_RECORDS:
            raise UsageError(
                f"The visit has exceeded MAX_RECORDS ({get_config().MAX_RECORDS:,} records).",
                "Return the same state from the body periodically, which starts an empty journal.",
                code="max_records",
            )
        record = self.changes.add(
            model,
            run_id=run.id,
            visit=self.cleanup_visit or run.visit,
            position=run.last_position,
            created_at=self.now,
            **values,
        )
        self.load(record)
        self._changed_positions.add(record.position)
        return record

    def save(self, record: JournalRecord) -> None:
        self.changes.save(record)
        self._changed_positions.add(record.position)
        self._count_bytes(record)

    def delete(self, record: Step | Compensation) -> None:
        if isinstance(record, Compensation):
            del self.undos[record.id]
        elif self.steps.pop(record.id).kind == StepKind.MARKER:
            del self.markers[record.label]
        self.changes.remove(type(record), record.id)
        # A replay cannot forget a step, so a worker must discard its cached one.
        self._changed_positions.add(record.position if isinstance(record, Compensation) else UNKNOWN_POSITION)

    def set_marker(self, key: MarkerKey, value: str) -> None:
        if marker := self.markers.get(key):
            marker.value = value
            self.save(marker)
        else:
            self.add(Step, kind=StepKind.MARKER, label=str(key), value=value)

    def get_visit_records[R: (Step, Leg, Join)](self, records: dict[UUID, R]) -> list[R]:
        start_position = self.run.visit_start_position
        return sorted([record for record in records.values() if record.position > start_position], key=_get_position)

    def iter_descendants(self, legs: Iterable[Leg]) -> Iterator[Leg]:
        """Yield the legs that the tasks among ``legs`` started, at any depth."""
        for leg in legs:
            if leg.kind == LegKind.TASK:
                children = self._legs_by_task[leg.id]
                yield from children
                yield from self.iter_descendants(children)

    def iter_settled(self, legs: Iterable[Leg]) -> Iterator[Leg]:
        """Yield those of ``legs`` that have settled and, through settled tasks only, their settled descendants."""
        for leg in legs:
            if leg.is_settled:
                yield leg
                if leg.kind == LegKind.TASK:
                    yield from self.iter_settled(self._legs_by_task[leg.id])

    def iter_ancestor_tasks(self, record: VisitRecord) -> Iterator[Leg]:
        while record.task_id is not None:
            record = self.legs[record.task_id]
            yield record

    def get_registered_undo(self, leg: Leg) -> Compensation | None:
        undo = self.undos.get(leg.id)
        return undo if undo is not None and undo.status == UndoStatus.REGISTERED else None

    def is_unwound(self, leg: Leg) -> bool:
        undo = self.undos.get(leg.id)
        return leg.is_settled and (undo is None or undo.status not in SCHEDULED_UNDO_STATUSES)
