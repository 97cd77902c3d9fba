"""The functions, activities and undos that plans call."""

from datetime import timedelta

from django.utils import timezone

from sagas import WorkflowError, activity, current_activity
from tests.apps.simulation_app.external_state import current_state
from tests.apps.simulation_app.models import Node, Request
from tests.apps.simulation_app.plans import REQUEST_MINUTES, RETRIES, ManualChild


class Rejected(WorkflowError):
    pass


def write_fact(kind, name, detail):
    current_state.get().write_fact(kind, name, detail)
    return detail


def create_row(name):
    if isinstance(current_state.get().parts[name], ManualChild):
        return Request.objects.create(name=name, deadline=timezone.now() + timedelta(minutes=REQUEST_MINUTES))
    return Node.objects.create(name=name)


def write_effect(name):
    external_state = current_state.get()
    if external_state.parts[name].rejects:
        external_state.log_fact("rejection", name)
        raise Rejected(name)
    external_state.write_fact("effect", name)
    return name


@activity(retries=RETRIES, backoff=1, fails_on=(ConnectionRefusedError,))
def call_service(name):
    """A fake service that applies its effect once per idempotency key."""
    external_state, attempt = current_state.get(), current_activity()
    behavior = external_state.parts[name].behavior
    external_state.log_fact("call", name, attempt.idempotency_key)
    external_state.attempt_counts[name] += 1
    if attempt.idempotency_key not in external_state.applied_keys:
        if external_state.aborts_attempt:
            attempt.signal.set()
        attempt.signal.raise_if_set()
        if behavior == "rejects":
            raise Rejected(name)
        if behavior == "fails" or (behavior == "flaky" and external_state.attempt_counts[name] == 1):
            raise ConnectionRefusedError(name)
        external_state.applied_keys.add(attempt.idempotency_key)
        external_state.log_fact("effect", name)
    if behavior == "in doubt" and name not in external_state.repaired:
        raise TimeoutError(name)
    return name


def undo_function(name, result):
    external_state, name = current_state.get(), name or get_name(result)
    external_state.write_fact("undo", name, get_name(result))
    _fail_as_planned(external_state, name)


@activity(retries=RETRIES, backoff=1)
def undo_activity(name, result):
    external_state, key = current_state.get(), current_activity().idempotency_key
    name = name or get_name(result)
    external_state.log_fact("undo call", name, key)
    _fail_as_planned(external_state, name)
    if key not in external_state.applied_keys:
        external_state.applied_keys.add(key)
        external_state.log_fact("undo", name, get_name(result))


def _fail_as_planned(external_state, name):
    undo = external_state.parts[name].undo
    external_state.attempt_counts["undo", name] += 1
    if ("flaky" in undo and external_state.attempt_counts["undo", name] == 1) or (
        "broken" in undo and f"undo {name}" not in external_state.repaired
    ):
        raise ConnectionRefusedError(name)


def get_name(result):
    return str(getattr(result, "name", result))
