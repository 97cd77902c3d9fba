"""Executes a body once, top to bottom, blocking at each ``await``. It shares no code and no table with the engine."""

import types
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby
from operator import attrgetter

from django.db import transaction
from django.db.models import Model
from django.utils import timezone

from sagas import JoinError, JoinTimeout, WorkflowError
from tests.apps.differential_app import effects
from tests.integration.differential.programs import PRIMITIVE_NAMES
from tests.integration.differential.reference_rows import Rows, reload_value, select_row


class VisitEnded(BaseException):
    pass


class Discarded(BaseException):
    """Closes a coroutine after the comparison."""


@types.coroutine
def block_until(predicate):
    if not predicate():
        yield predicate


@dataclass
class ActivityCall:
    runtime: Runtime
    function: object
    arguments: tuple

    def __await__(self):
        return self.runtime.run("", self).__await__()

    def enqueue(self):
        self.runtime.start_detached_activity(self)


class Leg:
    """A leg and its handle. ``kind`` is "activity", "function", "child", "sleep", "event", "task" or "undo"."""

    def __init__(self, runtime, kind, work=None, scope=None, undo=None):
        self.runtime, self.kind, self.work, self.scope, self.undo = runtime, kind, work, scope, undo
        self.parent = runtime.current_task
        self.status = "running"  # or "queued", "succeeded", "failed", "cancelled"
        self.result = self.group = self.settled_order = None
        self.is_detached = False
        self.position = len(runtime.legs)  # for an undo activity, that of the leg that it undoes
        runtime.legs.append(self)

    @property
    def is_settled(self):
        return self.settled_order is not None

    def settle(self, status, result=None):
        self.status, self.result, self.settled_order = status, result, next(self.runtime.counter)
        if self.group and status != "cancelled":
            self.group.fill_slots()

    def settle_with(self, function):
        try:
            result = function()
        except WorkflowError as error:
            self.settle("failed", error)
        else:
            self.settle("succeeded", result)

    def is_within(self, legs):
        return self in legs or (self.parent is not None and self.parent.is_within(legs))

    def get_result(self):
        if self.status == "failed":
            raise self.result
        return self.runtime.track_result(reload_value(self.result))

    def __await__(self):
        self.runtime.add_listeners([self])
        yield from self.runtime.wait(lambda: self.is_settled).__await__()
        return self.get_result()


class Task(Leg):
    def __init__(self, runtime, coroutine):
        super().__init__(runtime, "task", coroutine)
        self.current_scope = self.parent and self.parent.current_scope
        self.predicate = None
        self.wait_count = 0
        self.related_rows = {}  # each task loads the related objects of the item itself
        self.is_interrupted = False

    def can_resume(self):
        if self.is_interrupted:
            return not any(task.parent is self for task in self.runtime.get_running_legs("task"))
        return self.predicate()

    def resume(self, exception=None):
        caller, self.runtime.current_task, self.predicate = self.runtime.current_task, self, None
        item_state = self.runtime.rows.item._state
        caller_related_rows, item_state.fields_cache = item_state.fields_cache, self.related_rows
        try:
            self.predicate = self.work.throw(exception) if exception else self.work.send(None)
        except StopIteration as stop:
            self.settle("succeeded", stop.value)
        except WorkflowError as error:
            self.settle("failed", error)
        except VisitEnded:
            self.settle("cancelled")
        finally:
            self.runtime.current_task, item_state.fields_cache = caller, caller_related_rows


class Group:
    def __init__(self, legs, concurrency):
        self.legs, self.concurrency = legs, concurrency or len(legs)
        for leg in legs:
            leg.group, leg.status = self, "queued"
        self.fill_slots()

    def fill_slots(self):
        for leg in [leg for leg in self.legs if not leg.is_settled][: self.concurrency]:
            leg.status = "running"


class Scope:
    """``Leg.scope`` is the scope whose unwinding executes the leg's undo, or None once the undo is discarded."""

    def __init__(self, runtime):
        self.runtime, self.is_complete = runtime, False

    async def __aenter__(self):
        self.task = self.runtime.current_task
        self.outer, self.task.current_scope = self.task.current_scope, self
        return self

    async def __aexit__(self, exception_class, *_):
        self.task.current_scope = self.outer
        if exception_class is None or issubclass(exception_class, WorkflowError | VisitEnded):
            await self.runtime.unwind(self.get_legs())

    def get_legs(self):
        return [leg for leg in self.runtime.legs if leg.scope is self]

    def run(self, label, work, undo=None):
        return self.runtime.run(label, work, self, undo)

    def add_undo(self, label, undo):
        Leg(self.runtime, "undo", scope=self, undo=undo).settle("succeeded")

    async def map(self, label, function, items, undo, concurrency):
        legs = [self.run(label, function(item), undo) for item in list(items)]
        Group(legs, concurrency)
        return await self.runtime.when_all(legs)

    def complete(self, keep=False):
        for leg in self.get_legs():
            leg.scope = self.runtime.retained_scope if keep else self.outer


