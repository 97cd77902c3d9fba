from django import forms

from sagas import Cancelled, Event, Failure, State, Success, Workflow
from tests.apps.simulation_app.event_interpreter import run_event_plan
from tests.apps.simulation_app.external_state import current_state
from tests.apps.simulation_app.interpreter import log_once, run_body
from tests.apps.simulation_app.models import Listener, Node, Request


class NodeFlow(Workflow[Node]):
    first = State(initial=True)
    second = State()
    done = Success()
    failed = Failure(message="the plan failed")
    cancelled = Cancelled(message="the plan was cancelled")

    approve = Event(source=[first, second], target=done)
    reject = Event(source=[first, second], target=failed)

    @first.enter
    async def run_first_body(self):
        bodies = current_state.get().parts[self.item.name].bodies
        await run_body(f"{self.item.name}.0", bodies[0])
        return self.second if bodies[1:] else self.done

    @second.enter
    async def run_second_body(self):
        await run_body(f"{self.item.name}.1", current_state.get().parts[self.item.name].bodies[1])
        return self.done


class RequestFlow(Workflow[Request]):
    pending = State(initial=True)
    done = Success()
    failed = Failure(message="the request was rejected")
    cancelled = Cancelled(message="the request was withdrawn")

    approve = Event(source=pending, target=done)
    reject = Event(source=pending, target=failed)

    @pending.after(lambda request: request.deadline)
    def expire(self):
        current_state.get().write_fact("expiry", self.item.name)
        return self.failed


class NumberForm(forms.Form):
    number = forms.CharField()


class ListenerFlow(Workflow[Listener]):
    listening = State(initial=True)
    confirming = State()
    done = Success()
    failed = Failure(message="the deadline passed")
    cancelled = Cancelled()

    notify = Event(source=listening, form=NumberForm)
    repeat = Event(source=listening, target=listening)
    # ``finish`` is held for running activities, and ``confirm`` until the run enters its source state.
    finish = Event(source=listening, target=done, hold=True)
    confirm = Event(source=confirming, target=done, hold=True)

    @listening.enter
    async def listen(self):
        await run_event_plan(self)
        return self.confirming

    @confirming.enter
    def log_confirming(self):
        log_once("enter", "confirming")

    @finish.handler
    def log_finish(self, data):
        current_state.get().write_fact("applied", "finish")

    @confirm.handler
    def log_confirm(self, data):
        current_state.get().write_fact("applied", "confirm")

    @listening.after(lambda listener: listener.deadline)
    def expire(self):
        current_state.get().write_fact("applied", "timer")
        return self.failed
