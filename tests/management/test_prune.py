from datetime import timedelta

import pytest
import time_machine
from django.db import connection, connections
from django.utils import timezone

from sagas import cancel
from sagas.enums import RepairAction
from sagas.management.cli import parse_duration
from sagas.models import BulkOperation, Job, Run
from sagas.services import pruning, repairs
from sagas.testing import RunStuck, settle
from tests.apps.commands_app.dynamic_modules import build_body_source, build_workflow_source
from tests.apps.commands_app.models import Approval, Document, Invoice
from tests.apps.commands_app.workflows import BillingFlow, SignOffFlow
from tests.management.tables import dump_tables

pytestmark = pytest.mark.django_db

QUORUM = "await when_any([run('a', once('ask', Approval.objects.create)) for _ in 'ab'], losers=Losers.CONTINUE)\n"


@pytest.fixture
def past_clock():
    return time_machine.travel(timezone.now() - timedelta(days=100))


def test_only_expired_trees_are_deleted_from_every_table(run_command, create_invoice_run, load_module, past_clock):
    create_invoice_run("grant")
    with past_clock:
        live = create_invoice_run()
        kept = dump_tables("sagas")
        BulkOperation.objects.create(created_at=timezone.now()).items.create(name="Invoice 1")
        create_invoice_run("grant")
        create_invoice_run("deny")
        load_module(build_body_source("await when_all(post_entry('x'))")).Flow.start(Document.objects.create())
        settle()
    rows = dump_tables("commands_app")
    assert all(
        kept[name] != dump_tables("sagas")[name]
        for name in kept.keys()
        - {"CodeVersion", "Heartbeat", "Message", "Job"}
        - {"FunctionCall", "LateResult", "Occurrence", "Schedule", "TaskAttempt"}
        - {"Delegation", "Participant", "WorkItem"}
        - {"Budget", "RateToken"}
    )

    result = run_command("prune", "--older-than", "90d")

    assert result.stdout.startswith("Removed 5 runs in 3 trees finished before ")
    assert (dump_tables("sagas"), dump_tables("commands_app")) == (kept, rows)
    SignOffFlow.grant.send(live.children.get().item)
    settle()
    assert BillingFlow.run_for(live.item).status == "succeeded"


def test_finished_child_of_live_parent_is_retained(run_command, load_module, past_clock):
    flow = load_module(
        build_body_source("await run('a', once('ask', Approval.objects.create))\nawait wait_for(self.ping)")
    ).Flow
    with past_clock:
        flow.start(Document.objects.create())
        settle()
        SignOffFlow.grant.send(Approval.objects.get())
        settle()

    assert run_command("prune", "--older-than", "1d").stdout.startswith("Removed 0 runs")
    assert Run.objects.count() == 2


def test_finished_parent_is_retained_until_last_child_expires(run_command, load_module, past_clock):
    with past_clock:
        load_module(build_body_source(QUORUM)).Flow.start(Document.objects.create())
        settle()
        SignOffFlow.grant.send(Approval.objects.first())
        settle()

    assert "Kept 1 tree" in run_command("prune", "--older-than", "90d").stdout
    SignOffFlow.grant.send(Approval.objects.last())
    settle()
    assert "Kept 1 tree" in run_command("prune", "--older-than", "90d").stdout
    assert Run.objects.count() == 3
    assert run_command("prune", "--older-than", "0s").stdout.startswith("Removed 3 runs in 1 tree")


def test_finished_run_is_retained_while_activity_is_due_or_stuck(run_command, load_module, past_clock):
    handler = "@go.handler\ndef f(self, data): call_unreachable_bank().enqueue()"
    flow = load_module(
        build_workflow_source("a = State(initial=True)\nb = Success()\ngo = Event(a, b)\n" + handler)
    ).Flow
    with past_clock:
        flow.start(document := Document.objects.create())
        flow.go.send(document)

    assert "Kept 1 tree" in run_command("prune", "--older-than", "90d").stdout
    with pytest.raises(RunStuck):
        settle()
    Job.objects.all().delete()
    assert "Kept 1 tree" in run_command("prune", "--older-than", "90d").stdout
    assert Run.objects.count() == 1


