"""The rules of scopes, joins, groups and undos, with none of the engine's code or tables.

The model traverses a plan together with the facts of one history. The facts resolve the races: which leg settled
first, and where a cancellation interrupted a body. The rules then determine the result of each statement, the legs to
cancel, and the required undos with their order and time bounds. Time is measured in ticks.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from tests.apps.simulation_app import plans
from tests.integration.simulation.compensation import BodyInterrupted, CompensationRules, Leg, flatten

ERRORS = {"failed": "WorkflowError", "cancelled": "WorkflowCancelled"}
TARGETS = {"approve": "done", "reject": "failed", "cancel": "cancelled"}


class Raised(Exception):
    def __init__(self, error, tick):
        self.error, self.next_tick = error, tick


@dataclass
class Run:
    finished: float
    retained: list = field(default_factory=list)
    detached: list = field(default_factory=list)  # the unfinished legs of detached tasks
    last_result_tick: float = 0  # the tick of the latest result that the current task received
    may_detach: bool = False  # true inside a task whose join has Losers.CONTINUE


def get_nth_tick(ticks, n):
    return sorted(ticks)[n - 1] if len(ticks) >= n else inf


class Model(CompensationRules):
    def __init__(self, facts):
        super().__init__(facts)
        self.legs = []
        self.run = Run(inf)

    def check_plan(self, root):
        self.build_leg(root, (0,))
        for leg in self.legs:
            assert leg.outcome != "cancelled" or leg in self.cancelled_legs, f"{leg.name} was cancelled without cause"
        assert not (extra := self.facts.get_names("undo") - self.undone), (
            f"{extra} were undone, but no undo was required"
        )
        assert not (extra := self.facts.get_names("effect") - {leg.name for leg in self.legs}), (
            f"{extra} executed without being started"
        )

    # Outcomes of legs

    def build_leg(self, work, start_order, has_scope=False):
        leg, facts = Leg(work, start_order, may_continue=self.run.may_detach and not work.undo), self.facts
        self.legs.append(leg)
        match work:
            case plans.Function():
                if fact := facts.get_one("effect", work.name) or [None, *facts.get_all("rejection", work.name)][-1]:
                    leg.outcome = "Rejected" if work.rejects else "ok"
                    leg.began = leg.settled_from = leg.received_from = leg.received_by = fact.earliest
            case plans.Sleep(minutes):
                leg.outcome, leg.settled_from = "ok", facts.get_tick_after(start_order[0], minutes)
                leg.received_by = facts.get_next_idle_tick(leg.settled_from) - 0.5
            case plans.ActivityCall():
                self.check_activity(leg)
            case plans.Task():
                with suppress(BodyInterrupted):
                    self.check_task(leg, has_scope)
            case plans.ManualChild() | plans.Child() if facts.get_one("run", work.name):
                self.check_child(leg)
        return leg

    def check_task(self, leg, has_scope):
        """A task settles at the time of the last leg that it awaited."""
        outer, self.run.last_result_tick, self.run.detached = (self.run.last_result_tick, self.run.detached), 0, []
        try:
            end = self.check_body(leg.name, leg.work.body, leg.descendants, has_scope)
        except BodyInterrupted:
            for each in flatten(leg.descendants):
                each.interrupted_task = each.interrupted_task or (leg if each.is_in_open_scope else None)
            raise
        finally:
            last_result_tick, detached = self.run.last_result_tick, self.run.detached
            self.run.last_result_tick, self.run.detached = outer
            leg.descendants += detached
        leg.outcome, leg.settled_from, leg.received_from, leg.received_by = (
            end.detail,
            last_result_tick or leg.start_order[0],
            end.earliest,
            end.earliest,
        )
        running = [
            each
            for each in leg.descendants
            if each in detached or not self.had_settled(each, end.earliest, end.earliest, inf)
        ]
        for each in running:
            each.may_unwind_early = True
        self.cancel_losers(running, leg.descendants, end.earliest, self.run.finished)

    def check_activity(self, leg):
        calls, results = self.facts.get_all("call", leg.name), self.facts.get_attempt_results("call", leg.name)
        effect, declared = self.facts.get_one("effect", leg.name), self.facts.get_one("declared failed", leg.name)
        if not results:
            assert not effect, f"{leg.name} took effect, and its run did not receive the result"
            return
        last = declared or results[-1]
        leg.began, leg.received_from, leg.received_by = calls[0].earliest, last.earliest, last.latest
        if effect:
            assert last.detail == "Completed", f"{leg.name} took effect, and its run did not receive the result"
            leg.outcome, leg.settled_from = "ok", effect.earliest
        elif declared or [result.detail for result in results].count("Failed") > plans.RETRIES:
            leg.outcome, leg.settled_from = "ActivityError", leg.began
        elif last.detail == "ApplicationFailed":
            leg.outcome, leg.settled_from = "Rejected", leg.began

    def check_child(self, leg):
        facts, name = self.facts, leg.name
        terminal, finished, sent = (
            facts.get_one("terminal", name),
            facts.get_one("finished", name),
            facts.get_one("sent", name),
        )
        assert terminal and finished and terminal.detail == finished.detail, f"{name} did not end at one terminal"
        leg.began, leg.settled_from = facts.get_one("run", name).latest, terminal.earliest
        leg.received_from, leg.received_by = finished.earliest, finished.latest
        assert facts.get_next_idle_tick(terminal.latest) > finished.latest, (
            f"{name} had not unwound when the engine became idle"
        )
        if isinstance(leg.work, plans.Child):
            state, last_result_tick = self.check_bodies(leg.work, terminal, finished)
            if state:  # a child counts from the cause of its end, however late the worker was
                leg.settled_from = max(leg.start_order[0], last_result_tick)
        elif expiry := facts.get_one("expiry", name):
            leg.settled_from = facts.get_tick_after(leg.start_order[0], plans.REQUEST_MINUTES)
            assert not sent and expiry.earliest > leg.settled_from
            state = "failed"
        else:
            state = None
        assert not (state and sent), f"{name} accepted an event although its body or timer ended it"
        state = state or (TARGETS[sent.detail] if sent else "cancelled")
        assert terminal.detail == state, f"{name} ended as {terminal.detail}, not {state}"
        if state == "cancelled" and not sent:
            leg.cancelled_by = terminal.latest
        else:
            leg.outcome = ERRORS.get(state, "ok")

    def check_bodies(self, child, terminal, finished):
        """The terminal that the run's own bodies reach (None if interrupted), and the tick of their last result."""
        outer, self.run, owned, state = self.run, Run(finished.latest), [], None
        try:
            for number, body in enumerate(child.bodies):
                end = self.check_body(f"{child.name}.{number}", body, owned, has_scope=False)
                if end.detail != "ok" or body is child.bodies[-1]:
                    state = "done" if end.detail == "ok" else "failed"
                    break
                owned, self.run.detached = owned + self.run.detached, []
                self.unwind_before(owned, end.earliest, "begin", f"{child.name}.{number + 1}")
        except BodyInterrupted:
            self.coverage["body interrupted"] += 1
        if (sent := self.facts.get_one("sent", child.name)) and sent.detail != "cancel":
            assert self.facts.get_one("begin", f"{child.name}.0"), f"an event skipped the body of {child.name}"
        last_result_tick = self.run.last_result_tick
        owned, retained, self.run = owned + self.run.detached, self.run.retained, outer
        self.coverage[f"retained undos, run {terminal.detail}"] += any(leg.work.undo for leg in retained)
        legs = owned if terminal.detail == "done" else owned + retained
        self.unwind(legs, terminal.earliest, finished.latest, is_cleanup=state is None)
        return state, last_result_tick

    # Statements. ``owned`` has the succeeded and the running legs of the enclosing scope, task or body.

    def check_body(self, name, body, owned, has_scope):
        self.require_fact("begin", name)
        try:
            self.check_block(body, owned, has_scope)
        except Raised as raised:
            return self.expect_result(name, raised.error)
        return self.expect_result(name, "ok")

    def expect_result(self, name, result):
        end = self.require_fact("end", name)
        assert end.detail == result, f"{name} returned {end.detail!r}, expected {result!r}"
        return end

    def check_block(self, body, owned, has_scope):
        for statement in body:
            begin = self.require_fact("begin", statement.name).earliest
            match statement:
                case plans.Raise():
                    result = "Rejected"
                case plans.Await(work):
                    [leg] = self.start_legs([work], owned, has_scope)
                    self.wait_for_all(statement, [leg], begin)
                    result = f"ok {leg.name}" if leg.outcome == "ok" else leg.outcome
                case plans.Join():
                    result = self.check_join(statement, owned, has_scope)
                case plans.Group():
                    result = self.check_group(statement, begin, owned)
                case plans.Scope():
                    result = self.check_scope(statement, owned, has_scope)
            end = self.expect_result(statement.name, result)
            if not result.startswith("ok") and not statement.caught:
                raise Raised(result, end.earliest)

    def start_legs(self, works, owned, has_scope):
        legs = [self.build_leg(work, (self.require_fact("start", work.name).earliest,), has_scope) for work in works]
        owned += legs
        return legs

    def wait_for_all(self, statement, legs, since):
        end = self.require_fact("end", statement.name).earliest
        for leg in legs:
            assert leg.outcome != "cancelled" and max(leg.settled_from, leg.received_from) < end, (
                f"{statement.name} ended before {leg.name}"
            )
        self.check_resumed(statement, max(since, *(leg.received_by for leg in legs)), end)
        self.mark_received(legs, end)

    def mark_received(self, legs, tick):
        for leg in legs:
            leg.received_by, leg.was_awaited = min(leg.received_by, tick), True
        waited = [leg.settled_from for leg in legs if not isinstance(leg.work, plans.Function | plans.Task)]
        self.run.last_result_tick = max([self.run.last_result_tick, *waited])

    def check_resumed(self, statement, decided, end):
        assert self.facts.get_next_idle_tick(decided) > end, (
            f"{statement.name} was decided, but its body was not resumed"
        )

    def check_scope(self, scope, outer, has_scope):
        owned = []
        try:
            try:
                self.check_block(scope.body, owned, has_scope=True)
                result, ending, closed = "ok", scope.ending, self.require_fact("close", scope.name).earliest
            except Raised as raised:
                result, ending, closed = raised.error, "leave", raised.next_tick
            if ending != "leave":
                committed = self.pop_settled_legs(owned, closed, self.facts.get_tick("end", scope.name))
                (self.run.retained if ending == "keep" else outer if has_scope else []).extend(committed)
            end = self.unwind_before(owned, closed, "end", scope.name)
            self.check_resumed(scope, closed, end)
            return result
        finally:
            for leg in flatten(owned):
                leg.is_in_open_scope = True
            outer += owned

    def pop_settled_legs(self, owned, closed, end):
        """Removes and returns the legs in ``owned`` that had settled when the scope completed."""
        committed = []
        for leg in list(owned):
            if self.had_settled(leg, closed, closed, end):
                owned.remove(leg)
                owned += leg.descendants
                descendants, leg.descendants = leg.descendants, []
                committed.append(leg)
                if descendants:
                    return committed + self.pop_settled_legs(owned, closed, end)
        return committed

    def check_join(self, join, owned, has_scope):
        before = self.run.may_detach
        self.run.may_detach |= not join.cancels_losers
        legs = self.start_legs(join.works, owned, has_scope)
        self.run.may_detach = before
        for leg in legs:
            leg.may_continue &= before
        self.check_block(join.before_join, owned, has_scope)
        since = self.require_fact("wait", join.name).earliest
        required_count = len(legs) if join.kind == "all" else join.required_count
        counted = [leg for leg in legs if leg.outcome == "ok" or (join.kind == "first" and leg.has_failed)]
        decided_from = max(
            since, get_nth_tick([max(leg.settled_from, leg.received_from) for leg in counted], required_count)
        )
        decided_by = max(since, get_nth_tick([leg.received_by for leg in counted], required_count))
        deadline = self.facts.get_tick_after(since, join.timeout) if join.timeout else inf
        chose, end = self.facts.get_one("chose", join.name), self.facts.get_one("end", join.name)
        if not chose and not end:
            self.interrupt_body(
                legs, min(deadline, decided_from if join.kind == "quorum" and join.cancels_losers else inf)
            )
        passed = (chose or end).earliest
        self.check_resumed(join, min(decided_by, deadline), passed)
        if chose:
            return self.check_winners(join, legs, chose, decided_from, owned)
        errors = [leg.outcome for leg in legs if leg.has_failed]
        is_of_tasks = all(isinstance(work, plans.Task) for work in join.works)
        is_propagated = is_of_tasks and errors[:1] == ["JoinTimeout"] and all(leg.received_by < passed for leg in legs)
        if end.detail == "JoinTimeout" and not is_propagated:
            self.coverage["timeout"] += 1
            assert deadline < passed and decided_by > deadline, f"{join.name} timed out unexpectedly"
            unsettled = [
                leg
                for leg in legs
                if leg.settled_from > deadline or not self.had_settled(leg, deadline, passed, passed)
            ]
            self.cancel_losers(unsettled, owned, deadline, passed, join.cancels_losers)
            return "JoinTimeout"
        self.wait_for_all(join, legs, since)
        if len(counted) >= required_count:
            assert join.kind == "all", f"{join.name} failed although enough legs succeeded"
            return " ".join(["ok", *(leg.name for leg in legs)])
        self.coverage["failed join"] += 1
        return errors[0] if is_of_tasks else f"JoinError({' '.join(errors)})"

    def check_winners(self, join, legs, chose, decided_from, owned):
        winners = [leg for name in chose.detail.split() for leg in legs if leg.name == name]
        rest = [leg for leg in legs if leg not in winners]
        assert len(set(winners)) == join.required_count, f"{join.name} has the wrong number of winners"
        for index, winner in enumerate(winners):
            counts = winner.outcome == "ok" or (join.kind == "first" and winner.has_failed)
            assert counts and max(winner.settled_from, winner.received_from) < chose.earliest, (
                f"{winner.name} won without succeeding"
            )
            for other in winners[index + 1 :] + rest:
                if other.outcome == "ok" or (join.kind == "first" and other.has_failed):
                    assert other.received_by >= winner.settled_from, (
                        f"{other.name} settled before the winner {winner.name}"
                    )
        self.mark_received(winners, chose.earliest)
        if join.kind == "quorum":
            self.coverage["losers cancelled" if join.cancels_losers else "losers detached"] += bool(rest)
            losers = [leg for leg in rest if not self.stays_on_stack(leg, join, chose.earliest)]
            self.cancel_losers(losers, owned, decided_from, chose.earliest, join.cancels_losers)
        return winners[0].outcome if winners[0].has_failed else f"ok {chose.detail}"

    def stays_on_stack(self, leg, join, passed):
        """The rules allow a failed task's succeeded legs to be compensated as losers or to stay on the stack."""
        if not leg.has_failed or (leg.outcome == "WorkflowCancelled" and not join.cancels_losers):
            return False
        spans = [self.get_undo_span(each) for each in flatten(leg.descendants)]
        return bool(spans) and not any(span and span[0] < passed for span in spans)

    def cancel_losers(self, losers, owned, since, until, cancels=True):
        owned[:] = [leg for leg in owned if leg not in losers]
        if cancels:
            return self.unwind(losers, since, until)
        # A task cannot outlive its body. Its completed sagas stay committed, and its open sagas are unwound.
        for leg in flatten(losers):
            is_task = isinstance(leg.work, plans.Task)
            if is_task or (leg not in losers and (leg.is_in_open_scope or leg.may_unwind_early or not leg.work.undo)):
                self.run.detached.append(leg)
            elif isinstance(leg.work, plans.Sleep):
                self.cancelled_legs.add(leg)
        for leg in flatten(losers):
            leg.descendants = []
        return None

    def interrupt_body(self, legs, decidable):
        """The wait never returned, but it may have been decided and have begun to undo its losers."""
        if decidable < inf:
            for leg in flatten(legs):
                leg.unwind_from, leg.may_unwind_early = min(leg.unwind_from or inf, decidable), True
        raise BodyInterrupted

    def check_group(self, group, since, owned):
        legs = [self.build_leg(work, (since, number)) for number, work in enumerate(group.works)]
        owned += legs
        failures = [leg for leg in legs if leg.has_failed] if group.fail_fast else []
        failed_from = min((leg.received_from for leg in failures), default=inf)
        failed_by = min((leg.received_by for leg in failures), default=inf)
        end = self.facts.get_one("end", group.name)
        for number, leg in enumerate(legs):
            leg.group, earlier = group, legs[:number]
            waits_for = number + 1 - (group.concurrency or inf)
            if leg.began < inf and waits_for > 0:
                self.coverage["branch waited for a slot"] += 1
                assert get_nth_tick([each.received_from for each in earlier], waits_for) < leg.began, (
                    f"{leg.name} exceeded the concurrency limit"
                )
                free = get_nth_tick([each.received_by for each in earlier], waits_for)
                assert self.facts.get_next_idle_tick(free) > leg.began, f"{leg.name} left a slot idle"
            if leg.began < inf and not isinstance(leg.work, plans.ActivityCall):
                assert all(each.began < inf or isinstance(each.work, plans.ActivityCall) for each in earlier), (
                    "out of order"
                )
                assert not self.began_after(leg, failed_by), f"{leg.name} started after its group had failed"
        if not end:
            self.interrupt_body(legs, failed_from)
        if not failures:
            self.wait_for_all(group, legs, since)
            errors = [leg.outcome for leg in legs if leg.has_failed]
            return f"JoinError({' '.join(errors)})" if errors else " ".join(["ok", *(leg.name for leg in legs)])
        self.coverage["failed fast"] += 1
        self.check_resumed(group, failed_by, end.earliest)
        assert all(leg.received_from < end.earliest for leg in legs), f"{group.name} did not wait for its branches"
        cancelled = [
            leg for leg in legs if leg.outcome != "ok" and not self.had_settled(leg, failed_from, inf, end.earliest)
        ]
        self.cancel_losers(cancelled, owned, failed_from, end.earliest)
        firsts = [leg.outcome for leg in failures if leg.settled_from <= failed_by]
        return end.detail if end.detail in firsts else firsts[0]

    def began_after(self, leg, tick):
        run = self.facts.get_one("run", leg.name)
        return (run.earliest if run else leg.began) > tick
