"""Loads the demo's initial data, unless the database already contains data."""

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import transaction

from project.contracts.workflows import ContractFlow
from project.expenses.data import create_expenses
from project.orders.workflows import OrderFlow
from project.travel.workflows import TripFlow

USERNAME = "demo"


@transaction.atomic
def load_demo_data(password: str) -> None:
    if User.objects.exists():
        return
    call_command("loaddata", "staff", "travel", "orders", "contracts", verbosity=0)
    create_expenses()
    for user in User.objects.all():
        user.set_password(password)
        user.save()
    # Loading a fixture does not start runs, even with autostart.
    for workflow in (TripFlow, OrderFlow, ContractFlow):
        for row in workflow.workflow_definition.model.objects.order_by("pk"):
            workflow.start(row)
