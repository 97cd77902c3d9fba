"""Matches each call of a replay with the record that an earlier pass created for it."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from uuid import UUID

from sagas.enums import JoinKind, LegKind, StepKind
from sagas.errors import CodeMismatch
from sagas.models import Join, Leg, VisitRecord
from sagas.replay.identity import Identity
from sagas.replay.journal import Journal
from sagas.serialization.renames import get_former_namings

type RecordKind = StepKind | LegKind | JoinKind
type MatchKey = tuple[UUID | None, str, str, str]  # task id, kind, label, rows digest

# Joins other than groups are matched by their order in the task, whatever their kind and label.
_ORDERED_JOIN_KINDS = frozenset((JoinKind.ALL, JoinKind.QUORUM, JoinKind.FIRST))


def get_match_key(task_id: UUID | None, kind: str, label: str, rows_digest: str) -> MatchKey:
    return (
        (task_id, JoinKind.ALL, "", rows_digest) if kind in _ORDERED_JOIN_KINDS else (task_id, kind, label, rows_digest)
    )


@dataclass
class CandidateRecords:
    """The records that share a key."""

    in_order: deque[VisitRecord] = field(default_factory=deque)
    by_arguments: dict[str, deque[VisitRecord]] = field(default_factory=lambda: defaultdict(deque))
    record_count: int = 0
    call_count: int = 0
    # The record that was matched although its arguments differ.
    fallback_match: VisitRecord | None = None


class Matcher:
    def __init__(self, journal: Journal, renamed: Mapping[str, str | None]) -> None:
        self._journal = journal
        self._renamed = renamed
        self._candidates: dict[MatchKey, CandidateRecords] = defaultdict(CandidateRecords)
        self._unmatched: dict[UUID, VisitRecord] = {}
        self._finished_task_ids: set[UUID] = set()
        # For a record that a call would have matched but for its arguments: the error that says so.
        self.drift_errors: dict[UUID, CodeMismatch] = {}
        get_records = journal.get_visit_records
        self.load([*get_records(journal.steps), *get_records(journal.legs), *get_records(journal.joins)])

    def load(self, records: Iterable[VisitRecord]) -> None:
        for record in records:
            # Records with no digest belong to no call: snapshots, markers, reads, branches and enqueued activities.
            if record.rows_digest:
                label = self._renamed.get(record.label) or record.label
                candidates = self._candidates[get_match_key(record.task_id, record.kind, label, record.rows_digest)]
                candidates.record_count += 1
                if record.kind not in _ORDERED_JOIN_KINDS or not self._is_removed(record):
                    candidates.in_order.append(record)
                candidates.by_arguments[record.arguments_digest].append(record)
                self._unmatched[record.id] = record
            self.observe_task(record)

    def observe_task(self, record: VisitRecord) -> None:
        if record.kind == LegKind.TASK and isinstance(record, Leg) and record.is_settled:
            self._finished_task_ids.add(record.id)

    def has_candidates(self, key: MatchKey) -> bool:
        return key in self._candidates

    def resolve_identity(self, task_id: UUID | None, kind: RecordKind, label: str, identity: Identity) -> Identity:
        """Return the identity that the call had when it was recorded, if a model has been renamed since."""
        if (
            identity.rename is None
            or not self._unmatched
            or get_match_key(task_id, kind, label, identity.rows) in self._candidates
        ):
            return identity
        identities = (identity.rename(naming) for naming in get_former_namings())
        return next(
            (each for each in identities if get_match_key(task_id, kind, label, each.rows) in self._candidates),
            identity,
        )

    def match(
        self, key: MatchKey, identity: Identity, is_in_loop: Callable[[], bool], get_source_digest: Callable[[], str]
    ) -> VisitRecord | None:
        candidates = self._candidates.get(key)
        if candidates is None:
            return None
        candidates.call_count += 1
        if record := self._get_unmatched(candidates.by_arguments.get(identity.arguments)):
            return self._unmatched.pop(record.id)
        if (record := candidates.fallback_match) and record.arguments_digest == identity.arguments:
            raise CodeMismatch(
                f'Two calls match the record "{key[2]}" (created at {record.call_site}): the order of the calls has '
                "changed, or a new call was added before it.",
                "Give each call a label of its own.",
                code="ambiguous_record",
                subject=key[2],
            )
        if (record := self._get_unmatched(candidates.in_order)) is None:
            return None
        if key[1] != JoinKind.ALL:
            is_only_call = candidates.record_count == 1 and candidates.call_count == 1
            if is_in_loop() or not (is_only_call or record.source_digest == get_source_digest()):
                return None
            candidates.fallback_match = record if is_only_call else None
        return self._unmatched.pop(record.id)

    def get_next_candidate(self, key: MatchKey) -> VisitRecord | None:
        return self._get_unmatched(self._candidates[key].in_order) if key in self._candidates else None

    def _get_unmatched(self, records: deque[VisitRecord] | None) -> VisitRecord | None:
        while records and records[0].id not in self._unmatched:
            records.popleft()
        return records[0] if records else None

    def _is_removed(self, record: VisitRecord) -> bool:
        return self._renamed.get(record.label, "") is None

    def iter_unmatched(self) -> Iterator[VisitRecord]:
        """Yield the unmatched records of the tasks that are replayed."""
        for record in self._unmatched.values():
            tasks = self._journal.iter_ancestor_tasks(record)
            if not self._is_removed(record) and not any(
                task.id in self._finished_task_ids or task.is_cancel_requested for task in tasks
            ):
                yield record

    def verify(self, stop_description: str) -> None:
        """Raise ``CodeMismatch`` if a record is unmatched, which means that the body took a different path."""
        unmatched = list(self.iter_unmatched())
        self._unmatched.clear()
        if not unmatched:
            return
        first = min(unmatched, key=lambda record: record.position)
        if first.id in self.drift_errors:
            raise self.drift_errors[first.id]
        others = f", or {len(unmatched) - 1} more" if len(unmatched) > 1 else ""
        error = CodeMismatch(
            f"The replay did not reach {_describe_record(first)} (created at {first.call_site}){others}, before it "
            f"{stop_description}. The body took a different path: its code was edited, or it depends on a value that "
            "is not recorded, such as a setting.",
            'Restore the old path for parked runs, and guard the new one with patched("name"). Or add '
            f'renamed = {{"{first.label}": None}} to the workflow if the call is no longer needed, or its new label if '
            "it was renamed. Then retry the run: no recorded call is repeated.",
            code="unmatched_record",
            subject=first.label,
        )
        error.location = first.call_site
        raise error


def _describe_record(record: VisitRecord) -> str:
    if isinstance(record, Join):
        return f'the group "{record.label}"' if record.kind == JoinKind.GROUP else f"the join {record.label}()"
    if isinstance(record, Leg) and record.kind in (LegKind.SLEEP, LegKind.EVENT):
        return "sleep()" if record.kind == LegKind.SLEEP else f"wait_for({record.label})"
    noun = (
        "step"
        if not isinstance(record, Leg)
        else "leg"
        if record.kind in (LegKind.CHILD, LegKind.FUNCTION)
        else record.kind
    )
    return f'the {noun} "{record.label}"'
