"""The model rejects a history that violates a rule."""

import pytest

from tests.apps.simulation_app.external_state import Fact
from tests.apps.simulation_app.plans import Await, Child, Function, Scope, assign_names
from tests.integration.simulation.facts import Facts
from tests.integration.simulation.model import Model

HISTORY = """
run child0 first, begin child0.0, begin scope1,
begin await2, start function3, effect function3, end await2 ok function3,
begin await4, start function5, effect function5, end await4 ok function5,
close scope1, undo function5 function5, undo function3 function3, end scope1 ok,
end child0.0 ok, terminal child0 done, finished child0 done
"""
UNDOS = "undo function5 function5, undo function3 function3"


def check_history(history, ending="leave"):
    plan = Child([[Scope([Await(Function(undo="function reliable")) for _ in range(2)], ending)]])
    assign_names(plan, {})
    lines = [[*line.strip().split(maxsplit=2), ""][:3] for line in history.split(",")]
    model = Model(Facts(Fact(*line, tick, tick) for tick, line in enumerate(lines, 1)))
    model.check_plan(plan)
    return model


def test_valid_history_is_accepted():
    assert check_history(HISTORY).undone == {"function3", "function5"}


@pytest.mark.parametrize(
    ("original", "replacement", "expected_error"),
    [
        (UNDOS, "undo function3 function3, undo function5 function5", "function3 was undone before function5"),
        (UNDOS, "undo function5 function5", "function3 was never undone"),
        (UNDOS, f"{UNDOS}, undo function3 function3", "undo of function3 happened 2 times"),
        (f"{UNDOS}, end scope1 ok", f"end scope1 ok, {UNDOS}", "undone too late"),
        (f"close scope1, {UNDOS}", f"{UNDOS}, close scope1", "undone too soon"),
        ("effect function3", "effect function3, effect function3", "effect of function3 happened 2 times"),
        ("await4 ok function5", "await4 ok function3", "await4 returned"),
        (", finished child0 done", "", "child0 did not end"),
    ],
)
def test_invalid_history_is_rejected(original, replacement, expected_error):
    with pytest.raises(AssertionError, match=expected_error):
        check_history(HISTORY.replace(original, replacement))


def test_undo_after_complete_is_rejected():
    with pytest.raises(AssertionError, match="no undo was required"):
        check_history(HISTORY, ending="complete")
