"""A body that interprets an event plan. The facts of a wait are named ``"<visit number>.<index>"``."""

from datetime import timedelta
from functools import partial

from sagas import begin_saga, once, sleep, wait_for, when_any
from tests.apps.simulation_app import effects
from tests.apps.simulation_app.external_state import current_state
from tests.apps.simulation_app.interpreter import log_once
from tests.apps.simulation_app.models import Entry
from tests.apps.simulation_app.plans import SLEEP_MINUTES


def count_visits():
    return Entry.objects.filter(kind="visit").count()


async def run_event_plan(flow):
    visit = str(once("visit number", count_visits))
    log_once("visit", visit)
    try:
        async with begin_saga() as saga:
            for index, kind in enumerate(current_state.get().parts[flow.item.name].waits):
                name = f"{visit}.{index}"
                log_once("begin", name)
                log_once("end", name, await run_wait(flow, saga, kind, name))
            saga.complete()
            log_once("complete", visit)
    finally:
        log_once("cleanup", visit)


async def run_wait(flow, saga, kind, name):
    """Returns the number of the event that the wait consumed, or ``""``."""
    match kind:
        case "activity":
            await saga.run(name, effects.call_service(name), undo=partial(effects.undo_activity, name))
            flow.item.result_count += 1
        case "sleep":
            await sleep(timedelta(minutes=SLEEP_MINUTES))
        case "wait_for":
            return (await wait_for(flow.notify))["number"]
        case "race":
            event = wait_for(flow.notify)
            if await when_any(event, sleep(timedelta(minutes=SLEEP_MINUTES))) is event:
                return event.result["number"]
    return ""
