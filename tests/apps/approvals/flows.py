"""Only tests/assignments registers this workflow, so that the other tests have a site with no assignment."""

from django import forms
from django.contrib.auth.models import User

from sagas import Assignment, Cancelled, Event, Failure, State, Success, Workflow, WorkflowError, assign
from sagas.definition import registry
from tests.apps.approvals.models import Claim


class CommentForm(forms.Form):
    comment = forms.CharField(max_length=100)


def get_manager(row):
    if row.title == "broken":
        raise LookupError("no manager")
    return row.manager


class ClaimFlow(Workflow[Claim]):
    review = State(
        initial=True,
        assignment=Assignment(
            assignee=get_manager,
            exclude=lambda row: [row.employee],
            due=lambda row: row.due_at,
            priority=lambda row: row.amount // 100,
            fields=["amount", "receipt", "employee"],
        ),
    )
    finance = State(
        assignment=Assignment(candidates="Finance", exclude=lambda row: [row.employee, row.manager], priority=5)
    )
    returned = State()
    paid = Success()
    rejected = Failure()
    withdrawn = Cancelled()

    approve = Event(source=review, target=finance)
    pay = Event(source=finance, target=paid, hold=True)
    send_back = Event(source=[review, finance], target=returned, form=CommentForm)
    reject = Event(source=[review, finance], target=rejected)
    resubmit = Event(source=returned, target=review)
    withdraw = Event(source=[review, finance], target=withdrawn, permission="approvals.withdraw_claim")

    @review.after(lambda row: row.escalate_at)
    def escalate(self):
        assign(self.run, User.objects.get(username="director"), reason="Escalated")
        if self.item.title == "failing timer":
            raise WorkflowError("The timer failed.")


del registry.definitions[ClaimFlow.name]
