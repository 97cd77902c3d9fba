"""The reference for ``OrderFlow``. It also chooses the actions, which the engine's executions then repeat."""

from datetime import timedelta
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

from django.utils import timezone

from sagas import WorkflowError
from tests.apps.differential_app.effects import log_effect
from tests.apps.differential_app.models import Order, Product
from tests.apps.differential_app.workflows import CLOSING_TOTAL
from tests.integration.differential import actions
from tests.integration.differential.actions import Action
from tests.integration.differential.programs import load_body
from tests.integration.differential.reference import Runtime, Task, VisitEnded
from tests.integration.differential.reference_rows import WriteConflict, reload_value, select_row

# After this many actions the run is cancelled, which bounds the duration of nested loops.
MAX_ACTION_COUNT = 25
ENDING_PROBABILITY = 0.08
TARGETS = {
    "cancel": "cancelled",
    "close": "closing",
    "close_after_activities": "closing",
    "repeat": "working",
    "restart": "working",
}
RUN_STATUSES = {"done": "succeeded", "closed": "succeeded", "failed": "failed", "cancelled": "cancelled"}


def execute_reference(code, seed, excluded_kinds=()):
    """Returns the actions that it chose, and the trace."""
    with actions.prepare_execution() as clock:
        execution = ReferenceExecution(code, seed, excluded_kinds)
        try:
            with (
                patch.object(Product, "from_db", execution.load_product),
                patch.object(Order, "__setattr__", execution.runtime.rows.wrap_assignment(Order.__setattr__)),
            ):
                run_status = execution.execute_actions(clock)
            return execution.actions, actions.read_trace(run_status)
        finally:
            execution.runtime.close_coroutines()


