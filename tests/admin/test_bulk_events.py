from datetime import timedelta

import pytest
import time_machine
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.utils import timezone

from sagas.admin import bulk
from sagas.enums import BodyStatus
from sagas.models import BulkItem, BulkOperation, HistoryEntry, Run
from sagas.services import bulk as bulk_service
from sagas.testing import settle
from tests.admin.client import get_run, get_status
from tests.admin.factories import create_draft_claim, create_submitted_claim
from tests.apps.admin_app.models import Claim
from tests.apps.admin_app.workflows import ClaimFlow


def get_results(page):
    return {
        row.get_texts("th")[0]: " ".join(row.get_texts("td")).strip()
        for row in page.find_all(".sagas-results tbody tr")
    }


def test_bulk_event_confirms_once_and_reports_result_of_each_row(superuser):
    ready = [create_submitted_claim(f"ready {number}") for number in range(30)]
    early = [create_draft_claim(f"early {number}") for number in range(15)]
    idle = [Claim.objects.create(title=f"idle {number}") for number in range(5)]
    form = superuser.open_page(Claim).run_action("Reject", ready + early + idle)
    assert "This applies to 30 of the 50 selected rows." in form.text

    form = form.submit_form("Reject", reason="")
    assert form.get_texts(".errorlist") == ["This field is required."]
    assert not Claim.objects.filter(status="rejected").exists()

    done = form.submit_form("Reject", reason="Over budget")
    assert "30 accepted, 20 skipped." in done.text
    assert get_results(done) == {
        **{row.title: "Accepted" for row in ready},
        **{row.title: "Skipped “Reject” is not possible in the state “Draft”." for row in early},
        **{row.title: "Skipped It has no run of this workflow." for row in idle},
    }
    # A double click, a reload and the Back button all show the same result.
    for page in (form.submit_form("Reject", reason="Over budget"), superuser.get(done.url), superuser.get(form.url)):
        assert (page.url, get_results(page)) == (done.url, get_results(done))
    rejections = HistoryEntry.objects.filter(name="reject")
    assert sorted(rejections.values_list("run__object_id", "actor_name")) == sorted((str(r.pk), "root") for r in ready)
    latest = superuser.open_page(get_run(ready[0])).get_texts("#history tbody tr")[0]
    assert "Event: Reject In review → Rejected root" in latest
    assert "Over budget" in latest


def test_row_that_changed_after_the_confirmation_was_shown_is_skipped(clerk):
    rows = again, gone, late, fine = (
        create_submitted_claim("again"),
        create_submitted_claim("gone"),
        Claim(title="late"),
        create_submitted_claim("fine"),
    )
    late.save()
    form = clerk.open_page(Claim).run_action("Approve", rows)
    ClaimFlow.revise.send(again)
    ClaimFlow.submit.send(again)
    ClaimFlow.start(late)
    ClaimFlow.submit.send(late)
    Claim.objects.filter(pk=gone.pk).update(team="south")
    results = get_results(form.submit_form("Approve"))
    assert [get_status(row) for row in rows] == ["review", "review", "review", "approved"]
    assert "has changed" in results["again"]
    assert "started after" in results["late"]
    assert "may no longer see it" in results["gone"]


def test_rejection_or_exception_in_one_row_does_not_affect_other_rows(clerk, caplog):
    rows = [create_submitted_claim(title) for title in ("First", "Sealed", "Broken", "Last")]
    results = get_results(clerk.open_page(Claim).run_action("Annotate", rows).submit_form("Annotate", note="seen"))
    assert list(Claim.objects.order_by("pk").values_list("notes", flat=True)) == ["seen", "", "", "seen"]
    assert results["Sealed"] == "Skipped This claim is sealed."
    assert "unexpected error" in results["Broken"]
    assert "RuntimeError: a bug" in caplog.text


def test_failed_condition_is_given_as_the_reason(clerk):
    claim = create_submitted_claim(amount=5000)
    page = clerk.open_page(Claim).run_action("Approve", [claim])
    assert get_results(page) == {"Taxi": "Will be skipped The amount is over the limit of 1,000."}


def test_selection_above_limit_is_truncated_with_notice(clerk, monkeypatch):
    monkeypatch.setattr(bulk, "MAX_SELECTION_SIZE", 2)
    rows = [create_submitted_claim() for _ in range(3)]
    form = clerk.open_page(Claim, status__exact="review").run_action("Approve", rows[:1], select_across="1")
    assert "One action takes at most 2 rows." in form.text
    assert form.submit_form("Approve").follow_link("Back to the list").get_texts(".field-status") == ["In review"]


