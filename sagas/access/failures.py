"""A child's failure message propagates to the tasks and runs that wait for it, which other users may see."""

from collections.abc import Callable, Collection, Sequence
from itertools import batched
from uuid import UUID

from sagas.enums import LegStatus
from sagas.models import Leg, Run

_BATCH_SIZE = 500

type RunFilter = Callable[[Sequence[Run]], Collection[UUID]]


def get_runs_with_hidden_failures(run_ids: Collection[UUID], get_visible_ids: RunFilter) -> set[UUID]:
    """Return the ids of the runs that a hidden child's failure has reached, directly or through visible children."""
    if not run_ids:
        return set()
    legs = Leg.objects.filter(run__in=run_ids, child__isnull=False, status__in=(LegStatus.FAILED, LegStatus.CANCELLED))
    affected_ids: set[UUID] = set()
    for batch in batched(legs.values_list("child", "run"), _BATCH_SIZE, strict=False):
        parent_ids = {child_id: run_id for child_id, run_id in batch if run_id not in affected_ids}
        children = list(Run.objects.filter(id__in=parent_ids).defer("error", "message", "traceback"))
        visible_ids = set(get_visible_ids(children))
        visible_ids -= get_runs_with_hidden_failures(visible_ids, get_visible_ids)
        affected_ids |= {run_id for child_id, run_id in parent_ids.items() if child_id not in visible_ids}
    return affected_ids
