"""The engine's reads, each for many runs at once, and in one round trip where the driver allows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import batched, chain
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Model

from sagas import compat
from sagas.enums import OPEN_UNDO_STATUSES, JobKind, LegStatus, MessageStatus, UndoStatus
from sagas.models import Compensation, FunctionCall, Job, Join, JournalRecord, Leg, Message, Run, Step, TaskAttempt
from sagas.serialization.references import get_object_id
from sagas.store.backends import Connection, Statement, get_backend
from sagas.store.selects import Lock, Select, build_placeholders, execute_selects, get_table, split_params

_IS_OPEN = f"AND status IN ({build_placeholders(OPEN_UNDO_STATUSES)})"


def fetch_by_id[M: Model](
    connection: Connection, model: type[M], ids: Collection[object], lock: Lock = Lock.NONE
) -> list[M]:
    return _select_by_id(connection, model, ids, lock).read(connection)


def _select_by_id[M: Model](
    connection: Connection, model: type[M], ids: Collection[object], lock: Lock = Lock.NONE
) -> Select[M]:
    rows = get_table(connection, model)
    return rows.select_where_in(connection, rows.pk, ids, lock=lock)


def fetch_rows[M: Model](
    connection: Connection, model: type[M], object_ids: Collection[str], lock: Lock = Lock.NONE
) -> dict[str, M]:
    return _index_rows(select_rows(connection, model, object_ids, lock).read(connection))


def select_rows[M: Model](
    connection: Connection, model: type[M], object_ids: Collection[str], lock: Lock = Lock.NONE
) -> Select[M]:
    return _select_by_id(connection, model, [model._meta.pk.to_python(key) for key in object_ids], lock)


def load_real_classes[M: Model](rows: list[M]) -> list[M]:
    """Replace each row with the instance of a subclass, if its model's base manager returns those."""
    if not rows or not compat.loads_subclasses(model := type(rows[0])):
        return rows
    instances = model._base_manager.using(rows[0]._state.db).in_bulk([row.pk for row in rows])
    return [instances.get(row.pk, row) for row in rows]


def _index_rows[M: Model](rows: Iterable[M]) -> dict[str, M]:
    return {get_object_id(row): row for row in load_real_classes(list(rows))}


def fetch_latest_runs(connection: Connection, subject: str, object_ids: Collection[str]) -> dict[str, Run]:
    return _index_latest_runs(_select_runs(connection, subject, object_ids, Lock.NONE).read(connection))


def lock_rows_and_latest_runs[M: Model](
    connection: Connection, model: type[M], subject: str, object_ids: Collection[str], run_lock: Lock = Lock.WAIT
) -> tuple[dict[str, M], dict[str, Run]]:
    """The rows are locked first, so the runs include the changes of the transaction that held those locks."""
    rows, runs = execute_selects(
        connection,
        select_rows(connection, model, object_ids, Lock.WAIT),
        _select_runs(connection, subject, object_ids, run_lock),
    )
    return _index_rows(rows), _index_latest_runs(runs)


def lock_many_rows_and_latest_runs(
    connection: Connection, targets: Sequence[tuple[type[Model], str, Collection[str]]]
) -> list[tuple[dict[str, Model], dict[str, Run]]]:
    """``lock_rows_and_latest_runs`` for each model, subject and keys, in one round trip."""
    selects: list[Select[Any]] = []
    for model, subject, keys in targets:
        selects += select_rows(connection, model, keys, Lock.WAIT), _select_runs(connection, subject, keys, Lock.WAIT)
    results = batched(execute_selects(connection, *selects), 2, strict=True)
    return [(_index_rows(rows), _index_latest_runs(runs)) for rows, runs in results]


def lock_row_for_event[M: Model](
    connection: Connection, model: type[M], subject: str, object_id: str, now: datetime
) -> tuple[M | None, Run | None, bool]:
    """Lock the row and its latest run. The flag tells, at no further query, whether the run has a ready job."""
    row_select = select_rows(connection, model, [object_id], Lock.WAIT)
    run_select = _select_runs(connection, subject, [object_id], Lock.WAIT)
    ((sql, params, should_prepare),) = run_select.statements
    flag = "EXISTS(SELECT 1 FROM sagas_job WHERE sagas_job.run_id = sagas_run.id AND sagas_job.ready_at <= %s)"
    params = [connection.ops.adapt_datetimefield_value(now), *params]
    statement = Statement(sql.replace("SELECT", f"SELECT {flag},", 1), params, should_prepare)
    raw_rows, raw_runs = get_backend(connection).execute([*row_select.statements, statement])
    row = _index_rows(row_select.table.build(connection, raw) for raw in raw_rows).get(object_id)
    for has_ready_job, *raw in raw_runs:
        if (run := run_select.table.build(connection, raw)).object_id == object_id:
            return row, run, bool(has_ready_job)
    return row, None, False


