from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.contrib.auth.models import Group, Permission, User
from django.utils import timezone

from sagas.definition import registry
from sagas.models import Delegation
from sagas.tracking import saves
from tests.apps.approvals.flows import ClaimFlow
from tests.apps.approvals.models import Claim


@pytest.fixture(autouse=True)
def register_workflow(restore_registry):
    registry.register_definition(ClaimFlow.workflow_definition)
    saves.install_tracking(ClaimFlow.workflow_definition)


@pytest.fixture
def users(db):
    """Nobody but ``root`` is staff. ``fay`` and ``fred`` are in Finance, and ``lead`` may assign."""
    names = ("employee", "manager", "director", "deputy", "fay", "fred", "lead")
    users = SimpleNamespace(**{name: User.objects.create_user(name, f"{name}@example.com") for name in names})
    users.root = User.objects.create_superuser("root")
    Group.objects.create(name="Finance").user_set.add(users.fay, users.fred)
    users.lead.user_permissions.add(Permission.objects.get(codename="assign_workitem"))
    return users


@pytest.fixture
def start_claim(users):
    """A function that returns a new row, in the state ``review`` unless ``status`` is given, and its run."""

    def create_and_start(**values):
        row = Claim.objects.create(**{"employee": users.employee, "manager": users.manager} | values)
        return row, ClaimFlow.start(row)

    return create_and_start


@pytest.fixture
def add_delegation():
    def create_delegation(user, delegate):
        now, day = timezone.now(), timedelta(days=1)
        return Delegation.objects.create(user=user, delegate=delegate, starts_at=now - day, ends_at=now + day)

    return create_delegation
