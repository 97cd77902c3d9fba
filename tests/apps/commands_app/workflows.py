from datetime import timedelta

from django import forms

from sagas import Cancelled, Event, Failure, State, Success, Workflow, begin_saga, once
from tests.apps.commands_app.effects import post_entry, release_hold, write_note
from tests.apps.commands_app.models import Approval, Invoice


class RemarkForm(forms.Form):
    remark = forms.CharField(required=False)


class SignOffFlow(Workflow[Approval]):
    asked = State(initial=True)
    granted = Success()
    denied = Failure(message="denied")
    withdrawn = Cancelled()

    grant = Event(source=asked, target=granted, form=RemarkForm)
    deny = Event(source=asked, target=denied)


class BillingFlow(Workflow[Invoice]):
    draft = State(initial=True)
    approving = State()
    paid = Success()
    void = Failure()

    submit = Event(source=draft, target=approving)

    @draft.after(timedelta(days=30))
    def lapse(self):
        return self.void

    @approving.enter
    async def approve(self):
        async with begin_saga() as saga:
            once("open", write_note, "secret step")
            await saga.run("reserve", post_entry("secret activity"), undo=release_hold)
            await saga.run("approval", once("ask", Approval.objects.create), undo=release_hold)
            saga.complete()
        return self.paid