def build_unstarted_condition(
    connection: Connection, model: type[Model], subject: str, object_id: str, attname: str, status: object
) -> Statement:
    """Return PostgreSQL's test that the stored row has ``status`` in ``attname``, and has no run."""
    table = get_table(connection, model)
    sql = (
        f"EXISTS({table.sql} WHERE {table.columns[table.pk]} = %s "
        f'AND {table.columns[attname]}::text COLLATE "C" = %s) '
        "AND NOT EXISTS(SELECT FROM sagas_run WHERE object_id = %s AND subject = %s)"
    )
    key = table.fields[table.pk].get_db_prep_value(model._meta.pk.to_python(object_id), connection)
    text = str(table.fields[attname].get_db_prep_value(status, connection))
    return Statement(sql, [*table.params, key, text, object_id, subject])


def _select_runs(connection: Connection, subject: str, object_ids: Collection[str], lock: Lock) -> Select[Run]:
    limit = " ORDER BY generation DESC LIMIT 1" if len(object_ids) == 1 else ""
    suffix = f"AND subject = %s{limit}"
    return get_table(connection, Run).select_where_in(connection, "object_id", object_ids, suffix, (subject,), lock)


def _index_latest_runs(runs: list[Run]) -> dict[str, Run]:
    return {run.object_id: run for run in sorted(runs, key=lambda run: run.generation)}


def fetch_states(connection: Connection, statuses: Collection[str]) -> set[tuple[str, str]]:
    backend, placeholders = get_backend(connection), build_placeholders(statuses)
    sql = f"SELECT DISTINCT status, workflow, state FROM sagas_run WHERE status IN ({placeholders})"
    if backend.supports_postgresql_syntax:  # its DISTINCT would read every entry
        sql = (
            f"WITH RECURSIVE s(status, workflow, state) AS (SELECT unnest(ARRAY[{placeholders}]), '', '' UNION ALL "
            "SELECT n.* FROM s, LATERAL (SELECT status::text, workflow::text, state::text FROM sagas_run r "
            "WHERE r.status = s.status AND (r.workflow, r.state) > (s.workflow, s.state) "
            "ORDER BY r.status, r.workflow, r.state LIMIT 1) n) SELECT * FROM s WHERE workflow <> ''"
        )
    (rows,) = backend.execute([Statement(sql, [*map(str, statuses)])])
    return {(workflow, state) for _, workflow, state in rows}


class PassInput(NamedTuple):
    rows: dict[type[Model], dict[str, Model]]  # without those that another transaction has locked
    ready_jobs: list[Job]  # oldest first
    leased_jobs: list[Job]
    records: list[JournalRecord]


def fetch_pass_input(
    connection: Connection,
    run_ids: Collection[UUID],
    now: datetime,
    object_ids: Mapping[type[Model], Collection[str]],
    leased_job_ids: Collection[UUID],
    journal_runs: Collection[Run],
) -> PassInput:
    """Fetch everything that a pass needs after it has locked ``run_ids``."""
    ready_at = connection.ops.adapt_datetimefield_value(now)
    ready_jobs, leased_jobs, *results = execute_selects(
        connection,
        get_table(connection, Job).select_where_in(connection, "run_id", run_ids, "AND ready_at <= %s", (ready_at,)),
        _select_by_id(connection, Job, leased_job_ids, Lock.WAIT),
        *[select_rows(connection, model, keys, Lock.SKIP) for model, keys in object_ids.items()],
        *_select_journals(connection, journal_runs),
    )
    return PassInput(
        {model: _index_rows(rows) for model, rows in zip(object_ids, results, strict=False)},
        sorted(ready_jobs, key=lambda job: (job.ready_at, job.id)),
        leased_jobs,
        _filter_current_visits(journal_runs, results[len(object_ids) :]),
    )


def fetch_journals(connection: Connection, runs: Collection[Run]) -> list[JournalRecord]:
    """Fetch the records of each run's current visit, and its open undos."""
    return _filter_current_visits(runs, execute_selects(connection, *_select_journals(connection, runs)))


def fetch_journal_ranges(connection: Connection, run: Run, ranges: Iterable[Sequence[int]]) -> list[JournalRecord]:
    """Fetch the records and the open undos in these inclusive ranges of positions."""
    models: tuple[type[Model], ...] = (Step, Leg, Join)
    in_range, selects = "AND position BETWEEN %s AND %s", list[Select[Any]]()
    for bounds in ranges:
        selects += [_select_by_run(connection, model, run, in_range, *bounds) for model in models]
        selects += [
            _select_by_run(connection, Compensation, run, f"{_IS_OPEN} {in_range}", *OPEN_UNDO_STATUSES, *bounds)
        ]
    return list(chain(*execute_selects(connection, *selects)))


