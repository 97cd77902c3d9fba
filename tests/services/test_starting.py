"""Starting a run: by a call, by adoption, and when a row is created."""

from contextlib import nullcontext

import pytest
from django.core import serializers
from django.db import transaction
from django.db.models.signals import post_save

from sagas import CannotStart, Event, State, Success, UsageError, Workflow, cancel
from sagas.models import Job, Run
from sagas.signals import state_changed
from sagas.testing import settle
from tests.apps.services_app.models import Paper, Poster, Sheet, Thesis
from tests.apps.services_app.workflows import PaperFlow, Review
from tests.support.run_utils import get_history, reload_row, start_row

pytestmark = pytest.mark.django_db


@pytest.fixture
def autostart_flow():
    class Automatic(Review[Sheet]):
        autostart = True

    return Automatic


def test_start_creates_waiting_run_in_initial_state(create_user):
    paper, starter = Paper.objects.create(), create_user()
    assert PaperFlow.run_for(paper) is None

    run = PaperFlow.start(paper, actor=starter)

    assert (run.workflow, run.state, run.status, run.error) == ("services_app.PaperFlow", "draft", "waiting", "")
    assert (run.item, run.actor, run.parent) == (paper, starter, None)
    assert PaperFlow.run_for(paper) == run
    assert not Job.objects.exists()


def test_second_start_returns_live_run_and_refreshes_status():
    paper = start_row(PaperFlow)
    run = PaperFlow.submit.send(reload_row(paper))

    assert PaperFlow.start(paper) == run
    assert paper.status == "review"
    assert get_history(run) == [("started", ""), ("event", "submit")]


def test_blank_status_is_set_to_initial_state():
    paper = start_row(PaperFlow, status="")

    assert paper.status == reload_row(paper).status == "draft"


def test_row_in_non_initial_state_is_adopted_and_its_body_is_scheduled():
    paper = start_row(PaperFlow, status="review")
    assert (PaperFlow.run_for(paper).status, reload_row(paper).count) == ("running", 0)

    settle(paper)

    assert (PaperFlow.run_for(paper).status, paper.status, paper.count) == ("waiting", "review", 1)


@pytest.mark.parametrize(
    ("status", "expected_message"), [("approved", "already finished"), ("lost", "'lost', which is not a state")]
)
def test_start_rejects_terminal_or_unknown_status(status, expected_message):
    with pytest.raises(CannotStart, match=expected_message):
        start_row(PaperFlow, status=status)

    assert not Run.objects.exists()


def test_start_uses_stored_status_of_stale_instance():
    paper = start_row(PaperFlow)
    cancel(PaperFlow.run_for(paper))

    with pytest.raises(CannotStart, match="already finished"):
        PaperFlow.start(paper)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("enter_block", [nullcontext, transaction.atomic], ids=["alone", "nested"])
def test_start_of_stale_instance_signals_only_stored_state(enter_block, connect_receiver):
    paper, targets = Paper.objects.create(), []
    Paper.objects.update(status="review")
    connect_receiver(state_changed, lambda target, **kwargs: targets.append(target))

    with enter_block():
        run = PaperFlow.start(paper)
        assert PaperFlow.start(paper) == run

    assert (targets, list(Run.objects.all()), {job.run_id for job in Job.objects.all()}) == (
        ["review"],
        [run],
        {run.id},
    )


def test_start_finds_live_run_after_earlier_one_was_pruned():
    paper = start_row(PaperFlow)
    Run.objects.update(generation=2)

    assert (PaperFlow.start(paper).generation, Run.objects.count()) == (2, 1)


def test_start_rejects_unsaved_deleted_or_wrong_model_row():
    deleted = Paper.objects.create()
    reload_row(deleted).delete()

    with pytest.raises(CannotStart, match="Save it first"):
        PaperFlow.start(Paper())
    with pytest.raises(CannotStart, match="may have been deleted"):
        PaperFlow.start(deleted)
    with pytest.raises(TypeError, match="tracks Paper rows; got Sheet"):
        PaperFlow.start(Sheet.objects.create())
    assert PaperFlow.run_for(Paper()) is None
    assert PaperFlow.available_events(Paper()) == []


def test_workflow_without_model_raises_usage_error():
    paper = Paper.objects.create()

    for call in (Review.start, Review.run_for, Review.submit.send):
        with pytest.raises(UsageError, match="no model"):
            call(paper)


def test_finished_row_with_reset_status_gets_new_run():
    paper = start_row(PaperFlow)
    first = PaperFlow.reject.send(paper, data={"reason": "incomplete"})
    paper.status = "draft"
    paper.save()

    second = PaperFlow.start(paper)

    assert second != first
    assert PaperFlow.run_for(paper) == second


def test_rollback_removes_run_event_and_job():
    paper = Paper.objects.create()

    with pytest.raises(ZeroDivisionError), transaction.atomic():
        PaperFlow.start(paper)
        PaperFlow.submit.send(paper)
        raise ZeroDivisionError
    paper.save()

    assert reload_row(paper).status == "draft"
    assert not Run.objects.exists()
    assert not Job.objects.exists()


def test_workflow_name_and_state_values_are_configurable():
    class Flow(Workflow[Sheet]):
        name = "billing"
        tracks = "payment"
        owing = State(initial=True, value="unpaid")
        settled = Success(value="PAID")
        pay = Event(source=owing, target=settled)

    sheet = start_row(Flow)
    run = Flow.pay.send(sheet)

    assert (run.workflow, run.state, sheet.payment, sheet.status) == ("billing", "settled", "PAID", "draft")


def test_autostart_applies_only_to_new_rows(autostart_flow):
    old, *_ = Sheet.objects.bulk_create([Sheet(pk=900)])
    old.save()
    sheet = Sheet.objects.create(status="")

    assert sheet.status == "draft"
    assert [run.item for run in Run.objects.all()] == [sheet]


def test_autostart_skips_fixtures_and_finished_rows(autostart_flow):
    for loaded in serializers.deserialize(
        "python", [{"model": "services_app.sheet", "pk": 7, "fields": {"updated": "2020-01-01T00:00Z"}}]
    ):
        loaded.save()
    Sheet.objects.create(status="approved")

    assert (Sheet.objects.count(), Run.objects.count()) == (2, 0)


def test_autostart_applies_to_copied_row(autostart_flow):
    sheet = Sheet.objects.create()
    autostart_flow.reject.send(sheet, data={"reason": "incomplete"})

    sheet.pk, sheet.status = None, "draft"
    sheet.save()
    autostart_flow.submit.send(sheet)

    assert list(Sheet.objects.order_by("pk").values_list("status", flat=True)) == ["rejected", "review"]


def test_saving_autostarted_row_again_executes_one_query(autostart_flow, django_assert_num_queries):
    sheet = Sheet.objects.create()

    with django_assert_num_queries(1):
        sheet.save()


def test_autostart_selects_workflow_of_most_specific_model():
    class General(Review[Paper]):
        autostart = True

    class Special(Review[Thesis]):
        autostart = True

    thesis, poster = Thesis.objects.create(), Poster.objects.create()

    assert Special.run_for(thesis).is_live
    assert General.run_for(poster).is_live
    assert Run.objects.count() == 2


def test_post_save_receiver_can_call_start_on_every_save(connect_receiver):
    connect_receiver(post_save, lambda instance, **_: PaperFlow.start(instance), Paper)

    paper = Paper.objects.create(status="")
    PaperFlow.submit.send(paper)
    PaperFlow.approve.send(paper)

    assert Run.objects.get().status == "succeeded"
