"""``sagas.testing`` in a plain ``TestCase``, with no worker and no broker."""

from datetime import timedelta
from itertools import chain, repeat

import time_machine
from django.db import connection
from django.test import TestCase
from django.utils import timezone

from sagas import cancel, current_activity, once, retry, sleep
from sagas.definition import registry
from sagas.testing import RunStuck, replace_activity, settle, undos_run, waiting_for
from tests.apps.services_app.models import Paper, Part, Sheet, SoftPaper
from tests.apps.services_app.workflows import (
    PaperFlow,
    PartFlow,
    Review,
    SoftFlow,
    call_provider,
    define_assembly_workflow,
    increment_count,
)
from tests.support.run_utils import get_part, start_row


class SettleTests(TestCase):
    def register_workflow(self, flow):
        self.addCleanup(registry.definitions.pop, flow.name)
        return flow

    def start(self, body):
        class Flow(Review[Sheet]):
            work = Review.draft.enter(body)

        self.flow = self.register_workflow(Flow)
        return start_row(Flow)

    def start_with_activity(self):
        async def body(self):
            self.item.title = await call_provider(self.item)
            return self.approved

        return self.start(body)

    def test_settle_replays_body_and_follows_mocked_clock(self):
        passes = []

        async def body(self):
            passes.append(self.item.count)
            once("increment", increment_count, self.item)
            await call_provider(self.item)
            await sleep(timedelta(weeks=1))
            return self.approved

        sheet = self.start(body)
        settle(sheet)
        assert sheet.status == "draft"
        with time_machine.travel(timezone.now() + timedelta(weeks=1, seconds=1)):
            settle(sheet)

        assert (sheet.status, sheet.count, passes) == ("approved", 1, [0, 0, 0])

    def test_settle_detects_nondeterministic_body(self):
        labels = chain(["first_label"], repeat("second_label"))

        async def body(self):
            once(next(labels), increment_count, self.item)
            await call_provider(self.item)

        self.start(body)

        with self.assertRaisesMessage(RunStuck, "first_label"):
            settle()

    def test_settle_raises_only_for_newly_stuck_run_after_finishing_others(self):
        sheet, paper = self.start(lambda self: 1 / 0), start_row(PaperFlow, status="review")

        with self.assertRaisesMessage(RunStuck, "ZeroDivisionError") as caught:
            settle(paper)
        settle()

        assert (caught.exception.runs, paper.count) == ([self.flow.run_for(sheet)], 1)
        retry(caught.exception.run)
        with self.assertRaises(RunStuck):
            settle()

    def test_settle_skips_retry_delays_and_replacement_is_scoped_to_block(self):
        def fail_twice(row):
            if current_activity().attempt < 3:
                raise ConnectionError
            return "fake"

        replaced = self.start_with_activity()
        with replace_activity(call_provider, fail_twice):
            settle(replaced)
        real = start_row(self.flow)
        settle(real)

        assert (replaced.title, real.title) == ("fake", "real")

    def test_replacement_can_be_async(self):
        async def provider(row):
            return str(await Sheet.objects.acount())

        sheet = self.start_with_activity()
        with replace_activity(call_provider, provider):
            settle(sheet)

        assert sheet.title == "1"

    def test_database_error_in_activity_leaves_test_transaction_usable(self):
        def raise_database_errors(row):
            if current_activity().attempt == 1:
                Sheet.objects.create(pk=row.pk)
            if current_activity().attempt == 2:
                with connection.cursor() as cursor:
                    cursor.execute("SELECT * FROM no_such_table")
            return "third"

        sheet = self.start_with_activity()
        with replace_activity(call_provider, raise_database_errors):
            settle(sheet)

        assert sheet.title == "third"

    def test_writes_of_failed_activity_persist_as_on_worker(self):
        def provider(row):
            increment_count(row)
            raise ConnectionError

        sheet = self.start_with_activity()
        with replace_activity(call_provider, provider), self.assertRaises(RunStuck):
            settle(sheet)

        assert sheet.count == 3

    def test_settle_refreshes_hidden_rows_and_runs_and_skips_deleted_rows(self):
        hidden, deleted = start_row(SoftFlow, status="review"), Paper.objects.create()
        run = SoftFlow.run_for(hidden)
        SoftPaper.objects.update(hidden=True)
        Paper.objects.all().delete()

        settle(hidden, deleted, run)

        assert (hidden.count, run.status) == (1, "waiting")

    def test_waiting_for_and_undos_run_describe_run(self):
        flow = self.register_workflow(define_assembly_workflow())
        sheet = start_row(flow)
        settle()
        PartFlow.fit.send(get_part(sheet, "first"))
        settle()

        assert [line.strip() for line in waiting_for(sheet).splitlines()] == [
            f"services_app.Assembly {sheet.pk} is waiting in draft",
            "child second: running",
            f"services_app.PartFlow {Part.objects.last().pk} is waiting in draft",
            "events: fit, snap",
        ]
        assert undos_run(sheet) == []
        cancel(flow.run_for(sheet))
        settle()
        assert undos_run(sheet) == ["second", "first"]

    def test_waiting_for_lists_timers_and_raises_without_run(self):
        assert "timer lapse" in waiting_for(start_row(PaperFlow, status="review"))
        with self.assertRaisesMessage(AssertionError, "has no run"):
            waiting_for(Paper.objects.create())
