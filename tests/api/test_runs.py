from uuid import uuid4

import pytest
from django.db import connection

from sagas.models import Run
from sagas.testing import settle
from tests.apps.tenants.helpers import (
    API_URL,
    EDIT_PERMISSIONS,
    VIEW_PERMISSIONS,
    create_client,
    create_stuck_run,
    fetch_all_pages,
    format_ids,
    get_error,
    get_result_ids,
    get_run_url,
    start_bundle_run,
    start_claim_run,
)
from tests.apps.tenants.models import Claim, Docket, Voucher
from tests.apps.tenants.workflows import ClaimFlow, DocketFlow, VoucherFlow

RUNS_URL = f"{API_URL}runs/"


def test_start_returns_201_and_then_200_with_the_same_run(clerk):
    claim = Claim.objects.create()
    first, second = [clerk.post(RUNS_URL, {"workflow": "tenants.ClaimFlow", "object_id": claim.pk}) for _ in range(2)]
    assert (first.status_code, second.status_code) == (201, 200)
    assert first.json() == second.json()
    assert Run.objects.get().actor.username == "clerk"


@pytest.mark.parametrize(
    ("workflow", "key", "expected"),
    [
        ("ClaimFlo", "1", (400, "unknown_workflow")),
        ("tenants.ClaimFlow", "seven", (404, "not_found")),
        ("tenants.ClaimFlow", "9" * 40, (404, "not_found")),
        ("tenants.VoucherFlow", "1", (404, "not_found")),
        ("tenants.ClaimFlow", [1], (400, "invalid")),
        (None, "1", (400, "invalid")),
    ],
)
def test_invalid_start_is_rejected(clerk, workflow, key, expected):
    assert get_error(clerk.post(RUNS_URL, {"workflow": workflow, "object_id": key})) == expected


def test_row_in_a_terminal_state_cannot_start(clerk):
    claim = Claim.objects.create(status="paid")
    assert get_error(clerk.post(RUNS_URL, {"workflow": "tenants.ClaimFlow", "object_id": claim.pk})) == (
        409,
        "cannot_start",
    )


@pytest.mark.parametrize(
    ("flow", "key", "raw_value", "event"),
    [
        (ClaimFlow, 2**62 + 7, f" 0{2**62 + 7} ", "approve"),
        (VoucherFlow, "0a0b0c0d-0000-4000-8000-00000000abcd", " 0A0B0C0D00004000800000000000ABCD", "close"),
        (DocketFlow, "2027/a b", "2027/a b ", "close"),
    ],
)
def test_object_id_is_normalized_for_each_key_type(clerk, flow, key, raw_value, event):
    flow.workflow_definition.model.objects.create(pk=key)
    started = clerk.post(
        RUNS_URL, {"workflow": f" {flow.workflow_definition.name.upper()} ", "object_id": raw_value}
    ).json()
    assert started["object_id"] == str(key)
    assert (
        get_result_ids(clerk.get(RUNS_URL, {"object_id": raw_value}))
        == get_result_ids(clerk.get(f"{API_URL}inbox/"))
        == [started["id"]]
    )
    assert clerk.post(f"{RUNS_URL}{started['id'].upper()}/events/{event}/").status_code == 200


def test_run_list_is_newest_first_and_pagination_is_complete(clerk):
    runs = [start_claim_run() for _ in range(5)]
    first = clerk.get(RUNS_URL, {"limit": 2}).json()
    start_claim_run()
    assert set(first) == {"results", "next"}
    assert [each["id"] for each in first["results"] + fetch_all_pages(clerk, first["next"])] == format_ids(
        *reversed(runs)
    )


def test_run_list_filters(clerk):
    waiting, failed, voucher = start_claim_run(), start_claim_run(), VoucherFlow.start(Voucher.objects.create())
    ClaimFlow.bounce.send(failed.item)
    assert get_result_ids(clerk.get(RUNS_URL, {"workflow": "tenants.voucherflow"})) == format_ids(voucher)
    assert get_result_ids(clerk.get(RUNS_URL, {"status": " Failed"})) == format_ids(failed)
    assert get_result_ids(
        clerk.get(RUNS_URL, {"workflow": "tenants.ClaimFlow", "object_id": waiting.object_id})
    ) == format_ids(waiting)
    assert get_result_ids(clerk.get(f"{RUNS_URL}?workflow=&status=&object_id=")) == format_ids(voucher, failed, waiting)


