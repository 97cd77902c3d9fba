from uuid import UUID

import pytest
from django.contrib import admin
from django.db.models.signals import pre_save

from sagas import cancel, condition, restart
from sagas.admin import WorkflowAdminMixin
from sagas.models import HistoryEntry, Run
from sagas.testing import settle
from tests.admin.client import StaffClient, get_run, get_status
from tests.admin.factories import create_draft_claim, create_submitted_claim, create_tour, get_booking
from tests.apps.admin_app.models import Claim, Directory, Meter, Parcel, Voucher
from tests.apps.admin_app.workflows import BookingFlow, ClaimFlow


def get_panel_text(page):
    return page.get_texts(".sagas-panel")[0]


def get_sent_events(row):
    return list(HistoryEntry.objects.filter(run=get_run(row), kind="event").values_list("name", "actor_name"))


def test_panel_shows_state_accepted_events_timer_and_buttons(clerk):
    page = clerk.open_page(create_submitted_claim())
    assert "In review Waiting since" in get_panel_text(page)
    assert "One of the events Approve, Reject, Send back, Annotate" in get_panel_text(page)
    assert "Expire in 4 days, 23 hours" in get_panel_text(page)
    assert page.buttons == ["Approve", "Reject", "Send back", "Annotate"]


def test_button_sends_its_event_as_the_user_and_returns_to_the_row(clerk):
    claim = create_submitted_claim()
    before = clerk.open_page(claim, _changelist_filters="team=north")
    after = before.submit_form("Approve")
    assert (get_status(claim), get_sent_events(claim)[-1]) == ("approved", ("approve", "clerk"))
    assert (after.url, after.messages, after.buttons) == (before.url, "“Approve” was sent to Taxi.", [])


def test_event_whose_condition_fails_has_no_button(clerk):
    assert "Approve" not in clerk.open_page(create_submitted_claim(amount=5000)).buttons


def test_parent_links_the_rows_that_it_waits_for_and_they_link_back(clerk):
    row = create_tour()
    BookingFlow.confirm.send(get_booking(row, "Coach"))
    settle()
    page = clerk.open_page(row)
    assert "1 of 2 among 3 times out in 2 days" in get_panel_text(page)
    assert "A pause until" in get_panel_text(page)
    assert "Coach" not in get_panel_text(page)
    child = page.follow_link("Hotel for Lakes")
    assert child.buttons == ["Confirm", "Refuse"]
    assert child.follow_link("Lakes").url == page.url


def test_start_button_is_idempotent(clerk):
    page = clerk.open_page(Claim.objects.create(title="Taxi"))
    assert page.buttons == ["Start"]
    assert page.submit_form("Start").buttons == ["Submit", "Correct by 100%"]
    assert "had already started" in page.submit_form("Start").messages
    assert Run.objects.get().actor == clerk.user


@pytest.mark.parametrize("status", ["paid", "undeclared"])
def test_unstartable_row_has_no_start_button_and_stale_button_reports_reason(clerk, status):
    claim = Claim.objects.create(title="Taxi")
    old = clerk.open_page(claim)
    Claim.objects.update(status=status)
    assert clerk.open_page(claim).buttons == []
    assert status in old.submit_form("Start").messages
    assert not Run.objects.exists()


def test_event_with_form_opens_form_and_shows_field_errors(clerk):
    claim = create_submitted_claim()
    rejected = clerk.open_page(claim).submit_form("Reject").submit_form("Reject", reason="  ")
    assert (rejected.get_texts(".errorlist"), get_status(claim)) == (["This field is required."], "review")
    rejected.submit_form("Reject", reason="No receipt")
    assert get_status(claim) == "rejected"


def test_handler_errors_are_shown_with_submitted_values(clerk):
    rude = clerk.open_page(create_submitted_claim()).submit_form("Annotate").submit_form("Annotate", note="rude")
    assert rude.get_texts(".errorlist") == ["Be polite."]
    sealed = (
        clerk.open_page(create_submitted_claim("Sealed"))
        .submit_form("Annotate")
        .submit_form("Annotate", note="a long note")
    )
    assert sealed.get_texts(".errornote") == ["Nothing was sent: This claim is sealed."]
    assert sealed.get_form("Annotate")[2]["note"] == "a long note"


def test_model_form_has_initial_values_of_row(clerk):
    form = clerk.open_page(create_draft_claim(amount=70)).submit_form("Correct by 100%")
    assert form.get_form("Correct by 100%")[2]["amount"] == "70"
    form.submit_form("Correct by 100%", amount="140")
    assert Claim.objects.get().amount == 140


def test_double_click_counts_once(clerk):
    form = clerk.open_page(create_submitted_claim()).submit_form("Annotate")
    form.submit_form("Annotate", note="once")
    assert "had already been sent" in form.submit_form("Annotate", note="once").messages
    assert Claim.objects.get().notes == "once"


