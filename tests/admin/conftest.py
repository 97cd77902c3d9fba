import pytest

from tests.admin.client import StaffClient

VIEW_PERMISSIONS = ("view_claim", "view_tour", "view_booking", "view_invoice", "view_excursion")
EDIT_PERMISSIONS = ("add_claim", "change_claim", "approve_claim", "change_booking", "view_tour")
REPAIR_PERMISSIONS = ("cancel_run", "retry_run", "restart_run", "skip_undo", "fail_activity")


@pytest.fixture
def clerk(db):
    return StaffClient("clerk", *EDIT_PERMISSIONS)


@pytest.fixture
def viewer(db):
    return StaffClient("viewer", *VIEW_PERMISSIONS)


@pytest.fixture
def operator(db):
    return StaffClient("operator", *VIEW_PERMISSIONS, *REPAIR_PERMISSIONS, "view_values", "view_traceback")


@pytest.fixture
def other_team_user(db):
    """Has every permission, and belongs to another team."""
    return StaffClient(
        "other_team_user", *EDIT_PERMISSIONS, *REPAIR_PERMISSIONS, "view_values", "view_traceback", team="south"
    )


@pytest.fixture
def superuser(db):
    return StaffClient("root", is_superuser=True)
