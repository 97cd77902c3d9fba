"""Finds live runs whose rows were deleted without the ORM, so that they end and their parents are notified."""

from django.db.models import Model, QuerySet

from sagas.definition import registry
from sagas.enums import JobKind, RunStatus
from sagas.models import Job, Run, get_database_alias
from sagas.queries.pagination import BY_ENTRY_TIME
from sagas.store.clock import get_now

_PAGE_SIZE = 1000
_STATUSES = (RunStatus.WAITING, RunStatus.RUNNING, RunStatus.STUCK)


def schedule_orphaned_runs() -> int:
    now = get_now()
    live_runs = Run.objects.filter(status__in=_STATUSES, workflow__in=list(registry.definitions))
    jobs = []
    for status, workflow, state in live_runs.order_by().values_list("status", "workflow", "state").distinct():
        rows: QuerySet[Model] = QuerySet(registry.definitions[workflow].model, using=get_database_alias())
        # The filter and the ordering match the status index, so finished runs are not read.
        runs = Run.objects.filter(status=status, workflow=workflow, state=state, outcome="")
        for page in BY_ENTRY_TIME.iter_pages(runs, _PAGE_SIZE, "object_id"):
            keys = rows.filter(pk__in=[run["object_id"] for run in page]).values_list("pk", flat=True)
            existing = set(map(str, keys))
            jobs += [
                Job(run_id=run["id"], workflow=workflow, kind=JobKind.ADVANCE, due_at=now, ready_at=now)
                for run in page
                if run["object_id"] not in existing
            ]
    Job.objects.bulk_create(jobs, _PAGE_SIZE)
    return len(jobs)
