"""When ``save()`` starts a run."""

from uuid import uuid4

import pytest
from django.db import connection
from django.db.models import signals

from sagas import cancel
from sagas.models import Run
from sagas.services import starting
from tests.apps.tracking_app.models import Incident, Ticket
from tests.apps.tracking_app.workflows import TicketFlow

pytestmark = pytest.mark.django_db(transaction=True)


def assign_new_key(row):
    row.pk = row.id = uuid4()


@pytest.mark.parametrize("model", [Ticket, Incident])
@pytest.mark.parametrize("options", [{}, {"force_insert": True}], ids=["save", "force_insert"])
def test_copy_with_new_primary_key_gets_its_own_run(model, options):
    row = model.objects.create()
    original_run = TicketFlow.run_for(row)

    assign_new_key(row)
    row.save(**options)

    assert TicketFlow.run_for(row) not in (None, original_run)
    assert (Run.objects.count(), connection.in_atomic_block) == (2, False)


@pytest.mark.parametrize("model", [Ticket, Incident])
def test_copy_and_its_run_are_created_atomically(model, monkeypatch):
    def fail_start(*args, **kwargs):
        raise OSError

    row = model.objects.create()
    monkeypatch.setattr(starting, "start_run", fail_start)

    assign_new_key(row)
    with pytest.raises(OSError):
        row.save()

    assert (Ticket.objects.count(), connection.in_atomic_block) == (1, False)


def test_update_of_stored_row_starts_no_run_and_opens_no_transaction(connect_receiver, django_assert_num_queries):
    ticket, in_transaction = Ticket.objects.create(), []
    cancel(TicketFlow.run_for(ticket))
    Ticket.objects.update(status="open")
    ticket.refresh_from_db()
    connect_receiver(signals.post_save, lambda **kwargs: in_transaction.append(connection.in_atomic_block), Ticket)

    with django_assert_num_queries(2):  # the current status, for the receiver, and the UPDATE
        ticket.save()

    assert (Run.objects.count(), in_transaction) == (1, [False])
