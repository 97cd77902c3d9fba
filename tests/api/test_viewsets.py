import re

import pytest
from django.db.models import Value
from rest_framework import serializers, viewsets
from rest_framework.permissions import IsAdminUser
from rest_framework.routers import SimpleRouter
from rest_framework.test import APIRequestFactory

from sagas.api import WorkflowViewSetMixin
from sagas.models import Run
from tests.apps.admin_app.models import Parcel
from tests.apps.tenants.admin import TenantAdmin
from tests.apps.tenants.helpers import create_client, get_error, get_run_url, start_bundle_run, start_claim_run
from tests.apps.tenants.models import Claim, Voucher
from tests.apps.tenants.urls import ClaimViewSet
from tests.apps.tenants.workflows import ClaimFlow, PaymentFlow

ROW_URL = "/api/claims/taxi/"


def test_run_is_found_by_the_viewset_lookup(clerk):
    run = start_claim_run(slug="taxi")
    assert clerk.get(f"{ROW_URL}run/").json() == clerk.get(get_run_url(run)).json()


def test_row_without_a_run_is_reported(clerk):
    Claim.objects.create(slug="taxi")
    assert get_error(clerk.get(f"{ROW_URL}run/")) == (404, "no_run")
    assert get_error(clerk.post(f"{ROW_URL}events/approve/")) == (409, "event_not_allowed")


def test_events_are_validated_held_and_deduplicated(clerk):
    start_claim_run(slug="taxi")
    assert get_error(clerk.post(f"{ROW_URL}events/nothing/")) == (404, "unknown_event")
    assert get_error(clerk.post(f"{ROW_URL}events/reject/")) == (400, "event_invalid")
    assert [clerk.post(f"{ROW_URL}events/confirm/", headers={"Idempotency-Key": "k"}).status_code for _ in "12"] == [
        202
    ] * 2


def test_only_an_ambiguous_request_requires_the_workflow_parameter(clerk):
    run = start_claim_run(slug="taxi")
    PaymentFlow.start(run.item)
    for response in (clerk.get(f"{ROW_URL}run/"), clerk.post(f"{ROW_URL}events/reject/")):
        assert get_error(response) == (400, "ambiguous_workflow")
        assert "tenants.ClaimFlow or tenants.PaymentFlow" in response.json()["detail"]
    assert [event["name"] for event in clerk.get(f"{ROW_URL}run/?workflow=tenants.paymentflow").json()["events"]] == [
        "pay",
        "decline",
        "reject",
    ]
    assert get_error(clerk.get(f"{ROW_URL}run/?workflow=tenants.VoucherFlow")) == (400, "unknown_workflow")
    clerk.post(f"{ROW_URL}events/reject/?workflow=tenants.PaymentFlow")
    clerk.post(f"{ROW_URL}events/approve/")
    assert (run.item.status, run.item.payment) == ("paying", "declined")


PUBLIC_FIELDS = {"state", "status", "visit", "started_at", "entered_at", "finished_at", "undone_at", "events"}


@pytest.fixture(params=["customer", "customer with permissions", "staff without permissions"])
def outsider(request):
    codenames = ("view_claim", "view_values", "view_traceback") if "with " in request.param else ()
    return create_client(*codenames, is_staff=request.param.startswith("staff"))


def test_outsider_gets_only_the_state_and_the_sendable_events(outsider, clerk):
    PaymentFlow.start(Claim.objects.create(slug="taxi"))
    before = outsider.get(f"{ROW_URL}run/").json()
    assert (before["state"], [event["name"] for event in before["events"]]) == ("unpaid", ["pay", "decline"])
    after = outsider.post(f"{ROW_URL}events/decline/").json()
    assert (after["state"], after["status"]) == ("declined", "failed")
    assert set(before) == set(after) == set(outsider.get(f"{ROW_URL}run/").json()) == PUBLIC_FIELDS
    assert clerk.get(f"{ROW_URL}run/").json()["error"] == "payment declined"


