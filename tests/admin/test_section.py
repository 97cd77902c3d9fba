import json
from datetime import timedelta
from uuid import uuid7

import pytest
import time_machine
from django.db import connection
from django.db.models.functions import Upper
from django.test.utils import CaptureQueriesContext
from django.utils import timezone, translation

from sagas import cancel, restart
from sagas.access import visibility
from sagas.admin import changelists, counts, history, timeline
from sagas.admin.changelists import TableAdmin
from sagas.models import Compensation, Heartbeat, Join, Leg, Run
from sagas.testing import settle
from tests.admin.client import get_run, get_status
from tests.admin.factories import create_draft_claim, create_submitted_claim, create_tour, get_booking
from tests.apps.admin_app.admin import TeamAdmin
from tests.apps.admin_app.models import Booking, Claim, Tour
from tests.apps.admin_app.workflows import BookingFlow, ClaimFlow, TourFlow

LISTS = ("inbox", "overview", "run", "leg", "join", "compensation")


def get_graph(page):
    return json.loads(page.find_all(".sagas-diagram")[0].attrs["data-graph"])


def open_all_pages(staff):
    records = [*Run.objects.all(), *Leg.objects.all(), *Join.objects.all(), *Compensation.objects.all()]
    return [staff.open_page(target) for target in [*LISTS, Tour, Booking, *Tour.objects.all(), *records]]


def test_index_lists_section_for_user_with_view_permission(viewer):
    names = viewer.get("/admin/").get_texts("#content .app-sagas th a")
    assert names == ["Compensations", "Inbox", "Joins", "Legs", "Overview", "Runs"]
    assert viewer.get("/admin/sagas/").status == 200


def test_inbox_lists_actionable_runs_oldest_first_with_working_buttons(clerk, viewer):
    older, _, done = create_submitted_claim("Older"), create_draft_claim("Newer"), create_submitted_claim("Done")
    ClaimFlow.approve.send(done)
    page = clerk.open_page("inbox")
    assert page.get_texts(".sagas-inbox tbody th a") == ["Older", "Newer"]
    page = page.submit_form("Reject").submit_form("Reject", reason="No receipt")
    assert (get_status(older), page.get_texts(".sagas-inbox tbody th a")) == ("rejected", ["Newer"])
    assert "Nothing is waiting for you." in viewer.open_page("inbox").text


def test_inbox_is_paginated_and_handles_invalid_cursor(clerk):
    for number in range(51):
        create_draft_claim(f"Claim {number}")
    assert clerk.open_page("inbox").follow_link("Next page").get_texts(".sagas-inbox tbody th a") == ["Claim 50"]
    assert "is invalid" in clerk.open_page("inbox", after="?").messages


def test_diagram_marks_the_current_state_and_the_path_taken(viewer):
    claim = create_submitted_claim()
    ClaimFlow.revise.send(claim)
    cancel(get_run(claim))
    graph = get_graph(viewer.open_page(get_run(claim)))
    assert [state["name"] for state in graph["states"] if state["current"]] == ["withdrawn"]
    assert [state["name"] for state in graph["states"] if state["visited"]] == ["draft", "review", "withdrawn"]
    assert [transition["label"] for transition in graph["transitions"] if transition["taken"]] == [
        "Submit",
        "Send back",
        "Cancelled",
    ]
    assert {"source": "review", "target": "approved", "label": "Approve", "timer": False, "taken": False} in graph[
        "transitions"
    ]


def test_run_page_shows_timeline_joins_and_compensation_stack(operator):
    row = create_tour()
    BookingFlow.confirm.send(get_booking(row, "Coach"))
    settle()
    page = operator.open_page(get_run(row))
    tree = [
        (each.attrs["data-depth"], each.get_texts(".sagas-label")[0])
        for each in page.find_all("#timeline .sagas-record")
    ]
    flat = ["deposit", "make-coach", "coach", "make-hotel", "hotel", "make-guide", "guide", "remind"]
    assert tree == [*(("0", label) for label in flat), ("1", "sleep")]
    assert "1 of 2 among 3" in page.get_texts("#joins li")[0]
    assert page.get_texts("#undos li") == ["coach release On the stack", "deposit refund On the stack"]
    assert page.follow_link("Coach for Lakes").get_texts("h1")[-1] == "Coach for Lakes"


def test_timeline_nests_legs_of_child_run(superuser):
    outer, inner = get_run(create_tour("Outer")), get_run(create_tour("Inner"))
    Leg.objects.filter(run=outer, label="coach").update(child=inner)
    rows = superuser.open_page(outer).find_all("#timeline .sagas-record")
    tree = [(each.attrs["data-depth"], each.get_texts(".sagas-label")[0]) for each in rows]
    assert tree[2:4] == [("0", "coach"), ("1", "deposit")]
    assert tree[7:10] == [("1", "remind"), ("2", "sleep"), ("0", "make-hotel")]


