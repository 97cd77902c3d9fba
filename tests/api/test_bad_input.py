import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import reverse
from django.utils.http import urlsafe_base64_encode

from sagas.api.urls import urlpatterns
from tests.apps.tenants.helpers import API_URL, create_client, get_error, get_run_url, start_claim_run

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
BODIES = {
    "truncated": ('{"text": ', JSON, 400, "not valid JSON"),
    "not UTF-8": (b'{"text": "\xff"}', JSON, 400, "not valid JSON"),
    "a list": ("[]", JSON, 400, "must be a JSON object"),
    "null": ("null", JSON, 400, "must be a JSON object"),
    "NaN": ('{"ratio": NaN}', JSON, 400, "NaN"),
    "a long number": ('{"count": ' + "9" * 5000 + "}", JSON, 400, "digits"),
    "NUL": ('{"extra": ["\\u0000"]}', JSON, 400, "NUL"),
    "NUL in a name": ('{"\\u0000": 1}', JSON, 400, "NUL"),
    "NUL in a form": ("text=%00", FORM, 400, "NUL"),
    "a surrogate": ('{"text": "\\ud800"}', JSON, 400, "surrogate"),
    "deep": ('{"extra": ' + "[" * 40 + "]" * 40 + "}", JSON, 400, "nested"),
    "very deep": ("[" * 200_000, JSON, 400, "nested"),
    "huge": ('{"text": "' + "x" * 3_000_000 + '"}', JSON, 413, "larger"),
    "a huge form": ("text=" + "x" * 3_000_000, FORM, 413, "larger"),
    "many fields": ("a=1&" * 2000, FORM, 400, "number of"),
    "JSON as a form": (' {"visit": 9, "reason": "a=b"}', FORM, 400, "application/json"),
    "a repeated name": ('{"visit": 9, "visit": 1}', JSON, 400, "'visit' is repeated"),
    "no boundary": ("x", "multipart/form-data", 400, "boundary"),
    "XML": ("<a/>", "text/xml", 415, "text/xml"),
}


@pytest.mark.parametrize("name", BODIES)
def test_invalid_body_is_rejected_by_every_endpoint(operator, name):
    body, kind, status, expected_text = BODIES[name]
    run = start_claim_run(slug="c")
    for url in (
        get_run_url(run, "events/annotate/"),
        get_run_url(run, "cancel/"),
        f"{API_URL}runs/",
        "/api/claims/c/events/annotate/",
    ):
        response = operator.generic("POST", url, body, kind)
        assert response.status_code == status, url
        assert expected_text in response.json()["detail"]
    assert run.history.count() == 1


@pytest.mark.parametrize("kind", [JSON, FORM])
@pytest.mark.parametrize("charset", ["rot13", "utf-16", "nonsense"])
def test_unexpected_charset_is_a_client_error(clerk, kind, charset):
    body = b'{"a": 1}' if kind == JSON else b"a=%ff"
    headers = {"Content-Type": f"{kind}; charset={charset}"}
    response = clerk.generic("POST", get_run_url(start_claim_run(), "events/reject/"), body, kind, headers=headers)
    assert response.status_code == 400


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("text", {"a": 1}),
        ("text", True),
        ("count", [1]),
        ("count", 1.5),
        ("ratio", "inf"),
        ("day", 20270104),
        ("day", "04/03/2027"),
        ("day", "2027-02-30"),
        ("timestamp", [2027]),
        ("urgent", "no"),
        ("tags", "x"),
        ("tags", [["x"]]),
        ("voucher", 5),
    ],
)
def test_wrong_value_type_error_names_the_field(clerk, field, value):
    response = clerk.post(get_run_url(start_claim_run(), "events/annotate/"), {field: value})
    assert get_error(response) == (400, "event_invalid")
    assert list(response.json()["errors"]) == [field]


def test_file_for_a_text_field_is_rejected(clerk):
    body = {"text": SimpleUploadedFile("a.txt", b"a")}
    response = clerk.post(get_run_url(start_claim_run(), "events/annotate/"), body, format="multipart")
    assert response.json()["errors"] == {"text": ["This field does not accept a file."]}


