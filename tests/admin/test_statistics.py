import json
import random
from datetime import timedelta
from uuid import UUID

import pytest
import time_machine
from django.db.models import Q
from django.utils import timezone

from sagas import cancel
from sagas.access import visibility
from sagas.models import HistoryEntry, Run
from sagas.queries import sampling, visits
from tests.admin.client import StaffClient, get_run
from tests.admin.factories import create_draft_claim, create_submitted_claim
from tests.apps.admin_app.models import Voucher
from tests.apps.admin_app.workflows import ClaimFlow, VoucherFlow

URL = "/admin/sagas/overview/admin_app.ClaimFlow/"


def create_rejected_claim(review_hours, days_ago=0, **fields):
    end = timezone.now() - timedelta(days=days_ago)
    with time_machine.travel(end - timedelta(hours=review_hours), tick=False) as clock:
        claim = create_submitted_claim(**fields)
        clock.move_to(end)
        ClaimFlow.reject.send(claim, data={"reason": "no"})


@pytest.mark.parametrize("max_key_count", [0, 1000])
def test_page_shows_live_counts_percentiles_and_outcomes_of_visible_runs(viewer, monkeypatch, max_key_count):
    monkeypatch.setattr(visibility, "MAX_KEY_COUNT", max_key_count)
    for hours in range(1, 11):
        create_rejected_claim(hours)
    create_rejected_claim(100, days_ago=40), create_rejected_claim(110, team="south")
    create_submitted_claim(), create_submitted_claim(team="south"), cancel(get_run(create_draft_claim()))

    page = viewer.open_page("overview").follow_link("Where work waits")
    assert page.get_texts("#durations tbody tr")[1] == "In review 1 just now 5 h 0 min 9 h 0 min 10 Rejected 100%"
    assert page.get_texts("#outcomes tbody tr") == ["Paid 0 0%", "Rejected 10 91%", "Withdrawn 1 9%"]
    assert "estimated" not in page.text
    states = json.loads(page.find_all(".sagas-diagram")[0].attrs["data-graph"])["states"]
    assert [state["caption"] for state in states[1:]] == ["1 live · 5 h 0 min", "0 live", "0", "10", "1"]

    page = page.follow_link("Last 90 days")
    assert page.get_texts("#durations tbody tr")[1] == "In review 1 just now 6 h 0 min 10 h 0 min 11 Rejected 100%"
    assert page.follow_link("In review").get_texts(".paginator span") == ["1 run"]


def test_page_requires_view_permission_and_ignores_invalid_period(viewer):
    assert StaffClient("guide", "view_tour").get(URL).status == viewer.get(f"{URL}x/").status == 404
    assert viewer.get(URL, days="9" * 18).get_texts(".sagas-empty") == ["No run ended in this period."]


def test_run_cancelled_without_terminal_state_is_an_outcome(superuser):
    with time_machine.travel(timezone.now() - timedelta(days=100)):
        run = VoucherFlow.start(Voucher.objects.create())
    cancel(run)
    page = superuser.get("/admin/sagas/overview/admin_app.VoucherFlow/")
    assert page.get_texts("#outcomes tbody tr") == ["Closed 0 0%", "Cancelled 1 100%"]


@pytest.mark.django_db
@pytest.mark.parametrize("is_burst", [False, True])
@pytest.mark.parametrize("sampled_unit", ["runs", "transitions", "too few transitions"])
def test_sample_represents_whole_period(monkeypatch, is_burst, sampled_unit):
    """The duration of run n is n minutes, so a sample of only the newest or oldest runs has the wrong median."""
    monkeypatch.setattr(sampling, "SAMPLE_SIZE", 300)
    monkeypatch.setattr(sampling, "PROBE_COUNT", 1000 if sampled_unit == "transitions" else 10)
    monkeypatch.setattr(visits, "MAX_EXACT_COUNT", 10_000 if sampled_unit == "runs" else 500)
    generator, now, runs, entries = random.Random(1), timezone.now(), [], []
    interval = timedelta(microseconds=1) if is_burst else timedelta(minutes=20)
    for index in reversed(range(2500)):
        end = now - (index * interval if index < 2000 else timedelta(days=40))
        start, key = end - timedelta(minutes=index), UUID(int=generator.getrandbits(128), version=4)
        values = {"workflow": ClaimFlow.name, "state": "paid", "status": "succeeded", "depth": index % 2}
        runs.append(Run(id=key, object_id=index, started_at=start, entered_at=end, **values))
        entries.append(HistoryEntry(run_id=key, at=start, target="review"))
        entries.append(HistoryEntry(run_id=key, at=end, source="review", target="paid"))
    Run.objects.bulk_create(runs), HistoryEntry.objects.bulk_create(entries)

    definition, is_estimated = ClaimFlow.workflow_definition, sampled_unit == "transitions"
    for visible, expected_count in [(Q(), 2000), (Q(depth=1), 1000)]:
        result = visits.get_visit_statistics(definition, now - timedelta(days=30), visible, bool(visible))
        review = result.visits["review"]
        assert result.is_sampled and 200 <= len(review.durations) <= 600
        percentiles = [review.get_percentile(percent) / timedelta(minutes=1) for percent in (50, 90)]
        assert percentiles == pytest.approx([1000, 1800], abs=150)
        assert result.state_outcomes["paid"] == pytest.approx(expected_count, rel=0.15 if is_estimated else 0)
        assert result.are_outcomes_estimated == is_estimated