def test_page_of_earlier_visit_cannot_send_event(clerk):
    claim = create_submitted_claim()
    page = clerk.open_page(claim)
    form = page.submit_form("Reject")
    ClaimFlow.revise.send(claim)
    ClaimFlow.submit.send(claim)
    assert "has changed" in page.submit_form("Approve").messages
    assert "has changed" in page.submit_form("Reject").get_texts(".sagas-notice")[0]
    kept = form.submit_form("Reject", reason="Typed with care")
    assert "has changed" in kept.get_texts(".errornote")[0]
    assert "Typed with care" in kept.html
    assert get_status(claim) == "review"


@pytest.mark.parametrize("query", ["", "?_visit=", "?_visit=two", "?_visit=²", "?_visit=" + "9" * 5000])
def test_event_without_valid_visit_is_rejected(clerk, query):
    claim = create_submitted_claim()
    _, url, fields = clerk.open_page(claim).get_form("Approve")
    assert "changed nothing" in clerk.send_request("post", url.partition("?")[0] + query, fields).messages
    assert get_status(claim) == "review"


def test_stale_change_form_saves_edit_without_reverting_status(clerk):
    claim = create_submitted_claim()
    page = clerk.open_page(claim)
    assert "status" not in page.get_form("Save")[2]
    ClaimFlow.approve.send(claim)
    page.submit_form("Save", title="Night taxi", status="review")
    assert Claim.objects.values_list("title", "status").get() == ("Night taxi", "approved")


def test_event_between_the_forms_read_and_its_save_is_not_overwritten(clerk):
    claim = create_submitted_claim()

    def approve_meanwhile(**kwargs):
        pre_save.disconnect(approve_meanwhile, Claim)
        ClaimFlow.approve.send(claim)

    pre_save.connect(approve_meanwhile, Claim)
    clerk.open_page(claim).submit_form("Save", title="Night taxi")
    assert Claim.objects.values_list("title", "status").get() == ("Night taxi", "approved")


def test_button_leaves_a_concurrent_edit_intact(clerk):
    page = clerk.open_page(create_submitted_claim())
    Claim.objects.update(title="Edited elsewhere")
    page.submit_form("Approve")
    assert Claim.objects.values_list("title", "status").get() == ("Edited elsewhere", "approved")


def test_invalid_change_form_evaluates_conditions_for_stored_row_and_is_marked_unsaved(clerk):
    page = clerk.open_page(create_submitted_claim()).submit_form("Save", title="", amount="5000")
    assert "Approve" in page.buttons
    assert "data-unsaved" in page.find_all(".sagas-panels")[0].attrs


@pytest.mark.parametrize(
    ("model", "key"), [(Voucher, UUID(int=2**127 + 0xABC)), (Meter, 2**63 - 1), (Directory, "a/b_2F?c #ü")]
)
def test_every_primary_key_type_supports_start_events_and_search(superuser, model, key):
    row = model.objects.create(pk=key)
    page = superuser.open_page(row).submit_form("Start")
    assert page.follow_link("Run details and history").follow_link(f"Open the {model.__name__.lower()}").buttons == [
        "Close"
    ]
    assert len(superuser.open_page("run", q=f" {key} ").find_all("#result_list tbody tr")) == 1
    assert "1 accepted" in superuser.open_page(model).run_action("Close", [row]).submit_form("Close").text
    assert "has already been sent" in page.submit_form("Close").messages
    assert get_status(row) == "closed"


def test_uuid_without_hyphens_finds_same_run(superuser):
    row = Voucher.objects.create()
    superuser.open_page(row).submit_form("Start")
    assert superuser.get(f"/admin/admin_app/voucher/{row.pk.hex.upper()}/change/").submit_form("Close").buttons == []
    assert len(superuser.open_page("run", q=row.pk.hex.upper()).find_all("#result_list tbody tr")) == 1


def test_each_tracked_field_has_panel_with_escaped_labels(superuser):
    page = superuser.get("/admin/admin_app/parcel/add/").submit_form("Save", name="root", _continue="1")
    assert page.get_texts(".sagas-panel h2") == ["Stage", "Payment"]
    page = page.submit_form("Start admin_app.PaymentFlow")
    assert page.buttons == ["Deliver", "<i>Pay</i>"]
    assert not page.find_all("i")
    page.submit_form("<i>Pay</i>")
    assert Parcel.objects.values_list("stage", "payment").get() == (1, "paid")


def test_status_column_is_sortable_and_marks_stuck_run(superuser):
    create_tour("First"), create_tour("Second", "body")
    page = superuser.open_page(type(create_tour("Third")), o="2.1")
    assert page.get_texts(".field-status") == ["Booking", "Booking Stuck", "Booking"]
    assert "sorted" in page.find_all("thead .column-status")[0].attrs["class"]


def test_list_filters_by_state(superuser):
    create_draft_claim("Bus"), create_submitted_claim("Taxi")
    assert superuser.open_page(Claim).follow_link("In review").get_texts(".field-title") == ["Taxi"]
    assert superuser.open_page(Parcel, stage__exact="many").url.endswith("?e=1")
    assert superuser.open_page(Claim, status__exact="\0").url.endswith("?e=1")


