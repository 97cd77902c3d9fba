"""Users, clients and runs for the tests of access and of the REST API."""

from uuid import uuid4

from django.contrib.auth.models import Permission, User
from django.db.models import Q
from django.test import RequestFactory
from rest_framework.test import APIClient

from sagas.testing import RunStuck, settle
from tests.apps.tenants import workflows
from tests.apps.tenants.models import Bundle, Claim
from tests.apps.tenants.workflows import BundleFlow, ClaimFlow

API_URL = "/api/sagas/"
MODELS = ("claim", "bundle", "voucher", "giftvoucher", "docket", "memo")
VIEW_PERMISSIONS = tuple(f"view_{model}" for model in MODELS)
EDIT_PERMISSIONS = (*(f"change_{model}" for model in MODELS), "approve_claim")
REPAIR_PERMISSIONS = ("cancel_run", "retry_run", "restart_run", "skip_undo", "fail_activity")


def create_user(*codenames, tenant="a", **fields):
    user = User.objects.create(**{"username": uuid4().hex, "last_name": tenant, "is_staff": True, **fields})
    own = Q(content_type__app_label__in=("tenants", "sagas"))
    granted = list(Permission.objects.filter(own, codename__in=codenames))
    assert len(granted) == len(set(codenames))
    user.user_permissions.set(granted)
    return user


def build_client(user):
    client = APIClient()
    client.default_format = "json"
    if user is not None:
        client.force_login(user)
    return client


def create_client(*codenames, **fields):
    return build_client(create_user(*codenames, **fields))


def build_request(user):
    request = RequestFactory().get("/")
    request.user = user
    return request


def get_run_url(run, suffix=""):
    return f"{API_URL}runs/{run.id}/{suffix}"


def start_claim_run(**fields):
    return ClaimFlow.start(Claim.objects.create(**fields))


def start_bundle_run(*claims, **fields):
    bundle = Bundle.objects.create(**fields)
    bundle.claims.set(claims)
    BundleFlow.start(bundle)
    settle()
    return BundleFlow.run_for(bundle)


def create_stuck_run(function):
    """Return a run that is stuck in ``quote`` (its body), ``charge`` (an activity) or ``release`` (an undo)."""
    workflows.failing_functions.add(function)
    try:
        start_bundle_run(plan={"quote": "claims", "charge": "charge", "release": "unwind"}[function])
    except RunStuck as stuck:
        return stuck.run
    finally:
        workflows.failing_functions.clear()
    raise AssertionError("The run is not stuck.")


def get_error(response):
    body = response.json()
    assert body["detail"]
    return response.status_code, body["code"]


def get_result_ids(response):
    assert response.status_code == 200, response.content
    return [entry["id"] for entry in response.json()["results"]]


def format_ids(*runs):
    return [str(run.id) for run in runs]


def fetch_all_pages(client, url):
    results = []
    while url:
        page = client.get(url).json()
        results += page["results"]
        url = page["next"]
    return results
