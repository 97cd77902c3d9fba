"""``start_many`` and ``send_many``."""

import tracemalloc
from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.db import IntegrityError, connection, transaction
from django.db.models import F
from django.db.models.signals import post_save
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from sagas import (
    Cancelled,
    CannotStart,
    Event,
    EventForbidden,
    EventInvalid,
    EventNotAllowed,
    State,
    Success,
    Workflow,
    WorkflowError,
    once,
    wait_for,
)
from sagas.models import HistoryEntry, Run
from sagas.services import bulk
from sagas.store.backends import get_backend, get_connection
from sagas.testing import settle
from tests.apps.services_app.models import Archive, FsmPaper, Paper, UuidPaper
from tests.apps.services_app.workflows import PaperFlow, ReasonForm
from tests.support.run_utils import REVIEW_WORKFLOWS, create_row, get_history, start_row

pytestmark = pytest.mark.django_db


def declare_flow(handler=None, body=None, model=UuidPaper, **options):
    class Flow(Workflow[model]):
        draft = State(initial=True)
        done = Success()
        expired = Cancelled()
        go = Event(source=draft, target=done, **options)
        prod = Event(source=draft)
        if handler:
            handle = go.handler(handler)
        if body:
            work = draft.enter(body)

        @draft.after(lambda row: row.due)
        def expire(self):
            return self.expired

    return Flow


def start_rows(flow, count):
    model = flow.workflow_definition.model
    rows = model.objects.bulk_create(model(count=index) for index in range(count))
    assert flow.start_many(rows) == count
    settle()
    return rows


def count_queries(function):
    with CaptureQueriesContext(connection) as queries:
        function()
    return len(queries)


def test_start_many_skips_live_and_finished_rows(admin_user):
    papers = [*(Paper.objects.create(status=status) for status in ("", "review", "approved")), start_row(PaperFlow)]

    assert [PaperFlow.start_many(papers + papers, admin_user), PaperFlow.start_many(Paper.objects.all())] == [2, 0]
    assert [paper.status for paper in papers] == ["draft", "review", "approved", "draft"]
    assert list(Paper.objects.order_by("pk").values_list("status", flat=True)) == [paper.status for paper in papers]
    assert PaperFlow.run_for(papers[0]).actor == admin_user


@pytest.mark.parametrize(
    ("build_rows", "error_type", "message"),
    [
        (lambda: [Paper.objects.create(), Paper.objects.create(status="lost")], CannotStart, "'lost'"),
        (lambda: [Paper.objects.create(), Paper()], CannotStart, "not been saved"),
        (lambda: Archive.objects.all(), TypeError, "got Archive"),
        (lambda: Paper.objects, TypeError, r"\.all\(\)"),
        (lambda: Paper.objects.create(), TypeError, "list or a queryset"),
    ],
)
def test_start_many_rejects_bad_input(build_rows, error_type, message):
    with pytest.raises(error_type, match=message):
        PaperFlow.start_many(build_rows())

    assert not Run.objects.exists()


@pytest.mark.parametrize("flow", REVIEW_WORKFLOWS, ids=lambda flow: flow.__name__)
def test_bulk_calls_give_result_of_single_calls(flow):
    model = flow.workflow_definition.model
    single, *rows = (create_row(flow, **{"code": code} if hasattr(model, "code") else {}) for code in "abc")
    flow.start(single)
    flow.submit.send(single)

    assert flow.start_many(rows) == 2
    result = flow.submit.send_many(rows)

    assert (result.accepted, result.rejected) == ([row.pk for row in rows], {})
    for row in rows:
        assert (row.status, get_history(flow.run_for(row))) == (single.status, get_history(flow.run_for(single)))
    assert model._default_manager.filter(status=single.status).count() == 3


@pytest.mark.parametrize("select", [lambda rows: rows.filter(status="draft"), lambda rows: rows.order_by("-count")[:7]])
def test_queryset_that_event_changes_is_sent_to_completely(monkeypatch, select):
    monkeypatch.setattr(bulk, "BATCH_SIZE", 3)
    start_rows(flow := declare_flow(), 7)

    assert len(flow.go.send_many(select(UuidPaper.objects.all())).accepted) == 7
    assert not UuidPaper.objects.exclude(status="done").exists()


