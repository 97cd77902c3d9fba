from django.contrib.auth.models import Permission

from sagas.testing import settle
from tests.apps.tenants.helpers import API_URL, build_client, create_user, get_error, get_result_ids, get_run_url
from tests.support import failing_runs


def create_staff_client(*codenames):
    user = create_user(*codenames)
    user.user_permissions.add(Permission.objects.get(content_type__app_label="replay_app", codename="view_case"))
    return build_client(user)


def test_late_result_is_listed_until_it_is_acknowledged():
    run, other_run = failing_runs.create_run_with_late_result(), failing_runs.create_run_with_added_undo()
    client = create_staff_client("retry_run")
    assert get_result_ids(client.get(f"{API_URL}runs/?has_late_results=true")) == [str(run.id)]
    assert get_result_ids(client.get(f"{API_URL}runs/?has_late_results=false")) == [str(other_run.id)]
    assert len(get_result_ids(client.get(f"{API_URL}runs/"))) == 2
    (leg,) = client.get(get_run_url(run)).json()["legs"]
    assert leg["has_late_result"]
    url = get_run_url(run, f"legs/{leg['id']}/acknowledge/")
    assert get_error(create_staff_client().post(url, {})) == (403, "permission_denied")

    assert not client.post(url, {"reason": "Refunded"}).json()["legs"][0]["has_late_result"]

    assert client.post(url, {}).status_code == 409
    assert get_result_ids(client.get(f"{API_URL}runs/?has_late_results=true")) == []
    assert list(run.history.filter(kind="acknowledged").values_list("name", "reason")) == [
        ("stub_activity", "Refunded")
    ]


def test_retry_with_reread_uses_current_data():
    run = failing_runs.create_run_with_invalid_read()
    assert create_staff_client("retry_run").post(get_run_url(run, "retry/"), {"reread": True}).status_code == 200
    settle()
    assert (run.item.status, run.item.count) == ("done", 5)


def test_reread_is_rejected_if_a_recorded_call_would_change():
    run = failing_runs.create_run_with_invalid_read(is_passed_to_step=True)
    response = create_staff_client("retry_run").post(get_run_url(run, "retry/"), {"reread": True})
    assert (response.status_code, 'the recorded call "copy"' in response.json()["detail"]) == (409, True)


def test_drifted_values_need_view_values():
    url = get_run_url(failing_runs.create_run_with_argument_drift())
    expected = {"recorded": "'<b>account-1</b>'", "replayed": "'account-2'"}
    assert create_staff_client("view_values").get(url).json()["error_values"] == expected
    response = create_staff_client("view_traceback").get(url)
    assert (response.json()["error_values"], "account-" in response.text) == (None, False)