def test_every_endpoint_rejects_an_unknown_query_parameter(superuser):
    run = start_claim_run(slug="c")
    for route in urlpatterns:
        if route.pattern.converters and not str(route.pattern).startswith("runs/"):
            continue  # no message, schedule or work item exists, so the response is 404
        values = {"id": run.id, "part_id": run.id, "name": "approve"}
        url = reverse(f"sagas-api:{route.name}", kwargs={name: values[name] for name in route.pattern.converters})
        responses = [superuser.get(f"{url}?zzz=1"), superuser.post(f"{url}?zzz=1")]
        assert {response.status_code for response in responses} - {405} == {400}, url
        assert all("zzz" in response.json()["errors"] for response in responses if response.status_code == 400)
    assert run.history.count() == 1
    assert superuser.get(f"{API_URL}runs/?format=json").status_code == 200


@pytest.mark.parametrize(
    ("suffix", "body", "name", "nearest"),
    [
        ("cancel/?vist=1", {}, "vist", "visit"),
        ("restart/", {"froce": True}, "froce", "force"),
        ("events/reject/", {"reason": "late", "Reson": "x"}, "Reson", "reason"),
        ("events/approve/", {"vsit": 1}, "vsit", "visit"),
    ],
)
@pytest.mark.parametrize("body_format", ["json", "multipart"])
def test_unknown_name_error_suggests_the_nearest_name(operator, suffix, body, name, nearest, body_format):
    run = start_claim_run()
    response = operator.post(get_run_url(run, suffix), body, format=body_format)
    assert response.json()["errors"] == {name: [f"Unknown name. Did you mean '{nearest}'?"]}
    assert (response.status_code, run.history.count()) == (400, 1)


def test_chunked_body_is_rejected_instead_of_ignored(operator):
    url = get_run_url(start_claim_run(), "cancel/")
    response = operator.generic("POST", url, '{"visit": 9}', JSON, CONTENT_LENGTH="", HTTP_TRANSFER_ENCODING="chunked")
    assert get_error(response) == (411, "length_required")


@pytest.mark.parametrize("body", ["urgent=maybe", "day=04/03/2027", "timestamp=04/03/2027 10:00", "text=a&text=b"])
def test_ambiguous_form_value_is_rejected(clerk, body):
    response = clerk.post(get_run_url(start_claim_run(), "events/annotate/"), body, content_type=FORM)
    assert (get_error(response), list(response.json()["errors"])) == ((400, "event_invalid"), [body.split("=")[0]])


def test_unknown_workflow_error_names_only_visible_workflows():
    detail = create_client("view_memo").get(f"{API_URL}runs/?workflow=x").json()["detail"]
    assert detail.endswith("Valid names include: tenants.MemoFlow.")


@pytest.mark.parametrize("raw_value", ["1", "%00", "%ff", "x" * 5000, "0" * 32], ids=len)
def test_invalid_id_is_not_found(superuser, raw_value):
    run = start_claim_run()
    assert get_error(superuser.get(f"{API_URL}runs/{raw_value}/")) == (404, "not_found")
    assert get_error(superuser.post(get_run_url(run, f"legs/{raw_value}/retry/"))) == (404, "not_found")
    assert get_error(superuser.post(get_run_url(run, f"events/{raw_value}/"))) == (404, "unknown_event")
    assert get_error(superuser.get(f"/api/claims/{raw_value}/run/")) == (404, "not_found")


@pytest.mark.parametrize(
    ("query", "code"),
    [
        ("status=asleep", "invalid"),
        ("workflow=nothing", "unknown_workflow"),
        ("workflow=%00", "invalid"),
        ("object_id=%00", "invalid"),
        ("stauts=stuck", "invalid"),
        ("status=stuck&status=failed", "invalid"),
        ("limit=0", "invalid"),
        ("limit=100000", "invalid"),
    ],
)
def test_invalid_filter_is_rejected(superuser, query, code):
    assert get_error(superuser.get(f"{API_URL}runs/?{query}")) == (400, code)


@pytest.mark.parametrize("text", [b"\xff", b"a b", b"\0", b"0001-01-01T00:00:00+10:00 " + b"0" * 32])
def test_invalid_cursor_is_rejected(superuser, text):
    run = start_claim_run()
    for url in (f"{API_URL}runs/", f"{API_URL}inbox/", get_run_url(run, "history/"), get_run_url(run, "legs/")):
        assert get_error(superuser.get(url, {"cursor": urlsafe_base64_encode(text)})) == (400, "invalid_cursor")
