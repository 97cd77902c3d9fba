"""Parks one run of each workflow, and then changes the data that the runs have read."""

import django
from django.core.management import call_command
from django.db.models import F
lazy from billing import workflows
lazy from billing.models import Order, Product
lazy from django.contrib.auth.models import User
lazy from rest_framework.test import APIClient

lazy from sagas.definition import registry
lazy from sagas.testing import settle

django.setup()
call_command("makemigrations", "billing", verbosity=0)
call_command("migrate", verbosity=0)
bolt, nut = Product.objects.create(name="bolt", price=10), Product.objects.create(name="nut", price=20)
actor = User.objects.create(username="ann")
for flow in (definition.workflow for definition in registry.definitions.values()):
    if flow is not workflows.Child:
        flow.start(Order.objects.create(case_name=flow.__name__, product=bolt), actor)
settle()

order = Order.objects.get(case_name="Keys")
workflows.Keys.comment.send(order, key="python")
client = APIClient()
client.force_authenticate(User.objects.create_superuser("root"))
url = f"/runs/{workflows.Keys.run_for(order).id}/events/comment/"
assert client.post(url, headers={"Idempotency-Key": "rest"}).status_code == 200
settle()

Product.objects.update(price=F("price") + 100)
Order.objects.update(total=99)
actor.delete()
