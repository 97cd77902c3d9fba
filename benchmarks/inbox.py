"""The work items of the page benchmark, and the pages that show them."""

from datetime import timedelta

TARGET_MS = 100
USER_COUNT, GROUP_COUNT = 1_000, 20
ITEM_ID = "('02' || lpad(to_hex(n), 30, '0'))::uuid"


def seed_work_items(item_count, copy_row):
    """Half of the items are assigned. The rest have one of GROUP_COUNT groups, and a fifth of those are claimed.

    Return a user who is in one group and is the delegate of a user in another, and one of that user's items.
    """
    from django.contrib.auth.models import Group, Permission, User
    from django.utils import timezone

    from sagas.definition import registry
    from sagas.models import Delegation, Participant, WorkItem
    from tests.apps.approvals.flows import ClaimFlow
    from tests.apps.approvals.models import Claim

    registry.register_definition(ClaimFlow.workflow_definition)
    groups = Group.objects.bulk_create(Group(name=f"Team {index}") for index in range(GROUP_COUNT))
    users = User.objects.bulk_create(User(username=f"user{index}", is_staff=True) for index in range(USER_COUNT))
    for index, group in enumerate(groups):
        group.user_set.set(users[index::GROUP_COUNT])
    users[0].groups.add(Group.objects.get(name="north"))  # the admin shows this team's rows
    now = timezone.now()
    Delegation.objects.create(user=users[1], delegate=users[0], starts_at=now, ends_at=now + timedelta(days=1))
    users[0].user_permissions.set(Permission.objects.filter(codename__in=["assign_workitem", "change_claim"]))

    claim = Claim.objects.create(manager=users[0], employee=users[2])
    run = ClaimFlow.start(claim)
    item, indexes = run.work_item, f"1, {item_count}"
    is_pooled, user_id = "mod(n / 1000, 2) = 1", f"{users[0].pk} + mod(n, {USER_COUNT})"
    state = f"CASE WHEN {is_pooled} THEN 'finance' ELSE 'review' END"
    has_assignee, due_at = (
        f"(NOT {is_pooled} OR mod(n / 2000, 5) = 0)",
        "now() + (mod(n, 977) - 99) * interval '1 hour'",
    )
    copy_row(claim, indexes, id="n + 10", title="'Claim ' || n", status=state)
    copy_row(run, indexes, id=ITEM_ID, object_id="(n + 10)::text", state=state)
    columns = {"id": ITEM_ID, "run_id": ITEM_ID, "title": "'Claim ' || n", "state": state, "priority": "mod(n, 7)"}
    columns |= {"assignee_id": f"CASE WHEN {has_assignee} THEN {user_id} END", "due_at": due_at, "sort_at": due_at}
    copy_row(item, indexes, is_claimed=f"{is_pooled} AND {has_assignee}", **columns)
    participant = Participant.objects.get(role="excluded")
    copy_row(participant, indexes, item_id=ITEM_ID, user_id=f"{users[0].pk} + mod(n * 7 + 1, {USER_COUNT})")
    copy_row(participant, indexes, has_assignee, item_id=ITEM_ID, role="'assignee'", user_id=user_id)
    group_name = f"'Team ' || mod(n, {GROUP_COUNT})"
    copy_row(
        participant, indexes, is_pooled, item_id=ITEM_ID, role="'candidate'", user_id="NULL", group_name=group_name
    )
    assert WorkItem.objects.filter_open().count() == item_count + 1
    return users[0], item


def get_page_urls(item):
    return {
        **{f"inbox, {tab}": f"/inbox/?tab={tab}" for tab in ("mine", "available", "delegated")},
        "inbox, by due date": "/inbox/?tab=available&sort=due",
        "inbox, search": "/inbox/?tab=available&q=claim+77&overdue=on",
        "inbox in the admin": "/admin/sagas/inbox/?tab=available",
        "work item": f"/inbox/{item.id}/",
        "workload": "/inbox/workload/",
        "REST work items": "/api/work-items/",
    }
