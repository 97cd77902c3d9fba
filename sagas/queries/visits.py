"""How long the visits of a workflow lasted, and how its runs ended, in a period."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

from django.db.models import Count, Q, QuerySet

from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import BUSY_RUN_STATUSES, FINISHED_RUN_STATUSES, RunStatus
from sagas.models import HistoryEntry, Run
from sagas.queries.sampling import sample_runs, sample_transitions
from sagas.queries.undos import build_undone_condition

# If more runs than this entered one state in the period, their number is estimated.
MAX_EXACT_COUNT = 10_000
MAX_TRANSITION_COUNT = 20_000


@dataclass
class StateVisits:
    durations: list[timedelta] = field(default_factory=list)
    targets: Counter[str] = field(default_factory=Counter)

    def get_percentile(self, percent: int) -> timedelta | None:
        """Use the nearest-rank method, so that the result is the duration of an actual visit."""
        rank = math.ceil(len(self.durations) * percent / 100)
        return sorted(self.durations)[rank - 1] if rank else None


class VisitStatistics(NamedTuple):
    visits: defaultdict[str, StateVisits]
    # By terminal state, or by status for runs that ended outside a terminal state.
    state_outcomes: Counter[str]
    status_outcomes: Counter[str]
    # The succeeded runs that their parents have undone, by state. They are not in `state_outcomes`.
    undone_outcomes: Counter[str]
    is_sampled: bool
    are_outcomes_estimated: bool


def get_visit_statistics(
    definition: WorkflowDefinition, since: datetime, visible: Q, is_visible_slow: bool
) -> VisitStatistics:
    """``visible`` selects runs. With ``is_visible_slow``, a large workflow evaluates it only for a sample."""

    def get_current_name(name: str) -> str:
        state = definition.get_state(name)
        return state.name if state else name

    runs = Run.objects.filter(workflow=definition.name)
    # A run that had a transition in the period also had its latest one in it.
    changed = runs.filter(entered_at__gte=since)
    stored_counts = _count_runs(definition, changed if is_visible_slow else changed.filter(visible))
    capped_states = [state for state, run_count in stored_counts.items() if run_count >= MAX_EXACT_COUNT]
    estimated_states: list[str] = []
    if capped_states and (sample := sample_transitions(runs.filter(visible), since)):
        estimated_states = list(stored_counts) if is_visible_slow else capped_states
        sampled_counts = Counter(sample.states.values())
        for state in estimated_states:
            estimate = int(float(f"{sampled_counts[state] / sample.fraction:.2g}"))
            stored_counts[state] = estimate if is_visible_slow else max(estimate, stored_counts[state])
    else:
        # Listing the statuses and states lets the index skip the runs before the period.
        in_period = changed.filter(visible, status__in=RunStatus.values, state__in=list(stored_counts))
        sample, stored_counts = sample_runs(in_period)
    run_counts: Counter[str] = Counter()
    for state, run_count in stored_counts.items():
        run_counts[get_current_name(state)] += run_count

    visits: defaultdict[str, StateVisits] = defaultdict(StateVisits)
    history = HistoryEntry.objects.filter(run__in=sample.states).exclude(target="").order_by("run_id", "id")
    transitions = list(history.values_list("id", "source", "target", "at")[:MAX_TRANSITION_COUNT])
    for (_id, _source, state, entered_at), (entry_id, source, target, left_at) in pairwise(transitions):
        # The first entry of a run has no source.
        if source and left_at >= since and (sample.entry_ids is None or entry_id in sample.entry_ids):
            visits[get_current_name(state)].durations.append(left_at - entered_at)
            visits[get_current_name(state)].targets[get_current_name(target)] += 1

    terminals = [name for name, state in definition.states.items() if state.outcome]
    ended = runs.filter(visible, status__in=FINISHED_RUN_STATUSES, state__in=definition.states.keys() - terminals)
    finished_ids = [run_id for run_id, state in sample.states.items() if get_current_name(state) in terminals]
    undone_counts: Counter[str] = Counter()
    undone = Run.objects.filter(build_undone_condition(), id__in=finished_ids, status=RunStatus.SUCCEEDED)
    for state, run_count in undone.values_list("state").annotate(run_count=Count("*")):
        undone_counts[get_current_name(state)] += round(run_count / sample.fraction)
    undone_counts &= run_counts
    return VisitStatistics(
        visits,
        Counter({name: run_counts[name] - undone_counts[name] for name in terminals}),
        Counter(dict(ended.filter(finished_at__gte=since).values_list("status").annotate(run_count=Count("*")))),
        undone_outcomes=undone_counts,
        is_sampled=sample.fraction < 1 or len(transitions) == MAX_TRANSITION_COUNT,
        are_outcomes_estimated=sample.fraction < 1
        and (bool(undone_counts) or any(get_current_name(state) in terminals for state in estimated_states)),
    )


def _count_runs(definition: WorkflowDefinition, runs: QuerySet[Run]) -> Counter[str]:
    """Count ``runs`` by stored state. Counting the waiting or finished runs of a state stops at MAX_EXACT_COUNT."""
    counts = Counter(dict(runs.filter(status__in=BUSY_RUN_STATUSES).values_list("state").annotate(count=Count("*"))))
    for name in {*definition.states, *definition.renamed}:
        if state := definition.get_state(name):
            # Ordered like the index, so that the database reads only MAX_EXACT_COUNT of its entries.
            in_state = runs.filter(status=state.outcome or RunStatus.WAITING, state=name).order_by("entered_at")
            counts[name] += in_state.values("entered_at")[:MAX_EXACT_COUNT].count()
    return counts