class ReferenceExecution:
    def __init__(self, code, seed, excluded_kinds):
        self.seed, self.excluded_kinds = seed, excluded_kinds
        self.item = actions.create_order(seed)
        self.runtime = Runtime(self.item)
        self.body = load_body(code, self.runtime.get_namespace())
        self.has_undos = "begin_saga" in Path(code.co_filename).read_text()
        self.actions = []
        self.deadline = self.item.deadline
        self.is_in_body = False
        self.ending = None  # the kind of the action that ended the visit
        self.awaited_activities = None  # while an event is held: the activities that it is held for
        self.build_product = Product.from_db

    def load_product(self, *arguments, **options):
        product = self.build_product(*arguments, **options)
        if self.runtime.current_task is not None and not product.get_deferred_fields():
            self.runtime.rows.track_queried_row(product)
        return product

    async def run_workflow(self):
        runtime, state = self.runtime, "working"
        while state == "working":
            first_index, self.ending = len(runtime.legs), None
            self.root.related_rows.clear()
            runtime.rows.current_rows = [self.item]
            runtime.rows.refresh_rows([self.item])
            state = await self.run_visit()
            if self.ending == "restart":
                await runtime.unwind([leg for leg in runtime.legs[first_index:] if leg.scope])
        if state == "closing":
            log_effect("closing", reload_value(self.item))
            state = "closed"
        select_row(self.item).update(status=state)
        if RUN_STATUSES[state] != "succeeded":
            await runtime.unwind(runtime.retained_scope.get_legs())
        return RUN_STATUSES[state]

    async def run_visit(self):
        self.is_in_body = True
        try:
            state = await self.body(SimpleNamespace(item=self.item, done="done", notify="notify"))
        except WorkflowError:
            state = "failed"
        except VisitEnded:
            state = None
        self.runtime.save_assignments()
        self.runtime.cancel_legs(self.runtime.legs[1:])
        if self.awaited_activities is not None and state == "done":
            state = "closing"
        self.is_in_body, self.awaited_activities = False, None
        return TARGETS[self.ending] if self.ending else state

    def end_visit(self, kind):
        runtime = self.runtime
        self.ending, self.is_in_body, self.awaited_activities = kind, False, None
        if kind == "close":
            select_row(self.item).update(total=CLOSING_TOTAL)
            runtime.rows.protected_fields.add("total")
        runtime.interrupt_tasks()

    def execute_actions(self, clock):
        self.root = Task(self.runtime, self.run_workflow())
        try:
            self.root.resume()
            self.runtime.run_until_blocked()
            while not self.root.is_settled or self.runtime.get_running_legs("activity"):
                if self.runtime.rows.has_conflict:  # a `finally` block has waited, which a stuck run does not do
                    raise WriteConflict
                self.actions.append(action := self.choose_action())
                actions.begin_action(action, clock)
                self.apply_action(action)
                self.advance()
        except WriteConflict:
            return "stuck"
        return self.root.result

    def get_next_due_time(self):
        due_times = [leg.work for leg in self.runtime.get_running_legs("sleep")]
        return min([*due_times, *[self.deadline] * bool(self.deadline and self.is_in_body)], default=None)

    def advance(self):
        """Applies all that is due, in the order of the due times."""
        self.runtime.run_until_blocked()
        if self.awaited_activities is not None and all(leg.is_settled for leg in self.awaited_activities):
            self.end_visit("close_after_activities")
            self.runtime.run_until_blocked()
        while (due_time := self.get_next_due_time()) and due_time <= timezone.now():
            if due_time == self.deadline:
                self.end_visit("close_after_activities")
            else:
                next(leg for leg in self.runtime.get_running_legs("sleep") if leg.work == due_time).settle("succeeded")
            self.runtime.run_until_blocked()

    def get_activities(self, name):
        legs = [leg for leg in self.runtime.get_running_legs("activity") if leg.work.arguments[0] == name]
        return sorted(legs, key=lambda leg: leg.position)

    def apply_action(self, action):
        runtime = self.runtime
        match action.kind:
            case "execute_activity":
                name, index = action.argument
                leg = self.get_activities(name)[index]
                leg.settle_with(lambda: leg.work.function(*map(reload_value, leg.work.arguments)))
            case "approve" | "reject":
                [leg] = [leg for leg in runtime.get_running_legs("child") if leg.work.pk == action.argument]
                select_row(leg.work).update(status="approved" if action.kind == "approve" else "rejected")
                leg.settle(*("succeeded", leg.work) if action.kind == "approve" else ("failed", WorkflowError()))
            case "notify":
                runtime.deliver_event({"amount": action.argument})
            case "close_after_activities":
                self.awaited_activities = [leg for leg in runtime.get_running_legs("activity") if not leg.is_detached]
            case kind if kind in TARGETS:
                self.end_visit(kind)

    def choose_action(self):
        index = len(self.actions)
        random = Random(f"{self.seed} {index}")
        edit_count = 0 if "edit" in self.excluded_kinds else random.choice((0, 1, 1, 2, 3))
        edits = tuple(actions.choose_edit(random, 3 * index + number) for number in range(edit_count))
        return Action(*random.choice(self.get_possible_actions(random)), edits=edits)

    def get_possible_actions(self, random):
        runtime = self.runtime
        legs = runtime.get_running_legs("activity")
        if self.awaited_activities is not None:
            legs = [leg for leg in legs if leg in self.awaited_activities]
        names = [leg.work.arguments[0] for leg in legs]
        choices = [("execute_activity", (name, names[:index].count(name))) for index, name in enumerate(names)]
        if (due_time := self.get_next_due_time()) and due_time <= timezone.now() + actions.ACTION_DURATION:
            return [("advance_clock", due_time - timezone.now())]
        if not self.is_in_body or self.awaited_activities is not None:
            return choices
        if len(self.actions) >= MAX_ACTION_COUNT:
            return [("cancel",)]
        if random.random() < ENDING_PROBABILITY and (
            endings := [(kind,) for kind in TARGETS if kind not in self.excluded_kinds]
        ):
            return endings
        children = runtime.get_running_legs("child")
        choices += [(random.choice(("approve",) * 5 + ("reject",)), leg.work.pk) for leg in children]
        if runtime.get_running_legs("event") or random.random() < 0.15:
            choices.append(("notify", random.randint(1, 9)))
        if runtime.get_running_legs("sleep"):
            # A late worker finds several due jobs. The contract does not say which precede an unwinding in a task.
            can_be_late = len(runtime.get_running_legs("task")) == 1 or not (children or self.has_undos)
            delay = timedelta(minutes=random.choice((0, 0, 1, 30)) * can_be_late)
            choices.append(("advance_clock", due_time - timezone.now() + delay))
        elif random.random() < 0.2:
            choices.append(("advance_clock", timedelta(minutes=7)))
        return choices
