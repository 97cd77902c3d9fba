"""The table of late results, on the overview and on a run's page."""

from typing import NamedTuple

from django.db.models import QuerySet

from sagas.admin.context import AdminContext, Button, Link, VisibleRun
from sagas.admin.repairs import get_permitted_repairs
from sagas.enums import RepairAction
from sagas.models import LateResult, Leg

_MAX_LISTED = 25


class LateResultRow(NamedTuple):
    result: LateResult
    leg_link: Link
    visible: VisibleRun
    buttons: list[Button]


def get_late_result_rows(context: AdminContext, queryset: QuerySet[LateResult]) -> list[LateResultRow]:
    """Return the oldest of ``queryset`` whose runs the user may see."""
    results = list(queryset.order_by("finished_at", "id")[:_MAX_LISTED])
    visible_runs = context.fetch_visible(result.run_id for result in results)
    repair = get_permitted_repairs(context, Leg).get(RepairAction.ACKNOWLEDGE_RESULT)
    return [
        LateResultRow(
            result,
            Link(result.label, context.get_url("sagas_leg_change", result.id)),
            visible,
            [repair.build_button(context, result.id, visible.run)] if repair else [],
        )
        for result in results
        if (visible := visible_runs.get(result.run_id))
    ]
