from datetime import timedelta

from django import forms

from sagas import Cancelled, Event, Failure, State, Success, Workflow, WorkflowError, once, run, when_all
from tests.apps.replay_app.models import Case, Contract, Note, Part, Signature

# The bodies that the current test has registered, keyed by ``(Case.script, state name)``.
registered_bodies = {}


class PokeForm(forms.Form):
    word = forms.CharField(required=False)


class CaseFlow(Workflow[Case]):
    working = State(initial=True)
    later = State()
    done = Success()
    failed = Failure(message="the case failed")
    dropped = Cancelled(message="the case was dropped")

    poke = Event(source=[working, later], form=PokeForm)
    prod = Event(source=[working, later])
    move_on = Event(source=working, target=later)
    finish = Event(source=later, target=done)
    give_up = Event(source=later, target=failed)

    @working.enter
    def run_working_body(self):
        return registered_bodies[self.item.script, "working"](self)

    @later.enter
    def run_later_body(self):
        body = registered_bodies.get((self.item.script, "later"))
        return body and body(self)


class PartFlow(Workflow[Part]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="none to be had")
    withdrawn = Cancelled(message="withdrawn")

    confirm = Event(source=pending, target=confirmed)
    refuse = Event(source=pending, target=refused)

    @pending.after(timedelta(days=100))
    def remind(self):
        Note.objects.create(text=f"remind {self.item.name}")


class SignatureFlow(Workflow[Signature]):
    requested = State(initial=True)
    signed = Success()
    refused = Failure(message="the party refused to sign")
    withdrawn = Cancelled(message="the request was withdrawn")

    sign = Event(source=requested, target=signed)
    refuse = Event(source=requested, target=refused)


async def collect_signature(signature):
    await run("signature", signature)
    return signature.party


class ContractFlow(Workflow[Contract]):
    collecting = State(initial=True)
    signed = Success()
    fell_through = Failure(message="a party refused")
    dropped = Cancelled(message="the contract was dropped")

    @collecting.enter
    async def collect_signatures(self):
        buyer = once("ask-buyer", Signature.objects.create, contract=self.item, party="buyer")
        seller = once("ask-seller", Signature.objects.create, contract=self.item, party="seller")
        try:
            signed = await when_all(collect_signature(buyer), collect_signature(seller))
        except WorkflowError:
            return self.fell_through
        self.item.signers = " and ".join(signed)
        return self.signed
