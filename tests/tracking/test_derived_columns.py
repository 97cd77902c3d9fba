"""Columns that the project's code derives from the status while the engine saves it."""

from datetime import timedelta

import pytest
from django.db import connection
from django.db.models import signals
from django.test.utils import CaptureQueriesContext

from tests.apps.services_app.models import Paper
from tests.apps.services_app.workflows import PaperFlow
from tests.apps.tracking_app.models import Incident, Memo, Notice, Ticket
from tests.apps.tracking_app.workflows import Closable, MemoFlow, TicketFlow
from tests.support.queries import get_statements
from tests.support.run_utils import reload_row, start_row

pytestmark = pytest.mark.django_db


def test_column_derived_in_save_is_written_and_concurrent_edit_survives():
    ticket = Ticket.objects.create()
    Ticket.objects.update(title="edited")

    with CaptureQueriesContext(connection) as queries:
        TicketFlow.close.send(ticket)

    assert Ticket.objects.values_list("status", "is_open", "title").get() == ("closed", False, "edited")
    (update,) = [sql for sql in get_statements(queries) if sql.startswith("UPDATE")]
    assert "title" not in update


def test_derived_columns_are_copied_to_instance_of_sender():
    ticket = Ticket.objects.create()

    TicketFlow.close.send(ticket)

    assert (ticket.status, ticket.is_open) == ("closed", False)


def test_derived_columns_are_written_in_parent_and_child_tables():
    class IncidentFlow(Closable[Incident]):
        pass

    IncidentFlow.close.send(Incident.objects.create())

    assert Incident.objects.values_list("is_open", "is_resolved").get() == (False, True)


def test_monitor_field_records_time_of_transition(advance_clock):
    memo = Memo.objects.create()
    created_at = memo.status_changed_at
    advance_clock(days=1)

    MemoFlow.close.send(memo)

    assert reload_row(memo).status_changed_at - created_at >= timedelta(days=1)


def test_column_derived_in_receiver_is_written_by_timer(connect_receiver, drain, advance_clock):
    paper = start_row(PaperFlow, status="review")
    connect_receiver(signals.pre_save, lambda instance, **kwargs: setattr(instance, "title", instance.status), Paper)
    drain()

    advance_clock(days=31)
    drain(paper)

    assert (paper.status, paper.title, paper.count) == ("rejected", "rejected", 1)


def test_stale_save_derives_column_from_stored_status():
    stale = Ticket.objects.create()
    TicketFlow.close.send(reload_row(stale))
    stale.title = "edited"

    stale.save()

    assert Ticket.objects.values_list("status", "is_open", "title").get() == ("closed", False, "edited")


@pytest.mark.django_db(transaction=True)
def test_save_is_repeated_if_event_arrives_before_its_update(connect_receiver):
    ticket = Ticket.objects.create()

    def close_ticket(instance, **kwargs):
        if instance is ticket and ticket.status == "open":
            TicketFlow.close.send(reload_row(ticket))

    connect_receiver(signals.pre_save, close_ticket, Ticket)
    ticket.save()

    assert Ticket.objects.values_list("status", "is_open").get() == ("closed", False)


@pytest.mark.parametrize("is_bulk", [False, True])
def test_generated_and_auto_now_columns_are_copied_to_instance_of_sender(advance_clock, is_bulk):
    class NoticeFlow(Closable[Notice]):
        pass

    notices = [Notice.objects.create() for _ in range(2)]
    created_at = notices[0].updated_at
    assert notices[0].caption == "OPEN"
    advance_clock(days=1)

    NoticeFlow.close.send_many(notices) if is_bulk else NoticeFlow.close.send(notices[0])

    assert (notices[0].caption, notices[0].updated_at) == ("CLOSED", reload_row(notices[0]).updated_at)
    assert notices[0].updated_at > created_at
