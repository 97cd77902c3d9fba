"""Runs the code of docs/adopting.md."""

import re
from pathlib import Path

import pytest
from django.utils import timezone

from sagas import EventRefused, StatusIsTracked
from sagas.models import Run
from tests.apps.commands_app.models import Expense

GUIDE = (Path(__file__).parents[2] / "docs" / "adopting.md").read_text()


@pytest.mark.django_db
def test_guide_migrates_model_and_reverts_it(run_command, load_module, admin_user):
    _, workflow, caller, going_back = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    site = load_module(workflow + caller, Run=Run)
    before, after, last = (Expense.objects.create(receipt=receipt) for receipt in ("r1", "r2", ""))

    site.approve(before, admin_user)
    assert "Started 3 runs." in run_command("adopt", site.ExpenseFlow.name, "--yes").stdout
    site.approve(after, admin_user)
    site.ExpenseFlow.repay.send(before)
    with pytest.raises(StatusIsTracked):
        stale = Expense.objects.get(pk=after.pk)
        stale.repay()
        stale.save()
    with pytest.raises(EventRefused):
        site.approve(last, admin_user)

    assert list(Expense.objects.order_by("pk").values_list("status", "paid_on")) == [
        ("repaid", timezone.localdate()),
        ("approved", None),
        ("filed", None),
    ]
    exec(going_back, vars(site))
    after.repay()
    after.save()
    assert Expense.objects.filter(status="repaid").count() == 2
