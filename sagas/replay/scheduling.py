"""The order in which tasks continue when several can. It depends only on the journal, so every worker has the same."""

import heapq
from collections.abc import Callable
from itertools import count

from sagas.models import Leg, Step
from sagas.replay.tasks import Task

type ReadyTime = tuple[float, int]  # a timestamp, and a sequence number for equal timestamps
# Returns when a wait could end, or None if that is unknown or has not happened.
type GetReadyTime = Callable[[], ReadyTime | None]


def get_record_time(record: Leg | Step) -> ReadyTime | None:
    """Return when a leg settled, or when an event arrived."""
    time = record.settled_at if isinstance(record, Leg) else record.created_at
    return None if time is None else (time.timestamp(), record.sequence_number)


class TaskQueue:
    """Tasks with no ready time go first, innermost first, so that a join sees every task that finished before it."""

    def __init__(self) -> None:
        self._heap: list[tuple[ReadyTime, int, int, Task]] = []
        self._entry_numbers: dict[Task, int] = {}
        self._counter = count()

    def __bool__(self) -> bool:
        return bool(self._entry_numbers)

    def __contains__(self, task: Task) -> bool:
        return task in self._entry_numbers

    def push(self, task: Task) -> None:
        """Add ``task``, or update its ready time. Of two waits for one event, the one that began first goes first."""
        time = task.get_ready_time() if task.get_ready_time else None
        position = task.wait_position if time else -task.leg.position if task.leg else 0
        number = self._entry_numbers[task] = next(self._counter)
        heapq.heappush(self._heap, (time or (float("-inf"), 0), position, number, task))

    def pop(self) -> Task:
        while True:
            *_, number, task = heapq.heappop(self._heap)
            if self._entry_numbers.get(task) == number:
                del self._entry_numbers[task]
                return task

    def clear(self) -> None:
        self._heap.clear()
        self._entry_numbers.clear()
