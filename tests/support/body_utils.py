"""Utilities that run a function as the body of ``CaseFlow`` and send events to its child legs."""

from datetime import timedelta

import pytest

from sagas import once, run
from sagas.testing import RunStuck, settle
from tests.apps.replay_app.effects import record_undo
from tests.apps.replay_app.models import Case, Note, Part
from tests.apps.replay_app.workflows import CaseFlow, PartFlow, registered_bodies

DAY = timedelta(days=1)


def create_case(body, later_body=None, name=None, **values):
    name = name or f"case {len(registered_bodies)}"
    registered_bodies[name, "working"], registered_bodies[name, "later"] = body, later_body
    return Case.objects.create(script=name, **values)


def start_body(body, later_body=None, **values):
    case = create_case(body, later_body, **values)
    CaseFlow.start(case)
    return case


def run_body(body, later_body=None, **values):
    case = start_body(body, later_body, **values)
    settle(case)
    return case


def replace_body(case, body):
    registered_bodies[case.script, "working"] = body


def get_body_result(body):
    """Runs ``body``, which must finish without external events, and returns the result of its last pass."""
    results = []

    async def record_result(self):
        results.append(await body(self))
        return self.done

    assert run_body(record_result).status == "done"
    return results[-1]


def settle_until_stuck(*rows):
    """Calls ``settle(*rows)``, expects ``RunStuck``, and returns the error of the stuck run."""
    with pytest.raises(RunStuck) as exc_info:
        settle(*rows)
    return exc_info.value.run.error


def get_body_error(body):
    return settle_until_stuck(start_body(body))


def force_replay(case):
    """Sends an event without a target, which replays the parked body of ``case``."""
    CaseFlow.prod.send(case)
    settle(case)


def create_part(name):
    return once("make", Part.objects.create, name=name)


def start_leg(name, saga=None, undo=record_undo):
    return saga.run(name, create_part(name), undo=undo) if saga else run(name, create_part(name))


def send_results(*results):
    """Sends ``confirm`` to each part named in ``results``, or ``refuse`` if the name has the prefix "!"."""
    for result in results:
        (PartFlow.refuse if result.startswith("!") else PartFlow.confirm).send(
            Part.objects.get(name=result.lstrip("!"))
        )


def send_and_settle(case, *results):
    for result in results:
        send_results(result)
        settle(case)


def get_notes():
    return list(Note.objects.order_by("pk").values_list("text", flat=True))


def get_part_statuses():
    return dict(Part.objects.values_list("name", "status"))


def get_run(case):
    return CaseFlow.run_for(case)
