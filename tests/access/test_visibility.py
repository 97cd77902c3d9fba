"""The runs that a request may see, and the inbox."""

import pytest
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.sites import all_sites
from django.contrib.auth.backends import BaseBackend
from django.db.models import Count

from sagas import access
from sagas.access import inbox, visibility
from sagas.admin.changelists import TableAdmin
from sagas.models import Run
from sagas.queries import pagination
from tests.apps.tenants.admin import TenantAdmin
from tests.apps.tenants.helpers import (
    API_URL,
    EDIT_PERMISSIONS,
    VIEW_PERMISSIONS,
    build_request,
    create_client,
    create_user,
    fetch_all_pages,
    get_run_url,
    start_bundle_run,
    start_claim_run,
)
from tests.apps.tenants.models import Bundle, Claim, Docket, GiftVoucher, Memo, Voucher
from tests.apps.tenants.workflows import ClaimFlow, DocketFlow, GiftFlow, MemoFlow, VoucherFlow


class UnblockedAdmin(ModelAdmin):
    def get_queryset(self, request):
        return super().get_queryset(request).filter(blocked=False)


class NotePermissionBackend(BaseBackend):
    def has_perm(self, user_obj, perm, obj=None):
        return perm == "tenants.approve_claim" and getattr(obj, "note", "") == user_obj.username


@pytest.fixture(autouse=True, params=["by key", "by subquery"])
def key_strategy(request, monkeypatch):
    if request.param == "by subquery":
        monkeypatch.setattr(visibility, "MAX_KEY_COUNT", 0)


@pytest.fixture
def second_site():
    site = AdminSite(name="second")
    site.register(Claim, UnblockedAdmin)
    yield site
    all_sites.discard(site)


def get_runs_visible_to(user, site=None):
    """Also assert that the SQL condition and the per-row check agree."""
    request = build_request(user)
    seen = set(access.get_visible_runs(request, site))
    assert seen == {run for run in Run.objects.all() if access.can_view_run(request, run, site)}
    return seen


def get_page_runs(page):
    return [entry.run for entry in page.entries]


def test_each_tenant_sees_its_own_runs_for_each_key_type():
    def runs(tenant, number):
        return {
            start_claim_run(pk=2**62 + number, tenant=tenant),
            start_claim_run(pk=number, tenant=tenant),
            VoucherFlow.start(Voucher.objects.create(tenant=tenant)),
            GiftFlow.start(GiftVoucher.objects.create(tenant=tenant)),
            DocketFlow.start(Docket.objects.create(code=f"x/{number}", tenant=tenant)),
            # The other tenant's claim has this key.
            DocketFlow.start(Docket.objects.create(code=str(3 - number), tenant=tenant)),
        }

    own, other = runs("a", 1), runs("b", 2)
    assert get_runs_visible_to(create_user(*VIEW_PERMISSIONS)) == own
    assert get_runs_visible_to(create_user(*VIEW_PERMISSIONS, tenant="b")) == other
    assert get_runs_visible_to(create_user(is_superuser=True)) == own | other


def test_model_without_an_admin_requires_only_the_view_permission():
    memo, _ = MemoFlow.start(Memo.objects.create(tenant="b")), start_claim_run()
    assert get_runs_visible_to(create_user("view_memo")) == get_runs_visible_to(create_user("change_memo")) == {memo}
    assert get_runs_visible_to(create_user("view_values")) == set()


def test_no_query_is_executed_unless_rows_are_hidden(django_assert_num_queries):
    request = build_request(create_user("view_memo"))
    request.user.get_all_permissions()
    with django_assert_num_queries(0):
        assert str(access.get_visible_runs(request).query).count("SELECT") == 1


def test_site_argument_overrides_other_admin_sites(second_site):
    both, blocked, foreign = start_claim_run(), start_claim_run(blocked=True), start_claim_run(tenant="b")
    user = create_user(*VIEW_PERMISSIONS)
    assert get_runs_visible_to(user, second_site) == {both, foreign}
    assert get_runs_visible_to(user) == {both}
    second_site.has_permission = lambda request: False
    assert get_runs_visible_to(user) == {both, blocked}


def test_site_without_the_model_falls_back_to_other_sites(second_site):
    VoucherFlow.start(Voucher.objects.create(tenant="b"))
    assert get_runs_visible_to(create_user(*VIEW_PERMISSIONS), second_site) == set()


def test_rows_are_fetched_once_for_each_workflow(django_assert_num_queries):
    runs = [start_claim_run(), start_claim_run(), VoucherFlow.start(Voucher.objects.create())]
    expected, request = {run.id: run.item for run in runs}, build_request(create_user(*VIEW_PERMISSIONS))
    request.user.get_all_permissions()
    with django_assert_num_queries(2):
        assert access.get_visible_rows(request, runs) == expected


def test_inbox_paginates_runs_with_equal_entry_times():
    ClaimFlow.start_many([Claim.objects.create(status=status) for status in ["review", "paying"] * 3])
    Run.objects.update(entered_at=Run.objects.first().entered_at)
    Run.objects.filter(id=Run.objects.order_by("id")[2].id).update(status="stuck")
    request = build_request(create_user(*EDIT_PERMISSIONS))
    first = inbox.get_inbox_page(request, limit=3)
    second = inbox.get_inbox_page(request, first.next_cursor, limit=3)
    assert (get_page_runs(first) + get_page_runs(second), second.next_cursor) == (
        list(Run.objects.order_by("id")),
        None,
    )


