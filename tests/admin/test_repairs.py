from datetime import timedelta

import pytest
from django.db.models import F
from django.urls import reverse

from sagas import restart
from sagas.models import Compensation, HistoryEntry, Job, Leg
from sagas.testing import settle
from tests.admin.client import get_run, get_status
from tests.admin.factories import clear_failure_mode, create_submitted_claim, create_tour
from tests.support.worker_utils import create_stuck_undo_activity, retry_and_lease_attempt

# The failure mode, the button, the kind of the history entry, and the run's status after the repair.
CASES = [
    ("body", "Retry", "retried", "waiting"),
    ("body", "Restart", "restarted", "waiting"),
    ("body", "Cancel run", "cancelled", "cancelled"),
    ("charge", "Retry activity", "retried", "waiting"),
    ("charge", "Fail activity", "activity_failed", "failed"),
    ("undo", "Retry undo", "retried", "failed"),
    ("undo", "Skip undo", "undo_skipped", "failed"),
]


def get_history(row, kind):
    return list(HistoryEntry.objects.filter(run=get_run(row), kind=kind).values_list("actor_name", "reason"))


@pytest.mark.parametrize(("failure_mode", "button", "kind", "status"), CASES)
def test_repair_is_confirmed_needs_a_reason_and_is_recorded(operator, failure_mode, button, kind, status):
    row = create_tour(failure_mode=failure_mode)
    clear_failure_mode(row)
    form = operator.open_page(get_run(row)).submit_form(button).submit_form(button, reason=" ")
    assert (form.get_texts(".errorlist"), get_run(row).status) == (["This field is required."], "stuck")
    page = form.submit_form(button, reason="Checked <b>by phone</b>")
    settle()
    assert get_run(row).status == status
    assert get_history(row, kind) == [("operator", "Checked <b>by phone</b>")]
    assert any("operator Checked <b>by phone</b>" in entry for entry in page.get_texts("#history tbody tr"))
    repeated = form.submit_form(button, reason="Checked <b>by phone</b>")
    assert (repeated.get_texts(".errornote"), "had already been applied" in repeated.messages) == ([], True)
    back = operator.get(form.url)
    assert (back.get_texts(".errornote"), back.find_all(".sagas-form")) == ([], [])
    assert "Checked <b>by phone</b>" in back.get_texts("#history")[0]
    assert len(get_history(row, kind)) == 1


@pytest.mark.parametrize(("failure_mode", "button", "kind", "status"), CASES)
def test_bulk_repair_reports_result_of_each_row(operator, failure_mode, button, kind, status):
    rows = [create_tour("One", failure_mode), create_tour("Two", failure_mode)]
    model = Leg if "activity" in button else Compensation if "undo" in button else None
    if model:
        selected = [
            *model.objects.filter(status="stuck"),
            model.objects.filter(run=get_run(create_tour("Fine"))).first(),
        ]
    else:
        finished = create_submitted_claim()
        operator.open_page(get_run(finished)).submit_form("Cancel run").submit_form("Cancel run", reason="Duplicate")
        selected = [get_run(row) for row in [*rows, finished]]
    form = operator.open_page(type(selected[0])).run_action(button, selected).submit_form(button)
    assert "This applies to 2 of the 3" in form.text
    assert form.get_texts(".errorlist") == ["This field is required."]
    for row in rows:
        clear_failure_mode(row)
    assert "2 accepted, 1 skipped." in form.submit_form(button, reason="Deployed a fix").text
    settle()
    assert [(get_run(row).status, get_history(row, kind)) for row in rows] == [
        (status, [("operator", "Deployed a fix")])
    ] * 2


@pytest.mark.parametrize(("failure_mode", "button", "kind", "status"), CASES)
def test_repair_requires_permission_and_visible_run(
    operator, viewer, other_team_user, failure_mode, button, kind, status
):
    row = create_tour(failure_mode=failure_mode)
    _, url, fields = operator.open_page(get_run(row)).submit_form(button).get_form(button)
    model = Leg if "activity" in button else Compensation if "undo" in button else type(get_run(row))
    _, bulk_url, selection = (
        operator.open_page(model).run_action(button, model.objects.filter(status="stuck")).get_form(button)
    )
    assert viewer.open_page(get_run(row)).buttons == []
    assert viewer.post_form(url, {**fields, "reason": "x"}).status == 403
    assert viewer.post_form(bulk_url, {**selection, "reason": "x"}).status == 404
    assert other_team_user.post_form(url, {**fields, "reason": "x"}).status == 404
    assert other_team_user.post_form(bulk_url, {**selection, "reason": "x"}).status == 404
    operator.user.groups.clear()
    assert "0 accepted" in operator.post_form(bulk_url, {**selection, "reason": "x"}).text
    assert (get_run(row).status, get_history(row, kind)) == ("stuck", [])


def test_restart_lists_the_steps_that_it_would_repeat_until_it_is_forced(operator):
    row = create_tour()
    rejected = operator.open_page(get_run(row)).submit_form("Restart").submit_form("Restart", reason="Wrong dates")
    assert "“make-coach”, “make-hotel”, “make-guide”" in rejected.get_texts(".errornote")[0]
    rejected.submit_form("Restart", reason="Wrong dates", force="on")
    assert get_history(row, "restarted") == [("operator", "Wrong dates")]


def test_confirmation_from_an_earlier_visit_cannot_cancel(operator):
    claim = create_submitted_claim()
    form = operator.open_page(get_run(claim)).submit_form("Cancel run")
    restart(get_run(claim))
    assert "has changed" in form.submit_form("Cancel run", reason="Too old").get_texts(".errornote")[0]
    assert get_status(claim) == "review"


def test_long_attempt_is_listed_in_overview_and_can_be_abandoned(operator, viewer, other_team_user):
    row, overview_url = create_tour(failure_mode="charge"), reverse("admin:sagas_overview_changelist")
    job = retry_and_lease_attempt(get_run(row))
    assert not operator.get(overview_url).find_all("#long-attempts")
    Job.objects.update(leased_at=F("leased_at") - timedelta(minutes=2))
    assert not other_team_user.get(overview_url).find_all("#long-attempts")
    assert "Abandon attempt" not in viewer.get(overview_url).follow_link(job.name).buttons

    form = operator.get(overview_url).follow_link(job.name).submit_form("Abandon attempt")
    form.submit_form("Abandon attempt", reason="No response")

    assert get_history(row, "abandoned") == [("operator", "No response")]
    assert not Job.objects.filter(lease_token=job.lease_token).exists()
    assert not operator.get(overview_url).find_all("#long-attempts")
    assert "had already been applied" in form.submit_form("Abandon attempt", reason="A second click").messages


def test_long_attempt_of_undo_can_be_abandoned(superuser):
    job = retry_and_lease_attempt(run := create_stuck_undo_activity())
    Job.objects.update(leased_at=F("leased_at") - timedelta(minutes=2))

    page = superuser.get(reverse("admin:sagas_overview_changelist")).follow_link(job.name)
    page.submit_form("Abandon attempt").submit_form("Abandon attempt", reason="No response")

    assert (run.history.filter(kind="abandoned").count(), Job.objects.get().lease_token) == (1, "")
