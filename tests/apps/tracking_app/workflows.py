from django.db.models import Model

from sagas import Event, State, Success, Workflow, once
from tests.apps.tracking_app.models import Basket, Memo, Ticket


class Closable[M: Model](Workflow[M]):
    autostart = True

    open = State(initial=True)
    closed = Success()

    close = Event(source=open, target=closed)


class TicketFlow(Closable[Ticket]):
    pass


class MemoFlow(Closable[Memo]):
    pass


class BasketFlow(Workflow[Basket]):
    autostart = True

    billing = State(initial=True)
    shipped = Success()

    ship = Event(source=billing, target=shipped)

    @billing.enter
    def bill_lines(self):
        self.item.billed_count = once("count", self.item.lines.count)

    @billing.after(lambda basket: basket.due_at)
    def ship_when_due(self):
        return self.shipped
