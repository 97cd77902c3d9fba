"""Generated bodies that wait for events agree with the model, under held events, restarts, timers and faults."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.apps.simulation_app.plans import EventPlan
from tests.integration.simulation.histories import simulate_events
from tests.integration.simulation.searches import HISTORIES_PER_SEARCH, HISTORY_COUNT, configure_search
from tests.integration.simulation.strategies import build_schedule_strategy

RULES = {
    "event carried over",
    "event dropped",
    "event held for activity",
    "event held for state",
    "event rejected",
    "timer fired",
    "visit repeated",
}
WAITS = st.lists(st.sampled_from(("wait_for", "activity", "activity", "race", "sleep")), min_size=1, max_size=6)


@pytest.mark.django_db
@pytest.mark.parametrize("first_index", range(0, HISTORY_COUNT, HISTORIES_PER_SEARCH))
def test_generated_event_histories_match_model(first_index):
    coverage = Counter()
    count = min(HISTORIES_PER_SEARCH, HISTORY_COUNT - first_index)

    @configure_search(first_index, count)
    @given(st.builds(EventPlan, WAITS, st.sampled_from((600, 15, 35))), build_schedule_strategy())
    def check_history(plan, schedule):
        coverage.update(simulate_events(plan, schedule))

    check_history()

    if first_index == 0 and count >= 200:
        assert not RULES - coverage.keys(), "some rules were not exercised"
