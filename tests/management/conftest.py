from io import StringIO
from typing import NamedTuple

import pytest
from django.core.management import CommandError, call_command

from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import load_module  # noqa: F401
from tests.apps.commands_app.models import Approval, Invoice
from tests.apps.commands_app.workflows import BillingFlow, SignOffFlow


class CommandResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command():
    """Runs `manage.py sagas …`."""

    def call_subcommand(*arguments):
        out, err = StringIO(), StringIO()
        try:
            call_command("sagas", *arguments, stdout=out, stderr=err)
        except CommandError as error:
            return CommandResult(error.returncode, out.getvalue(), err.getvalue() + str(error))
        return CommandResult(0, out.getvalue(), err.getvalue())

    return call_subcommand


@pytest.fixture(autouse=True)
def clear_calls():
    effects.calls.clear()


@pytest.fixture
def create_invoice_run(db):
    """Creates an invoice's run with an approval as its child. It is parked, unless `event_name` ends the approval."""

    def create_run(event_name=None):
        invoice = Invoice.objects.create()
        BillingFlow.start(invoice)
        BillingFlow.submit.send(invoice, key=f"submit {invoice.pk}")
        settle()
        if event_name:
            data = {"remark": "secret remark"} if event_name == "grant" else None
            getattr(SignOffFlow, event_name).send(Approval.objects.latest("pk"), data=data)
            settle()
        return BillingFlow.run_for(invoice)

    return create_run
