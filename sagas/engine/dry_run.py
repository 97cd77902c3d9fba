"""A replay that has no effect: it calls no step, starts no work and stores no record."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NoReturn

from django.db import transaction

from sagas.call_sites import is_library_frame
from sagas.context import thread_state
from sagas.definition import graph
from sagas.engine import legs, user_code
from sagas.engine.locked_run import LockedRun, load_journals
from sagas.engine.replays import create_replay, get_body
from sagas.engine.unit_of_work import SingleRunTransaction
from sagas.enums import LegKind
from sagas.errors import CodeMismatch, UsageError
from sagas.models import Compensation, Join, Run, VisitRecord
from sagas.replay.drift import Drift
from sagas.replay.driver import Replay
from sagas.replay.segments import discard_database_reads
from sagas.rows.state import FieldValues
from sagas.store import reads
from sagas.store.backends import Connection
from sagas.store.monitor import StatementMonitor

# The journal's value for the result of a step that was not called. The codec never writes it.
_NOT_CALLED = "?"


class ReplayInconclusive(Exception):
    """The replay needs something that only a real pass has."""


class JournalExhausted(Exception):
    """Every record has been matched. What follows is new, and is for a worker to execute."""


def _abort_inconclusive(reason: str) -> BaseException:
    replay, error = thread_state.replay, ReplayInconclusive(reason)
    return replay.guard.abort(error) if isinstance(replay, Replay) else error


class DryRunMonitor(StatementMonitor):
    def __call__(self, execute: Callable[..., object], sql: object, params: object, many: bool, context: Any) -> object:
        write_count, connection = self.write_count, context["connection"]

        def execute_reads(*arguments: object) -> object:
            # Only the engine's own database is rolled back.
            if self.write_count > write_count and connection is not self.connection:
                raise _abort_inconclusive(f"The body writes to the database {connection.alias!r}.")
            return execute(*arguments)

        return super().__call__(execute_reads, sql, params, many, context)


class DryRunTransaction(SingleRunTransaction):
    """Its changes stay in memory."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.monitor = DryRunMonitor(connection, self.rows, is_retried_on_error=False)

    def flush(self, is_last: bool = False, selects: Sequence[object] = (), condition: object = None) -> NoReturn:
        raise AssertionError("A dry run must not write.")


class _UnknownResult:
    """The result of a step that was not called. The body may ignore it; any use of it ends the replay."""

    def _abort(self, *args: object, **kwargs: object) -> NoReturn:
        raise _abort_inconclusive("A new step comes before recorded ones, and the body uses its result.")

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = __repr__ = __format__ = _abort


