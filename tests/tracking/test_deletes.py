"""Deleting tracked rows."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.contrib.admin.utils import NestedObjects
from django.db import connection
from django.db.models import ProtectedError

from sagas import Event, UsageError, Workflow, begin_saga, cancel, once, sleep
from sagas.models import Job, Run
from sagas.services.orphans import schedule_orphaned_runs
from sagas.testing import RunStuck, settle
from tests.apps.services_app.models import Archive, Paper, PaperProxy, Part, Sheet, Thesis
from tests.apps.services_app.workflows import (
    PaperFlow,
    PartFlow,
    Review,
    ThesisFlow,
    define_assembly_workflow,
    delete_row,
    delete_row_in_activity,
    increment_count,
)
from tests.support.run_utils import REVIEW_WORKFLOWS, get_history, get_part, reload_row, start_row

pytestmark = pytest.mark.django_db


def delete_by_sql(row):
    with connection.cursor() as cursor:
        cursor.execute(f"DELETE FROM {row._meta.db_table} WHERE id = %s", [row.pk])


def start_with_fitted_part(flow, drain):
    sheet = start_row(flow)
    drain()
    PartFlow.fit.send(get_part(sheet, "first"))
    return sheet


@pytest.mark.parametrize("flow", REVIEW_WORKFLOWS, ids=lambda flow: flow.__name__)
def test_row_is_protected_until_run_finishes_and_run_is_retained(flow):
    row = start_row(flow)
    run = flow.run_for(row)

    for delete in (row.delete, type(row).objects.all().delete):
        with pytest.raises(ProtectedError, match="has a live run"):
            delete()
    cancel(run)
    row.delete()

    assert (Run.objects.get().item, get_history(run)) == (None, [("started", ""), ("cancelled", "")])


def test_delete_through_cascade_parent_or_proxy_is_rejected():
    archive = Archive.objects.create()
    Paper.objects.create(archive=archive)
    start_row(ThesisFlow, archive=archive)

    for target in (archive, Archive.objects.all(), Paper.objects.all(), PaperProxy.objects.all()):
        with pytest.raises(ProtectedError):
            target.delete()

    assert (Archive.objects.count(), Paper.objects.count(), Thesis.objects.count()) == (1, 2, 1)


def test_admin_collector_lists_run_as_protected():
    paper = start_row(PaperFlow)
    collector = NestedObjects("default")

    collector.collect([paper])

    assert collector.protected == {PaperFlow.run_for(paper)}


def test_finished_leg_is_protected_while_it_may_be_undone(drain):
    sheet = start_with_fitted_part(define_assembly_workflow(), drain)
    for _ in ("before the pass of the parent", "after it"):
        with pytest.raises(ProtectedError, match="may still be undone"):
            get_part(sheet, "first").delete()
        drain()

    PartFlow.fit.send(get_part(sheet, "second"))
    drain()

    assert sheet.delete()[0] == 3


def test_finished_leg_without_undo_can_be_deleted(drain):
    flow = define_assembly_workflow(undo=None)
    sheet = start_with_fitted_part(flow, drain)

    get_part(sheet, "first").delete()
    drain()
    PartFlow.fit.send(get_part(sheet, "second"))
    drain(sheet)

    assert sheet.status == "done"


def test_leg_deleted_by_sql_is_cancelled_and_parent_unwinds(drain):
    flow = define_assembly_workflow()
    sheet = start_with_fitted_part(flow, drain)
    drain()
    second = get_part(sheet, "second")

    delete_by_sql(second)
    schedule_orphaned_runs()
    drain(sheet)

    leg = PartFlow.run_for(second)
    assert (leg.status, leg.error, leg.item) == ("cancelled", "its row was deleted", None)
    assert (sheet.status, get_part(sheet, "first").count, Job.objects.count()) == ("failed", 1, 0)


def test_stuck_run_is_cancelled_after_sql_delete():
    class FailingFlow(Review, Workflow[Sheet]):
        @Review.draft.enter
        def work(self):
            raise KeyError

    sheet = start_row(FailingFlow)
    with pytest.raises(RunStuck):
        settle()

    delete_by_sql(sheet)
    settle()

    assert Run.objects.get().status == "cancelled"


def test_cancellation_reason_of_leg_is_not_copied_to_parent(drain, admin_user):
    flow = define_assembly_workflow()
    sheet = start_row(flow)
    drain()

    leg = cancel(PartFlow.run_for(get_part(sheet, "first")), actor=admin_user, reason="suspected fraud")
    drain()

    assert "suspected fraud" in Run.objects.get(pk=leg.pk).error
    assert flow.run_for(sheet).error.endswith("cancelled at returned")


def test_timer_cancels_run_after_sql_delete(drain, advance_clock):
    paper = start_row(PaperFlow, status="review")
    drain()
    delete_by_sql(paper)

    advance_clock(days=31)
    drain()

    assert (Run.objects.get().status, Job.objects.count()) == ("cancelled", 0)


def test_run_of_deleted_row_can_be_cancelled():
    paper = start_row(PaperFlow)
    delete_by_sql(paper)

    assert PaperFlow.available_events(paper) == []
    assert cancel(PaperFlow.run_for(paper)).status == "cancelled"


@pytest.mark.parametrize(
    "delete",
    [
        lambda item: item.delete(),
        lambda item: once("delete", item.delete),
        lambda item: Sheet.objects.filter(pk=item.pk).delete(),
    ],
    ids=["in the body", "in a step", "by queryset"],
)
def test_body_can_delete_own_row_and_legs_before_terminal_state(delete, drain):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        async def close(self):
            async with begin_saga() as saga:
                await saga.run("part", once("make", Part.objects.create, sheet=self.item), undo=increment_count)
                saga.complete()
            delete(self.item)
            return self.approved

    runs = [Flow.run_for(start_row(Flow)) for _ in range(2)]
    drain()
    for each in Part.objects.all():
        PartFlow.fit.send(each)
    drain()

    assert [(reload_row(run).status, reload_row(run).state, run.item) for run in runs] == [
        ("succeeded", "approved", None)
    ] * 2
    assert not Part.objects.exists()


@pytest.mark.parametrize("next_action", ["stays", "moves", "waits", "timer"])
def test_deleting_own_row_without_finishing_rolls_back_and_makes_run_stuck(next_action, drain):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        async def close(self):
            if next_action != "timer":
                once("delete", delete_row, self.item)
            if next_action == "waits":
                await sleep(timedelta(days=1))
            return self.review if next_action == "moves" else None

        @Review.draft.after(timedelta(0))
        def clear(self):
            self.item.delete()

    start_row(Flow)
    with suppress(RunStuck):
        drain()

    run = Run.objects.get()
    assert (run.status, Sheet.objects.count()) == ("stuck", 1)
    assert "deleted" in run.error


def test_handler_that_deletes_row_must_finish_run():
    class Flow(Review[Sheet]):
        clear = Event(source=Review.draft)

        @clear.handler
        @Review.reject.handler
        def delete(self, data):
            self.item.delete()

    sheet = start_row(Flow)

    with pytest.raises(UsageError, match="did not end the run"):
        Flow.clear.send(sheet)
    assert Flow.reject.send(sheet, data={"reason": "spam"}).item is None


def test_body_cannot_delete_row_of_another_live_run(drain):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        def close(self):
            Paper.objects.all().delete()
            return self.approved

    paper, sheet = start_row(PaperFlow, status="review"), start_row(Flow)
    with suppress(RunStuck):
        drain()

    assert "ProtectedError" in Flow.run_for(sheet).error
    assert reload_row(paper).count == 1


@pytest.mark.parametrize(
    "undo",
    [delete_row, pytest.param(delete_row_in_activity, marks=pytest.mark.django_db(transaction=True))],
    ids=["plain", "activity"],
)
def test_undo_can_delete_row_of_its_leg(undo, drain):
    flow = define_assembly_workflow(undo)
    sheet = start_with_fitted_part(flow, drain)
    drain()

    cancel(flow.run_for(sheet))
    drain()

    assert (flow.run_for(sheet).status, Part.objects.count()) == ("cancelled", 0)