def test_delete_of_row_with_live_run_is_rejected_with_link_to_run(superuser):
    claim = create_submitted_claim()
    for page in (
        superuser.open_page(claim).follow_link("Delete"),
        superuser.open_page(Claim).run_action("Delete selected claims", [claim]),
    ):
        assert "The run of Taxi, which is in the state “In review”. Wait until it finishes, or cancel it" in page.text
        assert page.follow_link("Taxi").buttons[-1] == "Cancel run"
    assert superuser.post_form(f"/admin/admin_app/claim/{claim.pk}/delete/", {"post": "yes"}).status == 200
    assert Claim.objects.exists()


def test_next_url_on_other_host_is_ignored(clerk):
    _, url, fields = clerk.open_page(create_submitted_claim()).get_form("Approve")
    response = clerk.client.post(f"{url}&_next=//elsewhere.invalid/", fields)
    assert response.url.startswith("/admin/admin_app/claim/")


def test_user_of_one_model_needs_no_other_permission_for_its_buttons(db):
    claim = create_draft_claim()
    StaffClient("author", "change_claim").open_page(claim).submit_form("Submit")
    assert get_status(claim) == "review"


def test_checks_report_editable_status_and_untracked_model():
    class Editable(WorkflowAdminMixin, admin.ModelAdmin):
        list_display = ("pk", "status")
        list_editable = ("status",)

    class Untracked(WorkflowAdminMixin, admin.ModelAdmin):
        pass

    assert [error.id for error in Editable(Claim, admin.site).check()] == ["sagas.admin.E001"]
    assert [error.id for error in Untracked(HistoryEntry, admin.site).check()] == ["sagas.admin.W001"]


def test_panel_says_why_events_are_unavailable(clerk, viewer, monkeypatch):
    claim = create_submitted_claim(amount=5000)

    def get_reasons(user):
        return user.open_page(claim).get_texts(".sagas-unavailable li")

    assert get_reasons(clerk) == ["Approve The amount is over the limit of 1,000."]
    assert get_reasons(viewer) == ["Approve, Reject, Send back, Annotate You do not have permission."]
    monkeypatch.setattr(ClaimFlow.workflow_definition.events["approve"], "conditions", [lambda row: False])
    assert get_reasons(clerk) == ["Approve The conditions of “Approve” are not met."]


def test_condition_without_label_is_a_type_error():
    with pytest.raises(TypeError, match="takes a label"):
        condition(lambda row: True)


def poll_panels(page):
    return page.staff.get(page.find_all("#sagas-panels")[0].attrs["data-refresh-url"])


def test_polled_panel_offers_no_event_for_data_that_the_form_does_not_show(clerk):
    claim = create_submitted_claim()
    page = clerk.open_page(claim)
    assert poll_panels(page).buttons == page.buttons
    ClaimFlow.revise.send(claim)
    ClaimFlow.submit.send(claim)
    outdated = poll_panels(page)
    assert outdated.buttons == []
    assert outdated.find_all(".sagas-banner a")[0].attrs["href"] == page.url


def test_polled_panel_offers_events_after_system_transition_unless_row_changed(clerk):
    claim = create_submitted_claim()
    page = clerk.open_page(claim)
    restart(get_run(claim))
    assert poll_panels(page).buttons == page.buttons
    Claim.objects.update(amount=900)
    assert poll_panels(page).buttons == []


def test_panel_of_hidden_row_cannot_be_polled(clerk):
    page = clerk.open_page(create_submitted_claim())
    Claim.objects.update(team="south")
    assert poll_panels(page).status == 404


def test_history_page_of_row_includes_its_events(clerk):
    claim = create_submitted_claim()
    clerk.open_page(claim).submit_form("Save", title="Night taxi")
    page = clerk.open_page(claim).submit_form("Approve").follow_link("History")
    assert page.get_texts("#history .sagas-label") == ["Event: Approve", "Event: Submit", "Started"]
    assert "In review → Approved clerk" in page.get_texts("#history tbody tr")[0]
    assert "Changed Title." in page.get_texts("#change-history")[0]


def test_rejected_delete_names_parent_that_may_undo_row(superuser):
    coach = get_booking(create_tour(), "Coach")
    BookingFlow.confirm.send(coach)
    settle()
    page = superuser.open_page(coach).follow_link("Delete")
    assert "The run of Lakes, which may still have to undo Coach for Lakes." in page.text
    assert "Cancel run" in page.follow_link("Lakes").buttons


def test_start_url_opened_after_login_starts_nothing_and_says_so(clerk):
    page = clerk.open_page(Claim.objects.create(title="Taxi"))
    after_login = clerk.get(page.get_form("Start")[1])
    assert (after_login.url, after_login.buttons) == (page.url, ["Start"])
    assert "Nothing was started" in after_login.messages


def test_rejected_delete_does_not_suggest_cancelling_a_cancelled_run(superuser):
    tour = create_tour()
    cancel(get_run(tour))
    reasons = superuser.open_page(tour).follow_link("Delete").get_texts("#deleted-objects li")
    assert "The run of Lakes, which has ended but still has work to undo or cancel. Wait until it finishes." in reasons
