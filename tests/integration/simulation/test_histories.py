"""Generated workflows under generated schedules agree with the model."""

from collections import Counter

import pytest
from hypothesis import given

from tests.integration.simulation.histories import simulate
from tests.integration.simulation.searches import HISTORIES_PER_SEARCH, HISTORY_COUNT, configure_search
from tests.integration.simulation.strategies import FAULTS, build_schedule_strategy, draw_plan

RULES = {
    "body interrupted",
    "branch waited for a slot",
    "failed fast",
    "failed join",
    "retained undos, run done",
    "losers cancelled",
    "losers detached",
    "timeout",
    "undos in order",
}


@pytest.mark.django_db
@pytest.mark.parametrize("first_index", range(0, HISTORY_COUNT, HISTORIES_PER_SEARCH))
def test_generated_histories_match_model(first_index, record_property):
    coverage = Counter()
    count = min(HISTORIES_PER_SEARCH, HISTORY_COUNT - first_index)

    @configure_search(first_index, count)
    @given(draw_plan(), build_schedule_strategy())
    def check_history(plan, schedule):
        coverage.update(simulate(plan, schedule))
        coverage.update(["histories", schedule.mode])

    check_history()

    record_property("coverage", dict(coverage))
    assert coverage["histories"] >= count
    if first_index == 0 and count >= 200:
        assert not {*RULES, *FAULTS, "single_run", "batched", "mixed"} - coverage.keys(), (
            "some rules or faults were not exercised"
        )
