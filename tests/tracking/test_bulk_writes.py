"""Writes of the status that do not go through an ordinary ``save()``."""

import json
from contextlib import suppress

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import connection
from django.db.models import Case, F, Value, When
from django.http import HttpResponse
from django.urls import path
from rest_framework import generics
from rest_framework.serializers import CharField, ModelSerializer

from sagas import StatusIsTracked, cancel, once
from sagas.testing import RunStuck
from tests.apps.services_app.models import Paper, PaperProxy, Sheet, Thesis, UuidPaper
from tests.apps.services_app.workflows import ConcurrentFlow, PaperFlow, Review, UuidFlow
from tests.apps.tracking_app.models import Ticket
from tests.support.run_utils import REVIEW_WORKFLOWS, create_row, reload_row, start_row

pytestmark = pytest.mark.django_db
parametrize_workflows = pytest.mark.parametrize("flow", REVIEW_WORKFLOWS, ids=lambda flow: flow.__name__)


@parametrize_workflows
def test_update_of_status_is_rejected_only_while_run_is_live(flow):
    row = start_row(flow)
    rows = type(row).objects.all()

    with pytest.raises(StatusIsTracked, match="Send an event"):
        rows.update(status=flow.approved.value, title="edited")
    assert rows.values_list("status", "title").get() == (flow.draft.value, "")
    cancel(flow.run_for(row))

    assert rows.update(status=flow.approved.value) == 1


@pytest.mark.parametrize(
    "update",
    [
        lambda: PaperProxy.objects.update(status="approved"),
        lambda: Thesis.objects.update(status="approved", subject="art"),
        lambda: Paper.objects.filter(status="draft", thesis__subject="").distinct().update(status="approved"),
        lambda: Paper.objects.select_for_update().order_by("title").update(status=F("title")),
        lambda: Paper.objects.annotate(new_status=Value("approved")).update(status=F("new_status")),
    ],
    ids=["proxy", "child model", "join", "expression", "annotation"],
)
def test_update_is_rejected_for_every_kind_of_queryset(update):
    PaperFlow.start(Thesis.objects.create())

    with pytest.raises(StatusIsTracked):
        update()

    assert Thesis.objects.values_list("status", "subject").get() == ("draft", "")


def test_update_that_changes_no_live_status_is_allowed(django_assert_num_queries):
    live, other = start_row(PaperFlow), create_row(PaperFlow)

    with django_assert_num_queries(1):
        assert Paper.objects.update(title="edited") == 2
    assert Paper.objects.filter(pk=other.pk).update(status="review") == 1
    assert Paper.objects.update(status=Case(When(pk=other.pk, then=Value("approved")), default=F("status"))) == 2
    assert Paper.objects.none().update(status="approved") == 0

    assert [reload_row(row).status for row in (live, other)] == ["draft", "approved"]


def test_step_cannot_update_status_of_its_own_run(drain):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        def update_status(self):
            once("update", lambda: Sheet.objects.filter(pk=self.item.pk).update(status="approved"))

    sheet = start_row(Flow)
    with suppress(RunStuck):
        drain()

    assert (Flow.run_for(sheet).failure.code, reload_row(sheet).status) == ("status_is_tracked", "draft")


def test_rejected_bulk_update_writes_no_batch_and_transaction_remains_usable():
    rows = [create_row(PaperFlow), start_row(PaperFlow)]
    for row in rows:
        row.status, row.title = "approved", "edited"

    with pytest.raises(StatusIsTracked):
        Paper.objects.bulk_update(rows, ["status", "title"], batch_size=1)
    assert set(Paper.objects.values_list("status", "title")) == {("draft", "")}
    rows[1].status = "draft"

    assert Paper.objects.bulk_update(objs=rows, fields=["status", "title"]) == 2


@pytest.mark.parametrize("unique_field", ["pk", "reference"])
def test_upsert_is_rejected_only_if_it_changes_live_status(unique_field):
    key = {unique_field: getattr(Ticket.objects.create(reference="A"), unique_field)}

    def upsert(status, title):
        Ticket.objects.bulk_create(
            iter([Ticket(**key, status=status, title=title), Ticket(status="closed", title="new")]),
            update_conflicts=True,
            update_fields=["status", "title"],
            unique_fields=[unique_field] if connection.features.supports_update_conflicts_with_target else None,
        )

    with pytest.raises(StatusIsTracked):
        upsert("closed", "rejected")
    assert Ticket.objects.values_list("status", "title").get() == ("open", "")
    upsert("open", "accepted")

    assert set(Ticket.objects.values_list("status", "title")) == {("open", "accepted"), ("closed", "new")}


# ConcurrentTransitionMixin itself rejects a fixture whose status differs from the stored one.
@pytest.mark.parametrize("flow", [flow for flow in REVIEW_WORKFLOWS if flow is not ConcurrentFlow])
def test_loaddata_preserves_live_status_and_loads_other_columns(flow, tmp_path):
    row = start_row(flow, title="dumped")
    model = type(row)
    rows = [each.objects.get() for each in (*model._meta.all_parents, model)]
    (fixture := tmp_path / "rows.json").write_text(serializers.serialize("json", rows))
    flow.submit.send(row)
    model.objects.update(title="edited")

    call_command("loaddata", fixture, verbosity=0)
    assert model.objects.values_list("status", "title").get() == (flow.review.value, "dumped")
    cancel(flow.run_for(row))
    call_command("loaddata", fixture, verbosity=0)

    assert model.objects.get().status == flow.draft.value


def test_new_instance_cannot_overwrite_live_status():
    uuid_paper, paper = start_row(UuidFlow), start_row(PaperFlow)

    UuidPaper(pk=uuid_paper.pk, status="approved").save(force_update=True)
    Thesis(id=paper.pk, status="approved").save()

    assert [reload_row(row).status for row in (uuid_paper, paper)] == ["draft", "draft"]


class PaperSerializer(ModelSerializer):
    class Meta:
        model, fields = Paper, ("status", "title")


class DeclaredFieldSerializer(PaperSerializer):
    status = CharField()


def assign_status(request, pk):
    Paper.objects.filter(pk=pk).update(status=json.loads(request.body)["status"])
    return HttpResponse()


def build_view(serializer_class):
    return generics.UpdateAPIView.as_view(
        queryset=Paper.objects.all(), serializer_class=serializer_class, permission_classes=()
    )


urlpatterns = [
    path("generated/<int:pk>/", build_view(PaperSerializer)),
    path("declared/<int:pk>/", build_view(DeclaredFieldSerializer)),
    path("view/<int:pk>/", assign_status),
]


@pytest.mark.urls(__name__)
@pytest.mark.parametrize("prefix", ["generated", "declared", "view"])
def test_request_that_writes_live_status_is_a_bad_request(client, prefix):
    live, other = start_row(PaperFlow), create_row(PaperFlow)

    def patch_status(row, status):
        return client.patch(f"/{prefix}/{row.pk}/", {"status": status}, content_type="application/json")

    responses = [patch_status(live, "approved"), patch_status(live, "draft"), patch_status(other, "approved")]

    assert [response.status_code for response in responses] == [400, 200, 200]
    assert [reload_row(row).status for row in (live, other)] == ["draft", "approved"]
    if prefix == "generated":
        assert responses[0].data["status"][0].code == "status_is_tracked"


def test_serializer_validator_is_not_part_of_migrations():
    assert "validators" not in Paper._meta.get_field("status").deconstruct()[3]
