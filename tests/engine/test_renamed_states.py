"""A run parked in a state that was then renamed without a change to its stored value."""

from datetime import timedelta

import pytest
from django.utils import timezone

from sagas import Event, State, Success, Workflow
from sagas.models import Job, Run
from sagas.testing import waiting_for
from tests.apps.services_app.models import Sheet
from tests.support.run_utils import start_row

pytestmark = pytest.mark.django_db


@pytest.fixture
def flow():
    class Payment(Workflow[Sheet]):
        draft = State(initial=True)
        paid = Success()
        pay = Event(source=draft, target=paid, hold=True)

        @draft.after(lambda row: row.due)
        def waive(self):
            return self.paid

    return Payment


@pytest.fixture
def sheet(flow):
    row = start_row(flow, due=timezone.now() + timedelta(days=9))
    Run.objects.update(state="former_name", visited_states=["former_name"])
    return row


def test_holdable_event_is_applied_and_timer_is_deleted(flow, sheet):
    assert "events: pay" in waiting_for(sheet)

    flow.pay.send(sheet)

    assert (sheet.status, Job.objects.count()) == ("paid", 0)


def test_timer_is_rescheduled_when_due_date_changes(sheet, drain):
    sheet.due = timezone.now()
    sheet.save()
    drain(sheet)

    assert sheet.status == "paid"
