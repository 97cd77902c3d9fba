"""A loan needs two of three underwriters, and any of them may send it back for rework."""

from datetime import timedelta

from django import forms
from django.contrib.auth import get_user_model
from django.core.mail import send_mail

from sagas import Cancelled, Event, Failure, State, Success, Workflow, activity, once, run, when

from .models import Loan, Opinion


def can_underwrite(loan, user):
    return user != loan.prepared_by and user.has_perm("loans.underwrite_loan")


def is_assigned_underwriter(opinion, user):
    return user == opinion.underwriter and can_underwrite(opinion.loan, user)


def is_preparer(loan, user):
    return user == loan.prepared_by


def choose_panel(loan):
    underwriters = get_user_model().objects.with_perm("loans.underwrite_loan", include_superusers=False)
    return underwriters.exclude(pk=loan.prepared_by_id).order_by("pk")[:3]


@activity
def send_reminder(opinion):
    send_mail(f"Loan {opinion.loan_id} needs your opinion", "", None, [opinion.underwriter.email])


class OpinionFlow(Workflow[Opinion]):
    asked = State(initial=True)
    approved = Success()
    declined = Failure(message="the underwriter declined")
    not_needed = Cancelled()

    approve = Event(source=asked, target=approved, permission=is_assigned_underwriter)
    decline = Event(source=asked, target=declined, permission=is_assigned_underwriter)

    @asked.after(timedelta(days=2), every=timedelta(days=2))
    def remind(self):
        send_reminder(self.item).enqueue()


class ReasonForm(forms.Form):
    reason = forms.CharField(max_length=100)


class AmountForm(forms.Form):
    amount = forms.IntegerField(min_value=1)


class LoanFlow(Workflow[Loan]):
    autostart = True

    underwriting = State(initial=True)
    in_rework = State()
    granted = Success()
    refused = Failure(message="too few underwriters approved")

    send_back = Event(source=underwriting, target=in_rework, form=ReasonForm, permission=can_underwrite)
    resubmit = Event(source=in_rework, target=underwriting, form=AmountForm, permission=is_preparer)

    @underwriting.enter
    async def underwrite(self):
        loan = self.item
        loan.round += 1
        once("open-file", loan.notes.create, text=f"round {loan.round} opened")
        opinions = [
            run("opinion", once("ask", loan.opinions.create, underwriter=underwriter, round=loan.round))
            for underwriter in once("panel", choose_panel, loan)
        ]
        approvals = await when(2, opinions)
        names = " and ".join(approval.result.underwriter.username for approval in approvals)
        loan.notes.create(text=f"approved by {names}")
        return self.granted

    @send_back.handler
    def record_reason(self, data):
        self.item.notes.create(text=f"{self.actor.username}: {data['reason']}")

    @resubmit.handler
    def change_amount(self, data):
        self.item.amount = data["amount"]
