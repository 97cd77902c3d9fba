"""What a worker remembers between passes."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from uuid import UUID

from sagas.engine.locking import ResultsByRun
from sagas.engine.replay_cache import ReplayCache
from sagas.engine.unit_of_work import StateKey
from sagas.models import get_database_alias
from sagas.services.batching import BatchPolicy, PassKind
from sagas.store.backends import get_backend, get_connection

# An unrelated transaction can be taken for a lock's holder, so the wait for it is limited.
_MAX_LOCK_WAIT_SECONDS = 30
_LOCK_POLL_SECONDS = 0.1
_EXCLUSION_LIFETIME_SECONDS = 120


@dataclass
class Exclusion:
    """Why a run's next pass cannot be in a batch, and when it can begin."""

    kind: PassKind | None
    has_failed: bool = False  # otherwise `kind` is not known to be fast
    backoff_seconds: float = 0
    # The transactions that were open when the pass timed out on a lock. One of them holds it.
    lock_holders: set[str] = field(default_factory=set)
    created_at: float = field(default_factory=time.monotonic)


@dataclass
class WorkerContext:
    queues: Collection[str] | None = None
    backoff_seconds: float = 0
    policy: BatchPolicy = field(default_factory=BatchPolicy)
    replay_cache: ReplayCache = field(default_factory=ReplayCache)
    # The states in which a step has recently failed. Their steps get savepoints even in a batch.
    savepoint_states: set[StateKey] = field(default_factory=set)
    exclusions: dict[UUID, Exclusion] = field(default_factory=dict)
    # The passes that were rolled back in a batch and repeated separately, by the name of the exception.
    fallback_counts: Counter[str] = field(default_factory=Counter)
    # Activities of a lower priority are not dispatched eagerly, because jobs of this one are waiting for a thread.
    min_eager_priority: int | None = None
    # Batches and excluded runs alternate, so that neither starves the other.
    _prefers_batch: bool = True
    _lock_poll_at: float = 0

    def copy_for_thread(self) -> WorkerContext:
        """A cached replay refers to the connections of its thread. The other collections are shared."""
        return replace(self, replay_cache=ReplayCache())

    def select_runs(self, candidates: ResultsByRun) -> ResultsByRun:
        """Return the runs of the next transaction: all that can share a batch, or one that is excluded and ready."""
        batch = {run_id: results for run_id, results in candidates.items() if self._can_batch(run_id)}
        ready_ids = (run_id for run_id in candidates if run_id not in batch and self._is_ready(run_id))
        run_id = None if batch and self._prefers_batch else next(ready_ids, None)
        self._prefers_batch = run_id is not None
        return batch if run_id is None else {run_id: candidates[run_id]}

    def _can_batch(self, run_id: UUID) -> bool:
        if (exclusion := self.exclusions.get(run_id)) is None:
            return True
        return not exclusion.has_failed and exclusion.kind is not None and self.policy.is_fast(exclusion.kind)

    def _is_ready(self, run_id: UUID) -> bool:
        if (exclusion := self.exclusions.get(run_id)) is None:
            return True
        age = time.monotonic() - exclusion.created_at
        if age < exclusion.backoff_seconds or (exclusion.lock_holders and age < _MAX_LOCK_WAIT_SECONDS):
            return False
        return exclusion.kind is None or self.policy.has_capacity(exclusion.kind.state)

    def poll_lock_holders(self) -> None:
        """A run waits for a lock here, and not in its pass, so that it holds no lock and repeats no step."""
        waiting = [each for each in list(self.exclusions.values()) if each.lock_holders]
        if waiting and time.monotonic() >= self._lock_poll_at:
            self._lock_poll_at = time.monotonic() + _LOCK_POLL_SECONDS
            lock_holders = get_backend(get_connection(get_database_alias())).get_lock_holders() or set()
            for exclusion in waiting:
                exclusion.lock_holders = exclusion.lock_holders & lock_holders

    def discard_expired_entries(self) -> None:
        self.savepoint_states.clear()
        for run_id, exclusion in list(self.exclusions.items()):
            if time.monotonic() - exclusion.created_at > _EXCLUSION_LIFETIME_SECONDS:
                self.exclusions.pop(run_id, None)

    def evict_runs(self, run_ids: Collection[UUID]) -> None:
        for run_id in run_ids:
            self.replay_cache.evict(run_id)
