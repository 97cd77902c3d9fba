"""Marks runs, activities and undos as stuck."""

import logging
from functools import partial

from sagas import signals
from sagas.engine.locked_run import LockedRun
from sagas.enums import HistoryKind, LegStatus, RunStatus
from sagas.models import Compensation, Leg
from sagas.serialization.failures import FailureInfo
from sagas.store import reads

logger = logging.getLogger("sagas")


def mark_run_stuck(locked_run: LockedRun, failure: FailureInfo) -> None:
    """A body, timer or held event has a bug. Nothing more is executed or undone until the run is retried."""
    if not locked_run.run.is_body_stuck:
        _report_failure(locked_run, failure)
        locked_run.run.is_body_stuck = True


def mark_record_stuck(locked_run: LockedRun, record: Leg | Compensation, failure: FailureInfo) -> None:
    """An activity or undo needs an operator. The run's other legs continue."""
    record.status = LegStatus.STUCK
    record.set_failure(failure)
    locked_run.journal.save(record)
    locked_run.update_counts(stuck=1)
    _report_failure(locked_run, failure, record)


def _report_failure(locked_run: LockedRun, failure: FailureInfo, record: Leg | Compensation | None = None) -> None:
    run, unit, label = locked_run.run, locked_run.unit, record.label if record else ""
    if not run.is_body_stuck:
        run.set_failure(failure)
    locked_run.add_history(HistoryKind.STUCK, label, reason=failure.text, is_undo=isinstance(record, Compensation))
    if locked_run.pass_state.initial_status != RunStatus.STUCK:
        locked_run.pass_state.initial_status = RunStatus.STUCK
        unit.send_after_commit(signals.run_stuck, locked_run.definition.workflow, run=run)
    extra = {"run": str(run.id), "workflow": run.workflow, "step": label}
    arguments = "Run %s (%s) is stuck: %s", run.id, run, failure.text
    unit.connection.on_commit(partial(logger.error, *arguments, exc_info=failure.exception, extra=extra))


def get_stuck_records(locked_run: LockedRun) -> list[Leg | Compensation]:
    run, journal, connection = locked_run.run, locked_run.journal, locked_run.unit.connection
    if not run.stuck_count:
        return []
    records: list[Leg | Compensation] = [
        *reads.fetch_stuck_legs(connection, run),
        *reads.fetch_next_undos(connection, run, 0),
    ]
    for record in records:
        journal.load(record)
    records = [*journal.legs.values(), *journal.undos.values()]
    return [record for record in records if record.status == LegStatus.STUCK]


def update_run_error(locked_run: LockedRun) -> None:
    """Make the run's error describe what is still stuck, or else how the run ends."""
    run = locked_run.run
    if run.is_body_stuck:
        return
    if (records := get_stuck_records(locked_run)) and (failure := records[0].failure):
        run.set_failure(failure)
    else:
        # The message is the reason if the terminal declares none and no actor gave the reason.
        run.clear_failure(": ".join(dict.fromkeys(filter(None, (run.message, run.outcome_reason)))))
