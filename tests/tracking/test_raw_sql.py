"""A status that raw SQL changes while the run is live."""

from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.core.management import CommandError, call_command
from django.db import connection

from sagas import EventNotAllowed, StatusIsTracked, begin_saga, cancel, once, retry, sleep
from sagas.models import Job
from sagas.services import passes
from sagas.testing import RunStuck, replace_activity
from tests.apps.services_app.models import Sheet
from tests.apps.services_app.workflows import PaperFlow, Review, call_provider, increment_count, return_value
from tests.support.run_utils import reload_row, start_row

pytestmark = pytest.mark.django_db(transaction=True)


def set_status_by_sql(row, status):
    with connection.cursor() as cursor:
        cursor.execute(f"UPDATE {row._meta.db_table} SET status = %s WHERE id = %s", [status, row.pk])


@pytest.fixture
def run_jobs(drain):
    def drain_and_reload(flow, row):
        with suppress(RunStuck):
            drain()
        row.refresh_from_db()
        return flow.run_for(row)

    return drain_and_reload


@pytest.fixture
def charges():
    calls = []
    with replace_activity(call_provider, lambda row: calls.append(row.pk)):
        yield calls


@pytest.fixture
def flow():
    class Flow(Review[Sheet]):
        @Review.draft.enter
        async def charge(self):
            async with begin_saga() as saga:
                await saga.run("reserve", partial(return_value, self.item), undo=increment_count)
                await call_provider(self.item)
                saga.complete()
            return self.approved

    return Flow


def queue_activity(flow):
    sheet = start_row(flow)
    passes.advance_runs({flow.run_for(sheet).id: []})
    assert Job.objects.get().kind == "activity"
    return sheet


def test_run_is_stuck_before_its_body_and_reports_both_values(flow, charges, run_jobs):
    sheet, other = start_row(flow), start_row(flow)
    set_status_by_sql(sheet, "withdrawn")

    run = run_jobs(flow, sheet)

    assert (run.status, run.failure.code, sheet.status) == ("stuck", "status_conflict", "withdrawn")
    assert "status='withdrawn'" in run.error and "status='draft'" in run.error
    assert (charges, reload_row(other).status) == ([other.pk], "approved")


def test_queued_activity_starts_only_after_status_is_restored(flow, charges, run_jobs):
    sheet = queue_activity(flow)
    set_status_by_sql(sheet, "withdrawn")
    assert (run_jobs(flow, sheet).status, charges) == ("stuck", [])
    retry(flow.run_for(sheet))
    assert (run_jobs(flow, sheet).status, charges) == ("stuck", [])

    with pytest.raises(StatusIsTracked):
        Sheet.objects.update(status="review")
    Sheet.objects.update(status="draft")
    retry(flow.run_for(sheet))

    assert (run_jobs(flow, sheet).status, charges) == ("succeeded", [sheet.pk])


def test_cancellation_drops_queued_activity_and_calls_undos(flow, charges, run_jobs):
    sheet = queue_activity(flow)
    set_status_by_sql(sheet, "unknown")

    cancel(run_jobs(flow, sheet))

    assert (run_jobs(flow, sheet).status, sheet.status, sheet.count) == ("cancelled", "withdrawn", 1)
    assert (charges, Job.objects.count()) == ([], 0)


def test_result_of_activity_in_progress_is_recorded_and_status_is_not_overwritten(flow, run_jobs):
    sheet = start_row(flow)

    with replace_activity(call_provider, lambda row: set_status_by_sql(row, "withdrawn")):
        run = run_jobs(flow, sheet)

    assert (run.status, sheet.status, run.legs.get(kind="activity").status) == ("stuck", "withdrawn", "succeeded")


def test_timer_does_not_fire(run_jobs, advance_clock):
    paper = start_row(PaperFlow, status="review")
    run_jobs(PaperFlow, paper)
    set_status_by_sql(paper, "approved")
    advance_clock(days=31)

    assert (run_jobs(PaperFlow, paper).status, paper.status) == ("stuck", "approved")


def test_event_is_rejected_and_makes_run_stuck():
    paper = start_row(PaperFlow)
    set_status_by_sql(paper, "withdrawn")

    with pytest.raises(EventNotAllowed, match="status='withdrawn'"):
        PaperFlow.submit.send(paper)

    assert (PaperFlow.run_for(paper).status, reload_row(paper).status) == ("stuck", "withdrawn")


@pytest.mark.parametrize("next_action", ["transition", "activity"])
def test_raw_sql_in_own_step_is_rolled_back(next_action, charges, run_jobs):
    class Flow(Review[Sheet]):
        @Review.draft.enter
        async def overwrite_status(self):
            once("overwrite", set_status_by_sql, self.item, "withdrawn")
            if next_action == "activity":
                await call_provider(self.item)
            return self.approved

    sheet = start_row(Flow)

    assert (run_jobs(Flow, sheet).failure.code, sheet.status, charges) == ("status_conflict", "draft", [])


def test_old_value_of_renamed_state_is_no_conflict(run_jobs, advance_clock):
    class Flow(Review[Sheet]):
        renamed = frozendict({"unsent": "draft"})

        @Review.draft.enter
        async def wait_one_day(self):
            await sleep(timedelta(days=1))
            return self.approved

    sheet = start_row(Flow)
    run_jobs(Flow, sheet)
    set_status_by_sql(sheet, "unsent")
    advance_clock(days=2)

    assert run_jobs(Flow, sheet).status == "succeeded"


def test_compatibility_check_reports_conflict(capsys):
    set_status_by_sql(start_row(PaperFlow), "withdrawn")

    with pytest.raises((CommandError, SystemExit)):
        call_command("sagas", "check")

    assert "status='withdrawn'" in capsys.readouterr().out