def test_rejections_disclose_no_condition_hidden_event_or_other_workflow(outsider):
    start_claim_run(slug="taxi")
    for name in ("bounce", "nothing"):
        assert outsider.post(f"{ROW_URL}events/{name}/").json() == {
            "detail": f"There is no event named '{name}'. Valid names: none.",
            "code": "unknown_event",
        }
    assert outsider.post(f"{ROW_URL}events/approve/").json() == {
        "detail": "You do not have permission to send “Approve”.",
        "code": "event_forbidden",
    }
    assert outsider.post(f"{ROW_URL}events/pay/").json()["detail"] == "“Pay” is not available now."
    for name in ("tenants.VoucherFlow", "tenants.VoucherFlo", "x"):
        detail = outsider.get(f"{ROW_URL}run/?workflow={name}").json()["detail"]
        assert set(re.findall(r"\w+Flow\b", detail.replace(repr(name), ""))) <= {"ClaimFlow", "PaymentFlow"}
        assert "does not identify a workflow" in detail


def test_customer_is_not_told_which_condition_or_run_prevents_a_request():
    start_claim_run(slug="taxi", blocked=True)
    customer = create_client("approve_claim", is_staff=False)
    assert customer.post(f"{ROW_URL}events/approve/").json()["detail"] == "“Approve” is not available now."
    assert customer.delete(ROW_URL).json()["detail"] == "This object is in use, so it cannot be deleted."


def test_rejection_inside_a_handler_is_not_disclosed(monkeypatch):
    def start_paid_claim(self, data):
        ClaimFlow.start(Claim.objects.create(status="paid"))

    PaymentFlow.start(Claim.objects.create(slug="taxi"))
    monkeypatch.setitem(PaymentFlow.workflow_definition.handlers, "pay", start_paid_claim)
    response = create_client(is_staff=False).post(f"{ROW_URL}events/pay/")
    assert response.json() == {"detail": "“Pay” is not available now.", "code": "event_not_allowed"}


def test_mixin_never_calls_a_model_admin(superuser, monkeypatch):
    start_bundle_run(Claim.objects.create(slug="taxi"))
    for name in ("get_queryset", "has_view_permission", "has_change_permission"):
        monkeypatch.setattr(TenantAdmin, name, lambda *args: pytest.fail("The ModelAdmin was called."))
    assert superuser.get(f"{ROW_URL}run/").json()["parent"] is None
    voucher = Voucher.objects.create()
    assert superuser.post(f"{ROW_URL}events/annotate/", {"voucher": str(voucher.pk)}).status_code == 200


def test_viewset_declares_its_own_query_parameters(clerk, monkeypatch):
    start_claim_run(slug="taxi")
    assert get_error(clerk.get(f"{ROW_URL}run/?region=eu")) == (400, "invalid")
    monkeypatch.setattr(ClaimViewSet, "workflow_query_params", ["region"])
    assert clerk.get(f"{ROW_URL}run/?region=eu").status_code == 200
    assert clerk.post(f"{ROW_URL}events/approve/?region=eu").status_code == 200


@pytest.mark.django_db(transaction=True)
def test_create_is_atomic(clerk, monkeypatch):
    def save_and_reject(self, serializer):
        ClaimFlow.start(serializer.save())
        raise serializers.ValidationError("The lines are invalid.")

    monkeypatch.setattr(ClaimViewSet, "perform_create", save_and_reject)
    assert clerk.post("/api/claims/", {"slug": "taxi"}).status_code == 400
    assert (Claim.objects.count(), Run.objects.count()) == (0, 0)


def test_read_only_viewset_gains_no_create_route():
    class ReadOnlyViewSet(WorkflowViewSetMixin, viewsets.ReadOnlyModelViewSet):
        pass

    assert SimpleRouter().get_method_map(ReadOnlyViewSet, {"get": "list", "post": "create"}) == {"get": "list"}


def test_viewset_object_permissions_apply(clerk, monkeypatch):
    class IsUnblocked(IsAdminUser):
        def has_object_permission(self, request, view, obj):
            return not obj.blocked

    monkeypatch.setattr(ClaimViewSet, "permission_classes", [IsUnblocked])
    start_claim_run(slug="taxi", blocked=True)
    assert (
        get_error(clerk.get(f"{ROW_URL}run/"))
        == get_error(clerk.post(f"{ROW_URL}events/rework/"))
        == (403, "permission_denied")
    )


