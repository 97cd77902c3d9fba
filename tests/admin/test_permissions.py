import pytest

from sagas import cancel
from sagas.access import visibility
from sagas.admin.changelists import TableAdmin
from sagas.models import BulkOperation, Compensation, HistoryEntry, Join, Leg, Run
from sagas.testing import settle
from tests.admin.client import StaffClient, get_run, get_status
from tests.admin.factories import create_submitted_claim, create_tour, get_booking
from tests.apps.admin_app.admin import TeamAdmin
from tests.apps.admin_app.models import Booking, Claim, Excursion, Parcel
from tests.apps.admin_app.workflows import BookingFlow, ClaimFlow, ExcursionFlow, PaymentFlow

SECTION = ("inbox", "overview", "run", "leg", "join", "compensation")


def create_anonymous_client():
    nobody = StaffClient("nobody")
    nobody.client.logout()
    return nobody


USERS = {
    "anonymous": create_anonymous_client,
    "not staff": lambda: StaffClient("customer", "change_claim", "approve_claim", is_staff=False),
    "no permission": lambda: StaffClient("unprivileged_user"),
    "view only": lambda: StaffClient("reader", "view_claim"),
    "without the event's permission": lambda: StaffClient("author", "change_claim"),
    "other team": lambda: StaffClient("southerner", "change_claim", "approve_claim", team="south"),
    "permitted": lambda: StaffClient("approver", "view_claim", "approve_claim"),
}
ENTRY_POINTS = {
    "row": lambda staff, claim: staff.open_page(claim),
    "run page": lambda staff, claim: staff.open_page(get_run(claim)),
    "inbox": lambda staff, claim: staff.open_page("inbox"),
    "bulk": lambda staff, claim: staff.open_page(Claim).run_action("Approve", [claim]),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("role", USERS)
def test_every_entry_point_accepts_event_only_from_permitted_user(clerk, role, entry_point):
    claim = create_submitted_claim()
    _, url, fields = ENTRY_POINTS[entry_point](clerk, claim).get_form("Approve")
    staff = USERS[role]()
    BulkOperation.objects.update(actor_key=staff.user.pk)
    assert staff.post_form(url, fields).status < 500
    accepted = HistoryEntry.objects.filter(name="approve").count()
    assert (get_status(claim), accepted) == (("approved", 1) if role == "permitted" else ("review", 0))


@pytest.mark.parametrize("role", [name for name in USERS if name != "without the event's permission"])
def test_start_requires_change_permission_on_visible_row(clerk, role):
    _, url, fields = clerk.open_page(Claim.objects.create(title="Taxi")).get_form("Start")
    assert USERS[role]().post_form(url, fields).status < 500
    assert not Run.objects.exists()


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_nothing_changes_on_get_or_without_a_csrf_token(clerk, entry_point):
    claim = create_submitted_claim()
    _, url, fields = ENTRY_POINTS[entry_point](clerk, claim).get_form("Approve")
    assert clerk.get(url).status in (200, 405)
    assert clerk.send_request("post", url, {**fields, "csrfmiddlewaretoken": ""}).status == 403
    assert get_status(claim) == "review"


def test_buttons_and_actions_are_offered_only_to_permitted_users(viewer):
    claim, author = create_submitted_claim(), StaffClient("author", "change_claim")
    assert (viewer.open_page(claim).buttons, viewer.open_page(Claim).get_texts("option")) == ([], [])
    assert author.open_page(claim).buttons == ["Reject", "Send back", "Annotate"]
    assert author.open_page(Claim).get_texts("option")[1:] == [
        "Submit",
        "Correct by 100%",
        "Reject",
        "Send back",
        "Annotate",
    ]


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_superuser_cannot_send_non_manual_event(superuser, entry_point):
    claim = create_submitted_claim()
    _, url, fields = ENTRY_POINTS[entry_point](superuser, claim).get_form("Approve")
    ClaimFlow.approve.send(claim)
    url = url.replace("/approve/", "/pay_out/").replace("_visit=2", "_visit=3")
    BulkOperation.objects.update(action="sagas:admin_app.ClaimFlow:pay_out")
    assert superuser.post_form(url, fields).status == 403
    assert "Pay out" not in superuser.open_page(claim).buttons + superuser.open_page(Claim).get_texts("option")
    assert get_status(claim) == "approved"


def test_callable_permission_is_evaluated_for_each_row(db):
    ann = StaffClient("ann", "view_parcel")
    rows = [Parcel.objects.create(name=name, stage=1) for name in ("ann", "bob")]
    for row in rows:
        PaymentFlow.start(row)
    done = ann.open_page(Parcel).run_action("<i>Pay</i> (admin_app.PaymentFlow)", rows).submit_form("<i>Pay</i>")
    assert "You may not send" in done.text
    assert dict(Parcel.objects.values_list("name", "payment")) == {"ann": "paid", "bob": "unpaid"}


def test_section_is_forbidden_without_view_permission(db):
    unprivileged_user, run = StaffClient("unprivileged_user"), get_run(create_submitted_claim())
    assert {unprivileged_user.open_page(name).status for name in SECTION} == {403}
    assert unprivileged_user.open_page(run).status == 404
    assert not unprivileged_user.get("/admin/").find_all(".app-sagas")


def test_another_teams_runs_are_in_no_list_count_or_page(other_team_user, operator):
    create_tour("Secret", "undo"), create_submitted_claim("Secret")
    create_tour("Ours", team="south")
    for name in SECTION:
        assert "Secret" not in other_team_user.open_page(name).html
    assert "Secret" in operator.open_page("run").html
    assert other_team_user.open_page("overview").get_texts(".sagas-totals strong") == ["0", "4", "0", "0"]
    assert other_team_user.open_page("overview").get_texts(".sagas-badges a") == []
    assert other_team_user.open_page("run").get_texts(".paginator") == ["4 runs"]
    secret = Run.objects.get(status="stuck")
    assert other_team_user.open_page("run", q=str(secret.id)).get_texts(".field-render_row") == []
    assert other_team_user.open_page("leg", run=secret.id).get_texts(".field-render_label") == []
    for record in [secret, *(model.objects.filter(run=secret).first() for model in (Leg, Join, Compensation))]:
        assert (other_team_user.open_page(record).status, operator.open_page(record).status) == (404, 200)


def test_section_is_empty_for_a_team_with_no_rows(other_team_user):
    create_tour()
    assert {other_team_user.open_page(name).status for name in SECTION} == {200}
    assert "No run has started yet." in other_team_user.open_page("overview").text


def test_hidden_child_or_parent_is_not_named_or_linked(operator, other_team_user):
    row = create_tour()
    hotel = get_booking(row, "Hotel")
    Booking.objects.filter(pk=hotel.pk).update(team="south", title="Secret")
    for page in (
        operator.open_page(row),
        operator.open_page(get_run(row)),
        operator.open_page(Leg.objects.get(label="hotel")),
    ):
        assert "hotel" in page.text
        assert "Secret" not in page.html
        assert str(get_run(hotel).id) not in page.html
    assert "Part of" not in other_team_user.open_page(get_run(hotel)).text


def test_per_row_view_permission_applies_in_section(clerk, monkeypatch):
    secret, _ = create_submitted_claim("Secret"), create_submitted_claim("Plain")
    monkeypatch.setattr(TeamAdmin, "has_view_permission", lambda self, request, obj=None: obj != secret)
    for name in ("inbox", "overview", "run"):
        text = clerk.open_page(name).text
        assert ("Plain" in text, "Secret" in text) == (True, False)
    assert clerk.open_page(get_run(secret)).status == 404


def test_values_and_tracebacks_require_separate_permissions(viewer):
    claim = create_submitted_claim()
    ClaimFlow.annotate.send(claim, data={"note": "private-note"})
    fine, stuck = get_run(create_tour()), get_run(create_tour("Stuck", "charge"))
    targets = [fine, stuck, get_run(claim), stuck.item, *Leg.objects.filter(label="deposit"), *SECTION]

    def find_secrets(staff):
        html = "".join(staff.open_page(target).html for target in targets)
        return [secret for secret in ("receipt-4711", "private-note", "most recent call last") if secret in html]

    assert find_secrets(viewer) == []
    assert find_secrets(StaffClient("a", "view_tour", "view_claim", "view_values")) == ["receipt-4711", "private-note"]
    assert find_secrets(StaffClient("b", "view_tour", "view_claim", "view_traceback")) == ["most recent call last"]


def test_lists_cannot_be_filtered_by_redacted_fields(viewer):
    assert viewer.open_page("leg", value__contains="4711").status == 400
    assert viewer.open_page("run", error__contains="password").status == 400


def test_message_of_hidden_child_is_on_no_page(operator):
    booking = Booking.objects.create(title="Seat")
    excursion = Excursion.objects.create(title="Caves", booking=booking)
    ExcursionFlow.start(excursion)
    settle()
    BookingFlow.refuse.send(booking)
    settle()
    run = get_run(excursion)

    def count_pages_with_message():
        pages = [operator.open_page(target) for target in (excursion, run, *run.legs.all())]
        return sum("no room" in page.html for page in [*pages, pages[0].follow_link("History")])

    assert count_pages_with_message() == 5
    Booking.objects.update(team="south")
    assert count_pages_with_message() == 0
    assert operator.open_page(excursion).get_texts(".sagas-causes li")[0] == "“seat” failed"


@pytest.mark.parametrize(("max_key_count", "suffix"), [(1000, ""), (3, "+")])
def test_per_row_view_permission_applies_to_counts(viewer, monkeypatch, max_key_count, suffix):
    for title in ("Plain", "Plain", "Secret", "Secret"):
        create_submitted_claim(title)
    for title in ("Plain", "Secret"):
        cancel(get_run(create_submitted_claim(title)))
    create_tour("Secret", "body")
    monkeypatch.setattr(TeamAdmin, "has_view_permission", lambda self, request, obj=None: str(obj) != "Secret")
    monkeypatch.setattr(visibility, "MAX_KEY_COUNT", max_key_count)
    monkeypatch.setattr(TableAdmin, "list_per_page", 2)
    page = viewer.open_page("overview")
    assert page.get_texts(".sagas-totals strong") == ["0", f"2{suffix}", "0", "0"]
    assert (page.get_texts(".sagas-badges a"), page.get_texts("#causes a")) == (["Withdrawn 1"], [])
    assert viewer.open_page("run").get_texts(".paginator span") == ["3 runs"]
    statistics = viewer.get(f"{page.url}admin_app.ClaimFlow/")
    assert "Withdrawn 1 100%" in statistics.get_texts("#outcomes tbody tr")
    assert ("cover only" in statistics.text) == bool(suffix)
