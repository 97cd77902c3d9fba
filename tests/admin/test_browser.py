"""The admin in Chromium, under a Content-Security-Policy that allows nothing inline."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections
from playwright.sync_api import expect

from sagas.admin import bulk
from sagas.testing import settle
from tests.admin.client import get_run, get_status, get_url
from tests.admin.factories import (
    clear_failure_mode,
    create_draft_claim,
    create_invoice,
    create_submitted_claim,
    create_tour,
    get_booking,
)
from tests.apps.admin_app.models import Claim, Parcel
from tests.apps.admin_app.workflows import BookingFlow, PaymentFlow

pytestmark = pytest.mark.browser

TIMEOUT_MS = 20_000


def call_in_thread(function, *args):
    """Bodies cannot run inside an event loop, and Playwright keeps one in the test's thread."""

    def call_and_close():
        try:
            return function(*args)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call_and_close).result()


@pytest.fixture
def open_page(live_server, transactional_db, page, settings):
    """Return a function that opens a page as a staff user. The test fails if any page logs an error."""
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))

    def add_policy(route):
        response = route.fetch(max_redirects=0)
        route.fulfill(response=response, headers={**response.headers, "content-security-policy": "default-src 'self'"})

    page.route(lambda url: "/admin/" in url and "/static/" not in url and "fragment" not in url, add_policy)

    def open_as(staff, target):
        session = staff.client.cookies[settings.SESSION_COOKIE_NAME]
        page.context.add_cookies([{"name": session.key, "value": session.value, "url": live_server.url}])
        page.goto(live_server.url + get_url(target))

    yield open_as
    page.close()
    assert errors == []


def get_button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_inbox_is_usable_with_keyboard(open_page, page, clerk):
    first, second = create_submitted_claim("Taxi"), create_submitted_claim("Hotel")
    open_page(clerk, "inbox")
    page.get_by_role("link", name="Taxi").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".messagelist")).to_have_text("“Approve” was sent to Taxi.")
    get_button(page, "Reject").click()
    get_button(page, "Reject").click()
    expect(page.locator(".errorlist")).to_have_text("This field is required.")
    page.get_by_label("Reason").fill("No receipt")
    get_button(page, "Reject").click()
    expect(page.get_by_text("Nothing is waiting for you.")).to_be_visible()
    assert (get_status(first), get_status(second)) == ("approved", "rejected")


def test_inbox_keeps_search_and_scroll_position_after_event(open_page, page, clerk):
    for index in range(40):
        create_draft_claim(f"Taxi {index}")
    create_draft_claim("Train")
    open_page(clerk, "inbox")
    page.get_by_label("Search", exact=True).fill("taxi")
    page.get_by_label("Show", exact=True).select_option(label="Claims: Draft")
    get_button(page, "Apply").click()
    expect(page.locator("#inbox-count")).to_have_text("40 items")
    page.get_by_role("row", name="Taxi 30").get_by_role("button", name="Submit").click()
    expect(page.locator("#inbox-count")).to_have_text("39 items")
    expect(page.get_by_role("link", name="Taxi 31")).to_be_in_viewport()
    expect(page.get_by_text("was sent to Taxi 30")).to_be_in_viewport()


def test_statistics_page_draws_counts_in_diagram(open_page, page, viewer):
    create_submitted_claim(), create_submitted_claim()
    open_page(viewer, "overview")
    page.get_by_role("link", name="Where work waits").click()
    expect(page.locator(".state", has_text="In review").locator(".caption")).to_have_text("2 live")
    page.get_by_role("link", name="Last 7 days").click()
    expect(page.locator(".sagas-periods [aria-current]")).to_have_text("Last 7 days")


def test_unsaved_edits_block_button_until_saved_or_discarded(open_page, page, clerk):
    claim = create_submitted_claim()
    open_page(clerk, claim)
    page.get_by_label("Notes").fill("Checked the fare")
    get_button(page, "Send back").click()
    expect(page.get_by_role("alert")).to_contain_text("unsaved edits")
    assert get_status(claim) == "review"
    get_button(page, "Save my edits first").click()
    expect(page.locator(".messagelist")).to_contain_text("was changed successfully")
    get_button(page, "Send back").click()
    expect(page.locator(".sagas-state")).to_have_text("Draft")

    page.get_by_label("Title").fill("Duplicate")
    get_button(page, "Submit").click()
    get_button(page, "Discard my edits and continue").click()
    expect(page.locator(".sagas-state")).to_have_text("In review")
    assert Claim.objects.values_list("title", "notes").get() == ("Taxi", "Checked the fare")


