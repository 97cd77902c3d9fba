"""On a django-fsm field every status change is a real transition, which only the engine can make."""

from io import StringIO

import pytest
from django.core.management import call_command
from django_fsm import TransitionNotAllowed, can_proceed
from django_fsm.management.commands import graph_transitions
from django_fsm.signals import post_transition, pre_transition

from sagas import StatusIsTracked, cancel
from sagas.testing import settle
from tests.apps.services_app.models import FsmPaper, FsmProxy, ProtectedPaper
from tests.apps.services_app.workflows import ConcurrentFlow, FsmFlow, ProtectedFlow
from tests.support.run_utils import reload_row, start_row

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("signal", [pre_transition, post_transition], ids=["pre", "post"])
def test_signals_are_sent_for_every_kind_of_transition(signal, connect_receiver, advance_clock):
    observed = []
    connect_receiver(signal, lambda name, source, target, **_: observed.append((name, source, target)), FsmPaper)

    FsmFlow.submit.send(start_row(FsmFlow, status=""))
    advance_clock(days=31)
    settle()
    cancel(FsmFlow.run_for(start_row(FsmFlow)))

    assert observed == [
        ("start", "", "draft"),
        ("submit", "draft", "review"),
        ("lapse", "review", "rejected"),
        ("cancelled", "draft", "withdrawn"),
    ]


@pytest.mark.parametrize("flow", [FsmFlow, ConcurrentFlow])
@pytest.mark.parametrize("should_save", [False, True], ids=["without save", "with save"])
def test_receiver_assignments_are_saved_with_transition(flow, should_save, connect_receiver):
    def set_title(instance, target, **_):
        instance.title = f"now {target}"
        if should_save:
            instance.save()

    connect_receiver(post_transition, set_title)
    row = start_row(flow)

    flow.submit.send(row)

    assert (reload_row(row).status, reload_row(row).title) == ("review", "now review")


def test_graph_transitions_includes_workflow_edges(capsys):
    stdout = StringIO()

    call_command(graph_transitions.Command(), "services_app.FsmPaper", stdout=stdout)

    dot_source = stdout.getvalue() + capsys.readouterr().out
    assert (
        '"services_app.fsm_paper.status.draft" -> "services_app.fsm_paper.status.review" [label=submit]' in dot_source
    )
    assert "[label=lapse]" in dot_source


@pytest.mark.parametrize("model", [FsmPaper, FsmProxy])
def test_declared_transitions_cannot_be_called_directly(model):
    start_row(FsmFlow)
    row = model.objects.get()
    methods = [getattr(row, name) for name in row._meta.get_field("status").transitions[model] if name != "file"]

    assert {"submit", "approve"} < {each.name for each in row.get_all_status_transitions()}
    assert [each.name for each in row.get_available_status_transitions()] == ["file"]
    for method in methods:
        assert not can_proceed(method)
        with pytest.raises(TransitionNotAllowed):
            method()


def test_model_transitions_are_allowed_only_without_live_run():
    untracked, tracked = FsmPaper.objects.create(), start_row(FsmFlow)
    untracked.file()

    untracked.save()
    with pytest.raises(StatusIsTracked):
        tracked.file()

    assert (reload_row(untracked).status, reload_row(tracked).status) == ("filed", "draft")


def test_protected_field_remains_protected_and_can_be_deferred():
    row = start_row(ProtectedFlow)
    deferred = ProtectedPaper.objects.defer("status").get()
    ProtectedFlow.submit.send(row)
    row.refresh_from_db()

    assert deferred.status == "review"
    with pytest.raises(AttributeError, match="modification is not allowed"):
        row.status = "approved"
