"""The causes of stuck runs, and the ancestors that they block."""

from collections.abc import Collection
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Count, Exists, Min, OuterRef, Q, QuerySet

from sagas.enums import UNSETTLED_LEG_STATUSES, LegStatus, RunStatus, UndoStatus
from sagas.models import Compensation, Leg, Run
from sagas.serialization.references import sanitize_text

# Otherwise the run's error is a copy of the error of one of its activities or undos.
_HAS_OWN_CAUSE = Q(is_body_stuck=True) | Q(stuck_count=0)


class StuckGroup(NamedTuple):
    workflow: str
    cause: str  # the fingerprint
    runs: int
    message: str  # the error of one of the runs


def get_stuck_groups(runs: QuerySet[Run], limit: int) -> list[StuckGroup]:
    """Return the most frequent causes among ``runs``. A run is counted once under each of its current causes."""
    stuck = runs.filter(status=RunStatus.STUCK)
    own_causes = stuck.filter(_HAS_OWN_CAUSE).values_list("workflow", "error_fingerprint")
    querysets: list[QuerySet[Any, Any]] = [own_causes.annotate(run_count=Count("*"), sample=Min("error"))]
    for records in _select_stuck_records(stuck):
        causes = records.order_by().values_list("run__workflow", "error_fingerprint")
        querysets.append(causes.annotate(run_count=Count("run", distinct=True), sample=Min("error")))
    groups: dict[tuple[str, str], StuckGroup] = {}
    for workflow, cause, run_count, error in querysets[0].union(*querysets[1:], all=True):
        group = groups.get((workflow, cause), StuckGroup(workflow, cause, 0, sanitize_text(error, limit=500)))
        groups[workflow, cause] = group._replace(runs=group.runs + run_count)
    return sorted(groups.values(), key=lambda group: (-group.runs, group.workflow, group.cause))[:limit]


def build_cause_condition(fingerprint: str) -> Q:
    """Select the runs that ``get_stuck_groups()`` counts under ``fingerprint``."""
    condition = _HAS_OWN_CAUSE & Q(error_fingerprint=fingerprint)
    for records in _select_stuck_records(Run.objects.filter(status=RunStatus.STUCK)):
        condition |= Q(id__in=records.filter(error_fingerprint=fingerprint).values("run_id"))
    return Q(status=RunStatus.STUCK) & condition


def _select_stuck_records(runs: QuerySet[Run]) -> tuple[QuerySet[Leg], QuerySet[Compensation]]:
    return (
        Leg.objects.filter(run__in=runs, status=LegStatus.STUCK),
        Compensation.objects.filter(run__in=runs, status=UndoStatus.STUCK),
    )


def find_stuck_descendants(run_ids: Collection[UUID]) -> dict[UUID, UUID]:
    """Map each of ``run_ids`` that has a stuck descendant to the id of its nearest one. One query for each level."""
    stuck_ids: dict[UUID, UUID] = {}
    if not run_ids or not Run.objects.filter(status=RunStatus.STUCK, parent__isnull=False).exists():
        return stuck_ids
    child_legs = Leg.objects.filter(status__in=UNSETTLED_LEG_STATUSES, child__isnull=False).order_by()
    is_relevant = Q(child__status=RunStatus.STUCK) | Exists(child_legs.filter(run=OuterRef("child")))
    ancestors = {run_id: {run_id} for run_id in run_ids}
    while ancestors:
        legs = child_legs.filter(is_relevant, run__in=ancestors).values_list("run_id", "child_id", "child__status")
        next_ancestors: dict[UUID, set[UUID]] = {}
        for run_id, child_id, status in legs:
            if status == RunStatus.STUCK:
                stuck_ids = dict.fromkeys(ancestors[run_id], child_id) | stuck_ids
            elif remaining := ancestors[run_id] - stuck_ids.keys():
                next_ancestors.setdefault(child_id, set()).update(remaining)
        ancestors = next_ancestors
    return stuck_ids