def test_timeline_labels_visits_and_collapses_succeeded_branches(superuser):
    run = get_run(create_tour())
    restart(run, force=True)
    settle()
    assert superuser.open_page(run).get_texts(".sagas-visit") == ["Booking", "Booking"]
    leg, group = Leg.objects.filter(run=run, label="deposit").latest("id"), Join.objects.first()
    for number in range(10):
        leg.id, leg.group, leg.label, leg.position = uuid7(), group, f"part[{number}]", 100 + number
        leg.status = "failed" if number == 8 else "succeeded"
        leg.save()
    page = superuser.open_page(run)
    assert page.get_texts("#timeline .sagas-label")[-5:] == ["part[0]", "part[1]", "part[2]", "part[8]", "part[9]"]
    assert len(page.follow_link("5 more branches succeeded").find_all(".field-render_label")) == 10


def test_timeline_and_history_are_paginated_without_gaps(viewer, monkeypatch):
    monkeypatch.setattr(timeline, "PAGE_SIZE", 5)
    first = viewer.open_page(get_run(create_tour()))
    assert len(first.find_all("#timeline .sagas-record")) == 5
    assert first.follow_link("Later").get_texts("#timeline .sagas-label") == ["make-guide", "guide", "remind", "sleep"]
    monkeypatch.setattr(history, "PAGE_SIZE", 1)
    newest = viewer.open_page(get_run(create_submitted_claim()))
    assert newest.get_texts("#history .sagas-label") == ["Event: Submit"]
    assert newest.follow_link("Older").get_texts("#history .sagas-label") == ["Started"]


@pytest.mark.parametrize(
    ("failure_mode", "cause", "buttons"),
    [
        ("body", "KeyError", ["Retry"]),
        ("charge", "the gateway <b>did not</b> answer", ["Retry activity", "Fail activity"]),
        ("undo", "the supplier is down", ["Retry undo", "Skip undo"]),
    ],
)
def test_stuck_run_shows_cause_location_and_hint(operator, failure_mode, cause, buttons):
    (failure,) = operator.open_page(get_run(create_tour(failure_mode=failure_mode))).find_all(".sagas-failure")
    details = dict(zip(failure.get_texts("dt"), failure.get_texts("dd"), strict=True))
    assert cause in details["Cause"]
    assert "admin_app/workflows.py:" in details["Line"]
    assert "retry" in details["Fix"].lower()
    assert failure.get_texts("button") == buttons


def test_only_live_run_polls_and_polling_does_not_consume_messages(clerk):
    claim = create_submitted_claim()
    _, url, fields = clerk.open_page(get_run(claim)).get_form("Approve")
    clerk.client.post(url, fields)
    assert "data-refresh-ms" in clerk.open_page(get_run(claim), fragment="").find_all("#sagas-run-page")[0].attrs
    ClaimFlow.pay_out.send(claim)
    page = clerk.open_page(get_run(claim))
    assert "data-refresh-ms" not in page.find_all("#sagas-run-page")[0].attrs
    assert "was sent" in page.messages


def test_overview_counts_by_state_groups_causes_and_links_to_those_runs(operator, monkeypatch):
    monkeypatch.setattr(counts, "MAX_COUNT", 2)
    create_submitted_claim("Oldest"), create_submitted_claim(), create_draft_claim()
    for _ in range(3):
        ClaimFlow.reject.send(create_submitted_claim(), data={"reason": "no"})
    cancel(get_run(create_draft_claim()))
    create_tour("One", "body"), create_tour("Two", "body"), create_tour("Three", "charge")
    page = operator.open_page("overview")
    assert page.get_texts(".sagas-totals a") == ["0 Running", "3 Waiting", "0 Unwinding", "3 Stuck"]
    assert page.get_texts(".sagas-states tbody tr") == [
        "Draft just now 1",
        "In review just now 2",
        "Booking 3 stuck just now 3",
    ]
    assert page.get_texts(".sagas-badges a") == ["Rejected 2+", "Withdrawn 1"]
    assert page.get_texts("#oldest tbody th")[0] == "Oldest Claim"
    assert page.get_texts("#causes tbody .sagas-number") == ["2", "1"]
    assert page.follow_link(page.get_texts("#causes a")[0]).get_texts(".field-render_row a") == ["Two", "One"]
    assert len(page.follow_link("In review").find_all(".field-render_row a")) == 2


