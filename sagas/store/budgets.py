"""The admission of limited jobs. Only budgets are waited for, in key order, so no statement here can deadlock.

A job that does not fit is throttled: it has no ``due_at``, so claims do not read it. When its budget has capacity,
it becomes due again, and is admitted like any other.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID, uuid4

from django.db import transaction
from django.db.models import Count, Exists, Min, OuterRef, QuerySet

from sagas.definition.limits import Limit
from sagas.definition.permits import Permit
from sagas.models import Budget, Job, RateToken, get_database_alias
from sagas.store.backends import Connection, get_backend, get_connection
from sagas.store.clock import get_now
from sagas.store.selects import split_params

# A worker resumes a budget when it frees a slot. This interval covers a slot that is freed in any other way.
_RECHECK_INTERVAL = timedelta(seconds=2)
_MAX_BUDGETS_PER_CHECK, _MAX_JOBS_PER_UPDATE = 200, 1000


class Admission(NamedTuple):
    jobs: list[Job]  # now leased
    resumed_queues: set[str]  # the queues in which throttled jobs became due
    check_at: datetime | None  # the earliest `due_at` of these budgets


class _Capacity(NamedTuple):
    job_count: int
    refill_at: datetime | None  # when the next token expires, if the rate is what bounds job_count


def admit_jobs(limits_by_job: Mapping[Job, Limit | None], lease: timedelta) -> Admission:
    """Lease the reserved jobs that fit in their budgets, and throttle the rest. ``None`` means no limit any more."""
    limits = {job.budget_key: limit for job, limit in limits_by_job.items() if limit}
    with _begin_transaction() as connection:
        Budget.objects.bulk_create(
            [
                Budget(key=key, name=each.name, rate=each.rate, concurrency=each.concurrency)
                for key, each in sorted(limits.items())
            ],
            update_conflicts=True,
            update_fields=["name", "rate", "concurrency"],
            unique_fields=["key"] if connection.features.supports_update_conflicts_with_target else None,
        )
        budgets = _lock_budgets(limits)
        # A reservation is not exclusive: the job may since have been cancelled, admitted or attempted.
        reserved = Job.objects.filter(id__in=[job.id for job in limits_by_job], lease_token="", due_at__isnull=False)
        counts = set(_skip_locked(reserved).values_list("id", "attempt_count", "crash_count"))
        jobs = [job for job in limits_by_job if (job.id, job.attempt_count, job.crash_count) in counts]
        now = get_now()
        admission = _allocate_capacity(connection, budgets, [job for job in jobs if limits_by_job[job]], now)
        admission.jobs.extend(job for job in jobs if not limits_by_job[job])
        lease_token, permits = uuid4().hex, []
        Job.objects.filter(id__in=[job.id for job in admission.jobs]).update(
            lease_token=lease_token, leased_at=now, due_at=now + lease
        )
        for job in admission.jobs:
            job.lease_token = lease_token
            if (limit := limits_by_job[job]) and limit.rate:
                job.permit = Permit(job.budget_key, timedelta(seconds=limit.period_seconds), now)
                permits.append(job.permit)
        RateToken.objects.bulk_create(
            RateToken(id=each.token_id, budget_key=each.budget_key, expires_at=each.latest_expiry) for each in permits
        )
    return admission


def resume_jobs(keys: Collection[str], expiries: Mapping[UUID, datetime]) -> Admission:
    """Store the ``expiries`` of these budgets' tokens, and make the throttled jobs that now fit due."""
    with _begin_transaction() as connection:
        budgets = _lock_budgets(keys)
        tokens = [RateToken(id=token_id, expires_at=expires_at) for token_id, expires_at in expiries.items()]
        RateToken.objects.bulk_update(tokens, ["expires_at"])
        return _allocate_capacity(connection, [budget for budget in budgets if budget.due_at], [], get_now())


def fetch_next_checks() -> dict[str, datetime]:
    """Return the earliest ``due_at`` values, by budget key."""
    budgets = Budget.objects.filter(due_at__isnull=False).order_by("due_at")[:_MAX_BUDGETS_PER_CHECK]
    return {key: due_at for key, due_at in budgets.values_list("key", "due_at") if due_at}


def delete_unused_budgets() -> None:
    """A budget is created again when it is next used."""
    RateToken.objects.filter(expires_at__lte=get_now()).delete()
    has_tokens, has_jobs = (Exists(model.objects.filter(budget_key=OuterRef("key"))) for model in (RateToken, Job))
    unused = Budget.objects.filter(~has_tokens, ~has_jobs).values_list("key", flat=True)
    while keys := list(unused[:_MAX_BUDGETS_PER_CHECK]):
        with _begin_transaction():
            _lock_budgets(keys)
            Budget.objects.filter(key__in=list(unused.filter(key__in=keys))).delete()


