from datetime import UTC, datetime
from tempfile import TemporaryDirectory

import time_machine
from django.contrib.auth.models import User
from django.core import mail
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import TestCase

from project.expenses.data import create_expenses
from project.expenses.models import Expense
from project.expenses.workflows import ExpenseFlow
from sagas import EventForbidden
from sagas.testing import settle


class ExpenseTests(TestCase):
    def setUp(self):
        self.enterContext(self.settings(MEDIA_ROOT=self.enterContext(TemporaryDirectory())))
        self.clock = self.enterContext(time_machine.travel(datetime(2027, 1, 8, 10, tzinfo=UTC)))  # a Friday
        create_expenses()
        self.users = User.objects.in_bulk(field_name="username")
        self.small, self.large, _ = Expense.objects.order_by("pk")

    def test_small_expense_needs_only_the_manager(self):
        ExpenseFlow.approve.send(self.small, actor=self.users["maria"])
        self.assertEqual(self.small.status, "approved")

    def test_approved_expense_is_paid_out_although_the_webhook_is_early(self):
        ExpenseFlow.approve.send(self.small, actor=self.users["maria"])
        settle(self.small)
        self.assertEqual(self.small.payout.status, "paid")

    def test_large_expense_needs_a_second_person(self):
        ExpenseFlow.approve.send(self.large, actor=self.users["maria"])
        with self.assertRaises(EventForbidden):
            ExpenseFlow.approve.send(self.large, actor=self.users["maria"])
        ExpenseFlow.approve.send(self.large, actor=self.users["frank"])
        self.assertEqual(self.large.status, "approved")

    def test_employee_submits_and_corrects_an_expense(self):
        self.client.force_login(self.users["erik"])
        values = {"title": "Hotel", "amount": 90, "manager": self.users["maria"].pk}
        response = self.client.post(
            "/expenses/", values | {"receipt": SimpleUploadedFile("a.txt", b"old")}, follow=True
        )
        self.assertContains(response, "Manager review", 4)
        expense = Expense.objects.get(title="Hotel")
        for changes, expected in [({}, b"old"), ({"receipt": SimpleUploadedFile("b.txt", b"new")}, b"new")]:
            run = ExpenseFlow.send_back.send(expense, actor=self.users["maria"], data={"question": "Which night?"})
            self.client.post(f"/inbox/{run.work_item.id}/events/resubmit/", {"amount": 80, **changes})
            expense.refresh_from_db()
            with expense.receipt.open() as receipt:
                self.assertEqual((expense.status, expense.amount, receipt.read()), ("manager_review", 80, expected))

    def test_reminder_and_escalation_count_business_days(self):
        for day, reminder_count, assignee in [(11, 0, "maria"), (12, 3, "maria"), (14, 3, "maria"), (15, 3, "dora")]:
            self.clock.move_to(datetime(2027, 1, day, 11, tzinfo=UTC))
            settle()
            self.assertEqual(sum(each.subject.startswith("Reminder") for each in mail.outbox), reminder_count)
            self.assertEqual(ExpenseFlow.run_for(self.small).work_item.assignee.username, assignee)