def test_banner_reports_due_jobs_without_worker(viewer):
    row = Tour.objects.create(title="Lakes")
    TourFlow.start(row)

    def has_banner():
        return {
            "no worker is taking it" in viewer.open_page(each).text for each in ("overview", "inbox", row, get_run(row))
        }

    assert has_banner() == {False}
    with time_machine.travel(timezone.now() + timedelta(minutes=5)):
        assert has_banner() == {True}
        Heartbeat.objects.create(name="one", kind="worker", seen_at=timezone.now())
        assert has_banner() == {False}


@pytest.mark.parametrize(("max_count", "label"), [(1000, "4"), (3, "3+")])
def test_run_list_stops_counting_and_says_so(superuser, monkeypatch, max_count, label):
    monkeypatch.setattr(TableAdmin, "list_per_page", 2)
    monkeypatch.setattr(changelists, "MAX_COUNT", max_count)
    for title in "ABCD":
        create_submitted_claim(title)

    page = superuser.open_page("run")

    assert page.get_texts(".paginator span") == [f"{label} runs"]
    assert page.get_texts(".actions .question") == [f"Select all {label} runs"]
    assert page.get_texts(".actions .all") == [f"All {label} selected"]


def test_run_list_is_paginated_newest_first_and_filter_resets_cursor(viewer, monkeypatch):
    monkeypatch.setattr(TableAdmin, "list_per_page", 2)
    create_draft_claim("A"), create_submitted_claim("B"), create_submitted_claim("C")
    first = viewer.open_page("run")
    older = first.follow_link("Older")
    assert (first.get_texts(".field-render_row a"), older.get_texts(".field-render_row a")) == (["C", "B"], ["A"])
    assert older.follow_link("admin_app.ClaimFlow").follow_link("In review").get_texts(".field-render_row a") == [
        "C",
        "B",
    ]


def test_records_are_read_only(superuser):
    create_tour(failure_mode="charge"), create_tour("Fine")
    assert superuser.open_page("leg").follow_link("Stuck").get_texts(".field-render_label") == ["deposit"]
    assert superuser.open_page("join").get_texts(".field-render_time") == ["just now"]
    assert "0 of 2" in superuser.open_page("join").follow_link("when").text
    assert "admin_app.workflows:refund" in superuser.open_page("compensation").follow_link("deposit").text
    for record in (Run.objects.first(), Leg.objects.first(), Join.objects.get(), Compensation.objects.get()):
        url = superuser.open_page(record).url
        assert superuser.post_form(url, {"label": "edited"}).status == 405
        assert superuser.get(url.replace("change", "delete")).status == 404
        assert "delete_selected" not in superuser.open_page(type(record)).html


@pytest.mark.parametrize("name", ["run", "leg", "join", "compensation"])
def test_invalid_ids_and_filters_cause_no_server_error(superuser, name):
    create_tour()
    for query in ({"id__lt": "x"}, {"workflow": "\0"}, {"q": "\0"}, {"o": "9.x"}, {"p": "7"}, {"run": "x"}):
        assert superuser.open_page(name, **query).status in (200, 400)
    for key in ("x", "%00", "0" * 32):
        assert superuser.get(f"/admin/sagas/{name}/{key}/change/").status == 404
    for position in ("-1", "9" * 18, "x"):
        assert superuser.open_page(Run.objects.first(), **{"from": position, "before": position}).status == 200


def test_every_page_renders_after_a_parked_legs_row_is_deleted_with_raw_sql(superuser):
    row = create_tour()
    hotel = get_booking(row, "Hotel")
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM admin_app_booking WHERE id = %s", [hotel.pk])
    assert {page.status for page in open_all_pages(superuser)} == {200}
    assert f"hotel: {hotel.pk} (deleted)" in superuser.open_page(row).text
    assert superuser.open_page(get_run(hotel)).buttons == ["Restart", "Cancel run"]


def test_every_page_renders_after_workflow_or_state_is_removed(superuser):
    row = create_tour()
    Run.objects.filter(id=get_run(get_booking(row, "Coach")).id).update(state="retired")
    Run.objects.filter(id=get_run(row).id).update(workflow="admin_app.Gone")
    assert {page.status for page in open_all_pages(superuser)} == {200}
    assert "no longer defines the workflow" in superuser.open_page(get_run(row)).text


def test_pages_escape_user_input_and_have_no_inline_script_or_style(superuser):
    create_tour("<b>Lakes</b>", "charge"), create_tour('"><b>Hills</b>', "undo")
    for page in open_all_pages(superuser):
        assert not page.find_all("b")
        assert not page.find_all("style")
        assert all(script.attrs["src"].startswith("/") for script in page.find_all("script"))
        assert not [
            name for each in page.find_all("*") for name in each.attrs if name == "style" or name.startswith("on")
        ]