def _select_journals(connection: Connection, runs: Collection[Run]) -> list[Select[Any]]:
    start_positions = {run.id: run.visit_start_position for run in runs if run.last_position > run.visit_start_position}
    params = (min(start_positions.values(), default=0),)
    models: tuple[type[Model], ...] = (Step, Leg, Join)
    run_ids = [run.id for run in runs if run.last_position]
    return [
        *[
            get_table(connection, model).select_where_in(
                connection, "run_id", start_positions, "AND position > %s", params
            )
            for model in models
        ],
        get_table(connection, Compensation).select_where_in(
            connection, "run_id", run_ids, _IS_OPEN, OPEN_UNDO_STATUSES
        ),
    ]


def _filter_current_visits(runs: Collection[Run], results: list[list[JournalRecord]]) -> list[JournalRecord]:
    *visit_records, undos = results
    start_positions = {run.id: run.visit_start_position for run in runs if run.visit_start_position}
    return [
        record
        for record in chain(*visit_records)
        if not start_positions or record.position > start_positions.get(record.run_id, 0)
    ] + undos


def select_task_records(connection: Connection, run_id: UUID) -> list[Select[Any]]:
    return [
        _select_by_id(connection, Run, [run_id]),
        get_table(connection, FunctionCall).select_where_in(connection, "run_id", [run_id]),
        get_table(connection, TaskAttempt).select_where_in(connection, "run_id", [run_id], "ORDER BY started_at, id"),
    ]


def fetch_timers(connection: Connection, run: Run) -> list[Job]:
    return _select_by_run(connection, Job, run, "AND kind = %s AND visit = %s", JobKind.TIMER, run.visit).read(
        connection
    )


def fetch_ready_jobs(connection: Connection, run: Run, now: datetime) -> list[Job]:
    ready_at = connection.ops.adapt_datetimefield_value(now)
    jobs = _select_by_run(connection, Job, run, "AND ready_at <= %s", ready_at).read(connection)
    return sorted(jobs, key=lambda job: (job.ready_at, job.id))


def fetch_run_ids_with_ready_jobs(connection: Connection, run_ids: Collection[UUID], now: datetime) -> set[UUID]:
    ready_at = connection.ops.adapt_datetimefield_value(now)
    select = get_table(connection, Job).select_where_in(connection, "run_id", run_ids, "AND ready_at <= %s", [ready_at])
    return {job.run_id for job in select.read(connection)}


def fetch_earlier_job(run: Run, before: datetime, workflows: Collection[str], known_ids: set[UUID]) -> Job | None:
    """Return a job of ``run`` or of an unsettled descendant that was ready ``before``, apart from ``known_ids``."""
    run_ids, parent_ids = [run.id], [run.id]
    legs = Leg.objects.filter(settled_at=None, child__isnull=False).values_list("child", flat=True)
    while parent_ids:
        parent_ids = [child_id for ids in split_params(parent_ids) for child_id in legs.filter(run__in=ids)]
        run_ids += parent_ids
    jobs = Job.objects.filter(ready_at__lt=before, due_at__isnull=False, workflow__in=list(workflows))
    # Deepest first, because a run that finishes between two queries gives its parent a job.
    earlier_jobs = (job for ids in split_params(reversed(run_ids)) for job in jobs.filter(run__in=ids))
    return next((job for job in earlier_jobs if job.id not in known_ids), None)


def fetch_held_events(connection: Connection, run: Run) -> list[Message]:
    return _select_by_run(
        connection, Message, run, "AND status = %s ORDER BY created_at, id", MessageStatus.PENDING.value
    ).read(connection)


def fetch_ancestor_ids(connection: Connection, run: Run) -> list[UUID]:
    ancestor_ids = []
    while run.parent_id is not None and (parents := fetch_by_id(connection, Run, [run.parent_id])):
        run = parents[0]
        ancestor_ids.append(run.id)
    return ancestor_ids


def fetch_legs_between(connection: Connection, run: Run, first: int, last: int) -> list[Leg]:
    return _select_by_run(connection, Leg, run, "AND position BETWEEN %s AND %s", first, last).read(connection)


def fetch_stuck_legs(connection: Connection, run: Run) -> list[Leg]:
    return _select_by_run(connection, Leg, run, "AND status = %s", LegStatus.STUCK).read(connection)


def fetch_next_undos(connection: Connection, run: Run, count: int) -> list[Compensation]:
    """Fetch the undos that have started, and the next ``count`` that are pending."""
    started, pending = execute_selects(
        connection,
        _select_by_run(connection, Compensation, run, "AND status IN (%s, %s)", UndoStatus.RUNNING, UndoStatus.STUCK),
        _select_by_run(
            connection, Compensation, run, f"AND status = %s ORDER BY position DESC LIMIT {count}", UndoStatus.PENDING
        ),
    )
    return started + pending


def _select_by_run[M: Model](
    connection: Connection, model: type[M], run: Run, suffix: str, *params: object
) -> Select[M]:
    return get_table(connection, model).select_where_in(connection, "run_id", [run.id], suffix, params)
