"""Leasing jobs. No statement here waits for a row lock, so none can deadlock."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import product
from typing import NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import DateTimeField

from sagas.enums import ACTIVITY_CLASSES, SchedulingClass
from sagas.models import Job
from sagas.store.backends import Connection, Statement, get_backend
from sagas.store.selects import Lock, Select, build_placeholders, get_lock_clause, get_table, split_params

# MariaDB evaluates assignments from left to right, so lease_token comes last. COALESCE types a prepared parameter.
_CLAIM_ASSIGNMENTS = (
    "crash_count = crash_count + CASE WHEN lease_token = '' THEN 0 ELSE 1 END, "
    "in_doubt = in_doubt OR lease_token <> '', leased_at = %s, "
    "due_at = CASE WHEN budget_key = '' THEN COALESCE(%s, due_at) ELSE %s END, "
    "lease_token = CASE WHEN budget_key = '' THEN %s ELSE %s END"
)
# A limited job is only reserved, for this long and with no lease token, until its budget admits it.
RESERVATION = timedelta(seconds=1)
# The LIMIT of a claim's inner scans only guides the planner. With few values, prepared statements are reused.
_MIN_INNER_LIMIT = 128
_POLL_HORIZON = timedelta(days=1)
# The priorities in use, highest first, at one index lookup each. ORDER BY priority would read every future timer.
_PRIORITIES_CTE = (
    "WITH RECURSIVE p(level) AS (SELECT MAX(priority) FROM sagas_job UNION ALL "
    "SELECT (SELECT MAX(priority) FROM sagas_job WHERE priority < level) FROM p WHERE level IS NOT NULL)"
)
# A pass does not depend on its lease, so only the claim of an activity must be durable before it is executed.
_ASYNCHRONOUS_COMMIT = (
    f" WHERE CASE WHEN EXISTS (SELECT FROM claimed WHERE scheduling_class IN {tuple(map(int, ACTIVITY_CLASSES))}) "
    "THEN true ELSE set_config('synchronous_commit', 'off', true) = 'off' END"
)


@dataclass(frozen=True)
class JobFilter:
    """The jobs that a worker can execute. ``queues=None`` means every queue."""

    workflows: Collection[str]
    queues: Collection[str] | None = None

    def build_condition(self) -> tuple[str, list[str]]:
        sql = f"workflow IN ({build_placeholders(self.workflows) or 'NULL'})"
        if self.queues is None:
            return sql, [*self.workflows]
        return f"{sql} AND queue IN ({build_placeholders(self.queues)})", [*self.workflows, *self.queues]


class ClaimLimit(NamedTuple):
    """Up to ``job_count`` jobs of the scheduling ``classes``: higher priorities first, then earlier classes."""

    classes: Sequence[int]
    job_count: int
    # (workflow, function) pairs to skip. A workflow of None matches all. Skipping reads each due job that it skips.
    excluded: Collection[tuple[str | None, str]] = ()
    # If set, lower priorities are not claimed, and `excluded` applies to this priority only.
    min_priority: int | None = None


def claim_jobs(
    connection: Connection,
    job_filter: JobFilter,
    limits: Sequence[ClaimLimit],
    token: str,
    now: datetime,
    until: datetime,
    bypass_budgets: bool = False,
) -> list[Job]:
    """Lease or reserve due jobs within each of ``limits``. The datetime fields of the returned jobs are None."""
    if not (limits := [limit for limit in limits if limit.job_count > 0]):
        return []
    backend, adapt_datetime = get_backend(connection), connection.ops.adapt_datetimefield_value
    table = get_table(connection, Job)
    condition, filter_params = job_filter.build_condition()
    reserved_until, reserved_token = (until, token) if bypass_budgets else (now + RESERVATION, "")
    assigned = [*map(adapt_datetime, (now, until, reserved_until)), token, reserved_token]

    def build_select(priority: str, scheduling_class: int, count: int, limit: ClaimLimit) -> Statement:
        sql = f"SELECT id FROM sagas_job WHERE priority = {priority} AND scheduling_class = {int(scheduling_class)}"
        sql += f" AND due_at <= %s AND {condition}"
        params = [adapt_datetime(now), *filter_params]
        exemption = "" if limit.min_priority is None else f" AND priority = {int(limit.min_priority)}"
        for workflow, function in limit.excluded:
            sql += f" AND NOT (workflow = COALESCE(%s, workflow) AND {table.columns['function']} = %s{exemption})"
            params += [workflow, function]
        lock_clause = get_lock_clause(connection, Lock.SKIP)
        return Statement(f"{sql} ORDER BY priority, due_at LIMIT {count}{lock_clause}", params)

    if backend.supports_postgresql_syntax:
        id_arrays: list[str] = []
        select_params: list[object] = []
        for limit in limits:
            count = max(limit.job_count, _MIN_INNER_LIMIT)
            # With plain equality, the planner may use the index that lacks priority, and read the whole backlog.
            selects = [build_select("ANY(ARRAY[p.level])", each, count, limit) for each in limit.classes]
            union = " UNION ALL ".join(f"SELECT id FROM ({select.sql}) c" for select in selects)
            bound = "IS NOT NULL" if limit.min_priority is None else f">= {int(limit.min_priority)}"
            id_arrays.append(
                f"ARRAY(SELECT j.id FROM p, LATERAL ({union}) j WHERE p.level {bound} LIMIT (SELECT %s::int))"
            )
            select_params += [*(param for select in selects for param in select.params), limit.job_count]
        statement = Statement(
            f"{_PRIORITIES_CTE}, claimed AS (UPDATE sagas_job SET {_CLAIM_ASSIGNMENTS} "
            f"WHERE id = ANY({' || '.join(id_arrays)}) RETURNING *) SELECT {_list_columns(connection)} "
            f"FROM claimed sagas_job{_ASYNCHRONOUS_COMMIT if connection.get_autocommit() else ''}",
            [*assigned, *select_params],
            should_prepare=not any(limit.excluded for limit in limits),
        )
        return sorted(Select(table, [statement]).read(connection), key=_get_sort_key)
    with transaction.atomic(connection.alias):
        backend.acquire_write_lock()
        ids: list[object] = []
        due_classes = _fetch_due_classes(connection, now)
        priorities = sorted({priority for priority, _ in due_classes}, reverse=True)
        for limit in limits:
            count = limit.job_count
            for priority, each in product(priorities, limit.classes):
                is_eligible = limit.min_priority is None or priority >= limit.min_priority
                if count and is_eligible and (priority, each) in due_classes:
                    (rows,) = backend.execute([build_select(str(priority), each, count, limit)])
                    ids += [row[0] for row in rows]
                    count -= len(rows)
        _update_jobs(connection, ids, _CLAIM_ASSIGNMENTS, *assigned)
        return sorted(_fetch_jobs(connection, ids), key=_get_sort_key)


def _get_sort_key(job: Job) -> tuple[int, UUID]:
    return -job.priority, job.id


def _fetch_due_classes(connection: Connection, now: datetime) -> set[tuple[int, int]]:
    """Return each (priority, scheduling class) that has a due job."""
    backend, param = get_backend(connection), connection.ops.adapt_datetimefield_value(now)
    if backend.has_loose_index_scan:
        sql = "SELECT priority, scheduling_class FROM sagas_job GROUP BY 1, 2 HAVING MIN(due_at) <= %s"
    else:
        classes = ", ".join(f"({each})" for each in SchedulingClass.values)
        sql = (
            f"{_PRIORITIES_CTE}, c(id) AS (VALUES {classes}) SELECT level, c.id FROM p, c WHERE EXISTS "
            "(SELECT 1 FROM sagas_job WHERE priority = level AND scheduling_class = c.id AND due_at <= %s)"
        )
    return {(priority, each) for priority, each in backend.execute([Statement(sql, [param])])[0]}


def get_next_due_time(
    connection: Connection, job_filter: JobFilter, classes: Sequence[int], now: datetime
) -> datetime | None:
    """Return the earliest ``due_at`` in the next day, or ``now`` if a job is due. An idle worker takes no lock."""
    condition, filter_params = job_filter.build_condition()
    sql = " UNION ALL ".join(
        "SELECT * FROM (SELECT CASE WHEN due_at > %s THEN due_at END AS future_due_at FROM sagas_job "
        f"WHERE scheduling_class = {int(each)} AND due_at <= %s AND {condition} ORDER BY due_at LIMIT 1) c{int(each)}"
        for each in classes
    )
    params = [*map(connection.ops.adapt_datetimefield_value, (now, now + _POLL_HORIZON)), *filter_params]
    (rows,) = get_backend(connection).execute([Statement(sql, params * len(classes), should_prepare=True)])
    table = get_table(connection, Job)
    return min((table.convert_value(connection, "due_at", value) or now for (value,) in rows), default=None)


def get_current_leases(connection: Connection, jobs: Collection[Job], lock: Lock = Lock.NONE) -> list[Job]:
    """Return the stored version, without datetimes, of each of ``jobs`` whose ``lease_token`` is unchanged."""
    leases = {(job.id, job.lease_token) for job in jobs}
    stored = _fetch_jobs(connection, list({Job._meta.pk.get_db_prep_value(job.id, connection) for job in jobs}), lock)
    return [job for job in stored if (job.id, job.lease_token) in leases]


def _list_columns(connection: Connection) -> str:
    """Replace datetimes with NULL: one that the driver cannot read would fail the statement for all of its jobs."""
    table = get_table(connection, Job)
    return ", ".join(
        "NULL" if isinstance(table.fields[name], DateTimeField) else sql for name, sql in table.columns.items()
    )


def _fetch_jobs(connection: Connection, ids: list[object], lock: Lock = Lock.NONE) -> list[Job]:
    prefix, suffix = f"SELECT {_list_columns(connection)} FROM sagas_job", get_lock_clause(connection, lock)
    statements = [
        Statement(f"{prefix} WHERE id IN ({build_placeholders(keys)}){suffix}", keys) for keys in split_params(ids)
    ]
    return Select(get_table(connection, Job), statements).read(connection)


def renew_leases(connection: Connection, jobs: Collection[Job], until: datetime) -> None:
    _update_leased_jobs(connection, jobs, "due_at = %s", until)


def release_leases(connection: Connection, jobs: Collection[Job], due_at: datetime) -> None:
    """Release ``jobs`` that were not started, without counting a crash."""
    _update_leased_jobs(connection, jobs, "due_at = %s, lease_token = ''", due_at)


def _update_leased_jobs(connection: Connection, jobs: Collection[Job], assignments: str, due_at: datetime) -> None:
    if jobs:
        with transaction.atomic(connection.alias):
            get_backend(connection).acquire_write_lock()
            get_backend(connection).limit_lock_waits()
            current = get_current_leases(connection, jobs, Lock.SKIP)
            ids = [Job._meta.pk.get_db_prep_value(job.id, connection) for job in current]
            _update_jobs(connection, ids, assignments, connection.ops.adapt_datetimefield_value(due_at))


def _update_jobs(connection: Connection, ids: list[object], assignments: str, *params: object) -> None:
    for keys in split_params(ids):
        sql = f"UPDATE sagas_job SET {assignments} WHERE id IN ({build_placeholders(keys)})"
        get_backend(connection).execute([Statement(sql, [*params, *keys])])
