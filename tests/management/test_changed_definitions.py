"""Runs whose events and timers are renamed or removed, and functions whose annotations cannot be evaluated."""

from datetime import timedelta

import pytest
from django.utils import timezone

from sagas.models import Job, Run
from sagas.testing import settle
from tests.apps.commands_app.dynamic_modules import build_body_source, build_workflow_source
from tests.apps.commands_app.models import Document

pytestmark = pytest.mark.django_db

STATES = """
open = State(initial=True)
ready = State()
done = Success()
prepare = Event(source=open, target=ready)
finish = Event(source=open, target=done)
"""
TYPE_CHECKING_IMPORT = "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from decimal import Decimal\n"


@pytest.fixture
def deploy_members(load_module):
    return lambda *members: load_module(build_workflow_source(STATES + "\n".join(members))).Flow


def start_document(flow):
    document = Document.objects.create()
    flow.start(document)
    settle(document)
    return document


def test_activity_with_type_checking_annotation_is_imported_and_called(load_module):
    activity = "@activity\ndef double(number: Decimal) -> Decimal:\n    return 2 * number"
    flow = load_module(build_body_source("assert await double(2) == 4", before=TYPE_CHECKING_IMPORT + activity)).Flow

    assert start_document(flow).status == "done"


def test_undo_with_type_checking_annotation_is_compatible(run_command, load_module):
    body = """
    async with begin_saga() as saga:
        await saga.run("post", post_entry("x"), undo=refund)
        await wait_for(self.ping)
    """
    flow = load_module(
        build_body_source(body, before=TYPE_CHECKING_IMPORT + "def refund(entry: Decimal):\n    pass")
    ).Flow
    assert flow.run_for(start_document(flow)).compensations.count() == 1

    result = run_command("check")

    assert result.exit_code == 0, result.stdout


def test_held_event_is_applied_under_new_name(run_command, deploy_members):
    flow = deploy_members("old = Event(source=ready, target=done, hold=True)")
    flow.old.send(document := start_document(flow))
    flow = deploy_members("new = Event(source=ready, target=done, hold=True)", "renamed = {'old': 'new'}")
    assert run_command("check").exit_code == 0

    flow.prepare.send(document)
    settle(document)

    assert document.status == "done"


def test_idempotency_key_still_applies_after_event_is_renamed(deploy_members):
    flow = deploy_members("old = Event(source=open)")
    flow.old.send(document := start_document(flow), key="delivery")
    flow = deploy_members("new = Event(source=open)", "renamed = {'old': 'new'}")

    flow.new.send(document, key="delivery")
    flow.new.send(document, key="other delivery")

    assert list(flow.run_for(document).history.filter(kind="event").values_list("name", flat=True)) == ["old", "new"]


def test_check_reports_removed_held_event_unless_renamed_lists_it(run_command, deploy_members):
    flow = deploy_members("old = Event(source=ready, target=done, hold=True)")
    flow.old.send(start_document(flow))

    deploy_members()
    result = run_command("check")
    assert (result.exit_code, 'renamed = {"old": "new_name"}' in result.stdout) == (1, True)

    deploy_members("renamed = {'old': None}")
    assert run_command("check").exit_code == 0


@pytest.mark.parametrize("when", ["timedelta(days=999)", "lambda row: None"])
@pytest.mark.parametrize(
    "new_members",
    ["@open.after(timedelta(days=999))\ndef new(self): pass\nrenamed = {'old': 'new'}", "renamed = {'old': None}", ""],
    ids=["renamed", "removed", "removed_without_entry"],
)
def test_job_of_former_timer_does_not_block_pruning(run_command, deploy_members, time_machine, when, new_members):
    document = start_document(deploy_members(f"@open.after({when})\ndef old(self): pass"))
    deploy_members(new_members).finish.send(document)
    time_machine.move_to(timezone.now() + timedelta(days=400))

    run_command("prune", "--older-than", "30d")

    assert (Run.objects.count(), Job.objects.count()) == (0, 0)
