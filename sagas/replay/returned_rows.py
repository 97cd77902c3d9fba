"""The rows that steps and legs have returned to a body, which show current values after each wait.

Such a row expires at each wait, and is read when it is next used. A body that has N rows through N waits therefore
pays only for those that it uses. Each read is recorded under the row's slot: the record that returned it, and its key.
"""

import json
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

from django.db import router
from django.db.models import Model

from sagas import compat
from sagas.replay.host import ReplayHost
from sagas.replay.segments import EntryKind, SegmentKey, SegmentLog
from sagas.replay.tasks import Task
from sagas.replay.trackers import ReplayPosition, RowTracker, Tracker, get_tracker
from sagas.rows import state
from sagas.rows.encoding import rename_values
from sagas.serialization import codec
from sagas.serialization.raw_rows import decode_rows, encode_rows
from sagas.serialization.references import get_object_id
from sagas.serialization.renames import get_current_name, get_model
from sagas.store.backends import get_connection
from sagas.store.row_cache import RowCache
from sagas.store.selects import get_table

# Before a statement overwrites a table, up to this many of its expired rows are read, so that they show the values
# that they had after the wait.
_MAX_PRELOADED = 32
_MAX_PREFETCHED = 1000


class ReturnedRowTracker(RowTracker):
    def __init__(self, row: Model, owner: Task | None, rows: ReturnedRows, slot: str) -> None:
        super().__init__(row, owner, rows.position)
        self.get_rows = weakref.ref(rows)
        self.model = row.__class__
        self.reference = row._meta.label_lower, get_object_id(row)
        self.slot = slot
        self.is_built = False
        # The references of the value that contained the row, and the row's index among them.
        self.peers: Sequence[codec.RowReference] = ()
        self.index = 0
        # The related objects that the owner has loaded. They are refreshed too.
        self.related: dict[str, Model] = {}

    def _capture(self, row: Model) -> Callable[[], None]:
        return lambda: None  # the row expires when the task finishes


class ReturnedRows:
    def __init__(
        self, host: ReplayHost, log: SegmentLog, position: ReplayPosition, engine: AbstractContextManager[None]
    ) -> None:
        self.position = position
        # The executing task, and whether its reads are recorded. None outside `Replay.run()`.
        self.get_position: Callable[[], tuple[Task, bool]] | None = None
        # While a step executes: called with each row that is loaded.
        self.on_load: Callable[[Model], None] | None = None
        self._host = host
        self._log = log
        self._engine = engine
        self._loaded: list[ReturnedRowTracker] = []
        self._expired: dict[str, weakref.WeakValueDictionary[int, Model]] = defaultdict(weakref.WeakValueDictionary)
        self._recorded_columns: set[tuple[SegmentKey, str]] = set()
        self._prefetch_size = 0

    def get_row_factory(self, slot: str, owner: Task) -> codec.FetchRow:
        """Return a function that creates the rows of one recorded value."""
        references: list[codec.RowReference] = []

        def create_row(label: str, key: str) -> Model:
            row = self.create_row(get_model(label), key, f"{slot} {len(references)}", owner)
            tracker = cast(ReturnedRowTracker, get_tracker(id(row)))
            tracker.peers, tracker.index = references, len(references)
            references.append(tracker.reference)
            return row

        return create_row

    def create_row(self, model: type[Model], key: str, slot: str, owner: Task | None) -> Model:
        row = compat.create_instance(
            model, {model._meta.pk.attname: model._meta.pk.to_python(key)}, router.db_for_write(model)
        )
        self._expire(row, ReturnedRowTracker(row, owner, self, slot))
        return row

    def expire_all(self) -> None:
        loaded, self._loaded = self._loaded, []
        self._recorded_columns.clear()
        self._prefetch_size = 0
        for tracker in loaded:
            if (row := tracker.get_row()) is not None and row.pk is not None:
                tracker.related |= self.take_related(row, tracker, tracker.slot)
                self._expire(row, tracker)

    def take_related(self, row: Model, tracker: Tracker, slot: str) -> dict[str, Model]:
        """Clear the related objects of ``row``. Return those that its owner loaded or assigned, as expired rows."""
        related = {}
        for field in row._meta.concrete_fields if row._state.fields_cache else ():
            if (other := row._state.fields_cache.get(field.name)) is None:
                continue
            other_tracker = get_tracker(id(other))
            if other._state.adding or isinstance(other_tracker, ReturnedRowTracker):
                related[field.name] = other
            elif (
                isinstance(other_tracker, RowTracker)
                and other_tracker.parent is tracker
                and other_tracker.get_owner() is tracker.get_owner()
            ):
                # The slot names no field, so that it survives a rename.
                adopted = ReturnedRowTracker(other, tracker.get_owner(), self, f"{slot}>{get_object_id(other)}")
                adopted.stored, adopted.assigned, adopted.is_built = other_tracker.stored, other_tracker.assigned, True
                adopted.related = self.take_related(other, other_tracker, adopted.slot)
                self._expire(other, adopted)
                related[field.name] = other
        compat.clear_related_caches(row)
        return related

    def preload(self, sql: str) -> None:
        for table, rows in list(self._expired.items()):
            if table in sql and len(rows) <= _MAX_PRELOADED:
                expired = list(rows.values())
                self._host.transaction.rows.expect_rows((row._meta.label_lower, get_object_id(row)) for row in expired)
                for row in expired:
                    _load_row(row)

    def load(self, row: Model, tracker: ReturnedRowTracker) -> None:
        self._expired[row._meta.db_table].pop(id(row), None)
        self._loaded.append(tracker)
        if self.get_position is None:
            _apply_values(row, tracker, *_fetch_values(RowCache(), tracker), False, True)
            return
        task, is_recording = self.get_position()
        with self._engine:
            self._host.transaction.resume_flushing()
            key = f"{tracker.slot} {task.last_spawned_position}"
            _apply_values(
                row, tracker, *self._get_values(tracker, task, key, is_recording), task is tracker.get_owner()
            )
        if self.on_load is not None:
            self.on_load(row)

    def _get_values(
        self, tracker: ReturnedRowTracker, task: Task, key: str, is_recording: bool
    ) -> tuple[list[str], Sequence[object] | None, bool]:
        log, label, cache = self._log, tracker.reference[0], self._host.transaction.rows
        for payload in log.get_entries(task.segment_key, EntryKind.ROW).get(key, ()):
            recorded_label, _, text = payload.partition("\t")
            # Two related objects of one row can have the same key.
            if ">" not in key or recorded_label == label or get_current_name(recorded_label) == label:
                columns = log.get_entries(task.segment_key, EntryKind.COLUMNS)[recorded_label][0]
                return json.loads(columns), next(iter(decode_rows(text)), None), True
        cache.expect_rows(tracker.peers[tracker.index + 1 : tracker.index + 1 + self._prefetch_size])
        self._prefetch_size = min(self._prefetch_size * 4 + 3, _MAX_PREFETCHED)
        attnames, raw_row = _fetch_values(cache, tracker)
        if is_recording:
            if (task.segment_key, label) not in self._recorded_columns:
                self._recorded_columns.add((task.segment_key, label))
                log.append(task.segment_key, EntryKind.COLUMNS, label, codec.dump_json(attnames))
            log.append(task.segment_key, EntryKind.ROW, key, f"{label}\t{encode_rows([raw_row] if raw_row else [])}")
        return attnames, raw_row, False

    def _expire(self, row: Model, tracker: ReturnedRowTracker) -> None:
        compat.set_class(row, compat.get_lazy_class(tracker.model, _load_row))
        self._expired[row._meta.db_table][id(row)] = row


