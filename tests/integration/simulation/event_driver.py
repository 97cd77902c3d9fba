"""Drives an event plan: sends events, held events and restarts at random times, under the same workers and faults."""

from copy import copy
from datetime import timedelta

from django.utils import timezone

from sagas import CannotCancel, CannotRestart, EventNotAllowed, cancel, restart
from tests.apps.simulation_app.models import Listener
from tests.apps.simulation_app.workflows import ListenerFlow
from tests.integration.simulation.driver import TERMINALS, Driver

EVENTS = (*["notify"] * 10, "repeat", "repeat", "restart", "restart", "finish", "finish", "confirm")


class EventDriver(Driver):
    def start_run(self, plan):
        self.notify_count = 0
        deadline = self.started_at + timedelta(minutes=plan.deadline_minutes)
        ListenerFlow.start(Listener.objects.create(name=plan.name, deadline=deadline))

    def get_event_targets(self):
        return self.get_open_names()

    def choose_event(self, name):
        return "confirm" if self.runs[name].state == "confirming" else self.random.choice(EVENTS)

    def send_event(self, name, event):
        run, state = self.runs[name], self.external_state
        if event not in ("cancel", *EVENTS):
            event = self.choose_event(name)
        if run.state in TERMINALS or (event == "restart" and run.state != "listening"):
            return
        since, row = state.next_tick(), Listener.objects.get()
        try:
            if event == "cancel":
                cancel(copy(run))
            elif event == "restart":
                restart(copy(run), force=True)
            else:
                getattr(ListenerFlow, event).send(row, data={"number": str(self.notify_count)})
        except EventNotAllowed, CannotCancel, CannotRestart:
            # Earlier work takes effect first, and can leave the state or keep the run unwinding.
            assert (
                self.get_due_run_ids()
                or run.held_event_count
                or run.body_status == "not_started"
                or (run.state != "listening" and event != "confirm")
            ), f"{event} was rejected in {run.state} at {timezone.now()}"
            self.fault_counts["event rejected"] += 1
        else:
            self.notify_count += event == "notify"
            state.log_fact("sent", event, run.state, since)
