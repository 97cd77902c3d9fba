"""Every page makes a fixed number of queries. Four of them load the session, the user and the permissions."""

from uuid import uuid7

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from sagas.admin.changelists import TableAdmin
from sagas.models import Leg
from tests.admin.client import StaffClient, get_run, get_url
from tests.admin.conftest import EDIT_PERMISSIONS, REPAIR_PERMISSIONS
from tests.admin.factories import create_submitted_claim, create_tour
from tests.apps.admin_app.models import Claim
from tests.support.queries import count_reads

STATISTICS_URL = "/admin/sagas/overview/admin_app.TourFlow/"
EXPECTED_COUNTS = {
    "row list": 10,
    "row": 11,
    "parent row": 13,
    "run page": 25,
    "stuck run page": 28,
    "inbox": 12,
    "overview": 17,
    "statistics": 18,
    "run": 14,
    "leg": 11,
    "join": 10,
    "compensation": 10,
}


def count_queries(staff, targets):
    counts = {}
    for name in EXPECTED_COUNTS:
        with CaptureQueriesContext(connection) as queries:
            assert (
                staff.client.get(
                    STATISTICS_URL if name == "statistics" else get_url(targets.get(name, name))
                ).status_code
                == 200
            )
        counts[name] = count_reads(queries)
    return counts


def add_rows():
    return create_submitted_claim(), create_tour(), create_tour("Stuck", "undo")


@pytest.mark.django_db
def test_query_counts_are_pinned_and_do_not_grow_with_runs_or_legs(monkeypatch):
    monkeypatch.setattr(TableAdmin, "list_per_page", 10_000)
    staff = StaffClient("everyone", *EDIT_PERMISSIONS, *REPAIR_PERMISSIONS, "view_values")
    claim, waiting, stuck = add_rows()
    targets = {
        "row list": Claim,
        "row": claim,
        "parent row": waiting,
        "run page": get_run(waiting),
        "stuck run page": get_run(stuck),
    }
    count_queries(staff, targets)  # fills the cache of content types
    assert count_queries(staff, targets) == EXPECTED_COUNTS
    for _ in range(3):
        add_rows()
    for number, leg in enumerate(list(Leg.objects.filter(kind="child", status="running")) * 3):
        leg.id, leg.run, leg.position = uuid7(), get_run(waiting), 100 + number
        leg.save()
    assert count_queries(staff, targets) == EXPECTED_COUNTS