@contextmanager
def _begin_transaction() -> Iterator[Connection]:
    connection = get_connection(get_database_alias())
    backend = get_backend(connection)
    with transaction.atomic(connection.alias):
        backend.acquire_write_lock()
        backend.limit_lock_waits()
        backend.flush_deferred()
        yield connection


def _lock_budgets(keys: Collection[str]) -> list[Budget]:
    return list(Budget.objects.filter(key__in=list(keys)).order_by("key").select_for_update())


def _skip_locked(jobs: QuerySet[Job]) -> QuerySet[Job]:
    return jobs.select_for_update(skip_locked=True)


def _select_jobs(keys: Collection[str], *, is_throttled: bool) -> QuerySet[Job]:
    # With `exact`, Django omits the comparison, and SQLite then does not use that column of the index.
    return Job.objects.filter(budget_key__in=keys, is_throttled__in=[is_throttled])


def _measure_capacities(budgets: list[Budget], now: datetime) -> dict[str, _Capacity]:
    tokens = RateToken.objects.filter(budget_key__in=[budget.key for budget in budgets if budget.rate])
    tokens.filter(expires_at__lte=now).delete()
    usage = {
        row[0]: row[1:] for row in tokens.values_list("budget_key").annotate(count=Count("*"), first=Min("expires_at"))
    }
    # An expired lease counts until its job is claimed, because its worker may still renew it.
    leased = _select_jobs([each.key for each in budgets if each.concurrency], is_throttled=False).exclude(
        lease_token=""
    )
    lease_counts = dict(leased.values_list("budget_key").annotate(count=Count("*")))
    capacities = {}
    for budget in budgets:
        token_count, refill_at = usage.get(budget.key, (0, None))
        bounds = [_Capacity(max(budget.rate - token_count, 0), refill_at)] if budget.rate else []
        if budget.concurrency:
            bounds.append(_Capacity(max(budget.concurrency - lease_counts.get(budget.key, 0), 0), None))
        capacities[budget.key] = min(bounds, key=lambda bound: bound.job_count)
    return capacities


def _allocate_capacity(connection: Connection, budgets: list[Budget], reserved: list[Job], now: datetime) -> Admission:
    """Give each budget's capacity to its reserved and throttled jobs: by priority, and then oldest first."""
    capacities, admitted, resumed = _measure_capacities(budgets, now), list[Job](), list[Job]()
    throttled_ids: list[UUID] = []
    reserved_by_key, keys_by_due_at = defaultdict(list), defaultdict(list)
    for job in reserved:
        reserved_by_key[job.budget_key].append(job)
    for budget in budgets:
        (job_count, refill_at), candidates = capacities[budget.key], reserved_by_key[budget.key]
        throttled = _select_jobs([budget.key], is_throttled=True)
        waiting = []
        if budget.due_at and (job_count := min(job_count, _MAX_JOBS_PER_UPDATE)):
            waiting = list(_skip_locked(throttled).only("priority", "queue").order_by("-priority", "id")[:job_count])
        selected = set(sorted([*candidates, *waiting], key=lambda job: (-job.priority, job.id))[:job_count])
        admitted += [job for job in candidates if job in selected]
        resumed += [job for job in waiting if job in selected]
        rejected_ids = [job.id for job in candidates if job not in selected]
        if rejected_ids and selected.isdisjoint(waiting):
            # Otherwise workers would claim the whole backlog, a few jobs at a time, ahead of other budgets' jobs.
            backlog = _select_jobs([budget.key], is_throttled=False).filter(due_at__lte=now, lease_token="")
            backlog = backlog.exclude(id__in=[job.id for job in candidates])
            rejected_ids += _skip_locked(backlog).values_list("id", flat=True)[:_MAX_JOBS_PER_UPDATE]
        throttled_ids += rejected_ids
        due_at = None
        if rejected_ids or (budget.due_at and (waiting or throttled.exists())):
            due_at = refill_at if refill_at and not job_count else now + _RECHECK_INTERVAL
            due_at = min(due_at, refill_at or due_at)
        if due_at or budget.due_at:
            keys_by_due_at[due_at].append(budget.key)
    for ids in split_params(throttled_ids):
        Job.objects.filter(id__in=ids).update(is_throttled=True, due_at=None)
    for ids in split_params(job.id for job in resumed):
        Job.objects.filter(id__in=ids).update(is_throttled=False, due_at=now)
    for due_at, keys in keys_by_due_at.items():
        Budget.objects.filter(key__in=keys).update(due_at=due_at)
    if resumed:
        get_backend(connection).notify_after_commit()
    return Admission(admitted, {job.queue for job in resumed}, min(filter(None, keys_by_due_at), default=None))
