from datetime import timedelta

from django import forms
from django.db.models import F, Model

from sagas import Cancelled, Event, Failure, State, Success, Workflow, WorkflowError, activity, begin_saga, once
from tests.apps.services_app import models


class ReasonForm(forms.Form):
    reason = forms.CharField()


class Review[M: Model](Workflow[M]):
    draft = State(initial=True)
    review = State()
    approved = Success()
    rejected = Failure(message="not good enough")
    withdrawn = Cancelled(message="taken back")

    submit = Event(source=draft, target=review)
    rework = Event(source=review, target=draft)
    approve = Event(source=review, target=approved)
    reject = Event(source=[draft, review], target=rejected, form=ReasonForm)

    @review.enter
    def count_review(self):
        self.item.count += 1

    @review.after(timedelta(days=30))
    def lapse(self):
        return self.rejected

    @reject.handler
    def record_reason(self, data):
        self.item.title = data["reason"]


class PaperFlow(Review[models.Paper]):
    pass


class ProxyFlow(Review[models.PaperProxy]):
    pass


class ThesisFlow(Review[models.Thesis]):
    defend = Event(source=Review.review, target=Review.approved)


class PosterFlow(Review[models.Poster]):
    pin = Event(source=Review.review, target=Review.approved)


class UuidFlow(Review[models.UuidPaper]):
    pass


class UuidThesisFlow(Review[models.UuidThesis]):
    pass


class CodedFlow(Review[models.CodedPaper]):
    pass


class SoftFlow(Review[models.SoftPaper]):
    pass


class FsmFlow(Review[models.FsmPaper]):
    pass


class ProtectedFlow(Review[models.ProtectedPaper]):
    pass


class RefreshingFlow(Review[models.RefreshingPaper]):
    pass


class ConcurrentFlow(Review[models.ConcurrentPaper]):
    pass


class NumberedReview[M: Model](Review[M]):
    draft = State(initial=True, value=0)
    review = State(value=10)
    approved = Success(value=20)
    rejected = Failure(value=30)
    withdrawn = Cancelled(value=40)


class NumberedFlow(NumberedReview[models.NumberedPaper]):
    pass


class FsmNumberedFlow(NumberedReview[models.FsmNumberedPaper]):
    pass


class PartFlow(Workflow[models.Part]):
    draft = State(initial=True)
    fitted = Success()
    broken = Failure(message="it broke")
    returned = Cancelled()

    fit = Event(source=draft, target=fitted)
    snap = Event(source=draft, target=broken)


def increment_count(row):
    type(row)._default_manager.filter(pk=row.pk).update(count=F("count") + 1)


def increment_hidden_count(row):
    models.SoftPaper.everything.filter(pk=row.pk).update(count=F("count") + 100)


def increment_unless_broken(row):
    if row.title == "broken":
        raise OSError("broken")
    increment_count(row)


def delete_row(row):
    row.delete()


def submit_paper(paper, result):
    PaperFlow.submit.send(paper)


def start_paper(result):
    PaperFlow.start(models.Paper.objects.create(title="from an undo"))


def return_value(value):
    return value


def raise_workflow_error():
    raise WorkflowError("no")


@activity
def delete_row_in_activity(row):
    row.delete()


@activity(retries=2, backoff=600)
def call_provider(row):
    """Represents an external service. Tests override it with ``replace_activity()``."""
    return "real"


def define_assembly_workflow(undo=increment_count):
    """Defines a workflow on ``Sheet`` that runs two ``Part`` legs in sequence, each compensated by ``undo``."""

    class Assembly(Workflow[models.Sheet]):
        draft = State(initial=True)
        done = Success()
        failed = Failure()
        dropped = Cancelled()

        @draft.enter
        async def assemble(self):
            async with begin_saga() as saga:
                for name in ("first", "second"):
                    part = once(f"make-{name}", models.Part.objects.create, sheet=self.item, title=name)
                    await saga.run(name, part, undo=undo)
                saga.complete()
            return self.done

    return Assembly
