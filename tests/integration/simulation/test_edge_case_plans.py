"""Edge cases that a short search rarely generates, each under several job orders."""

import pytest

from tests.apps.simulation_app.plans import (
    ActivityCall,
    Await,
    Child,
    Function,
    Group,
    Join,
    ManualChild,
    Scope,
    Sleep,
    Task,
)
from tests.integration.simulation.histories import simulate
from tests.integration.simulation.strategies import Schedule

UNDO = "function reliable"


def build_completed_saga():
    return Scope([Await(Function(undo=UNDO))], "complete")


def build_waiting_saga():
    return Task([Scope([Await(Function(undo=UNDO)), Join("all", [ActivityCall(undo=UNDO), Sleep(30)])], "complete")])


def build_race_with_open_saga():
    return Task([Join("quorum", [build_waiting_saga(), ActivityCall()], cancels_losers=False)])


def build_race_with_completed_saga():
    loser = Task([build_completed_saga(), Await(Sleep(30))])
    return Task([Join("quorum", [loser, ActivityCall()], cancels_losers=False)])


def build_detached_group():
    limited = Scope([Group([ManualChild(), ActivityCall(), ActivityCall()], concurrency=1)], "complete")
    return Join("quorum", [Task([limited]), Function()], cancels_losers=False)


PLANS = {
    "an inner scope transfers its undos to one that unwinds": [
        Scope([Scope([Await(ActivityCall(undo=UNDO))], "complete"), Await(Function(undo=UNDO))], "leave")
    ],
    "a wide group fills its slots one by one": [
        Scope([Group([ManualChild(undo="activity reliable") for _ in range(5)], concurrency=2)], "leave")
    ],
    "an undo fails until it is repaired": [Scope([Await(Function(undo="function broken"))], "leave")],
    "a scope completes above a saga that never does": [Scope([Await(build_race_with_open_saga())], "complete")],
    "a task ends above a saga that was detached": [Await(build_race_with_open_saga()), Await(Sleep(5))],
    "a task that was detached completes its saga after the scope around it has ended": [
        Scope([Join("quorum", [build_waiting_saga(), Function()], cancels_losers=False)], "complete"),
        Await(Sleep(60)),
    ],
    "a task that was detached completes its saga after the scope around it has unwound": [
        Scope([Join("quorum", [build_waiting_saga(), Function()], cancels_losers=False)], "leave"),
        Await(Sleep(60)),
    ],
    "a task completes its saga, comes second and is detached": [
        Scope(
            [
                Join(
                    "quorum",
                    [Function(), Task([build_completed_saga()])],
                    cancels_losers=False,
                )
            ],
            "leave",
        ),
    ],
    "a task completes its saga, is detached and never ends": [
        Scope(
            [Join("quorum", [Task([build_completed_saga(), Await(Sleep(30))]), ActivityCall()], cancels_losers=False)],
            "leave",
        )
    ],
    "a task ends above one that completed its saga and was detached": [
        Scope([Await(build_race_with_completed_saga())], "leave")
    ],
    "a scope completes above a task that completed its saga and was detached": [
        Scope([Await(build_race_with_completed_saga())], "complete")
    ],
    "a task is detached with branches that have not begun": [build_detached_group()],
    "a task is cancelled above one that was detached with branches that have not begun": [
        Join("quorum", [Task([build_detached_group(), Await(Sleep(60))]), ActivityCall()]),
        Await(Sleep(5)),
    ],
    "a task outlives a scope with a succeeded leg": [
        Scope([Join("first", [Sleep(5), build_waiting_saga()])], "complete"),
        Await(ActivityCall()),
    ],
}


@pytest.mark.django_db
@pytest.mark.parametrize("mode", ["single_run", "batched"])
@pytest.mark.parametrize("name", PLANS)
def test_edge_case_plan_matches_model(name, mode):
    for seed in range(3):
        simulate(Child([PLANS[name]]), Schedule(mode, [], seed))
