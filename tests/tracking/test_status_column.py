"""The status column, for every kind of field, key and model."""

import copy
import pickle
from contextlib import suppress
from datetime import timedelta
from functools import partial
from uuid import uuid4

import pytest
from django.core.exceptions import FieldFetchBlocked
from django.db import connection, transaction
from django.db.models import FETCH_PEERS, FETCH_RAISE, signals
from django.forms import modelform_factory
from django.test.utils import CaptureQueriesContext
from django_fsm import ConcurrentTransition
from rest_framework.serializers import ModelSerializer

from sagas import Event, EventNotAllowed, State, StatusIsTracked, Success, Workflow, begin_saga, cancel, run, sleep
from sagas.models import Run
from sagas.testing import RunStuck, settle
from tests.apps.services_app import workflows
from tests.apps.services_app.models import Archive, Paper, PaperProxy, Sheet, SoftPaper, Thesis, UuidPaper
from tests.apps.services_app.workflows import PaperFlow, PosterFlow, ProxyFlow, Review, ThesisFlow, UuidFlow
from tests.support.queries import get_statements
from tests.support.run_utils import REVIEW_WORKFLOWS, create_row, reload_row, start_row

pytestmark = pytest.mark.django_db
parametrize_workflows = pytest.mark.parametrize("flow", REVIEW_WORKFLOWS, ids=lambda flow: flow.__name__)


@parametrize_workflows
def test_row_can_be_refreshed_validated_and_saved_as_its_run_advances(flow, drain):
    row = start_row(flow)
    other = reload_row(row)
    flow.submit.send(row)
    row.save()
    drain()

    other.refresh_from_db()
    other.full_clean()
    other.save()
    assert (other.status, other.count) == (flow.review.value, 1)
    flow.reject.send(other, data={"reason": "thin"})
    other.full_clean()
    other.save()
    assert (reload_row(row).status, flow.run_for(row).item) == (flow.rejected.value, row)


@parametrize_workflows
@pytest.mark.parametrize("options", [{}, {"update_fields": ["status", "title"]}], ids=["all fields", "update_fields"])
def test_stale_save_does_not_revert_status(flow, options):
    stale = start_row(flow)
    for event in (flow.submit, flow.approve):
        event.send(reload_row(stale))
        stale.title = event.name
        stale.full_clean()
        if flow is workflows.ConcurrentFlow:  # ConcurrentTransitionMixin rejects stale saves
            with suppress(ConcurrentTransition), transaction.atomic():
                stale.save(**options)
        else:
            stale.save(**options)
            assert reload_row(stale).title == event.name
        assert reload_row(stale).status == event.target.value


@parametrize_workflows
def test_row_of_any_model_can_be_a_leg(flow, drain):
    row = create_row(flow)

    class Parent(Workflow[Sheet]):
        draft = State(initial=True)
        done = Success()

        @draft.enter
        async def wait(self):
            self.item.title = str((await run("leg", row, workflow=flow)).status)
            return self.done

    sheet = start_row(Parent)
    drain()
    flow.submit.send(row)
    flow.approve.send(row)
    drain(sheet)

    assert (sheet.status, sheet.title) == ("done", str(flow.approved.value))


@pytest.mark.parametrize(
    "load",
    [
        copy.copy,
        copy.deepcopy,
        lambda row: pickle.loads(pickle.dumps(row)),
        lambda row: Paper.objects.only("title").get(),
        lambda row: Paper.objects.raw(f"SELECT * FROM {Paper._meta.db_table}")[0],
        lambda row: PaperProxy.objects.get(),
    ],
    ids=["copy", "deep copy", "pickle", "deferred", "raw", "proxy"],
)
def test_stale_status_is_detected_for_every_source_of_instances(load):
    paper = start_row(PaperFlow)
    stale = load(paper)
    assert stale.status == "draft"
    PaperFlow.submit.send(paper)

    stale.save()

    assert reload_row(paper).status == "review"


def test_deferred_status_obeys_fetch_raise():
    start_row(PaperFlow)
    paper = Paper.objects.fetch_mode(FETCH_RAISE).defer("status").get()

    with pytest.raises(FieldFetchBlocked):
        _ = paper.status


@pytest.mark.parametrize("flow", [PaperFlow, workflows.ProtectedFlow])
def test_deferred_status_obeys_fetch_peers_and_counts_as_loaded(flow, django_assert_num_queries):
    model = type([start_row(flow) for _ in range(3)][0])
    rows = list(model.objects.fetch_mode(FETCH_PEERS).defer("status"))
    with django_assert_num_queries(1):
        assert [row.status for row in rows] == ["draft"] * 3

    for row in rows:
        flow.submit.send(reload_row(row))
        row.save()

    assert set(model.objects.values_list("status", flat=True)) == {"review"}


