"""The calls for async views."""

import pytest
from django.http import JsonResponse
from django.urls import path

from sagas import Event, EventNotAllowed, State, Success, Workflow
from sagas.testing import settle
from tests.apps.services_app.models import Sheet

pytestmark = pytest.mark.django_db

urlpatterns = []


def test_async_view_starts_sends_and_publishes(client, settings, monkeypatch):
    class Flow(Workflow[Sheet]):
        draft = State(initial=True)
        paying = State()
        paid = Success()
        pay = Event(source=draft, target=paying)
        settled = Event(source=paying, target=paid, correlation_field="title")

    async def pay(request):
        sheet = await Sheet.objects.acreate(title="po_1")
        run = await Flow.astart(sheet)
        await Flow.pay.asend(sheet)
        with pytest.raises(EventNotAllowed):
            await Flow.pay.asend(sheet)
        message = await Flow.settled.apublish("po_1")
        return JsonResponse([sheet.status, await Flow.arun_for(sheet) == run, message.status], safe=False)

    monkeypatch.setitem(globals(), "urlpatterns", [path("pay/", pay)])
    settings.ROOT_URLCONF = __name__

    assert client.post("/pay/").json() == ["paying", True, "pending"]
    settle()
    assert Sheet.objects.get().status == "paid"
