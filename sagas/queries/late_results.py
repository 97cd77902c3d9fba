"""Activities that succeeded after their visit had ended, and that no operator has acknowledged."""

from django.db.models import QuerySet

from sagas.definition import registry
from sagas.enums import LegKind, LegStatus
from sagas.models import LateResult, Leg


def select_late_results() -> QuerySet[LateResult]:
    """Those of a workflow that no longer exists are omitted, because no repair applies to its runs."""
    return LateResult.objects.filter(run__workflow__in=list(registry.definitions))


def can_have_late_result(leg: Leg) -> bool:
    """Return false if the leg's own fields rule it out, which saves a query."""
    return leg.kind == LegKind.ACTIVITY and leg.status == LegStatus.SUCCEEDED and leg.is_cancel_requested
