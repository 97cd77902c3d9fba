"""A finished history, indexed by kind and name."""

from bisect import bisect_right
from collections import defaultdict
from math import inf


class Facts:
    def __init__(self, facts):
        self.index = defaultdict(list)
        for fact in facts:
            self.index[fact.kind, fact.name].append(fact)
        self.clocks = self.get_all("clock", "")
        self.idle_ticks = [fact.earliest for fact in self.get_all("idle", "")]

    def get_all(self, kind, name):
        return self.index.get((kind, name), [])

    def get_one(self, kind, name):
        """Returns the matching fact or None, and asserts that there is at most one."""
        found = self.get_all(kind, name)
        assert len(found) < 2, f"{kind} of {name} happened {len(found)} times"
        return found[0] if found else None

    def get_tick(self, kind, name):
        return fact.earliest if (fact := self.get_one(kind, name)) else inf

    def get_names(self, kind):
        return {name for each, name in self.index if each == kind}

    def get_attempt_results(self, kind, name):
        """The attempt results of activity ``name`` that the engine received. All attempts must share one key."""
        keys = {call.detail for call in self.get_all(kind, name)}
        assert len(keys) < 2, f"the attempts at {name} had different idempotency keys"
        return [result for key in keys for result in self.get_all("received", key)]

    def get_seconds(self, tick):
        """The time of the clock at ``tick``, from the start of the history."""
        return float(self.clocks[bisect_right(self.clocks, tick, key=lambda fact: fact.earliest) - 1].detail)

    def get_tick_after(self, tick, minutes):
        """The first tick at which the clock is at least ``minutes`` later than at ``tick``."""
        due = self.get_seconds(tick) + 60 * minutes - 0.0001
        return next((fact.earliest for fact in self.clocks if float(fact.detail) >= due), inf)

    def get_next_idle_tick(self, tick):
        """The next tick at which the engine was idle."""
        return next((idle_tick for idle_tick in self.idle_ticks if idle_tick > tick), inf)
