"""A contract waits for two signatures concurrently, sends reminders, and expires at its deadline."""

import logging
from datetime import timedelta

from project.contracts.models import Contract, Signature
from sagas import (
    Cancelled,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    activity,
    first_finished,
    once,
    run,
    start_task,
)

logger = logging.getLogger(__name__)


@activity
def send_reminder(signature: Signature) -> None:
    """Log a message instead of sending an email."""
    logger.info("Reminder: %s is still missing.", signature)


class SignatureFlow(Workflow[Signature]):
    requested = State(initial=True)
    signed = Success()
    refused = Failure(message="the party refused to sign")
    withdrawn = Cancelled(message="the request was withdrawn")

    sign = Event(source=requested, target=signed)
    refuse = Event(source=requested, target=refused)

    @requested.after(timedelta(minutes=1), every=timedelta(days=1))
    def remind_party(self) -> None:
        self.item.reminders += 1
        send_reminder(self.item).enqueue()


async def collect_signature(contract: Contract, party: str) -> str:
    """Request the signature of `party`, and wait for it."""
    signature = once("create-signature", contract.signatures.create, party=party)
    await run("signature", signature)
    return party


class ContractFlow(Workflow[Contract]):
    autostart = True

    draft = State(initial=True)
    collecting = State()
    signed = Success()
    fell_through = Failure(message="a party refused", default=True)
    expired = Failure(message="the deadline passed")
    dropped = Cancelled(message="the contract was dropped")

    send_out = Event(source=draft, target=collecting)
    cancel = Event(source=draft, target=dropped)

    @collecting.enter
    async def collect_signatures(self) -> State:
        pending_tasks = [start_task(collect_signature(self.item, party)) for party in ("buyer", "seller")]
        signers = []
        # when_all() would wait for the other party even after a refusal.
        while pending_tasks:
            task = await first_finished(pending_tasks)
            pending_tasks.remove(task)
            try:
                signers.append(await task)
            except WorkflowError:
                return self.fell_through
        self.item.signers = " and ".join(sorted(signers))
        return self.signed

    @collecting.after(lambda contract: contract.deadline)
    def expire_contract(self) -> State:
        return self.expired
