"""Runs of ``CaseFlow`` that need an operator because of a recorded read, argument or result."""

from functools import partial

from sagas import begin_saga, cancel, once, wait_for
from sagas.testing import replace_activity, settle
from tests.apps.replay_app.effects import external_calls, stub_activity, write_note
from tests.apps.replay_app.models import Note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import get_run, run_body, settle_until_stuck, start_body


def create_run_with_late_result():
    """The run is cancelled while its activity executes."""

    async def body(self):
        await stub_activity()

    def cancel_and_succeed():
        cancel(get_run(case))
        return "receipt-17"

    case = start_body(body)
    with replace_activity(stub_activity, cancel_and_succeed):
        settle(case)
    return get_run(case)


def create_run_with_invalid_read(is_passed_to_step=False):
    """The run is stuck on a value that it read before its wait, and that has since been corrected to "5"."""

    async def body(self):
        text = Note.objects.get(pk=note.pk).text
        if is_passed_to_step:
            once("copy", write_note, text)
        await wait_for(self.poke)
        self.item.count = int(text)
        return self.done

    note = Note.objects.create(text="five")
    case = run_body(body)
    Note.objects.filter(pk=note.pk).update(text="5")
    return _send_poke_until_stuck(case)


def create_run_with_argument_drift():
    async def body(self):
        account = accounts[0]
        once("pay", write_note, account)
        await wait_for(self.poke)

    accounts = ["<b>account-1</b>"]
    case = run_body(body)
    accounts[0] = "account-2"
    return _send_poke_until_stuck(case)


def create_run_with_unrecordable_result(result):
    """After a retry, the body stores the result's id in ``text``."""

    async def body(self):
        self.item.text = (await stub_activity())["id"]
        return self.done

    def call_provider():
        external_calls.append("charge")
        return {"id": "charge-1", "response": result}

    case = start_body(body)
    with replace_activity(stub_activity, call_provider):
        settle_until_stuck(case)
    return get_run(case)


def create_run_with_added_undo():
    async def body(self):
        async with begin_saga() as saga:
            saga.add_undo("unlock", partial(write_note, "unlocked"))
            await wait_for(self.poke)

    return get_run(run_body(body))


def _send_poke_until_stuck(case):
    CaseFlow.poke.send(case)
    settle_until_stuck(case)
    return get_run(case)