def test_each_rejection_affects_only_its_row(create_user):
    def handle(self, data):
        self.item.title = data["reason"]
        if self.item.count in (1, 2, 3):
            Archive.objects.create()
            transaction.on_commit(print)
        if self.item.count in (2, 4):
            raise ValidationError("Too late.")
        if self.item.count == 3:
            raise WorkflowError("Declined.")

    permission, conditions = (lambda row, user: row.count != 5), [lambda row: row.count != 6]
    flow = declare_flow(handle, form=ReasonForm, permission=permission, conditions=conditions)
    rows = [*start_rows(flow, 10), UuidPaper.objects.create(count=10)]
    flow.go.send(rows[7], data={"reason": "earlier"})
    rows[8].due = timezone.now() - timedelta(1)
    rows[8].save()

    result = flow.go.send_many(rows, user := create_user(), {"reason": " bulk "})

    assert result.accepted == [rows[index].pk for index in (0, 1, 9)]
    assert [type(result.rejected[rows[index].pk]) for index in (2, 3, 4, 5, 6, 8)] == [
        *(EventInvalid, EventNotAllowed, EventInvalid, EventForbidden, EventNotAllowed, EventNotAllowed)
    ]
    assert result.rejected.keys() == {row.pk for row in rows} - {*result.accepted}
    assert set(UuidPaper.objects.filter(title="bulk", status="done").values_list("count", flat=True)) == {0, 1, 9}
    assert (rows[0].title, rows[2].title, Archive.objects.count()) == ("bulk", "", 1)
    assert HistoryEntry.objects.filter(actor_key=user.pk).count() == 3


def test_code_of_later_row_sees_earlier_rows():
    def is_below_quota(row):
        return UuidPaper.objects.filter(status="done").count() < 2

    rows = start_rows(flow := declare_flow(conditions=[is_below_quota]), 4)

    assert flow.go.send_many(rows).accepted == [row.pk for row in rows[:2]]


def test_handler_can_send_to_other_rows_of_batch():
    def handle(self, data):
        if self.item.count == 1:
            flow.go.send(rows[2])
            with pytest.raises(EventNotAllowed):
                flow.go.send(rows[0])

    rows = start_rows(flow := declare_flow(handle), 4)

    assert flow.go.send_many(rows).rejected.keys() == {rows[2].pk}
    assert {len(get_history(flow.run_for(row))) for row in rows} == {2}


def test_event_does_not_overtake_body():
    flow = declare_flow(body=lambda self: once("archive", Archive.objects.create) and None)
    flow.start_many(rows := UuidPaper.objects.bulk_create(UuidPaper() for _ in range(3)))

    assert (len(flow.go.send_many(rows).accepted), Archive.objects.count()) == (3, 3)


def test_expression_and_receiver_apply_once_to_each_row(connect_receiver):
    def handle(self, data):
        self.item.count = F("count") + 10

    rows, saved_keys = start_rows(flow := declare_flow(handle), 3), []
    connect_receiver(post_save, lambda instance, **kwargs: saved_keys.append(instance.pk), UuidPaper)

    flow.go.send_many(rows)

    assert ([row.count for row in rows], set(saved_keys)) == ([10, 11, 12], {row.pk for row in rows})


def test_constraint_violation_is_raised_and_other_rows_of_batch_are_accepted():
    def handle(self, data):
        self.item.title = None if self.item.count == 1 else "valid"

    rows = start_rows(flow := declare_flow(handle), 3)

    with pytest.raises(IntegrityError, match=str(rows[1].pk)):
        flow.go.send_many(rows)

    assert set(UuidPaper.objects.filter(status="done").values_list("count", flat=True)) == {0, 2}


@pytest.mark.parametrize("model", [UuidPaper, FsmPaper])
@pytest.mark.parametrize("feature", ["plain", "handler", "body"])
def test_query_counts_do_not_depend_on_row_count(model, feature, admin_user):
    def handle(self, data):
        self.item.title = str(self.item.count)

    async def body(self):
        await wait_for(self.prod)

    if feature == "handler" and not get_backend(get_connection("default")).observes_cursors:
        pytest.skip("here each call of a handler needs a savepoint")
    flow, counts = (
        declare_flow(handle if feature == "handler" else None, body if feature == "body" else None, model),
        [],
    )
    for count in (3, 60):
        model.objects.bulk_create(model(count=index, status="") for index in range(count))
        start_count = count_queries(lambda: flow.start_many(model.objects.filter(status="")))
        settle()
        counts.append((start_count, count_queries(lambda: flow.go.send_many(model.objects.all(), admin_user))))

    assert counts[0] == counts[1]
    assert model.objects.filter(status="done").count() == 63


def test_memory_does_not_grow_with_queryset(monkeypatch):
    monkeypatch.setattr(bulk, "BATCH_SIZE", 50)
    flow, peaks = declare_flow(), []
    for count in (10, 100, 500):
        UuidPaper.objects.bulk_create(UuidPaper(count=count) for _ in range(count))
        tracemalloc.start()
        flow.start_many(UuidPaper.objects.filter(count=count))
        flow.go.send_many(UuidPaper.objects.filter(count=count))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert peaks[2] < 2.5 * peaks[1]
