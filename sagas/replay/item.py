"""``self.item`` as a body sees it: the same values at the same point of every replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, Protocol

from django.core.files import File
from django.db.models import Model

from sagas import compat
from sagas.context import ActiveReplay, thread_state
from sagas.enums import StepKind
from sagas.errors import StatusIsTracked, UsageError
from sagas.models import Step
from sagas.replay.guard import ReplayGuard
from sagas.replay.host import ReplayHost
from sagas.replay.journal import MarkerKey
from sagas.replay.returned_rows import ReturnedRows, restore_related
from sagas.replay.segments import EntryKind, SegmentLog
from sagas.replay.tasks import Task
from sagas.replay.trackers import Tracker, get_tracker
from sagas.rows import state, writer
from sagas.rows.encoding import decode_values, encode_values, get_all_attnames, rename_values
from sagas.rows.state import FieldValues
from sagas.serialization import codec

type Counts = defaultdict[str, int]  # by attname


class ItemSnapshots:
    """The row's values at each wait of a visit, numbered from 1. Each is stored as a change to the previous one."""

    def __init__(self, host: ReplayHost, row: Model) -> None:
        self._host = host
        self._model = type(row)
        # A field that was added after a snapshot has its current value.
        self._snapshots = [state.get_values(row)]
        self.load(host.journal.get_visit_records(host.journal.steps))
        if len(self._snapshots) == 1:
            self._add(row, self._snapshots[0], self._snapshots[0])

    def load(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.kind == StepKind.SNAPSHOT:
                self._snapshots.append({**self._snapshots[-1], **decode_values(self._model, step.value)})

    def __getitem__(self, number: int) -> FieldValues:
        return self._snapshots[number]

    def capture(self) -> int:
        """Return the number of a snapshot of the row's current values."""
        row, latest = self._host.get_current_row(), self._snapshots[-1]
        if row is not None and (changes := state.get_changes(row, latest)):
            self._add(row, changes, {**latest, **changes})
        return len(self._snapshots) - 1

    def _add(self, row: Model, changes: FieldValues, values: FieldValues) -> None:
        self._host.journal.add(Step, kind=StepKind.SNAPSHOT, label="self.item", value=encode_values(row, changes))
        self._snapshots.append(values)


class AssignmentLog:
    """Counts the assignments to each field, per segment and per visit, to tell which an earlier pass saved."""

    def __init__(self, host: ReplayHost) -> None:
        self._host = host
        self._key = ""
        self._segment_counts: Counts = defaultdict(int)
        self._visit_counts: Counts = defaultdict(int)
        self._saved_visit_counts: Counts = defaultdict(int)
        self.load(host.journal.markers.values())

    def load(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.kind == StepKind.MARKER and step.label.startswith(MarkerKey.ASSIGNMENTS_PREFIX):
                for name, count in self._get_saved_counts(step.label).items():
                    self._saved_visit_counts[name] += count

    def record(self, task: Task, changes: FieldValues) -> FieldValues:
        """Return those of ``changes`` that must be saved now."""
        key = MarkerKey.for_assignments(task.segment)
        if key != self._key:
            self._key, self._segment_counts = key, defaultdict(int)
        saved_counts, unsaved = self._get_saved_counts(key), {}
        for name, value in changes.items():
            self._segment_counts[name] += 1
            self._visit_counts[name] += 1
            # A reordered loop makes the same assignments in other segments, which only the visit's count shows.
            is_new_in_visit = task.is_new or self._visit_counts[name] > self._saved_visit_counts[name]
            if self._segment_counts[name] > saved_counts.get(name, 0) and is_new_in_visit:
                unsaved[name], saved_counts[name] = value, saved_counts.get(name, 0) + 1
                self._saved_visit_counts[name] += 1
        if unsaved and task.is_suspended:  # a body that has ended is not replayed
            self._host.journal.set_marker(key, codec.encode(saved_counts))
        return unsaved

    def _get_saved_counts(self, key: str) -> dict[str, int]:
        if (marker := self._host.journal.markers.get(key)) is None:
            return {}
        return rename_values(self._host.definition.model, self._host.transaction.rows.decode(marker.value))


class ItemContext(ActiveReplay, Protocol):
    task: Task

    def is_in_recorded_code(self) -> bool: ...

    def is_recording(self) -> bool: ...


class ItemTracker(Tracker):
    """Passes what the body does with ``self.item`` to the ``Item``, while the replay is open."""

    item: Callable[[], Item | None]

    def assign(self, set_attribute: Callable[..., None], row: Model, name: str, value: object) -> None:
        item = self.item()
        if item is None or self.is_suspended:
            set_attribute(row, name, value)
        else:
            item.assign(set_attribute, name, value)

    def save(self, save: Callable[..., None], row: Model, /, *args: Any, **kwargs: Any) -> None:
        if (item := self.item()) is None or not item.save(partial(save, *args, **kwargs)):
            save(*args, **kwargs)

    def update(
        self, execute: Callable[[compat.ColumnValues], object], row: Model, columns: compat.ColumnValues, is_named: bool
    ) -> object:
        if (item := self.item()) is not None:
            names = {field.attname for field in columns}
            item.written_values |= {name: value for name, value in state.get_values(row).items() if name in names}
        return execute(columns)

    def accept_values(self, values: FieldValues) -> None:
        if (item := self.item()) is not None:
            item.accept_values(values)


class Item:
    """The instance that the body has as ``self.item``."""

    def __init__(
        self, host: ReplayHost, guard: ReplayGuard, log: SegmentLog, returned_rows: ReturnedRows, row: Model
    ) -> None:
        self._host = host
        self._guard = guard
        self._log = log
        self._returned_rows = returned_rows
        self._assignments = AssignmentLog(host)
        self._fields = {field.attname: field for field in row._meta.concrete_fields}
        self._context: ItemContext | None = None
        self._save_as_step: Callable[[Callable[[], object]], None] | None = None
        self._related: dict[str, Model] = {}
        self.protected_fields: Collection[str] = ()  # during a cleanup
        self.written_values: FieldValues = {}  # by save(), since the current step began
        self.snapshots = ItemSnapshots(host, row)
        self.instance = writer.copy_row(row)
        state.track_saved_expressions(self.instance)
        state.apply_snapshot(self.instance, self.snapshots[1])

    def attach(self, root: Task, context: ItemContext, save_as_step: Callable[[Callable[[], object]], None]) -> None:
        self._context, self._save_as_step = context, save_as_step
        compat.install_instance_hooks(type(self.instance), get_tracker)
        self._tracker = ItemTracker(self.instance, root)
        self._tracker.item = weakref.ref(self)

    def detach(self) -> None:
        self._context = self._save_as_step = None

    def load_tail(self, steps: list[Step]) -> None:
        self.snapshots.load(steps)
        self._assignments.load(steps)

    def switch_task(self, task: Task) -> None:
        state.apply_snapshot(self.instance, task.item_values)

    def apply_snapshot(self, task: Task, number: int) -> None:
        # A loop in a different order passes its waits out of order, and must not return to an earlier snapshot.
        task.snapshot_number = max(task.snapshot_number, number)
        task.item_values = self.snapshots[task.snapshot_number]
        self.switch_task(task)

    def expire_related(self, task: Task) -> None:
        """Only the body sees the related objects that it has loaded, because tasks are replayed separately."""
        self._related |= self._returned_rows.take_related(self.instance, self._tracker, "item")
        if task.leg is None:
            related, self._related = self._related, {}
            restore_related(self.instance, related)

    def assign(self, set_attribute: Callable[..., None], name: str, value: object) -> None:
        """A replay sees the value that was first assigned, even if that was random."""
        row, context = self.instance, self._context
        if context is not None and context.task.is_interrupted and name in self.protected_fields:
            return
        set_attribute(row, name, value)
        if name not in self._fields:
            # A relation has set its attname, which may have been replaced by the recorded key.
            if name in row._state.fields_cache and isinstance(value, Model):
                del row._state.fields_cache[name]
                restore_related(row, {name: value})
            return
        is_value = not hasattr(value, "resolve_expression") and not isinstance(value, File)
        if context is None or not is_value or thread_state.replay is not context or not context.is_in_recorded_code():
            return
        segment_key = context.task.segment_key
        entries = self._log.get_entries(segment_key, EntryKind.ASSIGNMENT)
        names = get_all_attnames(self._fields[name]) if entries and name not in entries else [name]
        recorded_name = next((each for each in names if each in entries), name)
        if (text := self._log.pop(segment_key, EntryKind.ASSIGNMENT, recorded_name)) is not None:
            state.assign_values(row, decode_values(type(row), text))
        elif context.task.is_new and context.is_recording() and name in vars(row):
            self._log.append(segment_key, EntryKind.ASSIGNMENT, name, encode_values(row, {name: vars(row)[name]}))

    def save(self, save: Callable[[], object]) -> bool:
        """Return false if this is not a ``save()`` of the body that a wait may follow."""
        context = self._context
        if context is None or self._save_as_step is None or thread_state.replay is not context or context.task.leg:
            return False
        if not context.is_in_recorded_code() or not (context.is_recording() or context.task.is_interrupted):
            return False
        self._save_as_step(save)
        return True

    def accept_values(self, values: FieldValues) -> None:
        """What the body's ``refresh_from_db()`` loads is not an assignment."""
        if (context := self._context) is not None and thread_state.replay is context:
            context.task.item_values = {**context.task.item_values, **values}
            state.apply_snapshot(self.instance, values)

    def refresh_without_snapshot(self, task: Task) -> None:
        """For a point that no wait may follow. Unsaved assignments are kept."""
        changes = state.get_changes(self.instance, task.item_values)
        if (row := self._host.get_current_row()) is not None:
            task.item_values = {**state.get_values(row), **{name: task.item_values[name] for name in changes}}
            state.apply_snapshot(self.instance, {**task.item_values, **changes})

    def get_changes(self, task: Task) -> FieldValues:
        return state.get_changes(self.instance, task.item_values)

    def save_changes(self, task: Task, changes: FieldValues) -> None:
        self.check_assignable(task, changes)
        task.item_values = {**task.item_values, **changes}
        if task.is_interrupted:
            changes = {name: value for name, value in changes.items() if name not in self.protected_fields}
        if unsaved := state.exclude_saved_expressions(self.instance, self._assignments.record(task, changes)):
            self._host.save_item(unsaved, is_final=not task.is_suspended)

    def check_assignable(self, task: Task, changes: FieldValues) -> None:
        if task.leg is not None:
            problem = f"The task {task.leg.label} changed self.item.{next(iter(changes))}."
            hint = "A task may not change self.item: return the value, and assign it in the body."
            raise self._guard.abort(UsageError(problem, hint, code="task_changed_item", subject=task.leg.label))
        if self._host.definition.field.attname in changes:
            raise self._guard.abort(
                StatusIsTracked("The body assigned the tracked status.", "Return the state instead.")
            )
