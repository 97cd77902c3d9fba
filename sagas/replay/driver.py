"""Schedules the coroutines of a body and its tasks.

A replay has two phases. In the first, tasks pass the waits that earlier passes passed, in the recorded order, and stop
at any other. Only when all records have been matched does the second phase let them continue, with new effects.
"""

import heapq
import inspect
import sys
from asyncio import CancelledError
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain, count
from types import FrameType
from typing import NoReturn, cast
from uuid import UUID

from django.db.models import Model

from sagas import compat
from sagas.call_sites import get_call_site
from sagas.context import create_default_context, enter_context, observe_queries, thread_state
from sagas.enums import Disposition, LegKind
from sagas.errors import UsageError, WorkflowCancelled, WorkflowError
from sagas.models import Join, Leg, Step, VisitRecord
from sagas.replay import hooks, shared_objects, step_calls
from sagas.replay.cleanup import CleanupAbandoned, CleanupInfo, VisitEnded, has_cleanup_code, is_handling_visit_end
from sagas.replay.guard import ReplayAborted
from sagas.replay.host import ReplayHost
from sagas.replay.journal import EVENTS_ID, UNWINDING_ID, MarkerKey
from sagas.replay.scheduling import GetReadyTime, TaskQueue
from sagas.replay.session import ReplaySession
from sagas.replay.shared_objects import SharedObjects
from sagas.replay.tasks import ScopeState, Task, TaskCoroutine
from sagas.replay.work import encode_result

type Suspending[T = None] = Generator[object, None, T]

_PARKED = sentinel("_PARKED")  # what a task yields to the driver in order to wait
_MAX_SUPPRESSED_INTERRUPTIONS = 3
# The snapshot number of a function leg that new code added before recorded calls. It does not end their segment.
_INSERTED = -1
# Coroutines that awaited a foreign object while they were closed. Releasing one would resume it again.
_unclosed_coroutines: list[object] = []