def test_string_key_is_not_parsed_as_an_integer(clerk):
    DocketFlow.start(Docket.objects.create(code="7"))
    agent = DocketFlow.start(Docket.objects.create(code="007"))
    assert get_result_ids(clerk.get(RUNS_URL, {"object_id": "007"})) == format_ids(agent)


def test_run_includes_legs_joins_and_compensations(clerk):
    claims = [Claim.objects.create(), Claim.objects.create()]
    run = start_bundle_run(*claims)
    ClaimFlow.approve.send(claims[0])
    ClaimFlow.confirm.send(claims[0])
    settle()
    data = clerk.get(get_run_url(run)).json()
    children = [ClaimFlow.run_for(claim) for claim in claims]
    expected = {"id": str(run.id), "workflow": "tenants.BundleFlow", "object_id": run.object_id, "state": "packing"}
    assert data.items() >= {**expected, "status": "waiting", "error": "", "parent": None, "events": []}.items()
    assert [(leg["label"], leg["status"], leg["child"]) for leg in data["legs"]] == [
        ("reserve", "succeeded", None),
        ("claim", "succeeded", str(children[0].id)),
        ("claim", "running", str(children[1].id)),
    ]
    assert [(join["succeeded"], join["needed"], join["decision"]) for join in data["joins"]] == [(1, 2, "")]
    assert data["compensations"][-1]["function"] == "tests.apps.tenants.workflows:release"
    assert clerk.get(get_run_url(children[1])).json()["parent"] == str(run.id)


def test_embedded_lists_are_truncated_with_a_cursor(superuser):
    run = start_bundle_run(Claim.objects.create(), width=130)
    data = superuser.get(get_run_url(run)).json()
    assert (len(data["legs"]), data["more"]["joins"]) == (100, None)
    for name, order in (("legs", "position"), ("compensations", "-position")):
        rest = (
            fetch_all_pages(superuser, get_run_url(run, f"{name}/?limit=20&cursor={data['more'][name]}"))
            if data["more"][name]
            else []
        )
        assert [each["id"] for each in data[name] + rest] == format_ids(*getattr(run, name).order_by(order))
    assert [leg["label"] for leg in fetch_all_pages(superuser, get_run_url(run, "legs/?status=running"))] == ["claim"]


def test_history_includes_actor_and_data(superuser):
    run = start_claim_run()
    superuser.post(get_run_url(run, "events/reject/"), {"reason": "<b>late</b>"})
    started, rejected = fetch_all_pages(superuser, get_run_url(run, "history/?limit=1"))
    assert (started["kind"], started["actor"]) == ("started", "")
    expected = {"kind": "event", "name": "reject", "source": "review", "target": "rejected", "actor": "superuser"}
    assert rejected.items() >= {**expected, "data": "{'reason': '<b>late</b>'}"}.items()
    assert rejected["at"] >= started["at"]


@pytest.mark.parametrize("suffix", ["", "legs/", "steps/"])
def test_recorded_values_require_view_values(suffix):
    run = start_bundle_run(Claim.objects.create())
    assert b"receipt for" in create_client(*VIEW_PERMISSIONS, "view_values").get(get_run_url(run, suffix)).content
    assert (
        b"receipt for" not in create_client(*EDIT_PERMISSIONS, "view_traceback").get(get_run_url(run, suffix)).content
    )


def test_event_data_requires_view_values(clerk):
    run = start_claim_run()
    clerk.post(get_run_url(run, "events/reject/"), {"reason": "private"})
    assert fetch_all_pages(clerk, get_run_url(run, "history/"))[-1]["data"] is None


@pytest.mark.parametrize(("function", "suffix"), [("quote", ""), ("charge", "legs/"), ("release", "compensations/")])
def test_tracebacks_require_view_traceback(function, suffix):
    run = create_stuck_run(function)
    assert b"Traceback" in create_client(*VIEW_PERMISSIONS, "view_traceback").get(get_run_url(run, suffix)).content
    without = create_client(*EDIT_PERMISSIONS, "view_values")
    for url in (get_run_url(run), get_run_url(run, suffix), get_run_url(run, "history/"), RUNS_URL):
        content = without.get(url).content
        assert f"{function} is down".encode() in content
        assert b"Traceback" not in content


