"""The state that a body's calls share during one replay."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from types import FrameType, TracebackType
from typing import Any, Protocol, cast
from uuid import UUID

from django.db.models import Model, QuerySet

from sagas import compat
from sagas.call_sites import get_call_site, is_in_loop, is_library_frame
from sagas.errors import UsageError, WorkflowError
from sagas.models import Join, Leg, Step, VisitRecord
from sagas.replay.drift import ArgumentPreviews, Drift, find_drifts, get_stored_previews
from sagas.replay.guard import ReplayAborted, ReplayGuard
from sagas.replay.host import ReplayHost
from sagas.replay.identity import Identity, compute_digest
from sagas.replay.item import Item
from sagas.replay.matching import Matcher, RecordKind, get_match_key
from sagas.replay.reads import ReadContext, ReadRecorder, is_recorded_call
from sagas.replay.returned_rows import ReturnedRows
from sagas.replay.segments import EntryKind, SegmentLog
from sagas.replay.source import CallSyntax, get_source_digest
from sagas.replay.tasks import Pending, Task
from sagas.replay.trackers import ReplayPosition, RowTracker, get_tracker
from sagas.replay.unrecorded_writes import UnrecordedWrites
from sagas.rows import state
from sagas.serialization import codec
from sagas.serialization.exceptions import decode_error
from sagas.serialization.references import sanitize_text

_MAX_LABEL_LENGTH = 200
_SAVEPOINT_STATEMENTS = ("SAVEPOINT", "RELEASE SAVEPOINT", "ROLLBACK TO")


class Arguments(Protocol):
    @property
    def syntax(self) -> CallSyntax: ...

    def get_previews(self) -> ArgumentPreviews: ...


class EngineCall:
    """Marks the engine's statements, so that they are not attributed to the body, and makes its errors fatal."""

    def __init__(self, guard: ReplayGuard, unrecorded_writes: UnrecordedWrites) -> None:
        self._guard = guard
        self._unrecorded_writes = unrecorded_writes

    def __enter__(self) -> None:
        if not self._guard.engine_depth:
            self._unrecorded_writes.check_callbacks()
        self._guard.engine_depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._guard.engine_depth -= 1
        self._unrecorded_writes.accept_callbacks()
        if error is not None and not isinstance(error, WorkflowError | ReplayAborted):
            raise self._guard.abort(error) from None


