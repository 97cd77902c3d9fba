"""Uniform samples of a workflow's activity in a period, whose cost does not depend on how it is spread over time."""

import math
import random
from collections import Counter
from collections.abc import Container
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.db.models import CharField, Count, Exists, Max, Min, OuterRef, QuerySet
from django.db.models.functions import Cast, Right
from django.db.models.lookups import LessThan

from sagas.models import HistoryEntry, Run

# Up to twice this many runs are read completely. Of more, about this many are sampled.
SAMPLE_SIZE = 1_000
# How many history ids are drawn, and how many of them must be transitions of the workflow for a usable sample.
PROBE_COUNT = 1_500
MIN_TRANSITION_COUNT = 100
_BOUNDARY_PROBE_COUNT = 200


class Sample(NamedTuple):
    # The state of each sampled run. For a sample of transitions, the target of the run's last sampled one.
    states: dict[UUID, str]
    fraction: float
    # The sampled history entries, or None for all entries of the runs.
    entry_ids: Container[int] | None = None


def sample_runs(runs: QuerySet[Run]) -> tuple[Sample, Counter[str]]:
    """Also return the exact number of ``runs`` in each state. The cost is proportional to that number."""
    run_counts = Counter(dict(runs.values_list("state").annotate(run_count=Count("*"))))
    fraction = 1.0
    if run_counts.total() > 2 * SAMPLE_SIZE:
        # The last digits of a version 7 UUID are random.
        threshold = math.ceil(0x10000 * SAMPLE_SIZE / run_counts.total())
        runs = runs.filter(LessThan(Right(Cast("id", CharField()), 4), f"{threshold:04x}"))
        fraction = threshold / 0x10000
    return Sample(dict(runs.values_list("id", "state")), fraction), run_counts


def sample_transitions(runs: QuerySet[Run], since: datetime) -> Sample | None:
    """Draw history entries by id, at a constant cost. Return ``None`` if too few are transitions of ``runs``."""
    history = HistoryEntry.objects.order_by("id")
    bounds = history.aggregate(first=Min("id"), last=Max("id"))
    ids = range(bounds["first"] or 0, (bounds["last"] or 0) + 1)
    # Ids increase with time, so evenly spaced ones locate the start of the period.
    step = math.ceil(len(ids) / _BOUNDARY_PROBE_COUNT)
    first_id = history.filter(id__in=ids[::step], at__gte=since).values_list("id", flat=True).first()
    ids = range(max(ids.start, (first_id or ids.stop) - step), ids.stop)
    # The seed makes a reload show the same figures.
    probes = random.Random(0).sample(ids, min(PROBE_COUNT, len(ids)))
    transitions = history.filter(id__in=probes, at__gte=since).exclude(source="").exclude(target="")
    rows = list(transitions.filter(Exists(runs.filter(id=OuterRef("run_id")))).values_list("id", "run_id", "target"))
    if len(rows) < MIN_TRANSITION_COUNT:
        return None
    states = {run_id: target for _entry_id, run_id, target in rows}
    return Sample(states, len(probes) / len(ids), {entry_id for entry_id, _run_id, _target in rows})