class Replay(ReplaySession):
    def __init__(
        self,
        host: ReplayHost,
        row: Model,
        body: Callable[[Replay], object],
        is_first: bool,
        cleanup: CleanupInfo | None,
    ) -> None:
        hooks.install_hooks()
        super().__init__(host, row, is_first)
        coroutine = cast(TaskCoroutine, _call_body(body, self))
        self.task = self.root = Task(coroutine, None, self.item.snapshots[1], is_first, create_default_context())
        self.item.attach(self.root, self, partial(step_calls.save_item, self))
        self.cleanup = cleanup
        self.item.protected_fields = cleanup.protected_fields if cleanup else ()
        self.state_name = cleanup.state if cleanup else self.journal.run.state
        self._tasks: dict[UUID | None, Task] = {None: self.root}
        self._shared_objects: dict[Task, SharedObjects] = {}
        self._runnable = TaskQueue()
        self._runnable.push(self.root)
        self._watchers: dict[UUID, dict[Task, None]] = defaultdict(dict)
        # In the first phase: the tasks at a passed wait, by its time, and the tasks at any other.
        self._passing: list[tuple[float, int, int, Task]] = []
        self._held: list[Task] = []
        self._counter = count()
        self._tasks_with_cleanup: set[Task] = set()
        self._atomic_depth = 0
        self.must_restart = False
        self.is_finished = False
        self.result: object = None
        self.error: WorkflowError | None = None

    @property
    def needs_cleanup(self) -> bool:
        return bool(self._tasks_with_cleanup)

    def run(self, only_replay: bool = False) -> None:
        """Continue until every task waits or the body has ended. Raise if the pass must be rolled back."""
        monitor = self.host.transaction.monitor
        previous_hook, monitor.before_overwrite = monitor.before_overwrite, self.returned_rows.preload
        self.returned_rows.get_position = lambda: (self.task, self.is_recording())
        try:
            with enter_context(self), observe_queries(self.observe_query):
                self._atomic_depth = monitor.get_atomic_depth()
                self.unrecorded_writes.accept_callbacks()
                self.journal.changed_ids.append(UNWINDING_ID)
                if self.is_replaying:
                    self._run_tasks()
                    self.matcher.verify("ended" if self.is_finished else f"waited at {self.root.get_wait_site()}")
                    self.reads.verify()
                    self.is_replaying = False
                    for task in self._held:
                        self._runnable.push(task)
                    self._held.clear()
                if not only_replay:
                    self._run_tasks()
        finally:
            monitor.before_overwrite, self.returned_rows.get_position = previous_hook, None
        if not self.is_finished and not only_replay:
            self.log.flush()

    def load_tail(self, new_records: list[VisitRecord], changed_records: list[VisitRecord]) -> None:
        """Replay what other transactions have added to the journal since this replay parked."""
        new_steps = [record for record in new_records if isinstance(record, Step)]
        self.matcher.load(new_records)
        self.log.load(new_steps)
        self.item.load_tail(new_steps)
        for record in changed_records:
            self.matcher.observe_task(record)
        self.journal.changed_ids += [*(record.id for record in changed_records), EVENTS_ID]
        self.is_replaying = True

    def spawn(self, coroutine: TaskCoroutine, leg: Leg, is_new: bool) -> None:
        parent, driver_frame = self.task, self.guard.driver_frame
        if error := shared_objects.check_nonlocal_assignments(coroutine.cr_code):
            coroutine.close()
            raise self.guard.abort(error)
        task = self._tasks[leg.id] = Task(coroutine, leg, parent.item_values, is_new, parent.context.copy())
        task.scopes, task.source_digest = list(parent.scopes), self.get_source_digest()
        if objects := SharedObjects(inspect.getcoroutinelocals(coroutine), self.host.definition.workflow):
            self._shared_objects[task] = objects
        self.task = task
        self.expire_rows()
        self._resume(task)
        self.guard.driver_frame = driver_frame
        self.switch_task(parent)
        self.guard.raise_if_aborted()

    def close(self) -> None:
        """Close the suspended tasks. Whatever their ``finally`` blocks attempt is rejected."""
        guard, monitor = self.guard, self.host.transaction.monitor
        guard.is_alive, guard.engine_depth, guard.driver_frame = False, 0, sys._getframe()
        tasks = [task for task in self._tasks.values() if task.is_suspended]
        if tasks:
            with enter_context(self), monitor.install(), compat.preserve_transaction_state(monitor.connection):
                for self.task in reversed(tasks):
                    with suppress(Exception, ReplayAborted, VisitEnded):
                        self.task.context.run(self.task.coroutine.close)
                    guard.reset_forced_exit()
                    if self.task.is_suspended:
                        _unclosed_coroutines.append(self.task.coroutine)
        guard.driver_frame = guard.fatal_error = None
        # The journal can be large, so no reference cycle may keep it until the next garbage collection.
        for task in (*self._tasks.values(), self.root):
            task.release()
        self._tasks.clear()
        self._runnable.clear()
        self.item.detach()

    def _run_tasks(self) -> None:
        changed_ids, runnable = self.journal.changed_ids, self._runnable
        while self.guard.is_alive and not self.is_finished:
            if changed_ids:
                woken = dict.fromkeys(task for changed_id in changed_ids for task in self._watchers.pop(changed_id, ()))
                changed_ids.clear()
                for task in woken:
                    if task.is_watching:
                        runnable.push(task)
                    task.is_watching = False
            if not runnable and not self._passing:
                break
            task = runnable.pop() if runnable else heapq.heappop(self._passing)[-1]
            if not (task.leg and task.leg.is_settled):
                self._resume(task)
        self.host.transaction.monitor.raise_if_failed()
        if (error := self.guard.fatal_error) is not None:
            is_asyncio = isinstance(error, CancelledError) or (
                type(error) is RuntimeError and "event loop" in str(error)
            )
            raise _build_asyncio_error(error) if is_asyncio else error

    def _resume(self, task: Task) -> None:
        self.guard.driver_frame = sys._getframe()
        self.switch_task(task)
        if objects := self._shared_objects.get(task):
            objects.capture()
        try:
            finish = None
            try:
                if task.context.run(task.coroutine.send, None) is not _PARKED:
                    raise _build_asyncio_error(None)
                (self._tasks_with_cleanup.add if has_cleanup_code(task) else self._tasks_with_cleanup.discard)(task)
            except StopIteration as stop:
                finish = partial(self._finish, task, stop.value, None)
            except WorkflowError as error:
                finish = partial(self._finish, task, None, error)
            except VisitEnded:
                finish = partial(self._finish, task, None, WorkflowCancelled("the visit ended"))
            if objects and (shared_error := objects.check(task.coroutine.__name__, self._iter_other_frames(task))):
                raise self.guard.abort(shared_error)
            if finish is not None:
                finish()
        except ReplayAborted:
            pass
        except (Exception, CancelledError, SystemExit) as error:
            self.guard.abort(error)
        finally:
            self.guard.driver_frame = None
            if not self.guard.is_alive:
                self.guard.reset_forced_exit()

    def _iter_other_frames(self, task: Task) -> Iterable[FrameType]:
        yield from shared_objects.iter_stack_frames()
        leg_ids = [leg.id for leg in self.journal.iter_ancestor_tasks(task.leg)] if task.leg else []
        yield from chain.from_iterable(
            self._tasks[each].iter_frames() for each in (*leg_ids, None) if each in self._tasks
        )

    def _finish(self, task: Task, result: object, error: WorkflowError | None) -> None:
        self.guard.raise_if_aborted()
        if error is None and not task.is_interrupted:
            self.check_awaited(task.pending.values())
        self.save_assignments()
        self._tasks_with_cleanup.discard(task)
        if task.leg is None:
            self.host.finish_undos(self.unrecorded_writes.undos)
            self.is_finished, self.result, self.error = True, result, error
            return
        self.unrecorded_writes.raise_if_any()
        for row, return_row in task.borrowed_rows.values():
            if names := return_row():
                raise self.guard.abort(
                    shared_objects.build_error(task.leg.label, f"assigned {names[0]} of a {row._meta.label}, a row")
                )
        del self._tasks[task.id]
        self._shared_objects.pop(task, None)
        # Even a detached task ends with the task that started it, because no replay would reach it.
        unsettled = [leg for leg in self.journal.iter_descendants([task.leg]) if not leg.is_settled]
        if any(leg.is_detached for leg in unsettled):
            self._commit_inner_scopes(task)
        with self.engine:
            orphans = [leg for leg in unsettled if leg.is_outstanding or leg.kind == LegKind.TASK]
            self.host.cancel_legs(orphans, Disposition.CANCELLED)
            self.host.settle_leg(task.leg, encode_result(f"the task {task.leg.label}", result), error)
        if task.last_completion is not None and task.last_completion[0] >= task.leg.created_at:
            task.leg.settled_at, task.leg.sequence_number = task.last_completion
        task.pending.clear()
        if (parent := self._tasks.get(task.leg.task_id)) is not None and parent in self._runnable:
            self._runnable.push(parent)  # its join may now have an earlier time

    def _commit_inner_scopes(self, task: Task) -> None:
        """The sagas that the detached tasks below ``task`` have completed stay committed."""
        for scope in [inner for outer in task.scopes if outer.is_open for inner in outer.completed_in_tasks]:
            if scope.task.leg and any(leg.id == task.id for leg in self.journal.iter_ancestor_tasks(scope.task.leg)):
                self.commit_scope(scope)

    def commit_scope(self, scope: ScopeState) -> None:
        if legs := scope.get_legs_to_commit(self.journal):
            with self.engine:
                self.host.commit_legs(legs, scope.keep)

    def prepare_wait(self) -> None:
        """The body is about to wait, or to start a leg or task."""
        self.check_can_wait()
        self.save_assignments()

    def check_can_wait(self) -> None:
        if thread_state.replay is not self:
            raise UsageError("A handle can be awaited only in the body that created it.", code="foreign_handle")
        self.guard.raise_if_aborted()
        self.unrecorded_writes.raise_if_any()
        if self.host.transaction.monitor.get_atomic_depth() > self._atomic_depth:
            raise self.fail(
                f"The body waits, or starts work, at {get_call_site()}, inside transaction.atomic(). A transaction "
                "cannot stay open across a wait, and a pass is already a transaction.",
                "Remove the block, or move it into once().",
                code="wait_in_atomic",
            )

    def wait(
        self,
        record: Leg | Join,
        poll: Callable[[], Collection[UUID]],
        key: MarkerKey | None = None,
        get_ready_time: GetReadyTime | None = None,
    ) -> Suspending:
        """Wait until ``poll`` returns no ids of records to watch, and then begin the next segment.

        ``poll`` has the wait's effects. It must rely on the records alone, since another worker may advance them.
        """
        task = self.task
        if key is None and isinstance(record, Leg) and record.kind == LegKind.FUNCTION and record.is_settled:
            if self.is_replaying and not record.snapshot_number and not self.cleanup:
                record.snapshot_number = _INSERTED
                self.journal.save(record)
            if record.snapshot_number == _INSERTED:
                return
        if key is None:
            wait_count = task.wait_counts[record.position] = task.wait_counts[record.position] + 1
            if wait_count > 1 or record.task_id != task.id:
                key = MarkerKey.for_repeated_wait(record, wait_count, task.id)
        if (
            self.cleanup
            and not task.is_interrupted
            and (task.leg is None or task.leg.position <= self.cleanup.position)
        ):
            interruption = MarkerKey.for_interruption(task.segment, task.id)
            if interruption in self.journal.markers or not self._get_snapshot_number(record, key):
                yield from self._interrupt(record, interruption)
        task.wait_position, task.get_ready_time = record.position, get_ready_time
        yield from self._wait(record, poll, key)
        task.get_ready_time = None

    def _wait(self, record: Leg | Join, poll: Callable[[], Collection[UUID]], key: MarkerKey | None) -> Suspending:
        task = self.task
        while not (number := self._get_snapshot_number(record, key)):
            if self.is_replaying:
                self._held.append(task)
            elif watched_ids := poll():
                task.is_watching = True
                for watched_id in (*watched_ids, record.id):
                    self._watchers[watched_id][task] = None
            else:
                break
            yield _PARKED
        if number and len(self._tasks) > 1 and record.kind != LegKind.FUNCTION:
            # Tasks can share objects, so they continue in the order in which they first did.
            passed_at, sequence_number = (
                (record.settled_at, record.sequence_number)
                if isinstance(record, Leg)
                else (record.decided_at, sys.maxsize)
            )
            heapq.heappush(
                self._passing,
                ((passed_at or record.created_at).timestamp(), sequence_number, next(self._counter), task),
            )
            yield _PARKED
        task.is_new, task.segment = not number, key or MarkerKey.for_wait(record)
        if not number:
            with self.engine:
                number = self.item.snapshots.capture()
                if key is None:
                    record.snapshot_number = number
                    self.journal.save(record)
                else:
                    self.journal.set_marker(key, str(number))
        self.position.wait_count += 1
        task.last_spawned_position = 0
        self.item.apply_snapshot(task, number)
        self.expire_rows()

    def _get_snapshot_number(self, record: Leg | Join, key: MarkerKey | None) -> int:
        """Return the snapshot of ``self.item`` that followed the wait, or 0 if no pass has passed it."""
        if key is None:
            return record.snapshot_number
        return int(marker.value) if (marker := self.journal.markers.get(key)) else 0

    def get_unwinding_poll(self, legs: Iterable[Leg]) -> Callable[[], Collection[UUID]]:
        remaining = list(legs)

        def poll() -> Collection[UUID]:
            while remaining and self.journal.is_unwound(remaining[-1]):
                remaining.pop()
            return (UNWINDING_ID,) if remaining else ()

        return poll

    def restart_replay(self) -> Suspending:
        """Abandon this replay. The engine creates another when the unwinding has finished."""
        self.guard.is_alive, self.must_restart = False, True
        yield _PARKED

    def _interrupt(self, record: Leg | Join, key: MarkerKey) -> Suspending[NoReturn]:
        """Raise ``VisitEnded`` at the wait where the task was parked, after its own tasks have cleaned up."""
        task, run = self.task, self.journal.run
        children = [leg for leg in self.journal.get_children(task.id) if leg.kind == LegKind.TASK]

        def poll() -> Collection[UUID]:
            while children and children[-1].is_settled:
                children.pop()
            return (
                (children[-1].id,)
                if children
                else (UNWINDING_ID,)
                if run.cancelling_count or run.pending_undo_count
                else ()
            )

        yield from self._wait(record, poll, key)
        task.is_interrupted = True
        task.pending.clear()
        for scope in task.scopes:
            scope.is_interrupted = True
        raise VisitEnded

    def check_interruption(self) -> None:
        """A body that has caught ``VisitEnded``, and continues as if the visit had not ended, gets it again."""
        if self.task.is_interrupted and not is_handling_visit_end():
            self._reinterrupt()

    def reject_wait_for(self) -> NoReturn:
        """No event can reach a visit that has ended, so the rest of this cleanup block is skipped."""
        if self.task.is_new:
            self.host.report_skipped_cleanup(f"Cleanup cannot wait for an event, at {get_call_site()}.")
        self._reinterrupt()

    def _reinterrupt(self) -> NoReturn:
        self.task.suppressed_count += 1
        if self.task.suppressed_count > _MAX_SUPPRESSED_INTERRUPTIONS:
            raise self.guard.abort(
                CleanupAbandoned(f"The body kept running at {get_call_site()} after its visit ended.")
            )
        raise VisitEnded


def get_replay(caller: str) -> Replay:
    replay = thread_state.replay
    if isinstance(replay, Replay):
        replay.guard.raise_if_aborted()
        replay.check_interruption()
        return replay
    if thread_state.activity_calls is None:
        problem = f"{caller} was called outside a workflow."
    else:
        problem = f"{caller} was called inside a step, handler, timer or undo, which is not replayed."
    raise UsageError(problem, "Call it from a state's body (@state.enter).", code="outside_body", subject=caller)


def _build_asyncio_error(cause: BaseException | None) -> UsageError:
    return UsageError(
        "The body awaited asyncio or the async ORM, but bodies are driven by the engine and have no event loop.",
        "Use the synchronous ORM, sagas.sleep() to wait, when_all() to gather, and an @activity for async I/O.",
        code="asyncio_in_body",
    ).with_traceback(cause.__traceback__ if cause else None)


async def _call_body(body: Callable[[Replay], object], replay: Replay) -> object:
    result = body(replay)
    return await result if inspect.iscoroutine(result) else result
