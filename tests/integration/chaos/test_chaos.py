import json

import pytest

from sagas.testing import settle
from tests.apps.worker_app import external_state
from tests.apps.worker_app.models import Effect, Order
from tests.apps.worker_app.workflows import OrderFlow
from tests.integration.chaos.__main__ import main
from tests.support.audit import Audit
from tests.support.load_generator import LoadGenerator


@pytest.mark.services
@pytest.mark.processes
def test_short_chaos_test_loses_and_duplicates_nothing(capsys):
    code = main(["--sagas=90", "--disruptive=10", "--kills=8", "--freezes=2", "--restarts=2", "--seconds=90", "--json"])

    reports = json.loads(capsys.readouterr().out)
    assert {runner: report["violations"] for runner, report in reports.items()} == {"database": [], "celery": []}
    assert code == 0
    for report in reports.values():
        assert report["metrics"].items() >= {"sagas": 45, "kill": 4, "suspend": 1, "restart PostgreSQL": 1}.items()


def duplicate_effect(order, directory):
    Effect.objects.create(subject=f"order {order.pk}", name="unreserved")


def delete_undo(order, directory):
    Effect.objects.filter(name="unreserved").delete()


def charge_with_second_key(order, directory):
    external_state.append_record("charge", key="another", order=order.pk, item="deposit")


def delete_refunds(order, directory):
    (directory / "refund.jsonl").unlink()


def repeat_step(order, directory):
    for _ in range(2):
        external_state.append_record("write", subject=f"order {order.pk}", name="reserved", at=0)


def start_unfinished_run(order, directory):
    OrderFlow.start(Order.objects.create(kind="basket"))


@pytest.mark.parametrize(
    ("tamper", "violation"),
    [
        (duplicate_effect, "effects should be"),
        (delete_undo, "effects should be"),
        (charge_with_second_key, "charges should be"),
        (delete_refunds, "refunds of deposit should be 1, not 0"),
        (repeat_step, "called the step 'reserved' 3 times"),
        (start_unfinished_run, "is still running"),
    ],
)
def test_audit_detects_lost_and_duplicated_effects(db, settings, tmp_path, tamper, violation):
    settings.EXTERNAL_STATE_DIRECTORY = str(tmp_path)
    order = Order.objects.create(kind="declined")
    OrderFlow.start(order)
    settle()
    assert Audit(LoadGenerator(1)).violations == []

    tamper(order, tmp_path)

    assert violation in "\n".join(Audit(LoadGenerator(1)).violations)
