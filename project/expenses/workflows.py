"""An expense goes to the employee's manager and, over a limit, to another person in Finance. Then it is paid out."""

from decimal import Decimal

from django import forms
from django.contrib.auth.models import User
from django.core.mail import send_mail

from project.expenses.models import Expense, Payout
from sagas import (
    Assignment,
    BusinessTime,
    Event,
    Failure,
    Limit,
    State,
    Success,
    Workflow,
    activity,
    assign,
    current_activity,
)

FINANCE_LIMIT = Decimal(500)
FIELDS = ["employee", "amount", "receipt"]


class QuestionForm(forms.Form):
    question = forms.CharField(label="What should the employee change?", max_length=500)


class CorrectionForm(forms.ModelForm):
    class Meta:
        model = Expense
        fields = ["amount", "receipt"]
        widgets = {"receipt": forms.FileInput}


@activity
def send_reminder(expense: Expense, user: User) -> None:
    send_mail(f"Reminder: expense {expense.pk}", f"{expense} still needs your decision.", None, [user.email])


@activity(limit=Limit("payout-provider", rate=2))
def request_payout(amount: Decimal) -> str:
    """A fake provider that allows two calls a second, and sends its webhook before it responds."""
    provider_id = f"po_{current_activity().idempotency_key}"
    PayoutFlow.settled.publish(provider_id, key=f"delivery-{provider_id}")
    return provider_id


class PayoutFlow(Workflow[Payout]):
    autostart = True

    paying = State(initial=True)
    paid = Success()
    settled = Event(source=paying, target=paid, manual=False, correlation_field="provider_id")

    @paying.enter
    async def pay_out(self):
        self.item.provider_id = await request_payout(self.item.expense.amount)


class ExpenseFlow(Workflow[Expense]):
    autostart = True

    manager_review = State(
        initial=True,
        assignment=Assignment(
            assignee=lambda row: row.manager,
            exclude=lambda row: [row.employee],
            due=BusinessTime(days=3),
            fields=FIELDS,
        ),
    )
    finance_review = State(
        assignment=Assignment(
            candidates="Finance",
            exclude=lambda row: [row.employee, row.manager, row.approved_by],
            due=BusinessTime(days=3),
            priority=5,
            fields=FIELDS,
        )
    )
    sent_back = State(assignment=Assignment(assignee=lambda row: row.employee, fields=["question", *FIELDS]))
    approved = Success()
    rejected = Failure(message="expense rejected")

    approve = Event(source=[manager_review, finance_review])
    reject = Event(source=[manager_review, finance_review], target=rejected)
    send_back = Event(source=[manager_review, finance_review], target=sent_back, form=QuestionForm)
    resubmit = Event(source=sent_back, target=manager_review, form=CorrectionForm)

    @approve.handler
    def route_approval(self, data):
        if self.item.status == "manager_review" and self.item.amount > FINANCE_LIMIT:
            self.item.approved_by = self.actor
            return self.finance_review
        Payout.objects.create(expense=self.item)
        return self.approved

    @send_back.handler
    def save_question(self, data):
        self.item.question = data["question"]

    @resubmit.handler
    def save_correction(self, data):
        self.item.amount, self.item.receipt = data["amount"], data["receipt"]

    @manager_review.after(BusinessTime(days=2))
    def remind_assignee(self):
        if assignee := self.run.work_item.assignee:
            send_reminder(self.item, assignee).enqueue()

    @manager_review.after(BusinessTime(days=5))
    def escalate_review(self):
        directors = User.objects.filter(groups__name="Directors", is_active=True).exclude(pk=self.item.employee_id)
        if director := directors.first():
            assign(self.run, director, reason="No decision in five business days")