def test_numbers_in_forms_and_bars_are_not_localized(clerk, settings):
    settings.USE_THOUSAND_SEPARATOR, settings.LANGUAGE_CODE = True, "de"
    claim = create_submitted_claim()
    Run.objects.update(visit=1234)
    with translation.override("de"):
        assert all(
            "," not in bar.attrs["x"] for bar in clerk.open_page(get_run(create_tour())).find_all("#timeline rect")
        )
        clerk.open_page(claim).submit_form("Reject").submit_form("Reject", reason="Nein")
    assert get_status(claim) == "rejected"


def test_pages_load_rows_with_model_admin_queryset(superuser, monkeypatch):
    claim = create_submitted_claim()
    monkeypatch.setattr(
        TeamAdmin, "get_queryset", lambda self, request: self.model.objects.annotate(upper_title=Upper("title"))
    )
    monkeypatch.setattr(Claim, "__str__", lambda self: self.upper_title)
    for target in ("inbox", "overview", "run", get_run(claim)):
        assert "TAXI" in superuser.open_page(target).text


def store_former_state_name(claim):
    """Simulate a state that was renamed, with the same value, after the run entered it."""
    Run.objects.filter(id=get_run(claim).id).update(state=f"once_{get_status(claim)}")
    return claim


def test_renamed_state_of_parked_run_is_shown_with_new_name(clerk):
    claim, _ = store_former_state_name(create_submitted_claim("Old")), create_submitted_claim("New")
    store_former_state_name(create_draft_claim("Draft"))
    assert clerk.open_page("inbox").get_texts(".sagas-inbox .sagas-badge") == ["In review", "In review", "Draft"]
    assert clerk.open_page("run").get_texts(".field-render_state") == ["Draft", "In review", "In review"]
    for page in (clerk.open_page(claim), clerk.open_page(get_run(claim))):
        assert page.get_texts(".sagas-state") == ["In review"]
    assert [state["name"] for state in get_graph(page)["states"] if state["current"]] == ["review"]
    page = clerk.open_page("overview")
    assert page.get_texts(".sagas-states tbody tr") == ["Draft just now 1", "In review just now 2"]
    assert page.follow_link("In review").get_texts(".field-render_row a") == ["New", "Old"]


def test_bulk_rejection_uses_new_name_of_renamed_state(clerk):
    claim = store_former_state_name(create_submitted_claim())
    page = clerk.open_page(Claim).run_action("Submit", [claim])
    assert "not possible in the state “In review”" in page.text


def test_banner_does_not_count_the_backlog(viewer):
    TourFlow.start(Tour.objects.create(title="Lakes"))
    with time_machine.travel(timezone.now() + timedelta(minutes=5)), CaptureQueriesContext(connection) as queries:
        assert "The oldest job was due 5 minutes ago" in viewer.open_page("inbox").text
    job_queries = [query["sql"] for query in queries if "sagas_job" in query["sql"]]
    assert {sql.endswith("LIMIT 1") for sql in job_queries} == {True}


@pytest.mark.parametrize("max_key_count", [0, 2, 1000])
def test_overview_counts_only_the_runs_that_the_user_sees(viewer, monkeypatch, max_key_count):
    monkeypatch.setattr(visibility, "MAX_KEY_COUNT", max_key_count)
    for team in ("north", "south", "south"):
        (
            create_submitted_claim(team=team),
            create_submitted_claim(team=team),
            create_tour(failure_mode="body", team=team),
        )
        cancel(get_run(create_draft_claim(team=team)))
    page = viewer.open_page("overview")
    assert page.get_texts(".sagas-totals a") == ["0 Running", "2 Waiting", "0 Unwinding", "1 Stuck"]
    assert page.get_texts(".sagas-badges a") == ["Withdrawn 1"]


def test_waiting_runs_are_counted_up_to_a_cap_only_where_each_row_must_be_checked(viewer, superuser, monkeypatch):
    monkeypatch.setattr(visibility, "MAX_KEY_COUNT", 0)
    monkeypatch.setattr(counts, "MAX_COUNT", 2)
    (
        create_submitted_claim(),
        create_submitted_claim(),
        create_submitted_claim(),
        create_draft_claim(),
        create_draft_claim(team="south"),
    )
    for staff, waiting, expected_counts in ((viewer, "3+ Waiting", ["1", "2+"]), (superuser, "5 Waiting", ["2", "3"])):
        page = staff.open_page("overview")
        assert (page.get_texts(".sagas-totals a")[1], page.get_texts(".sagas-states tbody .sagas-number")) == (
            waiting,
            expected_counts,
        )
