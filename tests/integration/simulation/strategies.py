"""Hypothesis strategies for valid plans and for the schedules that execute them."""

from dataclasses import dataclass

from hypothesis import strategies as st

from tests.apps.simulation_app.plans import (
    ActivityCall,
    Await,
    Child,
    Function,
    Group,
    Join,
    ManualChild,
    Raise,
    Scope,
    Sleep,
    Task,
)

MAX_DEPTH = 4
UNDOS = (
    "",
    *["function reliable", "activity reliable"] * 5,
    *["function flaky", "activity flaky", "function broken", "activity broken"],
)
BEHAVIORS = (*["returns"] * 7, "rejects", "flaky", "fails", "in doubt")
FAULTS = (
    *["settle", "clock", "duplicate pass", "duplicate outcome", "transient error"] * 2,
    *["cancel", "event", "crash at commit", "crash after commit", "suspend"],
)


@dataclass
class Schedule:
    # "single_run" replays each run, "batched" uses a worker context, and "mixed" chooses for each pass.
    mode: str
    # Each item is (the number of normal actions before the fault, the fault).
    faults: list
    # Decides the order of the jobs, and the target of each fault.
    seed: int


def build_schedule_strategy():
    fault = st.tuples(st.integers(0, 6), st.sampled_from(FAULTS))
    mode = st.sampled_from(("single_run", "batched", "mixed"))
    return st.builds(Schedule, mode, st.lists(fault, max_size=12), st.integers(0, 2**16))


@st.composite
def draw_plan(draw):
    return Planner(draw).draw_child(0)


class Planner:
    """``saga`` is "own" inside a scope of the same task, "borrowed" in a task that was passed one, or ""."""

    def __init__(self, draw):
        self.draw = draw
        self.budget = self.pick(4, 8, 12, 16, 24)

    def pick(self, *choices):
        """The first choice is the simplest, and the one that a failure shrinks towards."""
        return choices[self.draw(st.integers(0, len(choices) - 1))]

    def can_nest(self, depth):
        return self.budget > 0 and depth < MAX_DEPTH

    def draw_child(self, depth):
        return Child([self.draw_block(depth, "") for _ in range(self.pick(1, 1, 2))])

    def draw_block(self, depth, saga, may_raise=True):
        body = [self.draw_statement(depth, saga, may_raise)]
        while self.budget > 0 and self.pick(False, True):
            body.append(self.draw_statement(depth, saga, may_raise))
        return body

    def draw_statement(self, depth, saga, may_raise):
        self.budget -= 1
        kinds = ["await", "await", "join", "join", "join", "join", "raise"] + ["group"] * (2 if saga else 0)
        if self.can_nest(depth):
            kinds += ["scope"] * (2 if saga else 14)
        match self.pick(*kinds):
            case "await":
                statement = Await(self.draw_work(depth, saga))
            case "raise":
                statement = Raise()
            case "join":
                statement = self.draw_join(depth, saga)
            case "group":
                statement = self.draw_group(depth)
            case "scope":
                statement = Scope(self.draw_block(depth + bool(saga), "own"), self.pick("complete", "leave", "keep"))
        statement.caught = not may_raise or self.pick(False, True)
        return statement

    def draw_join(self, depth, saga):
        kind, count = self.pick("all", "all", "quorum", "quorum", "quorum", "first"), self.pick(2, 2, 2, 1, 3, 3, 4)
        join = Join(kind, [])
        if kind == "quorum":
            join.required_count, join.cancels_losers = (
                min(self.pick(1, 1, 1, 2, 2, 3), count),
                self.pick(True, False, True, False, True),
            )
        if kind != "first":
            join.timeout = self.pick(None, None, None, 10, 20)
        may_outlive = kind == "first" or not join.cancels_losers
        join.works = [self.draw_work(depth, saga, can_use_caller_saga=not may_outlive) for _ in range(count)]
        if self.can_nest(depth) and self.pick(False, False, False, True):
            # An error here skips the join, which is valid only if it also ends the legs' scope.
            join.before_join = self.draw_block(depth + 1, saga, may_raise=False)
            join.before_join[-1].caught = saga != "own" or depth > 0 or self.pick(False, True)
        return join

    def draw_group(self, depth):
        works = [self.draw_work(depth, "own", is_branch=True) for _ in range(self.pick(2, 3, 4))]
        group = Group(works, self.pick(None, 1, 2, 2), self.pick(False, True), self.pick(False, True))
        for work in works if group.is_map else ():
            work.undo = works[0].undo
        return group

    def draw_work(self, depth, saga, can_use_caller_saga=True, is_branch=False):
        self.budget -= 1
        kinds = ["function", "call", "call", "call", "manual", "manual"] + ([] if is_branch else ["sleep"])
        if self.can_nest(depth):
            kinds += ["child", "child"] + ([] if is_branch else ["task"] * 3)
        match self.pick(*kinds):
            case "sleep":
                return Sleep(self.pick(5, 15, 30))
            case "task":
                uses_caller_saga = bool(saga) and can_use_caller_saga and self.pick(False, True)
                return Task(self.draw_block(depth + 1, "borrowed" if uses_caller_saga else ""), uses_caller_saga)
            case "function":
                work = Function(self.pick(False, False, False, False, True))
            case "call":
                work = ActivityCall(self.pick(*BEHAVIORS))
            case "manual":
                work = ManualChild()
            case "child":
                work = self.draw_child(depth + 1)
        work.undo = self.pick(*UNDOS) if saga else ""
        return work
