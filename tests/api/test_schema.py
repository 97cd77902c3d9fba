import json
import subprocess
import sys
from pathlib import Path

import pytest
import schemathesis
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import request_finished, request_started
from django.db import close_old_connections, transaction
from hypothesis import HealthCheck, Phase, given, settings, strategies
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.api.test_viewsets import PUBLIC_FIELDS
from tests.apps.tenants.helpers import create_stuck_run, start_bundle_run, start_claim_run
from tests.apps.tenants.models import Claim

# Views take their schema class when they are imported, so each of these needs a process of its own.
PROJECT_SETUP = """
import sys, django
from django.conf import settings
from django.core.management import call_command

settings.configure(
    INSTALLED_APPS=[f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes")]
    + ["sagas", "tests.apps.tenants"],
    ROOT_URLCONF="tests.apps.tenants.urls",
    REST_FRAMEWORK=REST_FRAMEWORK,
)
django.setup()
"""
GENERATE = f"""
REST_FRAMEWORK = {{"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}}
{PROJECT_SETUP}
from drf_spectacular.management.commands.spectacular import Command
call_command(Command(), "--fail-on-warn", "--validate", "--format", "openapi-json")
"""
WITHOUT_SPECTACULAR = f"""
import sys
sys.modules["drf_spectacular"], REST_FRAMEWORK = None, {{}}
{PROJECT_SETUP}
from django.urls import reverse
print(reverse("sagas-api:runs"), reverse("claim-run", args=["taxi"]))
"""


def run_program(program):
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@pytest.fixture(scope="module")
def document():
    return json.loads(run_program(GENERATE))


@pytest.fixture
def app():
    """The project, served on the test's own connection."""
    for signal in (request_started, request_finished):
        signal.disconnect(close_old_connections)
    yield WSGIHandler()
    for signal in (request_started, request_finished):
        signal.connect(close_old_connections)


def test_api_imports_without_drf_spectacular():
    assert run_program(WITHOUT_SPECTACULAR).split() == ["/api/sagas/runs/", "/api/claims/taxi/run/"]


def test_schema_includes_the_mixin_actions(document):
    send = document["paths"]["/api/claims/{slug}/events/{event_name}/"]["post"]
    assert {each["name"] for each in send["parameters"]} == {
        "slug",
        "event_name",
        "workflow",
        "visit",
        "Idempotency-Key",
    }
    assert {"200", "202", "400", "403", "404", "409", "422"} <= set(send["responses"])
    answer = document["paths"]["/api/claims/{slug}/run/"]["get"]["responses"]["200"]
    assert answer["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/SagasRowRun"}
    assert set(document["components"]["schemas"]["SagasRowRun"]["required"]) == PUBLIC_FIELDS


def test_responses_to_generated_requests_conform_to_the_schema(document, app, superuser):
    runs = [
        start_claim_run(slug="taxi"),
        start_bundle_run(Claim.objects.create()),
        create_stuck_run("charge"),
        create_stuck_run("release"),
    ]
    # Random ids would always get a 404.
    valid_parameters = [
        {"id": str(run.id), "part_id": str(getattr(run.legs.first(), "id", 0)), "slug": "taxi"}
        | dict.fromkeys(["name", "event_name"], event)
        for run, event in zip(runs, ["annotate", "reject", "confirm", "annotate"], strict=True)
    ]
    schema = schemathesis.openapi.from_dict(document)
    schema.app = app
    cookies = {"sessionid": superuser.cookies["sessionid"].value, "csrftoken": "a" * 32}
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    statuses = set()

    def fuzz_operation(operation, mode):
        @settings(
            max_examples=4,
            derandomize=True,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode), strategies.sampled_from([*valid_parameters, {}]))
        def check_case(case, known):
            case.path_parameters.update({name: known[name] for name in case.path_parameters if name in known})
            case.cookies.clear()
            case.headers.pop("Authorization", None)
            with transaction.atomic():
                response = case.call(headers={"X-CSRFToken": cookies["csrftoken"]}, cookies=cookies)
                transaction.set_rollback(True)
            statuses.add(response.status_code)
            case.validate_response(response, checks=checks)

        check_case()

    for result in schema.get_all_operations():
        operation = result.ok()
        if operation.path.startswith("/api/sagas/") or "{slug}/" in operation.path[:-1]:
            fuzz_operation(operation, schemathesis.GenerationMode.POSITIVE)
            if operation.body:
                fuzz_operation(operation, schemathesis.GenerationMode.NEGATIVE)
    assert statuses >= {200, 400, 404, 409}