def test_operator_repairs_run_from_overview_and_page_updates_until_it_finishes(open_page, page, operator):
    row = call_in_thread(create_tour, "Lakes", "charge")
    open_page(operator, "overview")
    page.locator("#causes a").click()
    page.get_by_role("link", name="Lakes").click()
    expect(page.locator(".sagas-failure")).to_contain_text("the gateway <b>did not</b> answer")
    expect(page.locator(".sagas-diagram .state.current")).to_have_text("Booking")
    clear_failure_mode(row)
    get_button(page, "Retry activity").click()
    page.get_by_label("Reason").fill("The gateway is back")
    get_button(page, "Retry activity").click()
    expect(page.locator("#history")).to_contain_text("The gateway is back")

    page.evaluate("window.wasNotReloaded = true")
    get_button(page, "Cancel run").focus()
    call_in_thread(settle)
    expect(page.locator("#joins")).to_contain_text("0 of 2", timeout=TIMEOUT_MS)
    expect(get_button(page, "Cancel run")).to_be_focused()
    for name in ("Coach", "Hotel"):
        call_in_thread(BookingFlow.confirm.send, get_booking(row, name))
    call_in_thread(settle)
    expect(page.locator(".sagas-diagram .state.current")).to_have_text("Booked", timeout=TIMEOUT_MS)
    expect(page.locator(".sagas-diagram .transition.taken path")).to_have_count(1)
    expect(page.get_by_label("Keep up to date")).to_be_hidden()
    assert page.evaluate("window.wasNotReloaded")


def test_diagram_escapes_labels(open_page, page, superuser):
    parcel = Parcel.objects.create(name="root", stage=1)
    open_page(superuser, PaymentFlow.start(parcel))
    expect(page.locator(".sagas-diagram text")).to_have_text(["<i>Pay</i>", "<i>Unpaid</i>", "Paid"])


def test_pages_fit_375_pixel_viewport(open_page, page, superuser):
    claim, stuck = create_submitted_claim(), call_in_thread(create_tour, "Lakes", "undo")
    page.set_viewport_size({"width": 375, "height": 700})
    for target in ("inbox", "overview", "run", claim, stuck, get_run(claim), get_run(stuck)):
        open_page(superuser, target)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, page.url


def submit_twice(page, button_name):
    """Send the form as two concurrent requests, which a double click does if the first response is slow."""
    script = """async (button) => {
        const post = () => fetch(button.form.action, {method: "POST", body: new FormData(button.form)});
        return Promise.all((await Promise.all([post(), post()])).map((response) => response.text()));
    }"""
    return get_button(page, button_name).evaluate(script)


def test_bulk_result_survives_double_click_reload_and_back(open_page, page, clerk):
    for number in range(12):
        create_submitted_claim(f"Claim {number}")
    create_draft_claim()
    open_page(clerk, Claim)
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option(label="Annotate")
    get_button(page, "Run").click()
    page.get_by_label("Note").fill("seen")
    expected = "12 accepted, 1 skipped."
    assert [expected in html for html in submit_twice(page, "Annotate")] == [True, True]
    get_button(page, "Annotate").dblclick()
    expect(page.get_by_role("status")).to_have_text(expected)
    page.reload()
    expect(page.get_by_role("status")).to_have_text(expected)
    page.get_by_role("link", name="Back to the list").click()
    page.go_back()
    expect(page.get_by_role("status")).to_have_text(expected)
    assert list(Claim.objects.filter(status="review").values_list("notes", flat=True)) == ["seen"] * 12


def test_back_after_event_says_that_it_was_sent(open_page, page, clerk):
    open_page(clerk, create_submitted_claim())
    get_button(page, "Reject").click()
    page.get_by_label("Reason").fill("No receipt")
    get_button(page, "Reject").click()
    expect(page.locator(".sagas-state")).to_have_text("Rejected")
    page.go_back()
    expect(page.get_by_role("status")).to_have_text("“Reject” has already been sent to Taxi, by clerk.")


def test_concurrent_submissions_of_repair_apply_it_once_without_error(open_page, page, operator):
    run = get_run(call_in_thread(create_invoice))
    open_page(operator, run)
    get_button(page, "Restart").click()
    page.get_by_label("Reason").fill("Wrong amount")
    assert ["errornote" in html for html in submit_twice(page, "Restart")] == [False, False]
    get_button(page, "Restart").dblclick()
    expect(page.locator(".messagelist")).to_contain_text("had already been applied")
    assert run.history.filter(kind="restarted").count() == 1


def test_panel_and_status_field_update_without_losing_edits(open_page, page, superuser):
    tour = call_in_thread(create_tour)
    page.clock.install()
    open_page(superuser, tour)
    page.get_by_label("Title").fill("Unsaved")
    for name in ("Coach", "Hotel"):
        call_in_thread(BookingFlow.confirm.send, get_booking(tour, name))
    call_in_thread(settle)
    page.clock.run_for(4_000)
    expect(page.locator(".sagas-state")).to_have_text("Booked", timeout=TIMEOUT_MS)
    expect(page.locator(".field-status .readonly")).to_have_text("booked")
    expect(page.get_by_label("Title")).to_have_value("Unsaved")
    expect(page.locator(".sagas-panel")).to_contain_text("The form below was loaded before this change.")
    expect(page.get_by_label("Keep up to date")).to_be_hidden()


def test_progress_page_of_background_action_refreshes_to_its_results(open_page, page, clerk, monkeypatch):
    monkeypatch.setattr(bulk, "PAGE_SIZE", 2)
    for _ in range(5):
        create_submitted_claim()
    open_page(clerk, Claim)
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").first.select_option(label="Annotate")
    page.get_by_role("button", name="Run", exact=True).first.click()
    page.get_by_label("Note").fill("seen")
    page.get_by_role("button", name="Annotate").dblclick()
    expect(page.get_by_role("progressbar")).to_be_visible()

    call_in_thread(settle)

    expect(page.get_by_text("5 accepted, 0 skipped.")).to_be_visible(timeout=TIMEOUT_MS)