def test_stale_update_does_not_change_the_status(clerk):
    run = start_claim_run(slug="taxi")
    old = clerk.get(ROW_URL).json()
    ClaimFlow.approve.send(run.item)
    for send, note in ((clerk.patch, "patched"), (clerk.put, "put")):
        assert send(ROW_URL, {**old, "note": note}).json()["status"] == "paying"
        assert (run.item.status, run.item.note) == ("paying", note)


def test_patch_preserves_a_concurrent_transition(clerk, monkeypatch):
    run = start_claim_run(slug="taxi")

    def approve_then_save(self, serializer):
        ClaimFlow.approve.send(run.item)
        serializer.save()

    monkeypatch.setattr(ClaimViewSet, "perform_update", approve_then_save)
    assert clerk.patch(ROW_URL, {"note": "edited"}).status_code == 200
    assert (run.item.status, run.item.note) == ("paying", "edited")


def test_deleting_a_row_with_a_live_run_is_a_conflict(clerk):
    start_claim_run(slug="taxi")
    assert get_error(clerk.delete(ROW_URL)) == (409, "protected")


def test_viewset_errors_keep_their_format(clerk):
    start_claim_run(slug="taxi")
    assert list(clerk.patch(ROW_URL, {"slug": "no spaces"}).json()) == ["slug"]


def test_client_cannot_set_the_status_of_a_new_row(clerk):
    created = clerk.post("/api/claims/", {"slug": "taxi", "status": "paying", "payment": "settled"})
    assert (created.status_code, created.json()["status"]) == (201, "")
    assert Claim.objects.values_list("status", "payment").get() == ("", "")


class ParcelSerializer(serializers.ModelSerializer):
    class Meta:
        model = Parcel
        fields = ("name", "stage")


class PlainParcelSerializer(serializers.Serializer):
    name = serializers.CharField()
    step = serializers.IntegerField(source="stage")

    def create(self, validated_data):
        return Parcel.objects.create(**validated_data)


class ParcelViewSet(WorkflowViewSetMixin, viewsets.ModelViewSet):
    queryset = Parcel.objects.all()

    def get_serializer(self, **kwargs):
        return super().get_serializer(many=isinstance(kwargs["data"], list), **kwargs)


@pytest.mark.parametrize("serializer", [ParcelSerializer, PlainParcelSerializer])
@pytest.mark.parametrize("many", [False, True])
def test_new_row_without_a_column_default_gets_the_initial_state(serializer, many):
    data = {"name": "Books", "stage": 2, "step": 2}
    request = APIRequestFactory().post("/", [data] if many else data, format="json")
    assert ParcelViewSet.as_view({"post": "create"}, serializer_class=serializer)(request).status_code == 201
    assert Parcel.objects.get().stage == 1


def test_conditions_receive_the_queryset_annotations(clerk, monkeypatch):
    run = start_claim_run(slug="taxi")
    rows = Claim.objects.annotate(is_small=Value(True))
    monkeypatch.setattr(ClaimViewSet, "queryset", rows)
    monkeypatch.setattr(
        TenantAdmin,
        "get_queryset",
        lambda self, request: rows.all() if self.model is Claim else self.model.objects.all(),
    )
    monkeypatch.setattr(ClaimFlow.workflow_definition.events["approve"], "conditions", [lambda claim: claim.is_small])
    for url in (f"{ROW_URL}run/", get_run_url(run)):
        assert clerk.get(url).json()["events"][0]["name"] == "approve"


def test_event_can_move_the_row_out_of_the_viewset_queryset(clerk, monkeypatch):
    start_claim_run(slug="taxi")
    monkeypatch.setattr(ClaimViewSet, "queryset", Claim.objects.filter(status="review"))
    assert [event["name"] for event in clerk.post(f"{ROW_URL}events/approve/").json()["events"]] == ["confirm"]