def test_operation_belongs_to_its_user_and_expires(clerk, superuser):
    claim = create_submitted_claim()
    form = clerk.open_page(Claim).run_action("Approve", [claim])
    assert (superuser.get(form.url).status, superuser.post_form(form.url, {}).status) == (404, 404)
    assert clerk.get(form.url.replace("/claim/", "/booking/")).status == 404
    with time_machine.travel(timezone.now() + timedelta(days=8)):
        assert form.submit_form("Approve").status == 404
        clerk.open_page(Claim).run_action("Approve", [claim])
    assert (BulkOperation.objects.count(), BulkItem.objects.count(), get_status(claim)) == (1, 1, "review")


def test_permission_is_checked_again_when_the_operation_is_applied(clerk):
    claim = create_submitted_claim()
    form = clerk.open_page(Claim).run_action("Approve", [claim])
    clerk.user.user_permissions.filter(codename="approve_claim").delete()
    assert (form.submit_form("Approve").status, get_status(claim)) == (403, "review")


def test_expired_session_returns_to_the_confirmation_after_login(clerk):
    claim = create_submitted_claim()
    clerk.user.set_password("secret")
    clerk.user.save()
    clerk.client.force_login(clerk.user)
    form = clerk.open_page(Claim).run_action("Approve", [claim])
    Session.objects.all().delete()
    page = form.submit_form("Approve").submit_form("Log in", username="clerk", password="secret")
    assert get_status(claim) == "review"
    assert "1 accepted, 0 skipped." in page.submit_form("Approve").text


def test_interrupted_operation_can_be_applied_again(clerk, monkeypatch):
    rows = [create_submitted_claim(title) for title in ("First", "Second", "Third")]
    form = clerk.open_page(Claim).run_action("Annotate", rows)
    deliver = bulk_service._deliver

    def exit_at_second_row(batch, locked_run, request):
        if locked_run.row.title == "Second":
            raise SystemExit
        return deliver(batch, locked_run, request)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(bulk_service, "_deliver", exit_at_second_row)
        form.submit_form("Annotate", note="seen")
    page = clerk.get(form.url)
    assert "3 accepted, 0 skipped." in page.submit_form("Annotate", note="seen").text
    assert list(Claim.objects.values_list("notes", flat=True)) == ["seen"] * 3


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"is_body_stuck": True}, "“Approve” is not possible until the stuck run is retried."),
        ({"cancelling_count": 1}, "“Approve” is not possible until earlier work has been undone."),
    ],
)
def test_run_that_is_stuck_or_unwinding_before_its_first_pass_is_given_as_the_reason(clerk, fields, expected):
    claim = create_submitted_claim()
    Run.objects.update(body_status=BodyStatus.NOT_STARTED, **fields)
    assert get_results(clerk.open_page(Claim).run_action("Approve", [claim])) == {"Taxi": f"Will be skipped {expected}"}


@pytest.fixture
def use_small_pages(monkeypatch):
    monkeypatch.setattr(bulk, "PAGE_SIZE", 2)
    monkeypatch.setattr(bulk_service, "BATCH_SIZE", 2)


@pytest.mark.usefixtures("use_small_pages")
def test_large_selection_is_applied_once_by_background_run_with_progress(clerk):
    rows = [create_submitted_claim(title) for title in ("First", "Second", "Sealed", "Moved", "Last")]
    form = clerk.open_page(Claim).run_action("Annotate", rows)
    assert "5 rows are selected. This applies to 2 of the first 2." in form.text
    assert form.submit_form("Annotate", note="").get_texts(".errorlist") == ["This field is required."]

    for _ in range(2):  # a double click
        progress = form.submit_form("Annotate", note="seen")
    assert "0 of 5 rows have been processed." in progress.text
    assert progress.find_all("progress")[0].attrs["max"] == "5"
    assert clerk.client.get(form.url)["Refresh"] == "2"
    ClaimFlow.revise.send(rows[3])
    settle()

    done = clerk.get(form.url)
    assert "3 accepted, 2 skipped." in done.text
    assert set(get_results(done)) == {"Sealed", "Moved"}
    assert list(Claim.objects.order_by("pk").values_list("notes", flat=True)) == ["seen", "seen", "", "", "seen"]
    assert list(HistoryEntry.objects.filter(name="annotate").values_list("actor_name", flat=True)) == ["clerk"] * 3


@pytest.mark.usefixtures("use_small_pages")
@pytest.mark.parametrize("is_active", [True, False])
def test_background_repair_applies_only_while_its_user_is_active(superuser, is_active):
    runs = [get_run(create_submitted_claim()) for _ in range(3)]
    superuser.open_page(Run).run_action("Cancel run", runs).submit_form("Cancel run", reason="Duplicate")
    User.objects.update(is_active=is_active)

    settle()

    assert Run.objects.filter(status="cancelled", outcome_reason="Duplicate").count() == 3 * is_active
    assert not BulkItem.objects.filter(is_processed=False).exists()
