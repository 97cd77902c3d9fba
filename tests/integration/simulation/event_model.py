"""The rules of ``wait_for``, held events, timers and ``restart``, with none of the engine's code or tables."""

from collections import Counter
from math import inf

from tests.apps.simulation_app.plans import SLEEP_MINUTES


class EventModel:
    def __init__(self, facts, plan, dropped_counts, result_count):
        """``dropped_counts`` has the events that the history marks as dropped, and ``result_count`` is the row's."""
        self.facts, self.plan, self.dropped_counts, self.result_count = facts, plan, dropped_counts, result_count
        self.coverage = Counter()
        self.visits = sorted(facts.get_names("visit"), key=int)
        self.notifications = facts.get_all("sent", "notify")
        self.consumed_count = 0
        self.deadline = facts.get_tick_after(facts.clocks[0].earliest, plan.deadline_minutes - 0.001 / 60)
        self.finish = next(iter(facts.get_all("sent", "finish")), None)
        endings = [fact for name in ("cancel", "restart", "repeat") for fact in facts.get_all("sent", name)]
        self.endings = sorted(fact.latest for fact in endings)

    def check_plan(self):
        for visit in self.visits:
            self.check_visit(visit)
        unconsumed_count = len(self.notifications) - self.consumed_count
        self.coverage["event dropped"] += bool(unconsumed_count)
        assert self.dropped_counts["notify"] == unconsumed_count, f"{unconsumed_count} events were not consumed"
        received = [name for name in self.facts.get_names("end") if self.facts.get_one("effect", name)]
        assert self.result_count == len(received), f"result_count is {self.result_count}, expected {len(received)}"
        self.check_deadline()
        self.check_held_event("finish")
        self.check_held_event("confirm")

    def check_visit(self, visit):
        facts = self.facts
        started_at, cleanup = facts.get_tick("visit", visit), facts.get_one("cleanup", visit)
        assert cleanup, f"the finally block of visit {visit} was not executed"
        assert cleanup.earliest < facts.get_tick("visit", str(int(visit) + 1)), f"visit {visit} overlaps the next"
        ended_at = next((tick for tick in self.endings if tick > started_at), inf)
        self.coverage["visit repeated"] += visit != "0"
        undo_ticks = []
        for index, kind in enumerate(self.plan.waits):
            name = f"{visit}.{index}"
            if begin := facts.get_one("begin", name):
                self.check_wait(name, kind, begin.earliest, started_at, ended_at)
            requires_undo = bool(facts.get_one("effect", name)) and not facts.get_one("complete", visit)
            assert bool(facts.get_one("undo", name)) == requires_undo, f"{name}: requires_undo={requires_undo}"
            undo_ticks += [facts.get_tick("undo", name)] * requires_undo
        ticks = [cleanup.earliest, *undo_ticks]
        assert ticks == sorted(ticks, reverse=True), f"visit {visit} did not unwind innermost first"

    def check_wait(self, name, kind, began_at, visit_started_at, ended_at):
        facts, end = self.facts, self.facts.get_one("end", name)
        event = self.notifications[self.consumed_count :][:1] if kind in ("wait_for", "race") else []
        event_at = event[0].earliest if event else inf
        due_at = facts.get_tick_after(began_at, SLEEP_MINUTES) if kind in ("sleep", "race") else inf
        decided_at = facts.get_tick("effect", name) if kind == "activity" else min(event_at, due_at)
        is_in_time = decided_at < self.deadline
        if decided_at == due_at:  # the clock can pass the due time and the deadline in one tick
            is_in_time = facts.get_seconds(began_at) / 60 + SLEEP_MINUTES <= self.plan.deadline_minutes
        if kind == "activity":
            self.check_activity(name, began_at, ended_at)
        if end:
            assert decided_at < end.earliest, f"{name} ended before it was decided"
            assert is_in_time, f"{name} was decided after the deadline, and the body continued"
            expected = str(self.consumed_count) if event_at < due_at else ""
            assert end.detail == expected, f"{name} returned {end.detail!r}, expected {expected!r}"
            self.consumed_count += bool(expected)
            self.coverage["event carried over"] += event_at < visit_started_at and name[0] != "0"
            self.coverage["event lost race"] += due_at < event_at < end.earliest
        if kind != "activity" and decided_at < inf:
            idle_at = facts.get_next_idle_tick(max(decided_at, began_at))
            interrupted_at = min(ended_at, self.finish.earliest if self.finish else inf)
            if idle_at < min(interrupted_at, self.deadline):
                assert end and end.earliest < idle_at, f"{name} was decided, but its body was not resumed"
            if is_in_time and began_at < self.deadline < facts.get_tick("applied", "timer") < interrupted_at:
                assert end, f"the timer took effect before {name}, which was decided before the deadline"

    def check_activity(self, name, began_at, ended_at):
        facts, applied_at = self.facts, self.facts.get_tick("applied", "finish")
        if not self.finish or applied_at > ended_at or applied_at == inf:
            return
        if began_at < self.finish.earliest:
            self.coverage["event held for activity"] += facts.get_tick("end", name) > self.finish.earliest
            if facts.get_tick("effect", name) < self.deadline or applied_at < self.deadline:
                assert facts.get_tick("end", name) < applied_at, f"finish was applied before the result of {name}"
        elif began_at > self.finish.latest:
            assert not facts.get_all("call", name), f"{name} began while finish was held"

    def check_deadline(self):
        for event in ("notify", "repeat", "finish"):
            late_events = [fact for fact in self.facts.get_all("sent", event) if fact.earliest > self.deadline]
            assert not late_events, f"{event} was accepted after the deadline"
        assert self.facts.get_tick("applied", "timer") >= self.deadline, "the timer fired before the deadline"
        self.coverage["timer fired"] += bool(self.facts.get_one("applied", "timer"))

    def check_held_event(self, event):
        sent, applied = self.facts.get_all("sent", event), self.facts.get_one("applied", event)
        assert len(sent) == bool(applied) + self.dropped_counts[event], f"{event} was neither applied nor dropped"
        entered_at = self.facts.get_tick("enter", "confirming")
        if event == "finish" and sent:
            assert entered_at == inf, "the state that the body returned replaced finish"
        if event == "confirm" and applied:
            assert entered_at < applied.earliest, "confirm skipped the body of its source state"
            self.coverage["event held for state"] += sent[0].detail == "listening"
            assert self.facts.get_next_idle_tick(max(entered_at, sent[0].latest)) > applied.earliest, "confirm was late"
