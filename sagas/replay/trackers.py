"""Observes the instances that a body has: what it assigns to them, and what ``save()`` may write."""

import weakref
from collections.abc import Callable
from typing import Any

from django.db import connections, router
from django.db.models import Model, QuerySet

from sagas import compat
from sagas.call_sites import get_call_site
from sagas.errors import UsageError
from sagas.replay.tasks import Task
from sagas.rows import state
from sagas.rows.state import FieldValues

# By the id of the instance, so that a copy or a pickle of it is an ordinary row.
_trackers: dict[int, Tracker] = {}
get_tracker = _trackers.get


class Tracker:
    """The default behaviour changes nothing."""

    def __init__(self, row: Model, owner: Task | None) -> None:
        key = id(row)
        self.get_row = weakref.ref(row, lambda reference: _trackers.pop(key, None))
        # Weak, because the task's frames refer to the row.
        self.get_owner: Callable[[], Task | None] = weakref.ref(owner) if owner else lambda: None
        self.is_suspended = False
        _trackers[key] = self

    def assign(self, set_attribute: Callable[..., None], row: Model, name: str, value: object) -> None:
        set_attribute(row, name, value)

    def save(self, save: Callable[..., None], row: Model, /, *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)

    def update(
        self, execute: Callable[[compat.ColumnValues], object], row: Model, columns: compat.ColumnValues, is_named: bool
    ) -> object:
        return execute(columns)

    def refresh(self, refresh: Callable[..., None], row: Model, /, *args: Any, **kwargs: Any) -> None:
        was_suspended, self.is_suspended = self.is_suspended, True
        loaded_names = set(vars(row))
        try:
            refresh(*args, **kwargs)
        finally:
            self.is_suspended = was_suspended
        names = args[1] if len(args) > 1 else kwargs.get("fields")
        fields = [
            field for field in row._meta.concrete_fields if names is None or {field.name, field.attname} & {*names}
        ]
        attnames = {field.attname for field in fields} | (vars(row).keys() - loaded_names)
        self.accept_values({name: value for name, value in state.get_values(row).items() if name in attnames})

    def accept_values(self, values: FieldValues) -> None:
        """The row has been given ``values`` from the database."""


class ReplayPosition:
    """How many waits a replay has passed, and which task is executing. It does not keep the replay alive."""

    def __init__(self) -> None:
        self.wait_count = 0
        self.get_task: Callable[[], Task | None] = lambda: None


class RowTracker(Tracker):
    """Keeps a ``save()`` after a wait from overwriting what others have written since the row was read."""

    def __init__(self, row: Model, owner: Task | None, position: ReplayPosition) -> None:
        super().__init__(row, owner)
        self.stored: FieldValues = {}
        self.assigned: set[str] = set()
        self._position = position
        self._read_count = -1
        # The refreshed row of which this is a related object.
        self.parent: Tracker | None = None

    def record_read(self, values: FieldValues, is_replayed: bool) -> None:
        self.stored, self._read_count = values, -1 if is_replayed else self._position.wait_count

    def get_unsaved(self, row: Model) -> FieldValues:
        values = vars(row)
        return {
            **{name: values[name] for name in self.assigned if name in self.stored and name in values},
            **state.get_changes(row, self.stored),
        }

    def assign(self, set_attribute: Callable[..., None], row: Model, name: str, value: object) -> None:
        self.borrow(row)
        set_attribute(row, name, value)
        if not self.is_suspended:
            self.assigned.add(name)

    def borrow(self, row: Model) -> None:
        """A finished task is not replayed, so what it does to a row of another task is reverted when it finishes."""
        task = self._position.get_task()
        if task is None or task.leg is None or task is self.get_owner() or id(row) in task.borrowed_rows:
            return
        unsaved, revert = self.get_unsaved(row), self._capture(row)

        def return_row() -> list[str]:
            """Return the names of the fields whose assignment is lost."""
            names = [name for name, value in self.get_unsaved(row).items() if unsaved.get(name, state.MISSING) != value]
            revert()
            return names

        task.borrowed_rows[id(row)] = row, return_row

    def _capture(self, row: Model) -> Callable[[], None]:
        values, stored, assigned = state.get_values(row), self.stored, set(self.assigned)
        restore_caches = compat.save_related_caches(row)

        def revert() -> None:
            state.assign_values(row, values)
            self.stored, self.assigned = stored, assigned
            restore_caches()

        return revert

    def accept_values(self, values: FieldValues) -> None:
        self.stored = {**self.stored, **values}
        self.assigned -= values.keys()

    def save(self, save: Callable[..., None], row: Model, /, *args: Any, **kwargs: Any) -> None:
        save(*args, **kwargs)
        names = kwargs.get("update_fields")
        attnames = {
            field.attname
            for field in row._meta.concrete_fields
            if names is None or {field.name, field.attname} & {*names}
        }
        self.accept_values({name: value for name, value in state.get_values(row).items() if name in attnames})

    def update(
        self, execute: Callable[[compat.ColumnValues], object], row: Model, columns: compat.ColumnValues, is_named: bool
    ) -> object:
        if self._read_count == self._position.wait_count or self.stored.get(row._meta.pk.attname) != row.pk:
            return execute(columns)
        unsaved = self.get_unsaved(row)
        columns = {
            field: value
            for field, value in columns.items()
            if is_named or field.attname in unsaved or field.attname not in self.stored
        }
        compared = [
            field.attname
            for field, value in columns.items()
            if field.attname in self.stored
            and not (getattr(field, "auto_now", False) or hasattr(value, "resolve_expression"))
        ]
        current = _select_for_update(row).values("pk", *compared).first()
        conflict = (
            "has been deleted"
            if current is None
            else next((f"has a new value of {name}" for name in compared if current[name] != self.stored[name]), "")
        )
        if conflict:
            raise UsageError(
                f"save() at {get_call_site()} would overwrite a later change: {row._meta.label} {row.pk} was read "
                f"before a wait, and {conflict} since then.",
                "Assign an F() expression, or read the row again after the wait.",
                code="stale_save",
                subject=row._meta.label_lower,
            )
        return execute(columns)


def _select_for_update(row: Model) -> QuerySet[Model]:
    alias = router.db_for_write(type(row), instance=row)
    queryset: QuerySet[Model] = QuerySet(type(row), using=alias).filter(pk=row.pk)
    return queryset.select_for_update() if connections[alias].in_atomic_block else queryset
