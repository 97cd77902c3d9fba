"""A view that starts one run and sends an event to another, and can then block or raise."""

from django.http import HttpResponse
from django.urls import path

from sagas.models import get_database_alias
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Case, Part
from tests.apps.worker_app.workflows import CaseFlow, PartFlow


def approve_part(request, pk):
    CaseFlow.start(Case.objects.create(scenario="doubling"))
    PartFlow.approve.send(Part.objects.using(get_database_alias()).get(pk=pk))
    if "block" in request.POST:
        external_state.append_record("in-view")
        external_state.wait_for_flag("view")
    if "fail" in request.POST:
        raise RuntimeError("The view failed.")
    return HttpResponse()


urlpatterns = [path("parts/<int:pk>/approve/", approve_part)]
