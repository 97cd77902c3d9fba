import pytest
from django.contrib.auth.models import Permission, User
from django.core.files.base import ContentFile
from django.db import connection
from django.test.utils import CaptureQueriesContext
from rest_framework.test import APIClient

pytestmark = pytest.mark.urls("tests.apps.approvals.urls")


def create_client(user):
    client = APIClient()
    client.force_authenticate(user)
    return client


def get_url(run):
    return f"/api/work-items/{run.work_item.id}/"


def test_list_and_detail(users, start_claim, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    runs = [start_claim(amount=amount, receipt=ContentFile(b"paid", "receipt.txt"))[1] for amount in (1, 500)]
    start_claim(manager=users.director)
    client = create_client(users.manager)
    first = client.get("/api/work-items/?limit=1").json()
    second = client.get(first["next"]).json()
    assert [page["results"][0]["run"] for page in (first, second)] == [str(run.id) for run in runs[::-1]]
    assert second["next"] is None
    item = client.get(get_url(runs[1])).json()
    assert (item["assignee"], item["priority"], item["status"]) == ("manager", 5, "open")
    assert [(field["name"], field["value"]) for field in item["fields"]] == [
        ("amount", "500"),
        ("receipt", None),
        ("employee", None),
    ]
    assert [event["name"] for event in item["events"]] == ["approve", "send_back", "reject"]
    assert b"".join(client.get(item["fields"][1]["url"], headers={"Accept": "text/plain"})) == b"paid"
    assert APIClient().get("/api/work-items/").status_code in (401, 403)


def test_item_of_another_user_is_not_found(users, start_claim):
    url, client = get_url(start_claim()[1]), create_client(users.fay)
    responses = [client.post(url + path) for path in ("claim/", "release/", "assign/", "events/approve/")]
    assert {response.status_code for response in (client.get(url), *responses)} == {404}
    assert create_client(users.root).post(f"{url}events/approve/").status_code == 403


def test_claim_release_and_assign(users, start_claim):
    url, client, lead = get_url(start_claim(status="finance")[1]), create_client(users.fay), create_client(users.lead)
    for _ in range(2):
        assert client.post(f"{url}claim/", headers={"Idempotency-Key": "a"}).json()["assignee"] == "fay"
    assert client.post(f"{url}claim/").json()["code"] == "cannot_assign"
    assert client.post(f"{url}assign/", {"user": "fred"}).status_code == 403
    assert client.post(f"{url}release/").json()["assignee"] is None
    statuses = [lead.post(f"{url}assign/", {"user": name}).status_code for name in ("nobody", "employee", "deputy")]
    assert (statuses, lead.get(url).json()["fields"]) == ([400, 409, 200], [])


def test_event_is_sent_once_and_only_to_the_items_visit(users, start_claim):
    _, run = start_claim()
    url, client = f"{get_url(run)}events/send_back/", create_client(users.manager)
    assert list(client.post(url).json()["errors"]) == ["comment"]
    for _ in range(2):
        response = client.post(url, {"comment": "No"}, headers={"Idempotency-Key": "a"})
        assert (response.status_code, response.json()["status"]) == (200, "completed")
    run.definition.workflow.resubmit.send(run.item)
    assert client.post(url, {"comment": "No"}).status_code == 409
    assert client.get(get_url(run)).json()["decisions"][0]["data"].startswith("Comment")


def test_staff_inbox_includes_the_users_work_items(users, start_claim):
    User.objects.update(is_staff=True)
    users.manager.refresh_from_db()
    users.manager.user_permissions.set(Permission.objects.filter(codename="view_claim"))
    _, run = start_claim()
    start_claim(manager=users.director)
    assert [each["id"] for each in create_client(users.manager).get("/api/inbox/").json()["results"]] == [str(run.id)]


@pytest.mark.parametrize("path", ["runs/", "inbox/"])
def test_staff_list_of_assigned_runs_has_constant_query_count(path, users, start_claim, client):
    client.force_login(users.root)
    query_counts = []
    for count in (1, 5):
        for _ in range(count):
            start_claim(manager=users.root)
        with CaptureQueriesContext(connection) as queries:
            results = client.get(f"/api/{path}").json()["results"]
        query_counts.append(len(queries))

    assert (len(results), query_counts[0]) == (6, query_counts[1])
    assert all(run["events"] for run in results)