def test_stale_form_or_serializer_preserves_status():
    class Serializer(ModelSerializer):
        class Meta:
            model, fields = Paper, "__all__"

    paper = start_row(PaperFlow)
    form = modelform_factory(Paper, fields=["title", "status"])(
        {"title": "a", "status": "draft"}, instance=reload_row(paper)
    )
    patch = Serializer(reload_row(paper), {"title": "b"}, partial=True)
    PaperFlow.submit.send(paper)

    form.save()
    patch.is_valid(raise_exception=True)
    patch.save()

    assert (reload_row(paper).status, reload_row(paper).title) == ("review", "b")


def test_form_that_posts_previous_status_has_field_error():
    paper = start_row(PaperFlow, status="review")

    form = modelform_factory(Paper, fields=["title", "status"])({"status": "draft"}, instance=paper)

    assert "Send an event" in form.errors["status"][0]


def test_engine_writes_only_changed_columns():
    paper = start_row(PaperFlow)

    with CaptureQueriesContext(connection) as queries:
        PaperFlow.submit.send(paper)

    (update,) = [text.partition(";")[0] for text in get_statements(queries) if text.startswith("UPDATE")]
    assert [name for name in ("status", "title", "count", "due", "archive") if name in update] == ["status"]


@pytest.mark.parametrize("observer", ["pre_save", "post_save", "save", "save_base"])
def test_receivers_and_overridden_methods_observe_engine_writes(observer, connect_receiver, monkeypatch):
    paper, observed = start_row(PaperFlow), []
    if hasattr(signals, observer):
        connect_receiver(getattr(signals, observer), lambda update_fields, **_: observed.extend(update_fields), Paper)
    else:
        inner = getattr(Paper, observer)
        monkeypatch.setattr(
            Paper, observer, lambda row, **kwargs: (observed.extend(kwargs["update_fields"]), inner(row, **kwargs))
        )

    PaperFlow.reject.send(paper, data={"reason": "thin"})

    assert (sorted(observed), reload_row(paper).status) == (["status", "title"], "rejected")


def test_transition_updates_auto_now_columns(advance_clock):
    class Flow(Review[Sheet]):
        pass

    sheet = start_row(Flow)
    advance_clock(days=1)
    Flow.submit.send(reload_row(sheet))

    assert reload_row(sheet).updated - sheet.updated >= timedelta(days=1)


@pytest.mark.parametrize("flow", [PaperFlow, ThesisFlow, UuidFlow, workflows.FsmFlow, workflows.NumberedFlow])
def test_assigned_status_is_rejected_only_while_run_is_live(flow):
    row = start_row(flow)
    row.status, row.title = flow.approved.value, "edited"

    with pytest.raises(StatusIsTracked, match="Send an event"):
        row.save()
    assert (reload_row(row).status, reload_row(row).title) == (flow.draft.value, "")
    row.save(update_fields=["title"])
    cancel(flow.run_for(row))
    row.save()
    assert (reload_row(row).status, reload_row(row).title) == (flow.approved.value, "edited")


def test_every_kind_of_save_rejects_assigned_status(connect_receiver):
    paper = start_row(PaperFlow, status="review")
    deferred = Paper.objects.only("title").get()
    deferred.status = "approved"

    for save in (
        deferred.save,
        Paper(pk=paper.pk).save,
        partial(Paper.objects.update_or_create, {"status": "approved"}, pk=paper.pk),
    ):
        with pytest.raises(StatusIsTracked):
            save()
    connect_receiver(signals.pre_save, lambda instance, **_: setattr(instance, "status", "approved"), Paper)
    with pytest.raises(StatusIsTracked):
        paper.save()


def test_assigned_status_is_written_only_once():
    paper = Paper.objects.create()
    paper.status = "review"
    paper.save()
    PaperFlow.start(reload_row(paper))
    PaperFlow.approve.send(reload_row(paper))

    paper.save()

    assert reload_row(paper).status == "approved"


def test_body_that_assigns_status_makes_run_stuck():
    class Flow(Review[Sheet]):
        @Review.draft.enter
        def assign_status(self):
            self.item.status = "approved"

    sheet = start_row(Flow)

    with pytest.raises(RunStuck, match="StatusIsTracked|assigned"):
        settle(sheet)
    assert sheet.status == "draft"


def test_ordinary_saves_execute_no_additional_query(django_assert_num_queries):
    paper = start_row(PaperFlow)

    with django_assert_num_queries(3):
        paper.save()
        Paper().save()
        UuidPaper().save()
    assert "save_base" not in vars(Archive)


