import io

import pytest

from sagas import cancel
from sagas.engine import lifecycle
from sagas.models import Run
from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_workflow_source
from tests.apps.commands_app.models import Document, Invoice
from tests.apps.commands_app.workflows import BillingFlow

pytestmark = pytest.mark.django_db

PLAN = """\
commands_app.BillingFlow would start for 3 rows of commands_app.Invoice.
  2 in draft: no body runs
      the timer lapse fires 30 days, 0:00:00 from now
  1 in approving: the body approve() will run for each, from its first line
Skipped: 1 row with a live run.
Skipped: 1 row in a terminal state.
Skipped: 1 row with an unknown status, such as 'Draft '.
"""


@pytest.fixture
def invoices():
    rows = [Invoice.objects.create(status=status) for status in ("draft", "draft", "", "approving", "paid", "Draft ")]
    BillingFlow.start(rows[0])
    return rows


def get_states(invoices):
    return [getattr(BillingFlow.run_for(invoice), "state", None) for invoice in invoices]


def test_prints_plan_prompts_and_starts_each_row_in_its_state(run_command, invoices, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(" Yes \n"))

    assert run_command("adopt", " billingflow ") == (0, PLAN + "Started 3 runs.\n", "")
    assert get_states(invoices) == ["draft", "draft", "draft", "approving", None, None]
    assert effects.calls == []
    settle()
    assert effects.calls == ["secret step", "secret activity"]


@pytest.mark.parametrize(
    ("answer", "expected_text"), [("n\n", "Nothing was started"), ("\n", "Nothing"), ("", "Pass --yes")]
)
def test_nothing_starts_without_confirmation(run_command, invoices, monkeypatch, answer, expected_text):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))

    result = run_command("adopt", "BillingFlow")

    assert (result.exit_code, expected_text in result.stderr, Run.objects.count()) == (1, True, 1)


def test_dry_run_only_prints_plan(run_command, invoices):
    assert run_command("adopt", "BillingFlow", "--dry-run", "--yes").stdout == PLAN + "Nothing was started.\n"
    assert Run.objects.count() == 1


def test_state_option_filters_rows(run_command, invoices):
    assert "Use one of draft, approving." in run_command("adopt", "BillingFlow", "--state", "paid").stderr

    run_command("adopt", "BillingFlow", "--state", " Approving", "--yes")

    assert get_states(invoices) == ["draft", None, None, "approving", None, None]


def test_cancelled_run_restarts_only_with_again_option(run_command):
    invoice = Invoice.objects.create()
    run_command("adopt", "BillingFlow", "--yes")
    cancel(BillingFlow.run_for(invoice))

    assert "1 row whose run has ended" in run_command("adopt", "BillingFlow", "--yes").stdout
    assert Run.objects.count() == 1
    assert "Started 1 run." in run_command("adopt", "BillingFlow", "--yes", "--again").stdout
    assert "1 row with a live run" in run_command("adopt", "BillingFlow", "--yes", "--again").stdout


def test_interrupted_adoption_keeps_committed_batches_and_can_be_repeated(run_command, monkeypatch):
    rows = [Invoice.objects.create() for _ in range(5)]
    monkeypatch.setattr("sagas.services.adoption._BATCH_SIZE", 2)
    starting_state = lifecycle._get_starting_state

    def interrupt_at_the_fourth(definition, row):
        if row == rows[3]:
            raise KeyboardInterrupt
        return starting_state(definition, row)

    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "_get_starting_state", interrupt_at_the_fourth)
        assert run_command("adopt", "BillingFlow", "--yes").exit_code == 130
    assert get_states(rows) == ["draft", "draft", None, None, None]

    assert "Started 3 runs." in run_command("adopt", "BillingFlow", "--yes").stdout
    assert [run.jobs.count() for run in Run.objects.all()] == [1] * 5


def test_failing_row_is_reported_and_other_rows_start(run_command, load_module):
    load_module(
        build_workflow_source(
            "a = State(initial=True)\n@a.after(lambda row: row.due + timedelta(1))\ndef late(self): ..."
        )
    )
    bad = [Document.objects.create(due=due) for due in ("2030-01-01", None, "2030-01-02")][1]

    result = run_command("adopt", "commands_app.Flow", "--yes")

    assert (result.exit_code, Run.objects.count()) == (1, 2)
    assert f"Row {bad.pk} did not start: TypeError" in result.stderr
    assert "or now if that is past" in result.stdout


def test_an_unknown_workflow_suggests_the_nearest(run_command):
    assert "Did you mean commands_app.BillingFlow?" in run_command("adopt", "BilingFlow").stderr


def test_query_count_is_independent_of_batch_size(run_command, django_assert_max_num_queries):
    Invoice.objects.bulk_create([Invoice() for _ in range(50)])

    with django_assert_max_num_queries(15):
        assert "Started 50 runs." in run_command("adopt", "BillingFlow", "--yes").stdout