class ReplaySession:
    """Matches and creates records. ``Replay`` adds the scheduling of coroutines."""

    task: Task  # the one that is executing

    def __init__(self, host: ReplayHost, row: Model, is_first: bool) -> None:
        self.host = host
        self.journal = host.journal
        self.guard = ReplayGuard()
        self.unrecorded_writes = UnrecordedWrites(host, self.guard)
        self.engine = EngineCall(self.guard, self.unrecorded_writes)
        self.matcher = Matcher(host.journal, host.definition.renamed)
        self.log = SegmentLog(host.journal)
        self.reads = ReadRecorder(self.log)
        self.position = ReplayPosition()
        self.returned_rows = ReturnedRows(host, self.log, self.position, self.engine)
        self.item = Item(host, self.guard, self.log, self.returned_rows, row)
        self.patches: dict[tuple[UUID | None, str], bool] = {}
        # True until every task has reached a wait that no earlier pass has passed, and the records are verified.
        self.is_replaying = not is_first
        # If not None, differences in arguments are collected here, whether or not the code has changed.
        self.drifts: list[Drift] | None = None
        self._source_digests: dict[tuple[object, ...], str] = {}
        self._peers: list[Model] = []

    @property
    def actor_key(self) -> str:
        return self.task.actor_key

    def switch_task(self, task: Task) -> None:
        self.task, self.position.get_task = task, weakref.ref(task)
        self.item.switch_task(task)

    def expire_rows(self) -> None:
        """Make the returned rows, and the related objects of ``self.item``, show current values when next used."""
        self.item.expire_related(self.task)
        self.returned_rows.expire_all()

    def expire_rows_at(self, leg: Leg) -> None:
        """For the start of a task, or of a function branch: a replay may not execute it."""
        self.task.last_spawned_position = leg.position
        self.expire_rows()

    def fail(self, problem: str, hint: str = "", *, code: str) -> ReplayAborted:
        return self.guard.abort(UsageError(problem, hint, code=code))

    # The body's statements and reads

    def observe_statement(self, sql: str, is_write: bool) -> None:
        if self.guard.engine_depth:
            return
        if not self.guard.is_alive:
            if not sql.startswith(_SAVEPOINT_STATEMENTS):
                raise self.guard.abort()
        elif is_write or sql.startswith("SAVEPOINT"):
            self.unrecorded_writes.before_statement(self.task, is_write)

    def execute_read(self, execute: Callable[[], object], sql: str, params: object, cursor: object) -> object:
        if self.host.transaction.is_flushing_suspended and self.guard.is_alive and not self.guard.engine_depth:
            with self.engine:
                self.host.transaction.resume_flushing()
        if not self.is_in_recorded_code():
            return execute()
        return self.reads.read_raw(self.get_read_context(), sql, params, cursor, execute)

    def is_in_recorded_code(self) -> bool:
        guard = self.guard
        return (
            guard.is_alive
            and not guard.engine_depth
            and not self.reads.is_reading
            and is_recorded_call(guard.driver_frame)
        )

    def is_recording(self) -> bool:
        """No wait can follow an unrecorded write, and a replay that repeats the write must repeat the later reads."""
        return not self.unrecorded_writes.has_any()

    def get_read_context(self) -> ReadContext:
        return ReadContext(self.task.segment_key, self.is_recording(), self.get_source_digest())

    def read_clock(self, get_now: Callable[[], datetime]) -> datetime:
        if (text := self.log.pop(self.task.segment_key, EntryKind.CLOCK, "")) is not None:
            return datetime.fromisoformat(text)
        now = get_now()
        self.log.append(self.task.segment_key, EntryKind.CLOCK, "", now.isoformat())
        return now

    def track_queried_rows(self, rows: Iterator[Model], queryset: Any) -> Iterator[Model]:
        is_replayed, source = None, compat.get_queryset_instance(queryset)
        for row in rows:
            is_replayed = self.reads.is_replayed if is_replayed is None else is_replayed
            self.track_row(row, is_replayed, source).parent = get_tracker(id(source))
            if row._state.fetch_mode.track_peers:
                self._peers.append(row)  # otherwise garbage collection would change the query for its peers
            yield row

    def track_row(self, row: Model, is_replayed: bool = True, source: Model | None = None) -> RowTracker:
        compat.install_instance_hooks(type(row), get_tracker)
        tracker = RowTracker(row, self.task, self.position)
        tracker.record_read(state.get_values(row), is_replayed)
        for related in row._state.fields_cache.values():  # from select_related()
            if related is not None and related is not source and get_tracker(id(related)) is None:
                self.track_row(related, is_replayed).parent = tracker
        return tracker

    def observe_query(self, queryset: QuerySet[Any]) -> None:
        row = compat.get_queryset_instance(queryset)
        if row is not None and isinstance(tracker := get_tracker(id(row)), RowTracker):
            tracker.borrow(row)

    def get_source_digest(self) -> str:
        """Return a digest of the code that may have been executed on the way to the current call."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self.guard.driver_frame:
            if not is_library_frame(frame):
                frames.append(frame)
            frame = frame.f_back
        key = (self.task.source_digest, *[frame.f_code for frame in frames])
        if key not in self._source_digests:
            digests = [
                get_source_digest(frame.f_code, frame.f_globals, self.host.definition.workflow) for frame in frames
            ]
            self._source_digests[key] = compute_digest("".join([self.task.source_digest, *digests]))[:16]
        return self._source_digests[key]

    # Records

    def match_record[R: (Step, Leg, Join)](
        self, model: type[R], kind: RecordKind, label: str, identity: Identity, arguments: Arguments | None = None
    ) -> R | None:
        task, matcher = self.task, self.matcher
        with self.engine:
            identity = matcher.resolve_identity(task.id, kind, label, identity)
            key = get_match_key(task.id, kind, label, identity.rows)
            record = matcher.match(key, identity, lambda: is_in_loop(task.coroutine.cr_code), self.get_source_digest)
            candidate = record or (matcher.get_next_candidate(key) if self.is_replaying else None)
            if arguments is not None and candidate is not None and candidate.arguments_digest != identity.arguments:
                self.check_drift(candidate, arguments, candidate.source_digest, is_matched=record is not None)
        return cast("R | None", record)

    def check_drift(
        self, record: VisitRecord, arguments: Arguments, source_digest: str, is_matched: bool = True
    ) -> None:
        if self.drifts is None and source_digest != self.get_source_digest():
            return
        if isinstance(record, Leg) and record.function:
            recorded = get_stored_previews(record.arguments)
        else:
            texts = self.log.get_entries(self.task.segment_key, EntryKind.ARGUMENTS).get(str(record.position))
            recorded = codec.load_json(texts[0]) if texts else {}
        drifts = find_drifts(record, recorded, arguments.get_previews(), arguments.syntax)
        if self.drifts is not None:
            is_unexplained = not drifts and bool(record.arguments_digest)  # the difference is in a closure
            self.drifts += (
                [*drifts, *[Drift(record, "", "", "", is_computed=True)] * is_unexplained] if is_matched else []
            )
        elif drifts and not is_matched:  # in a loop, unless a later iteration matches the record
            self.matcher.drift_errors.setdefault(record.id, drifts[0].build_error(get_call_site()))
        elif drift := next((each for each in drifts if not each.is_computed), None):
            raise self.guard.abort(drift.build_error(get_call_site()))

    def add_record[R: (Step, Leg, Join)](
        self, model: type[R], kind: RecordKind, label: str, identity: Identity | None, **values: object
    ) -> R:
        if identity is not None:
            values.update(
                rows_digest=identity.rows, arguments_digest=identity.arguments, source_digest=self.get_source_digest()
            )
        if model is not Join:
            values["actor_key"] = self.task.actor_key
        if "call_site" not in values:
            values["call_site"] = get_call_site()
        with self.engine:
            return self.journal.add(model, kind=kind, label=label, task_id=self.task.id, **values)

    def record_entry(self, kind: EntryKind, record: VisitRecord, payload: str) -> None:
        """Attach ``payload`` to ``record`` until the visit ends."""
        if payload and self.is_recording():
            self.log.append(self.task.segment_key, kind, str(record.position), payload)

    def decode_value(self, record: Step | Leg) -> Any:
        if not record.value.startswith("["):
            return self.host.decode_scalar(record.value)
        with self.engine:
            return codec.decode(record.value, self.returned_rows.get_row_factory(str(record.position), self.task))

    def decode_error(self, record: Step | Leg) -> WorkflowError:
        with self.engine:
            return decode_error(record.value, self.returned_rows.get_row_factory(str(record.position), self.task))

    def save_assignments(self) -> None:
        if changes := self.item.get_changes(self.task):
            with self.engine:
                self.item.save_changes(self.task, changes)

    def check_awaited(self, pending: Iterable[Pending]) -> None:
        for each in pending:
            if error := each.get_unawaited_error():
                raise self.guard.abort(error)

    def prepare_raise(self, error: WorkflowError) -> WorkflowError:
        """A failure skips the lines that would have joined earlier legs, so only ``complete()`` still checks them."""
        self.task.pending.clear()
        return error

    def clean_label(self, label: object) -> str:
        if not isinstance(label, str) or not 0 < len(label) <= _MAX_LABEL_LENGTH:
            expected = f"a string of 1 to {_MAX_LABEL_LENGTH} characters"
            problem = f"The label at {get_call_site()} must be {expected}; got {sanitize_text(repr(label), 80)}."
            raise self.fail(problem, code="invalid_label")
        return label if label.isascii() and "\0" not in label else sanitize_text(label, _MAX_LABEL_LENGTH)