def test_inbox_reads_a_bounded_number_of_runs_for_each_page(monkeypatch):
    monkeypatch.setattr(inbox, "READ_AHEAD", 3)
    expected_run = [start_claim_run(blocked=number < 6) for number in range(7)][-1]
    request = build_request(create_user("view_claim", "approve_claim"))
    first = inbox.get_inbox_page(request, limit=1)
    assert first.entries == []
    assert get_page_runs(inbox.get_inbox_page(request, first.next_cursor, limit=1)) == [expected_run]


def test_inbox_skips_states_without_permitted_events(monkeypatch):
    monkeypatch.setattr(inbox, "READ_AHEAD", 1)
    expected_run = [start_claim_run(status="paying" if number < 6 else "review") for number in range(7)][-1]
    assert get_page_runs(inbox.get_inbox_page(build_request(create_user("view_claim", "approve_claim")), limit=1)) == [
        expected_run
    ]


def test_inbox_applies_object_permissions(settings):
    settings.AUTHENTICATION_BACKENDS = [*settings.AUTHENTICATION_BACKENDS, f"{__name__}.NotePermissionBackend"]
    _, mine = start_claim_run(), start_claim_run(note="ann")
    assert get_page_runs(inbox.get_inbox_page(build_request(create_user("view_claim", username="ann")))) == [mine]


def test_unknown_action_raises_key_error():
    with pytest.raises(KeyError):
        access.has_action_permission(create_user(), "cancle")


class CountingAdmin(ModelAdmin):
    def get_queryset(self, request):
        return super().get_queryset(request).annotate(bundles=Count("bundle"))

    def has_view_permission(self, request, obj=None):
        return obj is None or not obj.bundles


def test_each_admin_receives_rows_from_its_own_queryset(second_site):
    second_site.unregister(Claim)
    second_site.register(Claim, CountingAdmin)
    unbundled, bundled = start_claim_run(), start_claim_run()
    Bundle.objects.create().claims.add(bundled.item)
    user = create_user(*EDIT_PERMISSIONS)
    for site in (second_site, None):
        assert list(access.get_visible_rows(build_request(user), [unbundled, bundled], site)) == [unbundled.id]
        assert get_page_runs(inbox.get_inbox_page(build_request(user), site=site)) == [unbundled]


def test_get_queryset_is_called_once_for_each_request(clerk, monkeypatch):
    run, calls, get_queryset = start_bundle_run(), [], TenantAdmin.get_queryset
    monkeypatch.setattr(
        TenantAdmin, "get_queryset", lambda self, request: calls.append(self) or get_queryset(self, request)
    )
    for url in ("/admin/sagas/overview/", "/admin/sagas/run/", f"{API_URL}runs/", get_run_url(run)):
        calls.clear()
        assert clerk.get(url).status_code == 200
        assert [admin.model for admin in calls].count(Bundle) == 1


@pytest.mark.parametrize("old", ["a_first", "payment", "z_last"])
@pytest.mark.parametrize("status", ["waiting", "stuck"])
def test_inbox_finds_runs_that_store_a_former_state_name(old, status, monkeypatch):
    monkeypatch.setattr(inbox, "READ_AHEAD", 1)
    expected_run = [start_claim_run(status="paying" if number < 6 else "review") for number in range(7)][-1]
    Run.objects.update(state=old, status=status)
    client = create_client("view_claim", "approve_claim")
    (results,) = client.get(f"{API_URL}inbox/?limit=1").json()["results"]
    assert (results["id"], results["state"]) == (str(expected_run.id), "review")
    assert client.get(get_run_url(expected_run)).json()["state"] == "review"


@pytest.mark.parametrize(("recent", "picked"), [(0, 100), (3, 100), (3, 1), (5, 4), (100, 100)])
def test_status_filter_finds_old_matches(clerk, monkeypatch, recent, picked):
    monkeypatch.setattr(pagination, "RECENT", recent)
    monkeypatch.setattr(pagination, "PICKED", picked)
    monkeypatch.setattr(TableAdmin, "list_per_page", 2)
    # Lower case is the clerk's tenant; "f" has failed.
    runs = [(kind, start_claim_run(tenant="a" if kind.islower() else "b")) for kind in "ffFwffFFFFfwwWwwfw"]
    Run.objects.filter(id__in=[run.id for kind, run in runs if kind in "fF"]).update(status="failed")
    expected = [run.id for kind, run in reversed(runs) if kind == "f"]
    results = fetch_all_pages(clerk, f"{API_URL}runs/?status=failed&workflow=tenants.ClaimFlow&limit=2")
    assert [each["id"] for each in results] == [str(key) for key in expected]
    query, pages = "?status__exact=failed&workflow=tenants.ClaimFlow", []
    while query:
        changelist = clerk.get(f"/admin/sagas/run/{query}").context["cl"]
        pages.append([run.id for run in changelist.result_list])
        query = changelist.older_url
    assert pages == [expected[:2], expected[2:4], expected[4:]]
