"""The history entries of a run, and the signals that it sends."""

from contextlib import suppress

import pytest
from django.db import transaction

from sagas import WorkflowError, cancel, signals
from sagas.testing import RunStuck, settle
from tests.apps.services_app.models import Paper, Sheet
from tests.apps.services_app.workflows import PaperFlow, Review, define_assembly_workflow
from tests.support.run_utils import reload_row, start_row

pytestmark = pytest.mark.django_db


@pytest.fixture
def received_signals(connect_receiver):
    received = []
    connect_receiver(signals.state_changed, lambda source, target, **_: received.append((source, target)))
    connect_receiver(signals.run_finished, lambda sender, run, **_: received.append((sender.__name__, run.status)))
    connect_receiver(signals.run_stuck, lambda sender, run, **_: received.append((sender.__name__, run.status)))
    return received


@pytest.fixture
def capture_commit(django_capture_on_commit_callbacks):
    return lambda: django_capture_on_commit_callbacks(execute=True)


def test_history_records_transitions_and_actor_name_after_user_deletion(create_user):
    paper, author = Paper.objects.create(), create_user("change_paper")
    run = PaperFlow.start(paper, actor=author)
    PaperFlow.submit.send(paper)
    PaperFlow.reject.send(paper, actor=author, data={"reason": "incomplete"})
    author.delete()

    assert list(run.history.values_list("kind", "name", "source", "target", "actor_name")) == [
        ("started", "", "", "draft", "user0"),
        ("event", "submit", "draft", "review", ""),
        ("event", "reject", "review", "rejected", "user0"),
    ]
    assert "incomplete" in run.history.last().data


@pytest.mark.django_db(transaction=True)
def test_signals_are_sent_after_commit_and_not_after_rollback(received_signals):
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        start_row(PaperFlow)
        raise ZeroDivisionError
    with transaction.atomic():
        paper = start_row(PaperFlow)
        PaperFlow.reject.send(paper, data={"reason": "incomplete"})
        assert received_signals == []

    assert received_signals == [(None, "draft"), ("draft", "rejected"), ("PaperFlow", "failed")]


def test_run_finished_is_sent_after_compensation(received_signals, capture_commit, drain):
    flow = define_assembly_workflow()
    run = flow.run_for(start_row(flow))
    drain()

    with capture_commit():
        cancel(run)
    assert received_signals == [("draft", "dropped")]
    with capture_commit():
        drain()
    assert received_signals[1:] == [("draft", "returned"), ("PartFlow", "cancelled"), ("Assembly", "cancelled")]


def test_rolled_back_pass_sends_only_run_stuck(received_signals, capture_commit, drain):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        def work(self):
            return 1 / self.item.count and self.approved

    start_row(Flow, count=1)
    start_row(Flow)
    with capture_commit(), suppress(RunStuck):
        drain()

    assert sorted(received_signals) == [("Flow", "stuck"), ("Flow", "succeeded"), ("draft", "approved")]


def test_receiver_exception_is_logged_and_not_propagated(connect_receiver, capture_commit, caplog):
    def failing_receiver(**_):
        raise RuntimeError("receiver")

    paper = start_row(PaperFlow)
    connect_receiver(signals.state_changed, failing_receiver)
    with capture_commit():
        PaperFlow.submit.send(paper)

    assert reload_row(paper).status == "review"
    assert "receiver" in caplog.text


@pytest.mark.parametrize(("error_class", "status"), [(WorkflowError, "failed"), (ValueError, "stuck")])
def test_error_with_nul_and_surrogate_is_recorded(error_class, status):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        def work(self):
            raise error_class("a\0b\ud800")

    run = Flow.run_for(start_row(Flow))
    with suppress(RunStuck):
        settle()

    assert reload_row(run).status == status
    assert "a\\x00b\\ud800" in reload_row(run).error
