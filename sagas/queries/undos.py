"""Whether the work of a leg, or of a child run, has been undone.

A child run keeps its state and status when its parent undoes it. The parent's compensation, which has the id of the
leg, is the only record of that.
"""

from collections.abc import Iterable
from uuid import UUID

from django.db.models import Exists, OuterRef

from sagas.enums import SCHEDULED_UNDO_STATUSES, LegStatus, RunStatus, UndoStatus
from sagas.models import Compensation, Leg, Run

_CACHE_ATTRIBUTE = "_sagas_undo"
_STARTED_STATUSES = (*SCHEDULED_UNDO_STATUSES, UndoStatus.DONE, UndoStatus.SKIPPED)


def prefetch_undos(records: Iterable[Run | Leg]) -> None:
    """Load the result of ``get_undo()`` for all ``records``, with at most one query."""
    leg_ids = [(record, _get_leg_id(record)) for record in records if _CACHE_ATTRIBUTE not in vars(record)]
    undos_by_id: dict[UUID | None, Compensation] = {}
    if keys := [key for _record, key in leg_ids if key]:
        undos = Compensation.objects.filter(id__in=keys, status__in=_STARTED_STATUSES)
        undos_by_id = {undo.id: undo for undo in undos.only("run", "status", "finished_at")}
    for record, leg_id in leg_ids:
        vars(record)[_CACHE_ATTRIBUTE] = undos_by_id.get(leg_id)


def get_undo(record: Run | Leg) -> Compensation | None:
    """Return the scheduled or finished compensation of a leg, or of a child run that succeeded."""
    prefetch_undos([record])
    undo: Compensation | None = vars(record)[_CACHE_ATTRIBUTE]
    return undo


def build_undone_condition() -> Exists:
    """Return a condition that selects the runs whose parent has finished undoing them."""
    return Exists(Compensation.objects.filter(id=OuterRef("parent_leg"), status=UndoStatus.DONE))


def _get_leg_id(record: Run | Leg) -> UUID | None:
    if isinstance(record, Run):
        return record.parent_leg if record.status == RunStatus.SUCCEEDED else None
    return record.id if record.undo_function and record.status in (LegStatus.SUCCEEDED, LegStatus.CANCELLED) else None
