"""Every interface, tested with every kind of user."""

from functools import partial

import pytest
from django.contrib.admin import ModelAdmin
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from sagas.actors import get_user_key
from sagas.api.urls import urlpatterns
from sagas.models import BulkOperation, HistoryEntry
from tests.apps.tenants.admin import TenantAdmin
from tests.apps.tenants.helpers import (
    API_URL,
    EDIT_PERMISSIONS,
    REPAIR_PERMISSIONS,
    VIEW_PERMISSIONS,
    build_client,
    create_stuck_run,
    create_user,
    get_run_url,
    start_bundle_run,
    start_claim_run,
)
from tests.apps.tenants.models import Claim
from tests.apps.tenants.workflows import ClaimFlow

pytestmark = [pytest.mark.django_db, pytest.mark.urls("tests.apps.tenants.urls")]

ALL_PERMISSIONS = (*EDIT_PERMISSIONS, *REPAIR_PERMISSIONS)
USERS = {
    "anonymous": lambda: None,
    "non-staff": partial(create_user, is_staff=False),
    "non-staff with permissions": partial(create_user, *ALL_PERMISSIONS, is_staff=False),
    "inactive": partial(create_user, *ALL_PERMISSIONS, is_active=False),
    "staff with no permission": create_user,
    "view-only": partial(create_user, *VIEW_PERMISSIONS),
    "editor": partial(create_user, "change_claim", "change_bundle"),
    "other tenant": partial(create_user, *ALL_PERMISSIONS, tenant="b"),
    "permitted": partial(create_user, *ALL_PERMISSIONS),
}
REASON = {"reason": "why"}


def get_admin_url(name, *args):
    return reverse(f"admin:{name}", args=args)


def build_form_request(url, **data):
    return url, {"data": data, "format": "multipart"}


def build_panel_request(run, event):
    return build_form_request(f"{get_admin_url('tenants_claim_sagas_send', run.id, event)}?_visit={run.visit}")


def build_inbox_request(run, event):
    return build_form_request(f"{get_admin_url('sagas_run_send', run.id, event)}?_visit={run.visit}")


def build_operation_request(url_name, model_label, action, object_id, run, **data):
    """A stored selection belongs to one user, so the URL is a function of the user."""

    def create_operation(user):
        fields = {"model_label": model_label, "action": action, "created_at": timezone.now()}
        operation = BulkOperation.objects.create(actor_key=get_user_key(user), **fields)
        operation.items.create(object_id=object_id, selected_run_id=run.id, visit=run.visit)
        return get_admin_url(url_name, operation.id)

    return build_form_request(create_operation, **data)


def build_bulk_request(run, event):
    action = f"sagas:{run.workflow}:{event}"
    return build_operation_request("tenants_claim_sagas_bulk", "tenants.claim", action, run.object_id, run)


def build_rest_request(run, event):
    return get_run_url(run, f"events/{event}/"), {}


def build_viewset_request(run, event):
    return f"/api/claims/{run.item.slug}/events/{event}/", {}


EVENT_REQUEST_BUILDERS = [
    build_panel_request,
    build_inbox_request,
    build_bulk_request,
    build_rest_request,
    build_viewset_request,
]


def get_permitted_users(url, options):
    """Return the names of the users whose POST writes history. Each request is rolled back."""
    before, permitted_names = HistoryEntry.objects.count(), set()
    for name, get_user in USERS.items():
        with transaction.atomic():
            user = get_user()
            assert build_client(user).post(url(user) if callable(url) else url, **options).status_code < 500
            if HistoryEntry.objects.count() != before:
                permitted_names.add(name)
            transaction.set_rollback(True)
    return permitted_names


@pytest.mark.parametrize("interface", EVENT_REQUEST_BUILDERS)
def test_sending_an_event_requires_its_permission(interface):
    # The project's viewset does not require staff status.
    expected = {"permitted", "non-staff with permissions"} if interface is build_viewset_request else {"permitted"}
    assert get_permitted_users(*interface(start_claim_run(), "approve")) == expected


@pytest.mark.parametrize("interface", EVENT_REQUEST_BUILDERS)
def test_no_user_can_send_a_non_manual_event(interface):
    assert get_permitted_users(*interface(start_claim_run(), "bounce")) == set()


