"""What a task has observed in each segment, the code between two of its waits.

The entries are lines of text that are appended to steps of the kind ``READS``, and only if the body parks.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import StrEnum
from uuid import UUID

from sagas.conf import get_config
from sagas.enums import StepKind
from sagas.errors import UsageError
from sagas.models import Step
from sagas.replay.journal import Journal
from sagas.serialization.codec import dump_json

type SegmentKey = tuple[UUID | None, str]  # the task's id, and the name of the wait before the segment

# Keeps a statement under MariaDB's default max_allowed_packet.
_MAX_STEP_LENGTH = 1024 * 1024


class EntryKind(StrEnum):
    """The values are stored."""

    READ = "read"
    ROW = "row"  # the values of a returned row
    COLUMNS = "columns"  # the attnames of those values
    CLOCK = "clock"
    ASSIGNMENT = "assignment"  # to a field of self.item
    ITEM_SAVE = "save"
    STEP_EFFECTS = "effects"  # what a step did to the instances that it was given
    ARGUMENTS = "arguments"


DATABASE_ENTRY_KINDS = frozenset((EntryKind.READ, EntryKind.ROW, EntryKind.COLUMNS))


class Segment:
    def __init__(self) -> None:
        # The payloads that this replay has not consumed yet, by kind and key, in order.
        self.entries: dict[str, dict[str, deque[str]]] = defaultdict(lambda: defaultdict(deque))
        self.unparsed: list[str] = []

    def get_entries(self, kind: EntryKind) -> dict[str, deque[str]]:
        if self.unparsed:
            for entry_kind, key, payload in parse_entries("".join(self.unparsed)):
                self.entries[entry_kind][key].append(payload)
            self.unparsed.clear()
        return self.entries[kind]


class SegmentLog:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.segments: dict[SegmentKey, Segment] = {}
        self._new_lines: dict[SegmentKey, list[str]] = defaultdict(list)
        self.remaining_bytes = get_config().MAX_READ_BYTES
        # Raised if the body parks. A body that ends needs no entries.
        self.error: UsageError | None = None
        self.load(journal.get_visit_records(journal.steps))

    def load(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.kind == StepKind.READS:
                self.segments.setdefault((step.task_id, step.label), Segment()).unparsed.append(step.value)
                self.remaining_bytes -= len(step.value)

    def get_entries(self, segment_key: SegmentKey, kind: EntryKind) -> dict[str, deque[str]]:
        segment = self.segments.get(segment_key)
        return segment.get_entries(kind) if segment else {}

    def pop(self, segment_key: SegmentKey, kind: EntryKind, key: str) -> str | None:
        payloads = self.get_entries(segment_key, kind).get(key)
        return payloads.popleft() if payloads else None

    def append(self, segment_key: SegmentKey, kind: EntryKind, key: str, payload: str) -> None:
        """``payload`` must contain no newline."""
        line = format_entry(kind, key, payload)
        self.remaining_bytes -= len(line)
        if self.remaining_bytes < 0:
            self.reject_size()
        else:
            self._new_lines[segment_key].append(line)

    def reject_size(self) -> None:
        self.error = self.error or UsageError(
            f"The reads that this visit must record exceed MAX_READ_BYTES ({get_config().MAX_READ_BYTES:,} bytes).",
            "Read fewer rows or columns before a wait, or process the rows in a step or an activity.",
            code="max_read_bytes",
        )

    def flush(self) -> None:
        if self.error is not None:
            raise self.error
        for (task_id, name), lines in self._new_lines.items():
            text = "".join(lines)
            if task_id is not None and self._journal.legs[task_id].is_settled:  # it is never replayed
                self.remaining_bytes += len(text)
                continue
            values = {"kind": StepKind.READS, "task_id": task_id, "label": str(name)}
            for start in range(0, len(text), _MAX_STEP_LENGTH):
                self._journal.add(Step, value=text[start : start + _MAX_STEP_LENGTH], **values)
        self._new_lines.clear()


def format_entry(kind: str, key: str, payload: str) -> str:
    return f"{kind}\t{dump_json(key)}\t{payload}\n"


def parse_entries(text: str) -> Iterator[tuple[str, str, str]]:
    for line in text.split("\n")[:-1]:
        kind, key, payload = line.split("\t", 2)
        yield kind, json.loads(key), payload


def discard_database_reads(journal: Journal) -> None:
    """Remove the entries that came from the database, so that the next replay reads current data."""
    steps_by_segment = defaultdict(list)
    for step in journal.get_visit_records(journal.steps):
        if step.kind == StepKind.READS:
            steps_by_segment[step.task_id, step.label].append(step)
    for (task_id, label), steps in steps_by_segment.items():
        entries = parse_entries("".join(step.value for step in steps))
        text = "".join(format_entry(*entry) for entry in entries if entry[0] not in DATABASE_ENTRY_KINDS)
        for step in steps:
            journal.delete(step)
        for start in range(0, len(text), _MAX_STEP_LENGTH):
            journal.add(
                Step, kind=StepKind.READS, task_id=task_id, label=label, value=text[start : start + _MAX_STEP_LENGTH]
            )
