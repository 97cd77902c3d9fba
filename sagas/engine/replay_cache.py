"""A worker's parked coroutines, which it continues instead of replaying them from the start."""

import weakref
from collections.abc import Iterator
from uuid import UUID

from sagas.engine.locked_run import LockedRun
from sagas.enums import BodyStatus
from sagas.models import Run
from sagas.replay.changed_positions import get_ranges_since
from sagas.replay.journal import SMALL_JOURNAL_SIZE
from sagas.store import reads
from sagas.store.backends import Connection

MAX_RUN_COUNT = 1000
MAX_BYTE_COUNT = 192 * 1024 * 1024
_SMALL_JOURNAL_BYTES = 1024 * 1024


def should_cache(locked_run: LockedRun) -> bool:
    """A short journal is cheap to replay, so its coroutine is kept only if the next pass is about to follow."""
    run = locked_run.run
    if locked_run.replay is None or run.is_body_stuck or run.cleanup_status:
        return False
    is_active = (run.activity_count > 0 or run.body_status == BodyStatus.RUNNABLE) and not locked_run.is_unwinding
    is_long = run.last_position - run.visit_start_position > SMALL_JOURNAL_SIZE
    return is_active or is_long or locked_run.journal.byte_count > _SMALL_JOURNAL_BYTES


class ReplayCache:
    """Evicts the least recently used run when either limit is exceeded."""

    def __init__(self) -> None:
        self._entries: dict[UUID, tuple[LockedRun, int]] = {}
        self.byte_count = 0
        # The garbage collector would close the coroutines without disabling the effects of their `finally` blocks.
        weakref.finalize(self, _discard_replays, self._entries).atexit = False

    def __contains__(self, run_id: UUID) -> bool:
        return run_id in self._entries

    def __iter__(self) -> Iterator[UUID]:
        return iter(self._entries)

    def put(self, locked_run: LockedRun) -> None:
        self._entries[locked_run.run.id] = locked_run, locked_run.journal.byte_count
        self.byte_count += locked_run.journal.byte_count
        while len(self._entries) > MAX_RUN_COUNT or self.byte_count > MAX_BYTE_COUNT:
            is_oversized = locked_run.journal.byte_count > MAX_BYTE_COUNT and locked_run.run.id in self
            self.evict(locked_run.run.id if is_oversized else next(iter(self._entries)))

    def pop(self, run_id: UUID) -> LockedRun:
        locked_run, byte_count = self._entries.pop(run_id)
        self.byte_count -= byte_count
        return locked_run

    def evict(self, run_id: UUID) -> None:
        if run_id in self:
            self.pop(run_id).discard_replay()

    def synchronize(self, connection: Connection, run: Run) -> None:
        """Bring the cached copy of ``run``, which is locked, up to date with other transactions, or evict it."""
        if run.id not in self or (locked_run := self._entries[run.id][0]).run.version == run.version:
            return
        cached, journal, replay = locked_run.run, locked_run.journal, locked_run.replay
        is_same_visit = (cached.visit, cached.visit_start_position) == (run.visit, run.visit_start_position)
        ranges = get_ranges_since(run.changed_positions, cached.version)
        if replay is None or ranges is None or not (is_same_visit and run.body_status) or run.is_body_stuck:
            self.evict(run.id)
            return
        # The body has the cached instance as self.run.
        vars(cached).update(vars(run))
        locked_run.groups_to_fill.clear()
        replay.load_tail(*journal.merge_tail(reads.fetch_journal_ranges(connection, run, ranges), ranges))


def _discard_replays(entries: dict[UUID, tuple[LockedRun, int]]) -> None:
    for locked_run, _ in entries.values():
        locked_run.discard_replay()
