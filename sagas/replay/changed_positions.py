"""``Run.changed_positions``: which records recent transactions changed, so that a cached journal can be updated.

Each entry is a run's version, and the ranges of the positions that changed between the previous entry and that version.
Its size is bounded by merging entries and ranges, which can only add positions.
"""

from collections.abc import Iterable
from itertools import chain

type Ranges = list[list[int]]  # inclusive [first, last] pairs, in order
type Entry = tuple[int, Ranges]

# No record has this position. A reader that finds it must discard its cached journal.
UNKNOWN_POSITION = 0
_MAX_ENTRIES = 12
# Merged ranges of scattered positions cover most of a journal, so a reader that is a few passes behind must get none.
_MAX_RANGES = 48


def append_entry(entries: list[Entry], version: int, positions: Iterable[int]) -> list[Entry]:
    # The changes before the first entry were not recorded.
    positions = positions if entries else [UNKNOWN_POSITION]
    entries = [*entries, (version, _merge_ranges([each, each] for each in positions))]
    if len(entries) > _MAX_ENTRIES:
        # Merging the entries that are closest for their age keeps what a reader fetches proportional to its absence.
        index = min(
            range(1, len(entries) - 1),
            key=lambda i: (entries[i + 1][0] - entries[i - 1][0]) / (version - entries[i + 1][0] + 1),
        )
        (_, older), (newer_version, newer) = entries[index : index + 2]
        entries[index : index + 2] = [(newer_version, _merge_ranges(chain(older, newer)))]
    return entries


def get_ranges_since(entries: list[Entry], version: int) -> Ranges | None:
    """Return ranges that cover every record changed after ``version``, or ``None`` if they are not known."""
    ranges = _merge_ranges(chain.from_iterable(ranges for each, ranges in entries if each > version))
    return None if not entries or (ranges and ranges[0][0] == UNKNOWN_POSITION) else ranges


def _merge_ranges(ranges: Iterable[list[int]]) -> Ranges:
    """Cover ``ranges`` with at most ``_MAX_RANGES``, leaving out the widest gaps."""
    disjoint: Ranges = []
    for first, last in sorted(ranges):
        if disjoint and first <= disjoint[-1][1] + 1:
            disjoint[-1][1] = max(disjoint[-1][1], last)
        else:
            disjoint.append([first, last])
    if len(disjoint) <= _MAX_RANGES:
        return disjoint
    by_gap = sorted(range(1, len(disjoint)), key=lambda index: disjoint[index - 1][1] - disjoint[index][0])
    starts = [0, *sorted(by_gap[: _MAX_RANGES - 1])]
    ends = [*starts[1:], len(disjoint)]
    return [[disjoint[start][0], disjoint[end - 1][1]] for start, end in zip(starts, ends, strict=True)]