@pytest.mark.skipif(connection.vendor == "sqlite", reason="SQLite has no row locks")
@pytest.mark.django_db(transaction=True)
def test_locked_tree_is_skipped_without_blocking(run_command, create_invoice_run):
    locked, _ = create_invoice_run("grant"), create_invoice_run("grant")
    worker = connections.create_connection("default")
    worker.set_autocommit(False)
    key = Run._meta.pk.get_db_prep_value(locked.children.get().pk, worker)
    try:
        worker.cursor().execute("SELECT 1 FROM sagas_run WHERE id = %s FOR UPDATE", [key])
        assert "Kept 1 tree" in run_command("prune", "--older-than", "0d").stdout
    finally:
        worker.close()

    assert set(Run.objects.all()) == {locked, locked.children.get()}


def test_pruned_row_does_not_autostart_again(run_command, load_module, past_clock):
    flow = load_module(build_body_source("pass", members="autostart = True")).Flow
    with past_clock:
        settle(document := Document.objects.create())
    assert run_command("prune", "--older-than", "90d").stdout.startswith("Removed 1 run ")

    document.save()
    settle(document)
    run_command("adopt", "commands_app.Flow", "--yes")

    assert (flow.run_for(document), document.status) == (None, "done")


@pytest.mark.parametrize(
    ("options", "expected_text"), [([], "Would remove 2 runs"), (["--erase-values"], "Would erase")]
)
def test_a_dry_run_counts_and_changes_nothing(run_command, create_invoice_run, options, expected_text):
    create_invoice_run("grant")
    before = dump_tables("sagas")

    assert run_command("prune", "--older-than", "0d", "--dry-run", *options).stdout.startswith(expected_text)
    assert dump_tables("sagas") == before


def test_erasing_removes_values_and_keeps_history(run_command, create_invoice_run):
    create_invoice_run("grant")
    denied = create_invoice_run("deny")
    before = dump_tables("sagas")
    assert {name for name, rows in before.items() if "secret" in str(rows)} >= {
        "Step",
        "Leg",
        "Compensation",
        "HistoryEntry",
    }

    assert run_command("prune", "--older-than", "0d", "--erase-values").stdout.startswith("Erased the values of 4 runs")

    after = dump_tables("sagas")
    assert "secret" not in str(after)
    assert [len(rows) for rows in after.values()] == [len(rows) for rows in before.values()]
    assert [{**entry, "data": "", "reason": ""} for entry in before["HistoryEntry"]] == after["HistoryEntry"]
    assert denied.compensations.get().function == "tests.apps.commands_app.effects:release_hold"


def test_erasing_removes_reasons_errors_and_tracebacks(run_command, load_module):
    helpers = """
        @activity(retries=0)
        def call_bank(result=None): raise ConnectionError("secret account")
        def decline(): raise Declined("secret card")
    """
    body = """
        async with begin_saga() as saga:
            await saga.run("post", post_entry("x"), undo=call_bank)
            await saga.run("decline", partial(decline))
            saga.complete()
    """
    workflow = load_module(build_body_source(body, helpers)).Flow
    failed = workflow.start(Document.objects.create())
    with pytest.raises(RunStuck):
        settle()
    repairs.REPAIRS[RepairAction.SKIP_UNDO].apply(failed.compensations.get(), None, "secret reason")
    cancel(workflow.start(Document.objects.create()), reason="secret reason")
    settle()
    assert {name for name, rows in dump_tables("sagas").items() if "secret" in str(rows)} == {
        "Run",
        "Leg",
        "Compensation",
        "HistoryEntry",
    }

    assert run_command("prune", "--older-than", "0d", "--erase-values").stdout.startswith("Erased the values of 2 runs")

    assert "secret" not in str(dump_tables("sagas"))
    assert set(failed.legs.values_list("label", "arguments_digest")) == {("post", ""), ("decline", "")}


