import re
import socket
import subprocess
import time
from urllib.parse import urlsplit

import pytest

from tests.integration.demo.demo_process import run_demo

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """The directory in which make builds a virtual environment."""
    return tmp_path_factory.mktemp("demo") / "venv"


@pytest.fixture(scope="module")
def demo(venv, tmp_path_factory):
    with run_demo("demo", venv, tmp_path_factory.mktemp("home")) as started:
        yield started


@pytest.fixture
def redis_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as test_socket:
        port = test_socket.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert any("Ready to accept" in line for line in server.stdout)
        yield f"redis://127.0.0.1:{port}/0"
        server.terminate()


class DemoBrowser:
    """Follows the printed instructions in a browser."""

    def __init__(self, page, demo):
        self.page, self.demo = page, demo
        page.goto(demo.address)
        page.fill("#id_username", demo.username)
        page.fill("#id_password", demo.password)
        page.get_by_role("button", name="Log in").click()
        page.wait_for_selector("#tour")

    def open_tour_step(self, title, row=None):
        self.page.goto(re.search(rf"{title}: (\S+)", self.demo.output)[1])
        if row:
            self.page.get_by_role("link", name=row, exact=True).click()
            self.page.wait_for_url("**/change/")
        self.row_url = self.page.url

    def click_button(self, button, inline_row=None, has_confirmation=False):
        """Click `button` on the current row's page, or on the page of its inline row `inline_row`."""
        if inline_row:
            self.reload_until(
                lambda: self.page.locator(".inline-group tr.has_original", has_text=inline_row).count(), 1
            )
            self.page.locator(".inline-group tr.has_original", has_text=inline_row).locator("a.inlineviewlink").click()
        self.page.get_by_role("button", name=button, exact=True).click()
        if has_confirmation:
            self.page.locator(".sagas-form").get_by_role("button", name=button, exact=True).click()
        self.page.wait_for_selector(".messagelist .success")

    def assert_statuses(self, *statuses):
        """Wait for `statuses`: the current row's, followed by those of its inline rows."""
        status_cells = self.page.locator("fieldset .form-row.field-status .readonly, tr.has_original td.field-status")
        self.reload_until(lambda: [text.strip() for text in status_cells.all_inner_texts()], list(statuses))

    def reload_until(self, get_value, expected):
        deadline = time.monotonic() + 60
        self.page.goto(self.row_url)
        while get_value() != expected and time.monotonic() < deadline:
            self.page.reload()
        assert get_value() == expected


def book_trip(browser):
    browser.open_tour_step("Book a trip")
    browser.click_button("Confirm", inline_row="Flight")
    browser.assert_statuses("Planning", "Confirmed", "Pending")
    browser.click_button("Confirm", inline_row="Hotel")
    browser.assert_statuses("Booked", "Confirmed", "Confirmed")


def test_confirming_the_flight_and_the_hotel_books_the_trip(page, demo):
    book_trip(DemoBrowser(page, demo))


def test_refusing_the_hotel_cancels_the_flight_and_abandons_the_trip(page, demo):
    browser = DemoBrowser(page, demo)
    browser.open_tour_step("Unwind a trip")
    browser.click_button("Confirm", inline_row="Flight")
    browser.click_button("Refuse", inline_row="Hotel", has_confirmation=True)
    browser.assert_statuses("Abandoned", "Cancelled", "Refused")


def test_race_winner_cancels_loser(page, demo):
    browser = DemoBrowser(page, demo)
    browser.open_tour_step("Run a race")
    browser.click_button("Confirm", inline_row="Hotel")
    browser.assert_statuses("Booked", "Cancelled", "Confirmed")


def test_two_approvals_fulfil_the_large_order(page, demo):
    browser = DemoBrowser(page, demo)
    browser.open_tour_step("Place an order", row="Large order")
    browser.click_button("Place")
    browser.click_button("Approve", inline_row="by finance")
    browser.click_button("Approve", inline_row="by sales")
    browser.assert_statuses("Fulfilled", "Approved", "Withdrawn", "Approved", "Held", "Held")


def test_both_parties_sign_the_contract(page, demo):
    browser = DemoBrowser(page, demo)
    browser.open_tour_step("Sign a contract")
    browser.click_button("Send out")
    browser.click_button("Sign", inline_row="seller")
    browser.click_button("Sign", inline_row="buyer")
    browser.assert_statuses("Signed", "Signed", "Signed")


def test_restart_keeps_password_and_resumes_partly_booked_trip(page, venv, tmp_path):
    with run_demo("demo", venv, tmp_path) as first:
        browser = DemoBrowser(page, first)
        browser.open_tour_step("Book a trip")
        browser.click_button("Confirm", inline_row="Flight")
    page.context.clear_cookies()
    with run_demo("demo", venv, tmp_path) as second:
        assert second.password == first.password
        browser = DemoBrowser(page, second)
        browser.open_tour_step("Book a trip")
        browser.click_button("Confirm", inline_row="Hotel")
        browser.assert_statuses("Booked", "Confirmed", "Confirmed")


def test_second_demo_has_own_password_and_selects_free_port(demo, venv, tmp_path):
    with run_demo("demo", venv, tmp_path, port=urlsplit(demo.address).port) as other:
        assert other.password != demo.password
        assert urlsplit(other.address).hostname == "127.0.0.1"
        assert other.address != demo.address


@pytest.mark.services
def test_the_demo_books_a_trip_on_celery(page, venv, tmp_path, redis_url):
    with run_demo("demo-celery", venv, tmp_path, CELERY_BROKER_URL=redis_url) as demo:
        assert "on the celery runner" in demo.output
        book_trip(DemoBrowser(page, demo))
