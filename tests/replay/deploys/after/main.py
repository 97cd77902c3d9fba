"""Migrates, checks and finishes the parked runs, and prints a JSON report."""

import io
import json
from contextlib import suppress

import django
from django.core.management import call_command
lazy from billing import workflows
lazy from billing.models import Effect, Purchase
lazy from django.contrib.auth.models import User
lazy from rest_framework.test import APIClient

lazy from sagas import retry
lazy from sagas.models import Run
lazy from sagas.services.compatibility import check_compatibility
lazy from sagas.testing import RunStuck, settle


def migrate_billing(migration_name):
    call_command("migrate", "billing", migration_name, verbosity=0)
    return sorted(set(Run.objects.values_list("subject", flat=True)))


def execute_due_jobs():
    with suppress(RunStuck):
        settle()


def repeat_keyed_events():
    order = Purchase.objects.get(case_name="Keys")
    client = APIClient()
    client.force_authenticate(User.objects.get(username="root"))
    url = f"/runs/{workflows.Keys.run_for(order).id}/events/comment/"
    workflows.Keys.comment.send(order, key="python")
    return client.post(url, headers={"Idempotency-Key": "rest"}).headers.get("Idempotent-Replayed")


def get_name(run):
    return run.workflow.removeprefix("billing.")


def get_results():
    texts = Effect.objects.order_by("pk").values_list("text", flat=True)
    return {
        get_name(run): {
            "status": run.status,
            "error": run.error if run.status == "stuck" else "",
            "effects": list(texts.filter(case_name=get_name(run))),
        }
        for run in Run.objects.all()
    }


django.setup()
call_command("makemigrations", "billing", check=True, stdout=io.StringIO())
report = {"subjects": [migrate_billing(name) for name in ("0002", "0001", "0002")]}
report["check"] = {
    get_name(result.run): [*(failure.text for failure in result.failures.values()), result.inconclusive_reason]
    for results in check_compatibility()
    for result in results
    if result.failures or result.inconclusive_reason
}
report["replay_header"] = repeat_keyed_events()
for run in Run.objects.exclude(workflow="billing.Parent"):
    flow = run.definition.workflow
    (flow.withdraw if get_name(run).startswith("Undo") else flow.approve).send(run.item)
execute_due_jobs()
report["results"] = get_results()
retry(Run.objects.get(workflow="billing.ReadChanged"), reread=True)
execute_due_jobs()
report["results_after_reread"] = get_results()
print(json.dumps(report))
