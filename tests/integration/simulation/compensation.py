"""The model's rules for the cancellation and compensation of legs."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import permutations
from math import inf

from tests.apps.simulation_app import plans


class BodyInterrupted(Exception):
    """The history has no further facts of the body, so it must have been cancelled."""


@dataclass(eq=False)
class Leg:
    work: plans.Work
    start_order: tuple  # sorts in start order
    outcome: str = "cancelled"  # ok, the name of an error, or "cancelled" if it was cancelled or never started
    began: float = inf
    settled_from: float = inf  # the earliest tick at which it can have settled
    received_from: float = 0  # the earliest tick at which its run can have received the outcome
    received_by: float = inf  # the latest such tick
    cancelled_by: float = inf  # the latest tick at which it can have been cancelled
    descendants: list = field(default_factory=list)  # the succeeded and the running legs of a task
    group: plans.Group | None = None
    unwind_from: float | None = None
    may_unwind_early: bool = False  # its join may have made it a loser before the body was interrupted
    may_continue: bool = False  # it has no undo, in a task that may be detached
    was_awaited: bool = False
    is_in_open_scope: bool = False
    interrupted_task: Leg | None = None  # the task that was interrupted inside this leg's scope

    @property
    def name(self):
        return self.work.name

    @property
    def has_failed(self):
        return self.outcome not in ("ok", "cancelled")


def flatten(legs):
    return [each for leg in legs for each in (leg, *flatten(leg.descendants))]


class CompensationRules:
    def __init__(self, facts):
        self.facts = facts
        self.cancelled_legs, self.undone = set(), set()
        self.coverage = Counter()  # the rules that this history exercised

    def require_fact(self, kind, name):
        if (fact := self.facts.get_one(kind, name)) is None:
            raise BodyInterrupted
        return fact

    def had_settled(self, leg, earliest, latest, end):
        """Whether the leg had settled at a decision made between two ticks. In a tie, both results are valid."""
        if leg.outcome == "cancelled" or max(leg.settled_from, leg.received_from) > latest:
            return False
        undo = self.get_undo_span(leg)
        return leg.received_by < earliest or not undo or undo[0] > end

    def unwind_before(self, owned, since, kind, name):
        """Checks that the legs in ``owned`` are unwound before the body logs the fact ``kind`` for ``name``."""
        for leg in flatten(owned):
            leg.unwind_from = min(leg.unwind_from or inf, since)
        until = self.require_fact(kind, name).earliest
        self.unwind(owned, since, until)
        owned.clear()
        return until

    def unwind(self, legs, since, until, is_cleanup=False):
        """In a cleanup, each task unwinds its own scopes before those around it."""
        spans = {}
        for leg in flatten(legs):
            unwind_from = leg.unwind_from = min(leg.unwind_from or inf, since)
            self.cancelled_legs.add(leg)
            assert leg.cancelled_by > unwind_from, f"{leg.name} was cancelled too soon"
            assert leg.may_continue or leg.received_from < until, f"{leg.name} was still running after it was cancelled"
            span = self.get_undo_span(leg)
            if self.requires_undo(leg) or (span and self.allows_undo(leg)):
                assert span, f"{leg.name} was never undone"
                assert max(unwind_from, leg.received_from) < span[0], f"{leg.name} was undone too soon"
                assert span[1] < until, f"{leg.name} was undone too late"
                self.undone.add(leg.name)
                spans[leg] = span
        self.coverage["undos in order"] += len(spans) > 1
        for a, b in permutations(spans, 2):
            is_together = a.group is not None and a.group is b.group
            was_scheduled_earlier = b.may_unwind_early or (
                b.unwind_from < since and (a.may_unwind_early or a.unwind_from != b.unwind_from)
            )
            was_scheduled_earlier |= is_cleanup and b.interrupted_task not in (None, a.interrupted_task)
            if a.start_order > b.start_order and not is_together and not was_scheduled_earlier:
                assert spans[a][1] < spans[b][0], f"{b.name} was undone before {a.name}, which started later"
        # An undo that is stuck releases its slot.
        spans = {leg: span for leg, span in spans.items() if "broken" not in leg.work.undo}
        for leg, (began, _) in spans.items():
            if leg.group and leg.group.concurrency:
                busy = [each for each, span in spans.items() if each.group is leg.group and span[0] <= began <= span[1]]
                assert len(busy) <= leg.group.concurrency, (
                    f"the undos of {leg.group.name} exceeded its concurrency limit"
                )

    def requires_undo(self, leg):
        """True for work that succeeded and for a cancelled child. False for work that failed or did not start."""
        return bool(leg.work.undo) and (leg.outcome == "ok" or leg.cancelled_by < inf)

    def allows_undo(self, leg):
        """An externally cancelled child may be compensated if its parent had not yet received the outcome."""
        is_unreceived = not leg.was_awaited and self.facts.get_next_idle_tick(leg.received_by) > leg.unwind_from
        return leg.outcome == "WorkflowCancelled" and is_unreceived

    def get_undo_span(self, leg):
        """The start tick of the undo of ``leg``, and the earliest tick at which its result can have arrived."""
        undo, skipped = self.facts.get_one("undo", leg.name), self.facts.get_one("undo skipped", leg.name)
        assert not undo or undo.detail == leg.name, f"the undo of {leg.name} was given {undo.detail}"
        assert not (undo and skipped), f"the undo of {leg.name} ran although it was skipped"
        if not undo and not skipped:
            return None
        calls = self.facts.get_all("undo call", leg.name)
        if not calls:
            return (undo or skipped).earliest, (undo or skipped).earliest
        return calls[0].earliest, (skipped or self.facts.get_attempt_results("undo call", leg.name)[-1]).earliest
