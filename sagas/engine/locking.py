"""The first half of a pass: locks runs, and reads their input."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple
from uuid import UUID

from django.db.models import Model

from sagas.definition import registry
from sagas.engine.attempts import AttemptResult
from sagas.engine.batch import RunBatch
from sagas.engine.job_handlers import JOB_HANDLERS
from sagas.engine.locked_run import attach_journals
from sagas.engine.ordering import Attempt
from sagas.engine.replay_cache import ReplayCache
from sagas.models import Compensation, Job, Join, Leg, Run
from sagas.replay.journal import SMALL_JOURNAL_SIZE
from sagas.store import reads
from sagas.store.selects import Lock

type ResultsByRun = dict[UUID, list[AttemptResult]]  # the runs to advance, each with its finished attempts


class LockResult(NamedTuple):
    jobs_by_run: dict[UUID, list[Job]]  # oldest first
    attempts_by_run: dict[UUID, list[Attempt]]
    busy_run_ids: set[UUID]


def lock_runs(batch: RunBatch, results_by_run: ResultsByRun, replay_cache: ReplayCache) -> LockResult:
    """Add the runs to ``batch``. No lock on a run or a row is waited for, so their order cannot cause a deadlock."""
    connection, now = batch.unit.connection, batch.unit.now
    runs = reads.fetch_by_id(connection, Run, results_by_run, Lock.SKIP)
    skipped_ids = results_by_run.keys() - {run.id for run in runs}
    busy_run_ids = {run.id for run in reads.fetch_by_id(connection, Run, skipped_ids)}
    keys_by_model: dict[type[Model], set[str]] = defaultdict(set)
    for run in runs:
        keys_by_model[registry.definitions[run.workflow].model].add(run.object_id)
        replay_cache.synchronize(connection, run)
    results = {(each.job.id, each.job.lease_token): each for run in runs for each in results_by_run[run.id]}
    uncached = [run for run in runs if run.id not in replay_cache]
    small = [run for run in uncached if 0 < run.last_position - run.visit_start_position <= SMALL_JOURNAL_SIZE]
    job_ids = {job_id for job_id, _ in results}
    pass_input = reads.fetch_pass_input(connection, [run.id for run in runs], now, keys_by_model, job_ids, small)
    # Another worker may already have handled a run's jobs.
    run_ids_with_jobs = {job.run_id for job in chain(pass_input.ready_jobs, pass_input.leased_jobs)}
    busy_rows = {
        model: reads.fetch_rows(connection, model, keys - pass_input.rows[model].keys())
        for model, keys in keys_by_model.items()
    }
    used_rows: set[tuple[type[Model], str]] = set()
    for run in [run for run in runs if run.id in run_ids_with_jobs]:
        definition = registry.definitions[run.workflow]
        # Two runs on one row go in different batches, so that each reads what the other wrote.
        if run.object_id in busy_rows[definition.model] or (definition.base_model, run.object_id) in used_rows:
            busy_run_ids.add(run.id)
            continue
        used_rows.add((definition.base_model, run.object_id))
        row = pass_input.rows[definition.model].get(run.object_id)
        if run.id in replay_cache:
            batch.add(replay_cache.pop(run.id)).enter_transaction(batch.unit, row)
        else:
            batch.add_run(run, definition, row)
    attach_journals([batch.runs[run.id] for run in small if run.id in batch.runs], pass_input.records)
    ready_jobs = [job for job in pass_input.ready_jobs if job.run_id in batch.runs]
    # An attempt whose lease token has been superseded records nothing.
    leased_jobs = [
        job for job in pass_input.leased_jobs if job.run_id in batch.runs and (job.id, job.lease_token) in results
    ]
    load_records(batch, [*ready_jobs, *leased_jobs])
    locked = LockResult(defaultdict(list), defaultdict(list), busy_run_ids)
    for job in sorted(leased_jobs, key=lambda job: (results[job.id, job.lease_token].finished_at or now, job.id)):
        locked.attempts_by_run[job.run_id].append((job, results[job.id, job.lease_token]))
    for job in ready_jobs:
        pass_state = batch.runs[job.run_id].pass_state
        pass_state.crash_count = max(pass_state.crash_count, job.crash_count)
        locked.jobs_by_run[job.run_id].append(job)
    return locked


def load_records(batch: RunBatch, jobs: list[Job]) -> None:
    """Of a long journal, read only the records that ``jobs`` concern."""
    ids_by_model = defaultdict(list)
    for job in jobs:
        ids_by_model[JOB_HANDLERS[job.kind].record_model].append((job.run_id, job.record_id or job.id))
    legs = _load_missing(batch, Leg, ids_by_model[Leg])
    _load_missing(batch, Compensation, ids_by_model[Compensation])
    join_ids = [(leg.run_id, join_id) for leg in legs for join_id in (leg.join_id, leg.group_id) if join_id]
    _load_missing(batch, Join, join_ids + ids_by_model[Join])


def _load_missing[R: (Leg, Join, Compensation)](
    batch: RunBatch, model: type[R], ids: Iterable[tuple[UUID, UUID]]
) -> list[R]:
    missing_ids = {
        record_id for run_id, record_id in ids if not batch.runs[run_id].journal.has_record(model, record_id)
    }
    records = reads.fetch_by_id(batch.unit.connection, model, missing_ids)
    for record in records:
        batch.runs[record.run_id].journal.load(record)
    return records