def test_64_bit_primary_key_is_supported():
    paper = start_row(PaperFlow, pk=2**62 + 1)

    assert PaperFlow.submit.send(paper).item == paper


def test_equivalent_uuid_strings_identify_same_run():
    key = uuid4()
    run = UuidFlow.start(UuidPaper.objects.create(pk=key.hex.upper()))

    assert UuidFlow.start(UuidPaper.objects.get()) == UuidFlow.run_for(UuidPaper(pk=str(key))) == run


@pytest.mark.parametrize("model", [PaperProxy, Thesis])
def test_subclasses_share_one_run_whose_item_has_declared_model(model, drain):
    observed = []

    class Flow(Review[model]):
        @Review.review.enter
        def record_type(self):
            observed.append(type(self.item))

    run = Flow.start(model.objects.create())
    base = Paper.objects.get()

    assert Flow.start(base) == PaperFlow.start(base) == run
    Flow.submit.send(base)
    drain()
    assert (base.status, observed, Run.objects.count()) == ("review", [model], 1)


def test_run_started_on_proxy_accepts_events_on_base_model():
    PaperFlow.start(PaperProxy.objects.create())

    assert PaperFlow.submit.send(Paper.objects.get()).state == "review"
    assert ProxyFlow.run_for(PaperProxy.objects.get()) is None


def test_sibling_models_accept_only_their_own_events():
    thesis, poster = start_row(ThesisFlow, status="review"), start_row(PosterFlow, status="review")

    assert ThesisFlow.available_events(thesis)[-1].name == "defend"
    assert PosterFlow.available_events(poster)[-1].name == "pin"
    assert PosterFlow.available_events(thesis) == []
    with pytest.raises(EventNotAllowed):
        PosterFlow.pin.send(thesis)


def test_models_with_same_abstract_base_have_separate_runs():
    paper, soft = start_row(PaperFlow, pk=5), start_row(workflows.SoftFlow, pk=5)

    PaperFlow.submit.send(paper)

    assert (workflows.SoftFlow.run_for(soft).state, reload_row(soft).status) == ("draft", "draft")


def test_run_of_soft_deleted_row_finishes_and_calls_undos(drain, advance_clock):
    class Flow(Review[SoftPaper]):
        @Review.review.enter
        async def reserve(self):
            async with begin_saga() as saga:
                await saga.run(
                    "hold", partial(workflows.return_value, self.item), undo=workflows.increment_hidden_count
                )
                await sleep(timedelta(days=90))
                saga.complete()

    row = start_row(Flow, status="review")
    drain()
    SoftPaper.objects.update(hidden=True)

    advance_clock(days=31)
    drain()

    run = Flow.run_for(row)
    assert (run.status, run.item.status, run.item.count) == ("failed", "rejected", 100)


@pytest.fixture
def two_workflows():
    class Editing(Review[Sheet]):
        @Review.submit.handler
        def bill(self, data):
            Billing.invoice.send(self.item)

    class Billing(Workflow[Sheet]):
        tracks = "payment"
        unpaid = State(initial=True)
        invoiced = State()
        paid = Success()
        invoice = Event(source=unpaid, target=invoiced)
        pay = Event(source=invoiced, target=paid)

        @invoiced.enter
        def add(self):
            self.item.count += 10

    sheet = start_row(Editing)
    Billing.start(sheet)
    return Editing, Billing, sheet


def test_two_workflows_on_one_row_read_each_others_writes(two_workflows, drain):
    editing, billing, sheet = two_workflows

    editing.submit.send(sheet)
    drain(sheet)

    assert (sheet.status, sheet.payment, sheet.count) == ("review", "invoiced", 11)
    assert editing.run_for(sheet) != billing.run_for(sheet)


def test_stale_save_reverts_neither_of_two_statuses(two_workflows):
    editing, billing, sheet = two_workflows
    editing.submit.send(sheet)
    billing.pay.send(reload_row(sheet))

    sheet.save()

    assert (reload_row(sheet).status, reload_row(sheet).payment) == ("review", "paid")


def test_body_that_saves_item_preserves_other_status(two_workflows, drain, advance_clock):
    _, billing, _ = two_workflows

    class Slow(Review[Sheet]):
        @Review.draft.enter
        async def wait(self):
            await sleep(timedelta(days=1))
            billing.pay.send(reload_row(self.item))
            self.item.title = "saved"
            self.item.save()

    sheet = start_row(Slow)
    billing.start(sheet)
    drain()
    billing.invoice.send(sheet)
    advance_clock(days=2)
    drain(sheet)

    assert (sheet.payment, sheet.title, Slow.run_for(sheet).status) == ("paid", "saved", "waiting")
