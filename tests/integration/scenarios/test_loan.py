import importlib.util
import sys
from datetime import timedelta
from io import StringIO
from pathlib import Path

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command

from sagas import EventForbidden, EventNotAllowed, retry
from sagas.testing import RunStuck, settle, waiting_for
from tests.apps.loans import workflows
from tests.apps.loans.models import Loan

pytestmark = pytest.mark.django_db

OPINIONS = "        opinions = [\n"
SCREEN = """\
        if patched("screening"):
            await run("screen", partial(add_note, loan, "screened"))
"""
ADD_NOTE = """\
from functools import partial

from sagas import patched


def add_note(loan, text):
    loan.notes.create(text=text)


"""
ADD_SCREENING = {OPINIONS: SCREEN + OPINIONS, "def can_underwrite(": ADD_NOTE + "def can_underwrite("}
RENAME_STEP = {'once("open-file"': 'once("begin-round"'}
DECLARE_RENAME = {"    autostart = True\n": '    autostart = True\n    renamed = {"open-file": "begin-round"}\n'}


@pytest.fixture
def deploy(tmp_path_factory, monkeypatch):
    """A function that reloads the app's workflows with ``edits`` applied to their source, as a deploy does."""

    def reload_workflows(edits):
        source = Path(workflows.__file__).read_text()
        for old, new in edits.items():
            assert source.count(old) == 1
            source = source.replace(old, new)
        path = tmp_path_factory.mktemp("release") / "workflows.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location(workflows.__name__, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return module

    return reload_workflows


@pytest.fixture
def staff(django_user_model):
    """Four underwriters, of whom the one who prepares the cases is a superuser too."""
    permission = Permission.objects.get(codename="underwrite_loan")
    users = {}
    for name in ("preparer", "first", "second", "third"):
        users[name] = django_user_model.objects.create_user(name, f"{name}@example.com", is_superuser=not users)
        users[name].user_permissions.add(permission)
    return users


def create_loan(staff):
    loan = Loan.objects.create(prepared_by=staff["preparer"], amount=50_000)
    settle(loan)
    return loan


def get_opinion(loan, name):
    return loan.opinions.get(underwriter__username=name, round=loan.round)


def send_and_settle(loan, event, *users):
    for user in users:
        event.send(get_opinion(loan, user.username), actor=user)
    settle(loan)


def get_notes(loan):
    return list(loan.notes.values_list("text", flat=True))


def run_compatibility_check():
    stdout = StringIO()
    try:
        call_command("sagas", "check", "loans.LoanFlow", stdout=stdout)
    except CommandError:
        return False, stdout.getvalue()
    return True, stdout.getvalue()


def test_two_of_three_approvals_grant_loan(staff):
    loan = create_loan(staff)

    send_and_settle(loan, workflows.OpinionFlow.approve, staff["third"])
    assert loan.status == "underwriting"
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["first"])

    assert (loan.status, get_notes(loan)) == ("granted", ["round 1 opened", "approved by third and first"])
    assert get_opinion(loan, "second").status == "not_needed"


def test_two_declines_refuse_loan_after_third_opinion(staff):
    loan = create_loan(staff)

    send_and_settle(loan, workflows.OpinionFlow.decline, staff["first"], staff["second"])
    assert loan.status == "underwriting"
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["third"])

    assert loan.status == "refused", waiting_for(loan)


def test_preparer_and_unassigned_underwriter_cannot_approve(staff):
    loan = create_loan(staff)
    opinion = get_opinion(loan, "first")
    with pytest.raises(EventForbidden):
        workflows.OpinionFlow.approve.send(opinion, actor=staff["second"])

    opinion.underwriter = staff["preparer"]
    opinion.save()

    with pytest.raises(EventForbidden):
        workflows.OpinionFlow.approve.send(opinion, actor=staff["preparer"])
    assert workflows.OpinionFlow.available_events(opinion, staff["preparer"]) == []


def test_reminders_are_sent_only_for_pending_opinions(staff, clock, mailoutbox):
    loan = create_loan(staff)
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["first"])

    for _ in range(5):
        clock.shift(timedelta(days=1))
        settle()
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["second"])
    clock.shift(timedelta(days=10))
    settle()

    assert sorted(mail.to[0] for mail in mailoutbox) == ["second@example.com"] * 2 + ["third@example.com"] * 2


def test_approval_before_rework_does_not_count_in_next_round(staff):
    loan = create_loan(staff)
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["first"])
    outdated = get_opinion(loan, "third")

    workflows.LoanFlow.send_back.send(loan, actor=staff["second"], data={"reason": "too much"})
    settle(loan)
    workflows.LoanFlow.resubmit.send(loan, actor=staff["preparer"], data={"amount": 30_000})
    settle(loan)

    with pytest.raises(EventNotAllowed):
        workflows.OpinionFlow.approve.send(outdated, actor=staff["third"])
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["second"])
    assert (loan.status, loan.round) == ("underwriting", 2)
    send_and_settle(loan, workflows.OpinionFlow.approve, staff["third"])
    assert (loan.status, loan.amount) == ("granted", 30_000)
    assert get_notes(loan) == ["round 1 opened", "second: too much", "round 2 opened", "approved by second and third"]


def test_parked_loans_finish_after_two_deploys(staff, deploy, clock, mailoutbox):
    older = create_loan(staff)

    release = deploy(ADD_SCREENING)
    is_safe, report = run_compatibility_check()
    assert is_safe
    assert "returns False in 1 live run" in report
    newer = create_loan(staff)
    send_and_settle(older, release.OpinionFlow.approve, staff["first"])

    deploy(ADD_SCREENING | RENAME_STEP)
    is_safe, report = run_compatibility_check()
    assert not is_safe
    assert "open-file" in report
    release = deploy(ADD_SCREENING | RENAME_STEP | DECLARE_RENAME)
    assert run_compatibility_check()[0]

    clock.shift(timedelta(days=2))
    settle()
    assert len(mailoutbox) == 5
    send_and_settle(older, release.OpinionFlow.approve, staff["second"])
    send_and_settle(newer, release.OpinionFlow.approve, staff["second"], staff["third"])
    assert get_notes(older) == ["round 1 opened", "approved by first and second"]
    assert get_notes(newer) == ["round 1 opened", "screened", "approved by second and third"]
    assert (older.status, newer.status) == ("granted", "granted")


def test_incompatible_deploy_loses_no_approval(staff, deploy):
    loan = create_loan(staff)
    release = deploy(RENAME_STEP)
    with pytest.raises(RunStuck, match="open-file"):
        send_and_settle(loan, release.OpinionFlow.approve, staff["first"], staff["second"])

    release = deploy(RENAME_STEP | DECLARE_RENAME)
    retry(release.LoanFlow.run_for(loan))
    settle(loan)

    assert (loan.status, get_notes(loan)) == ("granted", ["round 1 opened", "approved by first and second"])
