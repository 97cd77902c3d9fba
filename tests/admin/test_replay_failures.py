import pytest
from django.contrib.auth.models import Permission

from sagas.models import Compensation, LateResult, Leg
from sagas.testing import RunStuck, settle
from tests.admin.client import StaffClient
from tests.apps.replay_app.effects import external_calls
from tests.support import failing_runs

pytestmark = pytest.mark.django_db


def create_staff_client(*codenames):
    client = StaffClient("-".join(("staff", *codenames)), *codenames)
    client.user.user_permissions.add(Permission.objects.get(content_type__app_label="replay_app", codename="view_case"))
    return client


@pytest.mark.parametrize("page_name", ["overview", "run"])
def test_late_result_is_listed_until_it_is_acknowledged(page_name, operator):
    run, client = failing_runs.create_run_with_late_result(), create_staff_client("retry_run")
    target = run if page_name == "run" else page_name
    viewer_page = create_staff_client().open_page(target)
    assert (viewer_page.get_texts("#late-results tbody th"), viewer_page.buttons) == (["stub_activity"], [])
    assert "stub_activity" not in operator.open_page(target).text  # who cannot view the row

    page = client.open_page(target).submit_form("Acknowledge").submit_form("Acknowledge", reason="Refunded by phone")

    assert "Late result acknowledged: stub_activity staff-retry_run Refunded by phone" in page.get_texts("#history")[0]
    assert client.open_page(target).get_texts("#late-results tbody th") == []
    run.refresh_from_db()
    assert run.status == "cancelled"


def test_late_result_value_needs_view_values():
    run = failing_runs.create_run_with_late_result()
    assert "receipt-17" in create_staff_client("view_values").open_page(run).get_texts("#history")[0]
    assert "receipt-17" not in create_staff_client().open_page(run).html


def test_late_results_are_acknowledged_in_bulk():
    runs = [failing_runs.create_run_with_late_result() for _ in range(2)]
    failing_runs.create_run_with_added_undo()
    runs[0].item.delete()
    client = StaffClient("root", is_superuser=True)
    changelist = client.open_page("overview").follow_link("Show all")
    assert len(changelist.find_all("#result_list tbody tr")) == 2

    changelist.run_action("Acknowledge", Leg.objects.filter(run__in=runs)).submit_form("Acknowledge", reason="Checked")

    assert not LateResult.objects.exists()


def test_retry_reads_current_data_only_if_selected():
    run, client = failing_runs.create_run_with_invalid_read(), create_staff_client("retry_run")
    client.open_page(run).submit_form("Retry").submit_form("Retry", reason="Corrected")
    with pytest.raises(RunStuck, match="five"):
        settle()

    client.open_page(run).submit_form("Retry").submit_form("Retry", reason="Corrected", reread="on")
    settle()

    assert (run.item.status, run.item.count) == ("done", 5)


def test_reread_is_rejected_if_a_recorded_call_would_change():
    run = failing_runs.create_run_with_invalid_read(is_passed_to_step=True)
    form = create_staff_client("retry_run").open_page(run).submit_form("Retry")

    (error,) = form.submit_form("Retry", reason="Corrected", reread="on").get_texts(".errornote")

    run.refresh_from_db()
    assert ('the recorded call "copy"' in error, run.status) == (True, "stuck")


def test_drifted_values_need_view_values():
    run = failing_runs.create_run_with_argument_drift()
    details = create_staff_client("view_values").open_page(run).get_details("#failures")
    assert (details["Recorded value"], details["Replayed value"]) == ("'<b>account-1</b>'", "'account-2'")
    assert "account-" not in create_staff_client("view_traceback").open_page(run).html


@pytest.mark.parametrize("result", [object(), "x" * 200_000], ids=["unrecordable", "oversized"])
def test_retry_of_unrecordable_result_does_not_call_the_activity(result, settings):
    settings.SAGAS = {**settings.SAGAS, "MAX_VALUE_BYTES": 100_000}
    run = failing_runs.create_run_with_unrecordable_result(result)
    page = create_staff_client("retry_run", "fail_activity", "cancel_run").open_page(run)
    assert page.get_texts("#failures h2") == ["The result of the activity “stub_activity” cannot be recorded"]
    assert "its undo is never called" in page.submit_form("Fail activity").text
    assert "unknown" not in page.text + page.submit_form("Cancel run").text
    for button in ("Retry", "Retry activity"):
        form = page.submit_form(button)
        assert "has succeeded, and is not called again" in form.text
        assert "is called again" not in form.text

    form.submit_form("Retry activity", reason="The id is enough")
    settle()

    assert (run.item.status, run.item.text, external_calls) == ("done", "charge-1", ["charge"])


def test_compensation_of_add_undo_has_no_link_to_a_leg():
    failing_runs.create_run_with_added_undo()
    details = create_staff_client().open_page(Compensation.objects.get()).get_details("#content")
    assert ("Leg" in details, details["Undo"]) == (False, "tests.apps.replay_app.effects:write_note")
