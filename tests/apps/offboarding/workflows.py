"""A subscriber leaves: after a grace period their resources are archived, their bill closed and their row deleted."""

from datetime import timedelta

from django import forms
from django.utils import timezone

from sagas import Cancelled, Event, Failure, State, Success, Workflow, WorkflowError, activity, begin_saga

from . import fake_services
from .models import Subscriber


@activity
def archive(resource):
    fake_services.external_state.archived.append(resource.name)
    return resource.name


@activity
def restore(name):
    if name in fake_services.external_state.unreachable:
        raise ConnectionError(f"{name} is unreachable")
    fake_services.external_state.restored.append(name)


@activity
def close_billing(subscriber):
    if subscriber.name in fake_services.external_state.in_debt:
        raise WorkflowError("an invoice is unpaid")
    fake_services.external_state.closed.append(subscriber.name)


class ExtensionForm(forms.Form):
    days = forms.IntegerField(min_value=1, max_value=90)


class OffboardingFlow(Workflow[Subscriber]):
    giving_notice = State(initial=True)
    in_grace = State()
    leaving = State()
    gone = Success()
    kept = Failure(message="the subscriber could not be removed")
    stayed = Cancelled()

    extend = Event(source=in_grace, form=ExtensionForm)

    @giving_notice.enter
    def begin_grace(self):
        self.item.grace_ends_at = timezone.now() + timedelta(days=30)
        return self.in_grace

    @extend.handler
    def add_days(self, data):
        self.item.grace_ends_at += timedelta(days=data["days"])

    @in_grace.after(lambda subscriber: subscriber.grace_ends_at)
    def end_grace(self):
        return self.leaving

    @leaving.enter
    async def remove(self):
        async with begin_saga() as saga:
            await saga.map("archive", archive, self.item.resources.all(), undo=restore, concurrency=50)
            await close_billing(self.item)
            saga.complete()
        self.item.delete()
        return self.gone