@pytest.mark.parametrize(
    "interface", [build_panel_request, build_inbox_request, build_bulk_request, build_rest_request]
)
def test_no_user_can_send_an_event_to_a_hidden_row(interface):
    assert get_permitted_users(*interface(start_claim_run(secret=True), "approve")) == set()


@pytest.mark.parametrize("interface", ["admin", "rest"])
def test_starting_requires_the_change_permission(interface):
    url = get_admin_url("tenants_claim_sagas_start") if interface == "admin" else f"{API_URL}runs/"
    request = build_form_request(url, workflow=ClaimFlow.workflow_definition.name, object_id=Claim.objects.create().pk)
    assert get_permitted_users(*request) == {"editor", "permitted"}


@pytest.mark.parametrize("interface", ["admin", "bulk", "rest"])
@pytest.mark.parametrize(
    ("function", "table", "action", "suffix"),
    [
        ("quote", "run", "cancel", "cancel/"),
        ("quote", "run", "retry", "retry/"),
        ("quote", "run", "restart", "restart/"),
        ("charge", "leg", "retry_activity", "legs/{}/retry/"),
        ("charge", "leg", "fail_activity", "legs/{}/fail/"),
        ("release", "compensation", "retry_undo", "compensations/{}/retry/"),
        ("release", "compensation", "skip_undo", "compensations/{}/skip/"),
    ],
)
def test_repair_requires_its_permission(interface, function, table, action, suffix):
    run = create_stuck_run(function)
    key = run.id if table == "run" else run.legs.get().id
    requests = {
        "admin": build_form_request(
            f"{get_admin_url(f'sagas_{table}_repair', key, action)}?_visit={run.visit}", **REASON
        ),
        "bulk": build_operation_request(f"sagas_{table}_sagas_bulk", f"sagas.{table}", action, str(key), run, **REASON),
        "rest": (get_run_url(run, suffix.format(key)), {"data": REASON}),
    }
    assert get_permitted_users(*requests[interface]) == {"permitted"}


def test_run_is_visible_only_to_viewers_of_its_tenant():
    claim = Claim.objects.create()
    parent = start_bundle_run(claim)
    run = ClaimFlow.run_for(claim)
    viewers, actors = {"view-only", "editor", "permitted"}, {"editor", "permitted"}
    expected = {
        get_admin_url("sagas_run_changelist"): viewers,
        get_admin_url("sagas_run_change", parent.id): viewers,
        get_admin_url("tenants_claim_change", claim.pk): viewers,
        get_admin_url("sagas_inbox_changelist"): actors,
        f"{API_URL}runs/": viewers,
        get_run_url(run): viewers,
        get_run_url(parent, "legs/"): viewers,
        f"{API_URL}inbox/": actors,
        f"/api/claims/{claim.slug}/run/": viewers,
    }
    clients = {name: build_client(user()) for name, user in USERS.items()}
    for url, readers in expected.items():
        results = {name for name, client in clients.items() if str(run.id).encode() in client.get(url).content}
        assert results == readers, url


@pytest.mark.parametrize("name", ["anonymous", "inactive", "non-staff with permissions"])
def test_every_endpoint_requires_active_staff(name):
    run, client = start_claim_run(), build_client(None)
    client.force_authenticate(USERS[name]())
    for route in urlpatterns:
        if route.name.startswith("work-item") and name.startswith("non-staff"):
            continue  # work items are for any active user
        url = reverse(f"sagas-api:{route.name}", kwargs=dict.fromkeys(route.pattern.converters, run.id))
        assert {client.get(url).status_code, client.post(url).status_code} == {403}, url


@pytest.mark.parametrize(
    "interface", [build_panel_request, build_inbox_request, build_bulk_request, build_rest_request]
)
def test_row_hidden_from_viewers_is_hidden_from_editors(interface, monkeypatch):
    monkeypatch.setattr(TenantAdmin, "has_change_permission", ModelAdmin.has_change_permission)
    run = start_claim_run(secret=True)
    assert get_permitted_users(*interface(run, "approve")) == set()
    page = build_client(create_user(*ALL_PERMISSIONS)).get(get_admin_url("tenants_claim_change", run.object_id))
    assert (page.status_code, str(run.id).encode() in page.content) == (200, False)
