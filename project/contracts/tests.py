from datetime import timedelta

import time_machine
from django.test import TestCase
from django.utils import timezone

from project.contracts.models import Contract
from project.contracts.workflows import ContractFlow, SignatureFlow
from sagas.testing import settle


class ContractTests(TestCase):
    def setUp(self):
        self.contract = Contract.objects.create(title="Lease")
        ContractFlow.send_out.send(self.contract)
        settle()
        self.buyer, self.seller = self.contract.signatures.order_by("party")

    def settle_and_get_statuses(self, time_offset=timedelta()):
        rows = self.contract, self.buyer, self.seller
        with time_machine.travel(timezone.now() + time_offset):
            settle(*rows)
        return [row.status for row in rows]

    def test_contract_waits_for_both_signatures(self):
        SignatureFlow.sign.send(self.seller)
        self.assertEqual(self.settle_and_get_statuses(), ["collecting", "requested", "signed"])
        SignatureFlow.sign.send(self.buyer)
        self.assertEqual(self.settle_and_get_statuses(), ["signed", "signed", "signed"])
        self.assertEqual(self.contract.signers, "buyer and seller")

    def test_refusal_ends_contract_and_withdraws_other_request(self):
        SignatureFlow.refuse.send(self.seller)
        self.assertEqual(self.settle_and_get_statuses(), ["fell_through", "withdrawn", "refused"])

    def test_draft_can_be_cancelled(self):
        draft = Contract.objects.create(title="Draft")
        ContractFlow.cancel.send(draft)
        self.assertEqual(draft.status, "dropped")

    def test_only_late_party_is_reminded_once_after_downtime(self):
        SignatureFlow.sign.send(self.seller)
        with self.assertLogs("project.contracts") as logs:
            self.settle_and_get_statuses(time_offset=timedelta(days=5))
        self.assertEqual((self.buyer.reminders, self.seller.reminders), (1, 0))
        self.assertEqual(len(logs.output), 1)

    def test_deadline_withdraws_missing_signature(self):
        SignatureFlow.sign.send(self.seller)
        self.assertEqual(
            self.settle_and_get_statuses(time_offset=timedelta(days=15)), ["expired", "withdrawn", "signed"]
        )

    def test_changing_deadline_reschedules_timer(self):
        self.contract.deadline = timezone.now() - timedelta(hours=1)
        self.contract.save()
        self.assertEqual(self.settle_and_get_statuses(), ["expired", "withdrawn", "withdrawn"])