def test_erased_tree_is_skipped_and_can_be_deleted(run_command, create_invoice_run, django_assert_num_queries):
    erase = ("prune", "--older-than", "0d", "--erase-values")
    create_invoice_run("grant")
    run_command(*erase)

    with django_assert_num_queries(6):
        assert run_command(*erase).stdout.startswith("Erased the values of 0 runs")
    create_invoice_run("deny")
    assert run_command(*erase).stdout.startswith("Erased the values of 2 runs in 1 tree")
    assert run_command("prune", "--older-than", "0d").stdout.startswith("Removed 4 runs")


def test_erasing_skips_live_runs(run_command, create_invoice_run):
    create_invoice_run()
    before = dump_tables("sagas")

    run_command("prune", "--older-than", "0d", "--erase-values")

    assert dump_tables("sagas") == before


def test_workflow_option_accepts_removed_workflow(run_command, create_invoice_run):
    gone, other = create_invoice_run("grant"), create_invoice_run("grant")
    Run.objects.filter(pk=gone.pk).update(workflow="commands_app.Gone")

    assert run_command("prune", "--older-than", "0d", "--workflow", "commands_app.gone ").stdout.startswith(
        "Removed 2 runs"
    )
    assert Run.objects.get(parent=None) == other
    assert (
        "Did you mean commands_app.BillingFlow?" in run_command("prune", "--older-than=0d", "--workflow=Billing").stderr
    )


def test_interrupted_prune_leaves_no_partial_tree(run_command, create_invoice_run, monkeypatch):
    for _ in range(3):
        create_invoice_run("grant")
    monkeypatch.setattr("sagas.queries.pagination._RECORDS_PER_BATCH", 1)
    batched = pruning.batched

    def interrupt_halfway_through_the_second_tree(ids, size, strict):
        for each in ids:
            yield [each]
            if Run.objects.count() <= 3:
                raise KeyboardInterrupt

    monkeypatch.setattr(pruning, "batched", interrupt_halfway_through_the_second_tree)

    assert run_command("prune", "--older-than", "0d").exit_code == 130
    assert Run.objects.count() == 4
    monkeypatch.setattr(pruning, "batched", batched)
    assert run_command("prune", "--older-than", "0d").stdout.startswith("Removed 4 runs in 2 trees")
    assert Invoice.objects.count() == 3


def test_query_count_is_independent_of_batch_size(run_command, create_invoice_run, django_assert_max_num_queries):
    for _ in range(8):
        create_invoice_run("grant")

    with django_assert_max_num_queries(31):
        assert run_command("prune", "--older-than", "0d").stdout.startswith("Removed 16 runs")


@pytest.mark.parametrize("raw_value", ["90d", " 90 D ", "90 days", "2160h", "90.0d", "7776000s", timedelta(days=90)])
def test_duration_formats_are_parsed(raw_value):
    assert parse_duration("--older-than", raw_value) == timedelta(days=90)


@pytest.mark.parametrize(
    ("raw_value", "expected_text"),
    [
        ("90", "30min, 12h, 90d"),
        ("-5d", "90d"),
        ("", "90d"),
        ("3m", "minutes or months"),
        ("9" * 400 + "d", "too long"),
    ],
    ids=["no unit", "negative", "empty", "ambiguous", "huge"],
)
def test_invalid_duration_reports_expected_format_and_deletes_nothing(
    run_command, create_invoice_run, raw_value, expected_text
):
    create_invoice_run("grant")

    result = run_command("prune", f"--older-than={raw_value}")

    assert (result.exit_code, expected_text in result.stderr, Run.objects.count()) == (1, True, 2)