def test_leg_of_a_hidden_child_has_no_id_value_or_error():
    hidden, other = Claim.objects.create(tenant="b"), Claim.objects.create()
    run = start_bundle_run(hidden, other)
    ClaimFlow.bounce.send(hidden)
    settle()
    client = create_client(*VIEW_PERMISSIONS, "view_values")
    for legs in (client.get(get_run_url(run)).json()["legs"], fetch_all_pages(client, get_run_url(run, "legs/"))):
        assert (legs[1]["child"], legs[1]["value"], legs[1]["error"]) == (None, None, "")
        assert legs[2]["child"] == str(ClaimFlow.run_for(other).id)


def test_hidden_parent_id_is_null(clerk):
    claim = Claim.objects.create()
    start_bundle_run(claim, tenant="b")
    assert clerk.get(get_run_url(ClaimFlow.run_for(claim))).json()["parent"] is None
    assert [each["parent"] for name in ("runs/", "inbox/") for each in fetch_all_pages(clerk, API_URL + name)] == [
        None,
        None,
    ]


@pytest.mark.parametrize("hidden_fields", [{"tenant": "b"}, {"secret": True}])
def test_hidden_run_gets_the_same_response_as_a_missing_run(clerk, hidden_fields):
    run = start_claim_run(**hidden_fields)
    for suffix in ("", "history/", "legs/", "joins/", "compensations/", "steps/"):
        hidden, missing = clerk.get(get_run_url(run, suffix)), clerk.get(f"{RUNS_URL}{uuid4()}/{suffix}")
        assert (hidden.status_code, hidden.json()) == (404, missing.json())
    assert get_result_ids(clerk.get(RUNS_URL)) == get_result_ids(clerk.get(f"{API_URL}inbox/")) == []
    assert clerk.post(RUNS_URL, {"workflow": "tenants.PaymentFlow", "object_id": run.object_id}).status_code == 404


def test_run_of_a_deleted_row_is_readable(superuser):
    claim = Claim.objects.create()
    parent, child = start_bundle_run(claim), ClaimFlow.run_for(claim)
    parent.item.claims.clear()
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM tenants_claim")
    assert superuser.get(get_run_url(child)).json()["events"] == []
    assert superuser.get(get_run_url(parent)).json()["legs"][1]["child"] == str(child.id)
    assert get_result_ids(superuser.get(RUNS_URL)) == format_ids(child, parent)
    assert get_result_ids(superuser.get(f"{API_URL}inbox/")) == []
    assert get_error(superuser.post(get_run_url(child, "events/approve/"))) == (409, "event_not_allowed")
    assert superuser.post(get_run_url(child, "cancel/")).status_code == 200


def test_only_superusers_see_the_runs_of_a_removed_workflow(superuser, clerk):
    run = start_claim_run()
    Run.objects.update(workflow="tenants.Gone")
    assert get_result_ids(superuser.get(RUNS_URL, {"workflow": "tenants.Gone"})) == format_ids(run)
    assert get_result_ids(superuser.get(RUNS_URL, {"workflow": "tenants.Gone", "status": "failed"})) == []
    assert get_error(superuser.post(get_run_url(run, "events/approve/"))) == (409, "event_not_allowed")
    assert (get_result_ids(clerk.get(RUNS_URL)), clerk.get(get_run_url(run)).status_code) == ([], 404)


def test_inbox_lists_runs_with_sendable_events_oldest_first():
    first, _, second = start_claim_run(), start_claim_run(blocked=True), start_claim_run()
    VoucherFlow.start(Voucher.objects.create())
    results = fetch_all_pages(create_client(*VIEW_PERMISSIONS, "approve_claim"), f"{API_URL}inbox/?limit=1")
    assert [each["id"] for each in results] == format_ids(first, second)
    assert [event["name"] for event in results[0]["events"]] == ["approve"]


def test_workflow_list_requires_view_permission():
    results = fetch_all_pages(create_client("view_claim"), f"{API_URL}workflows/")
    assert [(each["name"], each["model"], each["field"]) for each in results] == [
        ("tenants.ClaimFlow", "tenants.Claim", "status"),
        ("tenants.PaymentFlow", "tenants.Claim", "payment"),
    ]
    assert results[0]["states"][0] == {"name": "review", "label": "Review", "initial": True, "outcome": ""}
    events = {event["name"]: event for event in results[0]["events"]}
    assert events["bounce"].items() >= {"sources": ["review", "paying"], "target": "rejected", "manual": False}.items()
    assert events["annotate"]["target"] is None


