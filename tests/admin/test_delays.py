"""Stopped workers, stuck descendants and the causes of stuck runs."""

from contextlib import suppress
from datetime import timedelta

import pytest
import time_machine
from django.utils import timezone

from sagas.models import Heartbeat, Leg, Run
from sagas.testing import RunStuck, settle
from tests.admin.client import StaffClient, get_run, get_url
from tests.admin.factories import create_tour, get_booking
from tests.apps.admin_app.models import Booking, Convoy, Tour
from tests.apps.admin_app.workflows import BookingFlow, ConvoyFlow


def count_banners(staff, url):
    return staff.get(url).text.count("no worker is taking it")


def test_clean_stop_is_reported_within_seconds_on_every_delayed_page(viewer):
    tour = create_tour()
    booking = get_booking(tour, "Coach")
    BookingFlow.confirm.send(booking)
    targets = [tour, booking, get_run(tour), get_run(booking), Tour, Booking, Leg.objects.first()]
    urls = ["/admin/", "/admin/sagas/", "/admin/admin_app/", "/admin/sagas/overview/admin_app.TourFlow/"]
    urls += map(get_url, [*targets, "inbox", "overview", "run", "leg", "join", "compensation"])
    Heartbeat.objects.create(name="one", kind="worker", seen_at=timezone.now())
    with time_machine.travel(timezone.now() + timedelta(seconds=5)):
        assert {count_banners(viewer, url) for url in urls} == {0}
        Heartbeat.objects.update(is_stopped=True)
        assert {url: count_banners(viewer, url) for url in urls} == dict.fromkeys(urls, 1)
        assert count_banners(StaffClient("unrelated"), "/admin/") == 0
        Heartbeat.objects.create(name="two", kind="worker", seen_at=timezone.now() - timedelta(seconds=20))
        assert count_banners(viewer, "/admin/") == 0


def start_convoy(**fields):
    convoy = Convoy.objects.create(**fields)
    ConvoyFlow.start(convoy)
    with suppress(RunStuck):
        settle()
    return convoy


@pytest.mark.parametrize("team", ["north", "south"])
def test_ancestors_of_stuck_run_are_flagged(db, team):
    staff = StaffClient("dispatcher", "change_convoy", "view_tour")
    root = start_convoy(title="Root", depth=2, tour=Tour.objects.create(title="Lakes", failure_mode="body", team=team))
    unaffected = start_convoy(title="Unaffected", depth=2, tour=Tour.objects.create(title="Alps"))
    for target in (root, get_run(root)):
        assert ("A part is stuck Lakes" if team == "north" else "A part is stuck") in staff.open_page(target).get_texts(
            "dd"
        )
    assert "A part is stuck" not in staff.open_page(unaffected).text
    for target in (Convoy, "run", "inbox"):
        flagged = [row.get_texts("a")[0] for row in staff.open_page(target).find_all("tr") if "A part is" in row.text]
        assert flagged == ["Root"] * 3


def get_causes(staff):
    return {
        row.get_texts("a")[0].partition(" at ")[0]: row.get_texts("td")[-1]
        for row in staff.open_page("overview").find_all("#causes tbody tr")
    }


def test_overview_lists_each_current_cause_of_a_run(db):
    staff = StaffClient("dispatcher", "view_convoy", "retry_run", "fail_activity")
    start_convoy(title="Root")
    causes = get_causes(staff)
    assert [(cause.rpartition(": ")[2], count) for cause, count in causes.items()] == [
        ("TimeoutError", "1"),
        ("OSError", "1"),
    ]
    overview = staff.open_page("overview")
    for text in overview.get_texts("#causes a"):
        assert overview.follow_link(text).get_texts(".field-render_row a") == ["Root"]

    leg_page = staff.open_page(Leg.objects.get(label="hire_driver"))
    leg_page.submit_form("Fail activity").submit_form("Fail activity", reason="Checked")
    assert Run.objects.get().status == "stuck"
    assert list(get_causes(staff)) == list(causes)[1:]
    assert overview.follow_link(overview.get_texts("#causes a")[0]).get_texts(".field-render_row a") == []


def test_filters_from_overview_links_are_visible_and_do_not_contradict_the_next_choice(viewer):
    create_tour("Stuck", "body"), create_tour("Lakes")
    overview = viewer.open_page("overview")
    cause = overview.get_texts("#causes a")[0]
    page = overview.follow_link(cause)
    assert page.get_texts("#changelist-filter .selected")[:2] == [cause, "Stuck"]
    assert page.follow_link("Waiting").get_texts(".field-render_row a") == ["Lakes"]
    page = overview.follow_link("Booking")
    assert page.get_texts("#changelist-filter .selected") == ["Not finished", "admin_app.TourFlow", "Booking"]
    assert len(page.follow_link("admin_app.BookingFlow").find_all(".field-render_row a")) == 3


def test_no_filter_has_two_choices_with_the_same_label(viewer):
    for choices in viewer.open_page("join").find_all("#changelist-filter details"):
        assert choices.get_texts("a").count("All") == 1