def restore_related(row: Model, related: dict[str, Model]) -> None:
    """Cache again those of ``related`` to which ``row`` still refers."""
    for name, other in related.items():
        field: Any = row._meta.get_field(name)
        if vars(row).get(field.attname) == getattr(other, field.target_field.attname):
            row._state.fields_cache[name] = other


def _load_row(row: Model) -> None:
    compat.set_class(row, row.__class__)
    if isinstance(tracker := get_tracker(id(row)), ReturnedRowTracker):
        compat.install_instance_hooks(tracker.model, get_tracker)
        if (rows := tracker.get_rows()) is not None:
            rows.load(row, tracker)
        else:  # the row has outlived its replay
            _apply_values(row, tracker, *_fetch_values(RowCache(), tracker), False, True)


def _fetch_values(cache: RowCache, tracker: ReturnedRowTracker) -> tuple[list[str], Sequence[object] | None]:
    table, raw_row = cache.fetch_raw(*tracker.reference)
    return table.attnames, raw_row


def _apply_values(
    row: Model,
    tracker: ReturnedRowTracker,
    attnames: list[str],
    raw_row: Sequence[object] | None,
    is_replayed: bool,
    is_owner: bool,
) -> None:
    """A field that was assigned and not saved keeps its value. A deleted row has only its key."""
    model, unsaved = tracker.model, tracker.get_unsaved(row)
    connection = get_connection(router.db_for_write(model))
    table = get_table(connection, model)
    if raw_row is None:
        current = model.from_db(connection.alias, [table.pk], [row.pk])
    elif attnames == table.attnames:
        current = table.build(connection, raw_row)
    else:  # a migration has changed the columns; those that the record lacks are deferred
        recorded = rename_values(model, dict(zip(attnames, raw_row, strict=True)))
        names = [name for name in table.attnames if name in recorded]
        current = model.from_db(
            connection.alias, names, [table.convert_value(connection, name, recorded[name]) for name in names]
        )
    values = state.get_values(current)
    if tracker.is_built:
        for name in tracker.stored.keys() - values.keys():
            vars(row).pop(name, None)
        state.apply_snapshot(row, values)
        vars(row).update(unsaved)
    else:
        # The two share one dictionary, because __init__() may have given `current` to objects such as field trackers.
        object.__setattr__(row, "__dict__", vars(current))
        tracker.is_built = True
    tracker.record_read(values, is_replayed)
    if is_owner:
        related, tracker.related = tracker.related, {}
        restore_related(row, related)