@pytest.mark.parametrize("size", [1, 12])
def test_query_counts_are_constant(clerk, django_assert_num_queries, size):
    run = start_bundle_run(*[Claim.objects.create() for _ in range(size)])
    # Four queries of each request are Django's: the session, the user, and two for permissions.
    counts = {
        RUNS_URL: 16,
        f"{API_URL}inbox/": 15,
        f"{API_URL}workflows/": 4,
        get_run_url(run): 13,
        get_run_url(run, "history/"): 7,
    }
    for url, count in {**counts, get_run_url(run, "legs/"): 10}.items():
        with django_assert_num_queries(count):
            assert clerk.get(url).status_code == 200


def test_root_links_to_the_lists(clerk):
    links = clerk.get(API_URL).json()
    assert links == {
        name: f"http://testserver{API_URL}{name}/" for name in ("runs", "inbox", "workflows", "schedules", "messages")
    }


@pytest.mark.parametrize("hidden_fields", [{"tenant": "b"}, {"secret": True}])
@pytest.mark.parametrize("plan", ["task", "claims"])
def test_message_of_a_hidden_child_does_not_propagate(superuser, hidden_fields, plan):
    claim = Claim.objects.create(**hidden_fields)
    run = start_bundle_run(claim, plan=plan)
    ClaimFlow.bounce.send(claim)
    settle()
    client = create_client(*VIEW_PERMISSIONS, "view_values", "view_traceback")
    for url in (RUNS_URL, get_run_url(run), get_run_url(run, "legs/"), get_run_url(run, "history/")):
        assert b"claim rejected" in superuser.get(url).content, url
        assert b"claim rejected" not in client.get(url).content, url
    assert client.get(get_run_url(run)).json()["error"] == "bundle dropped"


def test_message_of_a_visible_child_propagates(clerk):
    claim = Claim.objects.create()
    run = start_bundle_run(claim, plan="task")
    ClaimFlow.bounce.send(claim)
    settle()
    data = clerk.get(get_run_url(run)).json()
    assert [leg["error"] for leg in data["legs"]] == ["claim rejected"] * 2
    assert "claim rejected" in data["error"]


@pytest.mark.parametrize("query", ["", "&status=waiting"])
def test_page_size_and_cursor_do_not_reveal_runs_hidden_by_has_view_permission(clerk, query):
    runs = [start_claim_run(secret=index not in (3, 5, 7)) for index in range(12)]
    first = clerk.get(f"{RUNS_URL}?limit=2{query}")
    second = clerk.get(first.json()["next"])
    assert (get_result_ids(first), get_result_ids(second)) == (format_ids(runs[7], runs[5]), format_ids(runs[3]))
    assert second.json()["next"] is None


def test_undone_leg_and_its_child_report_the_undo(clerk):
    paid, rejected = Claim.objects.create(slug="taxi"), Claim.objects.create()
    run = start_bundle_run(paid, rejected)
    ClaimFlow.approve.send(paid)
    ClaimFlow.confirm.send(paid)
    settle()
    child_url = get_run_url(ClaimFlow.run_for(paid))
    assert clerk.get(child_url).json().items() >= {"undo_status": "registered", "undone_at": None}.items()
    ClaimFlow.bounce.send(rejected)
    settle()
    legs, child = clerk.get(get_run_url(run)).json()["legs"], clerk.get(child_url).json()
    expected = [("succeeded", "done"), ("succeeded", "done"), ("failed", "")]
    assert [(leg["status"], leg["undo_status"]) for leg in legs] == expected
    assert (child["status"], child["undo_status"], child["parent"]) == ("succeeded", "done", str(run.id))
    customer_data = create_client(is_staff=False).get("/api/claims/taxi/run/").json()
    assert child["undone_at"] == legs[1]["undone_at"] == customer_data["undone_at"] is not None


def test_stuck_or_skipped_undo_is_not_reported_as_undone(operator):
    run = create_stuck_run("release")
    (stuck,) = operator.get(get_run_url(run)).json()["legs"]
    response = operator.post(get_run_url(run, f"compensations/{stuck['id']}/skip/"), {"reason": "why"})
    legs = [stuck, *response.json()["legs"]]
    assert [(leg["undo_status"], leg["undone_at"]) for leg in legs] == [("stuck", None), ("skipped", None)]
