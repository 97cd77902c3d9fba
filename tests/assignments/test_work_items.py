"""Work items through the Python API."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from io import StringIO

import pytest
from django.contrib.auth.models import AnonymousUser, Group, Permission, User
from django.core.management import CommandError, call_command
from django.db import connections
from django.utils import timezone

from sagas import (
    Assignment,
    CannotAssign,
    Event,
    EventForbidden,
    EventNotAllowed,
    State,
    Success,
    Workflow,
    assign,
    cancel,
    claim,
    once,
    release,
    retry,
    wait_for,
)
from sagas.models import Delegation, Job, Participant, Run, WorkItem
from sagas.services.pruning import prune_runs
from sagas.testing import RunStuck, settle
from tests.apps.approvals.flows import ClaimFlow
from tests.apps.approvals.models import Claim

COMMENT = {"comment": "No receipt"}


def get_actors(run):
    """Return the usernames of those who may act, after checking that the queryset and the send agree."""
    item = run.work_item
    listed = {user.username for user in User.objects.all() if item in WorkItem.objects.for_user(user)}
    events = {user.username: ClaimFlow.available_events(run.item, user) for user in User.objects.all()}
    assert listed == {name for name in events if ClaimFlow.reject in events[name]}
    assert (item in WorkItem.objects.filter_unactionable()) == (not listed)
    return listed


def get_history(run):
    return list(run.history.values_list("kind", "name", "actor_name", "on_behalf_of_name"))


def test_only_the_assignee_may_send(users, start_claim):
    row, run = start_claim()
    item = run.work_item
    assert (item.assignee, item.status, item.run, get_actors(run)) == (users.manager, "open", run, {"manager"})
    for user in (users.root, users.employee, users.fay, AnonymousUser()):
        with pytest.raises(EventForbidden):
            ClaimFlow.approve.send(row, actor=user)
    ClaimFlow.approve.send(row, actor=users.manager, key="once")
    item.refresh_from_db()
    assert (item.status, run.work_item.priority, get_actors(run)) == ("completed", 5, {"fay", "fred"})
    assert ClaimFlow.approve.send(row, actor=users.manager, key="once") == run
    with pytest.raises(EventNotAllowed):
        ClaimFlow.approve.send(row, actor=users.manager)
    with pytest.raises(EventForbidden):
        ClaimFlow.approve.send(row, actor=users.deputy)


def test_event_with_a_permission_keeps_its_rule_and_cancels_the_item(users, start_claim):
    row, run = start_claim()
    with pytest.raises(EventForbidden):
        ClaimFlow.withdraw.send(row, actor=users.manager)
    ClaimFlow.withdraw.send(row, actor=users.root)
    assert (run.work_item, run.work_items.get().status, Participant.objects.count()) == (None, "cancelled", 0)


def test_event_cannot_be_held_to_bypass_a_later_assignment(users, start_claim):
    row, run = start_claim()
    for user in (users.root, users.manager, users.fay):
        with pytest.raises(EventForbidden):
            ClaimFlow.pay.send(row, actor=user)
    assert not run.messages.exists()


def test_claim_release_and_assign(users, start_claim):
    _, run = start_claim(status="finance")
    for action, user in ((claim, users.deputy), (release, users.fay), (assign, users.employee), (assign, None)):
        with pytest.raises(CannotAssign):
            action(run, user)
    claim(run, users.fay)
    assert get_actors(run) == {"fay"}
    for action in (claim, release):
        with pytest.raises(CannotAssign):
            action(run, users.fred)
    release(run, users.fay)
    assert get_actors(run) == {"fay", "fred"}
    assign(run, users.deputy, actor=users.lead, reason="Holiday")
    assert get_actors(run) == {"deputy"}
    assert get_history(run)[1:] == [
        ("claimed", "", "fay", ""),
        ("released", "", "fay", ""),
        ("assigned", "deputy", "lead", ""),
    ]
    cancel(run)
    with pytest.raises(CannotAssign, match="no open work item"):
        assign(run, users.fay)


def test_item_with_no_candidate_cannot_be_released(users, start_claim):
    with pytest.raises(CannotAssign, match="no candidate"):
        release(start_claim()[1], users.manager)


def run_concurrently(*functions):
    barrier = threading.Barrier(len(functions))

    def call_function(function):
        barrier.wait()
        try:
            function()
        except CannotAssign:
            return False
        finally:
            connections.close_all()
        return True

    with ThreadPoolExecutor(len(functions)) as executor:
        return list(executor.map(call_function, functions))


@pytest.mark.django_db(transaction=True)
def test_concurrent_claims_and_assignments(users, start_claim):
    for _ in range(5):
        _, run = start_claim(status="finance")
        results = run_concurrently(partial(claim, run, users.fay), partial(claim, run, users.fred))
        assert sorted(results) == [False, True]
        assert run.work_item.assignee == (users.fay if results[0] else users.fred)
        assert run.history.filter(kind="claimed").count() == 1

        _, run = start_claim(status="finance")
        is_claimed, is_assigned = run_concurrently(partial(claim, run, users.fay), partial(assign, run, users.deputy))
        assert (is_assigned, get_actors(run)) == (True, {"deputy"})
        assert [entry[0] for entry in get_history(run)[1:]] == ["claimed"] * is_claimed + ["assigned"]


@pytest.mark.parametrize(
    "remove_user",
    [
        lambda user: User.objects.filter(pk=user.pk).update(is_active=False),
        lambda user: User.objects.get(pk=user.pk).delete(),
        lambda user: user.groups.clear(),
    ],
    ids=["deactivated", "deleted", "removed from the group"],
)
def test_claim_returns_to_the_candidates(users, start_claim, remove_user):
    row, run = start_claim(status="finance")
    claim(run, users.fay)
    remove_user(users.fay)
    assert get_actors(run) == {"fred"}
    with pytest.raises(EventForbidden):
        ClaimFlow.pay.send(row, actor=users.fay)
    claim(run, users.fred)
    ClaimFlow.pay.send(row, actor=users.fred)
    assert row.status == "paid"


def test_unactionable_item_fails_status(users, start_claim):
    _, run = start_claim()
    settle()
    call_command("sagas", "status", stdout=StringIO())
    users.manager.delete()
    assert (run.work_item.assignee, get_actors(run)) == (None, set())
    with pytest.raises(CommandError, match="1 work item"):
        call_command("sagas", "status", stdout=StringIO())
    assign(run, users.director)
    assert get_actors(run) == {"director"}


def test_group_whose_only_member_is_excluded_is_unactionable(users, start_claim):
    users.fred.groups.clear()
    _, run = start_claim(status="finance", employee=users.fay)
    assert get_actors(run) == set()
    users.deputy.groups.add(Group.objects.get())
    assert get_actors(run) == {"deputy"}


def test_delegation_has_a_period_and_is_not_transitive(users, start_claim, add_delegation, advance_clock):
    row, run = start_claim()
    add_delegation(users.manager, users.deputy)
    add_delegation(users.deputy, users.director)
    assert get_actors(run) == {"manager", "deputy"}
    User.objects.filter(pk=users.manager.pk).update(is_active=False)
    assert get_actors(run) == set()
    User.objects.update(is_active=True)
    advance_clock(days=2)
    assert get_actors(run) == {"manager"}
    add_delegation(users.manager, users.deputy)
    ClaimFlow.approve.send(row, actor=users.deputy)
    assert get_history(run)[-1] == ("event", "approve", "deputy", "manager")


def test_exclusion_covers_delegates(users, start_claim, add_delegation):
    add_delegation(users.manager, users.employee)
    add_delegation(users.manager, users.fay)
    add_delegation(users.fred, users.employee)
    row, run = start_claim()
    assert get_actors(run) == {"manager", "fay"}
    with pytest.raises(EventForbidden):
        ClaimFlow.approve.send(row, actor=users.employee)
    ClaimFlow.approve.send(row, actor=users.fay)
    assert get_actors(run) == {"fred"}  # fay acted for the manager, who is excluded from finance
    for action in (claim, assign):
        with pytest.raises(CannotAssign):
            action(run, users.fay)


def test_exclusion_overrides_the_assignee_and_is_evaluated_again(users, start_claim):
    assert start_claim(manager=users.employee)[1].work_item.assignee is None
    row, run = start_claim(status="finance")
    claim(run, users.fay)
    Claim.objects.filter(pk=row.pk).update(employee=users.fay)
    with pytest.raises(EventForbidden):
        ClaimFlow.pay.send(row, actor=users.fay)
    claim(run, users.fred)
    assert get_actors(run) == {"fred"}


def test_each_visit_gets_a_new_item(users, start_claim, transaction_mode):
    row, run = start_claim()
    for _ in range(2):
        ClaimFlow.send_back.send(row, actor=users.manager, data=COMMENT)
        assert run.work_item is None
        ClaimFlow.resubmit.send(row)
        settle()
    assert list(run.work_items.order_by("visit").values_list("status", flat=True)) == ["completed"] * 2 + ["open"]


def test_items_are_ordered_by_priority_and_due_date(users, start_claim):
    soon, later = (timezone.now() + timedelta(days=days) for days in (1, 2))
    values = [{}, {"due_at": later}, {"amount": 300}, {"due_at": soon}]
    items = [start_claim(**each)[1].work_item for each in values]
    assert list(WorkItem.objects.for_user(users.manager)) == [items[index] for index in (2, 3, 1, 0)]


def test_saving_the_row_updates_the_item(start_claim, transaction_mode):
    row, run = start_claim()
    row.title, row.amount, row.due_at = "Hotel", 700, timezone.now() + timedelta(days=1)
    row.save()
    settle()
    assert (run.work_item.title, run.work_item.priority, run.work_item.due_at) == ("Hotel", 7, row.due_at)


@contextmanager
def remove_assignments():
    definition = ClaimFlow.workflow_definition
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(definition, "assignments", {})
        patch.setattr(definition.states["review"], "assignment", None)
        yield


@pytest.mark.django_db(transaction=True)
def test_deploy_adds_and_removes_an_assignment(users, start_claim, drain):
    with remove_assignments():
        (_, swept_run), (row, _) = start_claim(), start_claim()
    assert not WorkItem.objects.exists()
    with pytest.raises(EventForbidden):
        ClaimFlow.approve.send(row, actor=users.root)
    ClaimFlow.reject.send(row, actor=users.manager)  # before any worker has opened the item
    drain()
    assert get_actors(swept_run) == {"manager"}
    with remove_assignments():
        drain()
    assert swept_run.work_item is None
    drain()
    assert get_actors(swept_run) == {"manager"}


def test_raising_assignee_makes_the_run_stuck_until_retried(users, start_claim, transaction_mode):
    row, run = start_claim(status="returned", title="broken")
    ClaimFlow.resubmit.send(row)
    with pytest.raises(RunStuck, match="no manager"):
        settle()
    assert (row.status, run.work_item) == ("review", None)
    with pytest.raises(EventNotAllowed, match="assignment"):
        ClaimFlow.approve.send(row, actor=users.root)
    Claim.objects.update(title="Taxi")
    retry(run)
    settle()
    assert get_actors(run) == {"manager"}


def test_timer_assigns_its_own_run_and_fires_again_when_moved(users, start_claim, advance_clock, transaction_mode):
    row, run = start_claim(escalate_at=timezone.now() + timedelta(days=1))
    advance_clock(days=2)
    with pytest.raises(EventForbidden):  # the timer is due, so it goes first
        ClaimFlow.approve.send(row, actor=users.manager)
    settle()
    assert get_actors(run) == {"director"}
    assign(run, users.manager)
    for hours, expected_actor in ((1, "manager"), (30, "director")):  # before the firing, and after it
        row.escalate_at += timedelta(hours=hours)
        row.save()
        settle()
        advance_clock(days=1)
        settle()
        assert get_actors(run) == {expected_actor}
    assert run.history.filter(kind="timer").count() == 2
    cancel(run)
    settle()
    assert not Job.objects.exists()


def test_assignment_is_rolled_back_with_its_timer(users, start_claim, transaction_mode):
    _, run = start_claim(title="failing timer", escalate_at=timezone.now())
    settle()
    assert (run.work_items.get().assignee, run.history.filter(kind="assigned").count()) == (users.manager, 0)


def test_body_opens_and_assigns_items(users, transaction_mode):
    class BodyFlow(Workflow[Claim]):
        review = State(initial=True)
        finance = State(assignment=Assignment(candidates=lambda row: [row.manager, Group.objects.get()]))
        paid = Success()
        pay = Event(source=finance)

        @review.enter
        async def route(self):
            return self.finance

        @finance.enter
        async def wait_for_payment(self):
            if self.item.amount > 100:
                once("assign", lambda: assign(self.run, User.objects.get(username="director")))
            await wait_for(self.pay)
            return self.paid

    rows = [Claim.objects.create(manager=users.manager, amount=amount) for amount in (1, 200)]
    small, large = (BodyFlow.start(row).id for row in rows)
    settle()
    for user, run_id in ((users.manager, small), (users.fay, small), (users.director, large)):
        assert WorkItem.objects.for_user(user).get().run_id == run_id
    BodyFlow.pay.send(rows[1], actor=users.director)
    settle(*rows)
    assert [row.status for row in rows] == ["finance", "paid"]


def test_model_permission_does_not_override_the_assignment(users, start_claim):
    users.deputy.user_permissions.add(
        Permission.objects.get(codename="change_claim", content_type__app_label="approvals")
    )
    assert get_actors(start_claim()[1]) == {"manager"}


def test_prune_covers_items_and_delegations(users, start_claim, add_delegation, advance_clock):
    add_delegation(users.manager, users.deputy)
    cancel(start_claim()[1])
    _, live_run = start_claim()
    settle()
    advance_clock(days=3)
    list(prune_runs(timezone.now(), erase=True))
    assert sorted(WorkItem.objects.values_list("title", flat=True)) == ["", "Taxi"]
    list(prune_runs(timezone.now()))
    assert (WorkItem.objects.get().run, Delegation.objects.count()) == (live_run, 0)


@pytest.mark.parametrize("options", [[], ["--natural-foreign", "--natural-primary"]])
def test_dump_and_load(users, start_claim, add_delegation, tmp_path, options):
    add_delegation(users.fay, users.deputy)
    _, run = start_claim(status="finance")
    claim(run, users.deputy)
    User.objects.get(username="director").delete()
    path = str(tmp_path / "dump.json")
    call_command("dumpdata", "auth.user", "auth.group", "approvals", "sagas", *options, output=path)
    for model in (Run, User, Group, Claim):
        model.objects.all().delete()
    call_command("loaddata", path, verbosity=0)
    assert get_actors(run) == {"fay", "deputy"}
    assert run.history.last().on_behalf_of_key == str(User.objects.get(username="fay").pk)
