"""Keeps the instances of a body the same on every replay, although steps and finished tasks are not executed again."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.db.models import Model, QuerySet

from sagas import compat
from sagas.replay.returned_rows import ReturnedRows
from sagas.replay.trackers import RowTracker, get_tracker
from sagas.rows import state
from sagas.rows.encoding import decode_values, encode_values
from sagas.rows.state import FieldValues
from sagas.serialization.codec import dump_json


class RowBaseline(NamedTuple):
    """An instance before a step."""

    values: FieldValues
    stored: FieldValues
    attribute_names: set[str]
    was_unsaved: bool

    @classmethod
    def capture(cls, row: Model) -> RowBaseline:
        tracker = get_tracker(id(row))
        return cls(
            state.get_values(row),
            tracker.stored if isinstance(tracker, RowTracker) else {},
            set(vars(row)),
            row._state.adding,
        )


class StepEffects:
    """Records what a step does to the fields of the instances that it is given, and reverts its other effects."""

    def __init__(self, returned_rows: ReturnedRows, item: Model, instances: Sequence[Model]) -> None:
        self._returned_rows = returned_rows
        self._item = item
        self._instances = instances
        self._baselines: dict[int, RowBaseline] = {}
        self._reverts: dict[int, Callable[[], object]] = {}

    @contextmanager
    def observe(self) -> Iterator[None]:
        rows = [self._item, *self._instances]
        # An expired row gets its baseline if the step loads it.
        self._baselines = {id(row): RowBaseline.capture(row) for row in rows if type(row) is row.__class__}
        self._returned_rows.on_load = self._capture_loaded_row
        keys = [(row, row.pk) for row in self._instances]
        try:
            yield
        finally:
            self._returned_rows.on_load = None
            for revert in self._reverts.values():
                revert()
            for row in rows:
                if baseline := self._baselines.get(id(row)):
                    for name in (
                        vars(row).keys()
                        - baseline.attribute_names
                        - {field.attname for field in row._meta.concrete_fields}
                    ):
                        del vars(row)[name]  # such as the value of a cached_property
            for row, key in keys:
                if row.pk is None and key is not None:  # deleted; later calls are still identified by its key
                    vars(row)[row._meta.pk.attname] = key

    def before_query(self, queryset: QuerySet[Any]) -> None:
        """A cache that the step fills would hide a read from the record, and a replay would then make it."""
        self._reverts.setdefault(id(queryset), lambda: compat.reset_queryset(queryset))
        if (
            (row := compat.get_queryset_instance(queryset)) is not None
            and id(row) not in self._reverts
            and get_tracker(id(row))
        ):
            self._reverts[id(row)] = compat.save_related_caches(row)

    def revert_values(self) -> None:
        """For a step that raised: its writes have been rolled back."""
        for row in self._instances:
            if row is not self._item and (baseline := self._baselines.get(id(row))):
                state.assign_values(row, baseline.values)
                row._state.adding = baseline.was_unsaved
                if isinstance(tracker := get_tracker(id(row)), RowTracker):
                    tracker.stored = baseline.stored

    def encode(self) -> str:
        effects = []
        for index, row in enumerate(self._instances):
            if row is self._item or (baseline := self._baselines.pop(id(row), None)) is None:
                continue
            tracker = get_tracker(id(row))
            is_created = baseline.was_unsaved and not row._state.adding
            stored = tracker.stored if isinstance(tracker, RowTracker) else {}
            values = state.get_values(row)
            changes = (
                values
                if is_created
                else {name: values[name] for name in values.keys() - baseline.values.keys()}
                | state.get_changes(row, baseline.values)
            )
            saved = {
                name: value
                for name, value in stored.items()
                if stored is not baseline.stored and baseline.stored.get(name, state.MISSING) != value
            }
            if changes or saved:
                effects.append(
                    [index, is_created and row._state.db, encode_values(row, changes), encode_values(row, saved)]
                )
        return dump_json(effects) if effects else ""

    def _capture_loaded_row(self, row: Model) -> None:
        self._baselines.setdefault(id(row), RowBaseline.capture(row))


def apply_step_effects(text: str, instances: Sequence[Model], track: Callable[[Model], object]) -> None:
    for index, created_alias, changes, saved in json.loads(text):
        if index >= len(instances):
            continue  # new code passes fewer rows
        row = instances[index]
        state.assign_values(row, decode_values(row.__class__, changes))
        if created_alias:
            row._state.adding, row._state.db = False, created_alias
            track(row)
        elif isinstance(tracker := get_tracker(id(row)), RowTracker):
            tracker.accept_values(decode_values(row.__class__, saved))