class Runtime:
    def __init__(self, item):
        self.legs, self.buffered_events, self.listeners = [], [], []
        self.pending_undos, self.running_undos = [], {}  # legs, and for each leg the activity that undoes it
        self.counter = count()
        self.current_task = None
        self.retained_scope = Scope(self)
        self.rows = Rows(item, lambda: self.current_task)

    def get_namespace(self):
        """The primitives and the activities, under the names that a body uses."""
        activities = {
            name: partial(self.create_call, value.func)
            for name, value in vars(effects).items()
            if hasattr(value, "func")
        }
        return activities | {name: getattr(self, name) for name in PRIMITIVE_NAMES}

    def create_call(self, function, *arguments):
        return ActivityCall(self, function, arguments)

    def get_running_legs(self, kind):
        return [leg for leg in self.legs if leg.kind == kind and leg.status == "running"]

    def run_until_blocked(self):
        """A run has one stack, so the undos of concurrent scopes are merged. They start when every task waits."""
        while True:
            if task := next((each for each in reversed(self.get_running_legs("task")) if each.can_resume()), None):
                is_interrupted, task.is_interrupted = task.is_interrupted, False
                task.resume(VisitEnded() if is_interrupted else None)
            elif not self.start_pending_undos():
                return

    def interrupt_tasks(self):
        """Cancels the open legs. Each task then receives ``VisitEnded``, after the tasks that it started have ended."""
        self.cancel_legs([leg for leg in self.legs if leg.kind != "task"])
        for task in self.get_running_legs("task"):
            task.is_interrupted = True

    def close_coroutines(self):
        for leg in self.legs:
            while leg.kind == "task" and leg.work.cr_frame is not None:
                with suppress(BaseException):
                    leg.resume(Discarded())

    def save_assignments(self):
        if self.current_task.parent is None:
            self.rows.save_item_assignments()

    def track_result(self, result):
        if isinstance(result, Model):
            self.rows.track_current_row(result)
        return result

    async def wait(self, predicate):
        self.save_assignments()
        try:
            await block_until(predicate)
        finally:
            self.current_task.wait_count += 1
            self.rows.refresh_rows(self.rows.current_rows)

    # Primitives

    def once(self, label, function, *arguments, **keywords):
        with transaction.atomic():
            return self.track_result(function(*arguments, **keywords))

    def run(self, label, work, scope=None, undo=None):
        self.save_assignments()
        kind = "activity" if isinstance(work, ActivityCall) else "child" if isinstance(work, Model) else "function"
        leg = Leg(self, kind, work, scope, undo)
        if kind == "function":
            leg.settle_with(transaction.atomic(work))
        return leg

    def start_detached_activity(self, call):
        leg = Leg(self, "activity", call)
        leg.is_detached, leg.parent = True, None
        return leg

    def sleep(self, duration):
        self.save_assignments()
        return Leg(self, "sleep", timezone.now() + duration)

    def wait_for(self, event):
        self.save_assignments()
        return Leg(self, "event")

    def deliver_event(self, data):
        self.buffered_events.append((next(self.counter), data))
        self.consume_events()

    def consume_events(self):
        """A ``wait_for()`` consumes an event only while it is awaited. The one that has waited longest goes first."""
        self.listeners = [leg for leg in self.listeners if not leg.is_settled]
        while self.listeners and self.buffered_events:
            leg, (order, data) = self.listeners.pop(0), self.buffered_events.pop(0)
            leg.settle("succeeded", data)
            leg.settled_order = order

    def add_listeners(self, legs):
        self.listeners += [leg for leg in legs if leg.kind == "event"]
        self.consume_events()

    def release_events(self, legs):
        """A ``wait_for()`` that does not win its join consumes no event."""
        self.listeners = [leg for leg in self.listeners if leg not in legs]
        for leg in legs:
            if leg.kind == "event" and leg.status == "succeeded":
                self.buffered_events = sorted([*self.buffered_events, (leg.settled_order, leg.result)])
                leg.status, leg.settled_order = "running", None
        self.consume_events()

    def start_task(self, coroutine):
        self.save_assignments()
        task = Task(self, coroutine)
        with self.rows.enter_new_task():
            task.resume()
        return task

    def begin_saga(self):
        return Scope(self)

    async def join(self, legs, required_count, timeout):
        """Returns the first ``required_count`` legs that succeed, in that order, and unwinds the others."""

        def get_winners():
            succeeded = [leg for leg in legs if leg.status == "succeeded"]
            return sorted(succeeded, key=attrgetter("settled_order"))[:required_count]

        def is_decided():
            return len(get_winners()) == required_count or all(leg.is_settled for leg in legs)

        unsettled_legs = [leg for leg in legs if not leg.is_settled]
        self.add_listeners(legs)
        timers = [self.sleep(timeout)] if timeout else []
        try:
            await self.wait(lambda: is_decided() or any(timer.is_settled for timer in timers))
        except VisitEnded:
            self.release_events([leg for leg in unsettled_legs if leg.status == "succeeded"])
            raise
        self.cancel_legs(timers)
        if not is_decided():
            await self.unwind_losers([leg for leg in legs if not leg.is_settled])
            raise JoinTimeout("timeout")
        if len(winners := get_winners()) < required_count:
            errors = [leg.result for leg in legs if leg.status == "failed"]
            raise errors[0] if all(leg.kind == "task" for leg in legs) else JoinError("failed", errors)
        await self.unwind_losers([leg for leg in legs if leg not in winners])
        return winners

    async def when_all(self, handles, timeout=None):
        legs = [each if isinstance(each, Leg) else self.start_task(each) for each in handles]
        await self.join(legs, len(legs), timeout)
        return [leg.get_result() for leg in legs]

    async def when(self, required_count, handles, timeout=None):
        return await self.join(handles, required_count, timeout)

    async def when_any(self, handles, timeout=None):
        return (await self.join(handles, 1, timeout))[0]

    async def first_finished(self, handles):
        self.add_listeners(handles)
        await self.wait(lambda: any(leg.is_settled for leg in handles))
        first = min((leg for leg in handles if leg.is_settled), key=attrgetter("settled_order"))
        self.release_events([leg for leg in handles if leg is not first])
        return first

    # Cancellation and compensation

    def cancel_legs(self, legs):
        for leg in legs:
            if not leg.is_settled and not leg.is_detached:
                leg.settle("cancelled", leg.work if leg.kind == "child" else None)
                if leg.kind == "child":
                    select_row(leg.work).update(status="cancelled")

    async def unwind_losers(self, losers):
        self.release_events(losers)
        await self.unwind([leg for leg in self.legs if leg.is_within(losers)])

    async def unwind(self, legs):
        """Cancels ``legs`` and executes their undos, last started first. The end of the visit does not interrupt it."""
        self.cancel_legs(legs)
        legs = [leg for leg in legs if leg.scope and leg.undo and (leg.status == "succeeded" or leg.result is leg.work)]
        if not legs:
            return
        self.save_assignments()
        interruption = None
        for leg in legs:
            leg.scope = None
        self.pending_undos += legs
        while not self.are_undone(legs):
            try:
                await block_until(partial(self.are_undone, legs))
            except VisitEnded as error:
                interruption = error
        await self.wait(lambda: True)
        if interruption:
            raise interruption

    def are_undone(self, legs):
        activities = [self.running_undos[leg] for leg in legs if leg in self.running_undos]
        return not set(legs) & set(self.pending_undos) and all(activity.is_settled for activity in activities)

    def start_pending_undos(self):
        """Starts undos, last started first, until one is an activity. Returns whether it started any."""
        pending_legs = sorted(self.pending_undos, key=attrgetter("position"), reverse=True)
        for _, entry in groupby(pending_legs, key=lambda leg: leg.group or leg):
            if not all(activity.is_settled for activity in self.running_undos.values()):
                break
            legs = list(entry)
            self.pending_undos = [leg for leg in self.pending_undos if leg not in legs]
            self.running_undos.update(zip(legs, self.start_undos(legs), strict=False))
        return len(self.pending_undos) < len(pending_legs)

    def start_undos(self, legs):
        """Calls the undos of one stack entry, and returns the legs of those that are activities."""
        calls = [leg.undo() if leg.kind == "undo" else leg.undo(reload_value(leg.result)) for leg in legs]
        activities = [self.start_detached_activity(call) for call in calls if call]
        for activity, leg in zip(activities, legs, strict=False):
            activity.position = leg.position
        Group(activities, legs[0].group and legs[0].group.concurrency)
        return activities
