from datetime import timedelta

import pytest

from sagas.models import Occurrence, Run, Schedule
from sagas.testing import settle
from tests.admin.client import StaffClient, get_url
from tests.apps import functions_app
from tests.apps.functions_app.workflows import calls, return_later, withdraw
from tests.support.pseudo_locale import activate_pseudo_locale, crawl_pages, find_untranslated

LIST_URL = "/admin/sagas/schedule/"
DETAIL_URL = f"{LIST_URL}tests.reconcile/change/"


@pytest.fixture
def manager():
    return StaffClient("manager", "view_function_runs", "manage_schedules", "view_values", "cancel_run")


@pytest.fixture
def viewer():
    return StaffClient("viewer", "view_function_runs")


def test_run_page_shows_call_and_result_only_with_permissions(manager, viewer):
    started = withdraw.using(key="<b>first</b>").start(21)
    settle()

    page = manager.open_page(started)
    assert page.get_texts("h1")[-1] == "withdraw <b>first</b>"
    assert page.get_texts("#call dd") == ["functions_app.withdraw(21)", "21"]
    assert page.get_texts("#timeline code") == ["42"]
    assert (
        viewer.open_page(started).get_texts("#call dd") == viewer.open_page(started).get_texts("#timeline code") == []
    )
    assert len(viewer.open_page(Run).find_all("#result_list tbody tr")) == 2
    other = StaffClient("other", "view_claim")
    assert (other.open_page(started).status, other.open_page(Run).find_all("#result_list")) == (404, [])


def test_pages_are_translated(manager, define_schedule, advance_clock):
    define_schedule()
    settle()
    advance_clock(hours=1)
    started = withdraw.start(21)
    settle()

    with activate_pseudo_locale():
        pages = list(crawl_pages(manager, [LIST_URL, DETAIL_URL, get_url(started)]))

    assert find_untranslated(pages, functions_app, ["reconcile"]) == set()


def test_function_run_can_be_cancelled(manager):
    started = return_later.start(1)
    settle()

    manager.open_page(started).submit_form("Cancel run").submit_form("Cancel run", reason="Duplicate")

    assert started.wait(0).status == "cancelled"


def test_schedules_page_exists_only_for_permitted_user_of_project_with_schedules(viewer, define_schedule):
    assert LIST_URL not in viewer.get("/admin/").html
    define_schedule()
    other = StaffClient("other", "view_claim", "manage_schedules")

    assert LIST_URL in viewer.get("/admin/").html
    assert [other.get(url).status for url in (LIST_URL, DETAIL_URL)] == [403, 403]
    assert viewer.get(DETAIL_URL).buttons == []
    assert viewer.post_form(f"{LIST_URL}tests.reconcile/actions/pause/", {}).status == 403
    assert viewer.get(f"{LIST_URL}missing/change/").status == 404
    assert not Schedule.objects.exists()


def test_pages_show_next_last_and_skipped_occurrences_in_schedules_time_zone(viewer, define_schedule, move_clock):
    define_schedule(time_zone="Asia/Tokyo")
    settle()
    move_clock(hours=60.5)
    settle()

    cells = viewer.get(LIST_URL).get_texts("#schedules td")
    assert cells[1:] == ["Jan. 3, 2027, 10 p.m. in 30 minutes", "Jan. 2, 2027, 10 p.m. Succeeded", "0", "59"]
    first_page = viewer.get(LIST_URL).follow_link("59")
    assert first_page.get_texts("#occurrences tbody tr")[0] == (
        "Jan. 3, 2027, 9 p.m. Skipped An earlier run had not finished Schedule"
    )
    assert len(first_page.follow_link("Next page").find_all("#occurrences tbody tr")) == 9
    assert "invalid" in viewer.get(DETAIL_URL, after="x").messages


def test_pause_and_resume(manager, define_schedule):
    define_schedule()
    confirmation = manager.get(DETAIL_URL).submit_form("Pause")

    page = confirmation.submit_form("Pause")

    assert page.get_details("#summary")["Status"] == "Paused by manager on Jan. 1, 2027, 12:30 a.m."
    assert confirmation.submit_form("Pause").messages == "The schedule was already paused."
    assert page.submit_form("Resume").submit_form("Resume").get_details("#summary")["Status"] == "Active"


def test_run_now_applies_once_per_page_and_explains_overlap(manager, define_schedule):
    define_schedule(duration=timedelta(hours=1))
    confirmation = manager.get(DETAIL_URL).submit_form("Run now")

    assert confirmation.submit_form("Run now").messages == "A run has started."
    assert "already been requested" in confirmation.submit_form("Run now").messages
    assert "has a live run" in manager.get(DETAIL_URL).submit_form("Run now").submit_form("Run now").html
    assert Run.objects.get().actor == manager.user


def test_backfill_reads_times_in_schedules_time_zone(manager, define_schedule):
    define_schedule(time_zone="Asia/Tokyo")
    form = manager.get(DETAIL_URL).submit_form("Backfill")
    assert "Enter a valid date/time" in form.submit_form("Backfill", start="soon", end="2027-01-01T09:00").html
    assert "more than 10,000" in form.submit_form("Backfill", start="0001-01-01T00:00", end="2027-01-01T09:00").html
    assert "in the future" in form.submit_form("Backfill", start="2027-01-01T09:00", end="9999-12-31T23:59").html
    assert not Occurrence.objects.exists()

    page = form.submit_form("Backfill", start="2027-01-01T07:00", end="2027-01-01T09:00")
    assert page.messages == "3 occurrences were queued."
    page = page.submit_form("Skip queued occurrences").submit_form("Skip queued occurrences")
    settle()

    assert page.messages == "2 queued occurrences were skipped."
    assert [scheduled_at.isoformat() for (scheduled_at,) in calls] == ["2027-01-01T07:00:00+09:00"]


@pytest.mark.browser
def test_double_click_reload_and_back_start_one_run(page, live_server, manager, define_schedule):
    define_schedule(overlap="allow")
    page.context.add_cookies(
        [{"name": "sessionid", "value": manager.client.cookies["sessionid"].value, "url": live_server.url}]
    )
    page.goto(live_server.url + DETAIL_URL)
    page.get_by_role("button", name="Run now").click()
    page.wait_for_url("**/actions/run/*")

    page.get_by_role("button", name="Run now").dblclick()
    page.wait_for_url("**/change/")
    page.reload()
    page.go_back()
    page.go_forward()

    assert page.locator("#occurrences tbody tr").count() == Run.objects.count() == 1