class DryRunHost:
    """A ``ReplayHost``. It inherits nothing from ``EngineHost``, so that no effect can be added by accident."""

    def __init__(self, locked_run: LockedRun, body: Callable[..., object]) -> None:
        self.journal = locked_run.journal
        self.definition = locked_run.definition
        self.transaction = locked_run.unit
        self.get_current_row = locked_run.get_current_row
        # These change only the transaction's write buffer.
        self.start_leg = partial(legs.start_leg, locked_run)
        self.fill_group = partial(legs.fill_group, locked_run)
        self.settle_leg = partial(legs.settle_leg, locked_run)
        self.cancel_legs = partial(legs.cancel_legs, locked_run)
        self.detach_leg = partial(legs.detach_leg, locked_run)
        self.attach_leg = partial(legs.attach_leg, locked_run)
        self.commit_legs = partial(legs.commit_legs, locked_run)
        self.decide_join = partial(legs.decide_join, locked_run)
        self.schedule_timeout = partial(legs.schedule_timeout, locked_run)
        self._body = body
        self._skipping_codes: set[CodeType] = set()  # the functions that were executing when a step was skipped
        self.replay = create_replay(locked_run, self, body)

    def call_step(self, label: str, function: Callable[[], str], actor_key: str) -> str:
        if not any(self._iter_unmatched()):
            raise JournalExhausted
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is Replay.run.__code__:
                break
            if not is_library_frame(frame):
                self._skipping_codes.add(frame.f_code)
        return _NOT_CALLED

    def decode_scalar(self, text: str) -> object:
        return _UnknownResult() if text == _NOT_CALLED else self.transaction.rows.decode(text)

    def verify_replay(self) -> None:
        pass

    def report_skipped_cleanup(self, reason: str) -> None:
        pass

    def save_item(self, values: FieldValues, is_final: bool) -> None:
        pass

    def call_undos(self, undos: Sequence[Compensation]) -> bool:
        return False

    def finish_undos(self, undos: Sequence[Compensation]) -> None:
        pass

    def check_replay(self) -> None:
        """Raise what a real pass would stick on, or ``ReplayInconclusive``."""
        monitor = self.transaction.monitor
        write_count = monitor.write_count
        with transaction.atomic(monitor.connection.alias):
            try:
                with monitor.install():
                    self._run_replay()
            finally:
                self.replay.close()
                transaction.set_rollback(True, monitor.connection.alias)
                if monitor.write_count > write_count:
                    self.transaction.rows.invalidate()

    def _run_replay(self) -> None:
        replay = self.replay
        try:
            replay.run(only_replay=True)
        except JournalExhausted:
            replay.matcher.verify("continued")  # a task may have ended without matching its records
            replay.reads.verify()
            return
        except Exception as error:
            if isinstance(error, UsageError) or not self._skipping_codes:
                raise
            self._check_labels_in_code()
            if isinstance(error, ReplayInconclusive):
                raise
            raise ReplayInconclusive("A new step comes before recorded ones, and the body fails without it.") from error
        if replay.is_finished and replay.error is None:
            user_code.validate_next_state(self.definition, replay.result, self._body)

    def _iter_unmatched(self) -> Iterator[VisitRecord]:
        for record in self.replay.matcher.iter_unmatched():
            if not any(task.is_settled for task in self.journal.iter_ancestor_tasks(record)):
                yield record

    def _check_labels_in_code(self) -> None:
        """The replay cannot continue, but a record whose label is no longer in the code is certainly unmatched."""
        body = inspect.unwrap(self._body)
        names = graph.get_referenced_names(self.definition, body)
        objects = [
            body,
            *(getattr(self.definition.workflow, name, None) or graph.resolve_global(body, name) for name in names),
        ]
        constants = [inspect.unwrap(each).__code__ if inspect.isfunction(each) else each for each in objects]
        strings = names.union(_iter_strings((*constants, *self._skipping_codes)))
        for record in sorted(self._iter_unmatched(), key=lambda each: each.position):
            has_label = not isinstance(record, Join) and record.kind != LegKind.SLEEP
            if has_label and self.definition.renamed.get(record.label, record.label) not in strings:
                raise CodeMismatch(
                    f'The body has a new step and no longer uses "{record.label}" (created at {record.call_site}).',
                    f'If it was renamed, add renamed = {{"{record.label}": "new label"}} to the workflow. If it was '
                    'removed, map it to None, or guard the edit with patched("name").',
                    code="unmatched_record",
                    subject=record.label,
                )


def verify_stored_run(
    locked_run: LockedRun, discards_reads: bool = False, collects_drifts: bool = False
) -> list[Drift]:
    """Replay the stored journal of a run in a dry run, and raise what a real pass would stick on."""
    unit = DryRunTransaction(locked_run.unit.connection)
    (run,) = reads.fetch_by_id(unit.connection, Run, [locked_run.run.id])
    stored = LockedRun(unit, run, locked_run.definition, locked_run.get_current_row())
    load_journals([stored])
    if discards_reads:
        discard_database_reads(stored.journal)
    if (body := get_body(stored)) is None:
        return []
    host = DryRunHost(stored, body)
    drifts: list[Drift] = []
    host.replay.drifts = drifts if collects_drifts else None
    with suppress(*() if collects_drifts else (ReplayInconclusive,)):
        host.check_replay()
    return drifts


def _iter_strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType):
        yield from _iter_strings((constant.co_name, constant.co_names, constant.co_consts))
    elif isinstance(constant, tuple):
        for each in constant:
            yield from _iter_strings(each)
