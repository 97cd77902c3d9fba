"""Retention. A run is deleted only with its whole tree, and only when no run in the tree can change again."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import batched
from uuid import UUID

from django.apps import apps
from django.db import connections, transaction
from django.db.models import BinaryField, JSONField, QuerySet, TextField

from sagas.definition import registry
from sagas.enums import JobKind, OccurrenceStatus
from sagas.models import BulkOperation, Delegation, Job, Leg, Message, Occurrence, Run, Schedule, get_database_alias
from sagas.queries.late_results import select_late_results
from sagas.queries.pagination import iter_run_id_batches
from sagas.services.messages import REPUBLISHABLE_STATUSES
from sagas.store.backends import get_backend
from sagas.store.budgets import delete_unused_budgets

_CHUNK_SIZE = 1000
# Fields of these types hold recorded values, or messages that may quote them, except for _NAME_FIELDS.
_VALUE_TYPES = (TextField, JSONField, BinaryField)
_NAME_FIELDS = ("function", "undo_function", "visited_states", "winner_positions")
# A short value can be recovered from its digest by trying each candidate.
_DIGEST_FIELDS = ("arguments_digest",)


@dataclass(frozen=True)
class PruneResult:
    tree_count: int
    run_count: int
    # Trees whose root has expired, but that have a live or recent run, pending work or a late result.
    retained_tree_count: int


def get_expired_roots(cutoff: datetime, workflow: str | None = None, *, erase: bool = False) -> QuerySet[Run]:
    roots = Run.objects.filter(parent=None, finished_at__lt=cutoff)
    roots = roots.filter(values_erased=False) if erase else roots
    return roots if workflow is None else roots.filter(workflow=workflow)


def prune_runs(
    cutoff: datetime, workflow: str | None = None, *, erase: bool = False, dry_run: bool = False
) -> Iterator[PruneResult]:
    """Delete the trees that finished before ``cutoff``, or erase their values. Yield after each transaction."""
    alias = get_database_alias()
    if not dry_run:
        # They hold the names of rows and the messages of rejections.
        BulkOperation.objects.filter(created_at__lt=cutoff).delete()
        delete_unused_budgets()
    if not (dry_run or erase):
        _prune_schedules(cutoff, workflow)
        if workflow is None:
            Delegation.objects.filter(ends_at__lt=cutoff).delete()
    if not dry_run:
        _prune_messages(cutoff, workflow, erase)
    for roots in iter_run_id_batches(get_expired_roots(cutoff, workflow, erase=erase)):
        with transaction.atomic(alias):
            if not dry_run:
                get_backend(connections[alias]).acquire_write_lock()
            root_ids = _map_runs_to_roots(roots)
            retained = {root_ids[run_id] for run_id in _find_retained_runs(list(root_ids), cutoff, lock=not dry_run)}
            expired = [run_id for run_id, root in root_ids.items() if root not in retained]
            for chunk in () if dry_run else batched(expired, _CHUNK_SIZE, strict=False):
                if erase:
                    _erase_values(chunk)
                else:
                    Run.objects.filter(pk__in=chunk).only("id").delete()
        yield PruneResult(len(roots) - len(retained), len(expired), len(retained))


def _prune_schedules(cutoff: datetime, workflow: str | None) -> None:
    """An occurrence that started a run is deleted with that run."""
    schedules = Schedule.objects.all() if workflow is None else Schedule.objects.filter(pk=workflow)
    for schedule in schedules:
        occurrences = Occurrence.objects.filter(workflow=schedule.workflow, scheduled_at__lt=cutoff)
        occurrences.filter(status=OccurrenceStatus.SKIPPED).delete()
        definition = registry.definitions.get(schedule.workflow)
        if (definition is None or definition.schedule is None) and schedule.recorded_until < cutoff:
            occurrences.filter(status=OccurrenceStatus.QUEUED).delete()
            schedule.delete()


def _prune_messages(cutoff: datetime, workflow: str | None, erase: bool) -> None:
    """A delivered message is pruned with its run."""
    messages = Message.objects.filter(status__in=REPUBLISHABLE_STATUSES, finished_at__lt=cutoff)
    messages = messages if workflow is None else messages.filter(workflow=workflow)
    if erase:
        messages.exclude(data="").update(value="", data="", reason="")
    else:
        messages.delete()


def _map_runs_to_roots(roots: list[UUID]) -> dict[UUID, UUID]:
    """Children are found through legs, which are indexed by run."""
    root_ids = {root: root for root in roots}
    level = roots
    while level:
        parents, level = level, []
        for chunk in batched(parents, _CHUNK_SIZE, strict=False):
            legs = Leg.objects.filter(run__in=chunk, child__isnull=False)
            for parent, child, parent_of_child in legs.values_list("run", "child", "child__parent"):
                if parent_of_child == parent and child not in root_ids:
                    root_ids[child] = root_ids[parent]
                    level.append(child)
    return root_ids


def _find_retained_runs(run_ids: list[UUID], cutoff: datetime, lock: bool) -> set[UUID]:
    """A run that a worker has locked is retained too, so that neither process waits for the other."""
    retained = set(run_ids)
    for chunk in batched(run_ids, _CHUNK_SIZE, strict=False):
        expired = Run.objects.filter(pk__in=chunk, finished_at__lt=cutoff, stuck_count=0).values_list("id", flat=True)
        retained.difference_update(expired.select_for_update(skip_locked=True) if lock else expired)
    for chunk in batched(run_ids, _CHUNK_SIZE, strict=False):
        # A finished run has a timer job only if the timer was removed from its workflow. That job does nothing.
        jobs = Job.objects.filter(run__in=chunk).exclude(kind=JobKind.TIMER)
        retained.update(jobs.values_list("run", flat=True))
        retained.update(select_late_results().filter(run__in=chunk).values_list("run", flat=True))
    return retained


def _erase_values(run_ids: tuple[UUID, ...]) -> None:
    """Erase by field type, so that a field that is added later is erased unless it is listed as a name."""
    for model in apps.get_app_config("sagas").get_models():
        blanks = {
            field.name: field.get_default()
            for field in model._meta.concrete_fields
            if field.name in _DIGEST_FIELDS or (isinstance(field, _VALUE_TYPES) and field.name not in _NAME_FIELDS)
        }
        if blanks and (model is Run or hasattr(model, "run_id")):
            model._default_manager.filter(**{"pk__in" if model is Run else "run__in": run_ids}).update(**blanks)
    Run.objects.filter(pk__in=run_ids, parent=None).update(values_erased=True)
