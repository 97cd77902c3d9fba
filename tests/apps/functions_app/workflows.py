from datetime import timedelta

from sagas import Failure, State, Success, Workflow, WorkflowError, activity, begin_saga, durable, sleep
from tests.apps.functions_app.models import Account

calls = []


class Overdrawn(WorkflowError):
    def __init__(self, shortfall):
        super().__init__(f"short by {shortfall}")
        self.shortfall = shortfall


@activity
def record_call(*values):
    calls.append(values)


@durable
async def multiply(number, factor=2):
    await record_call("multiply", number)
    return number * factor


@durable
async def return_later(value, hours=1):
    await sleep(timedelta(hours=hours))
    return value


@durable
async def withdraw(amount):
    async with begin_saga() as saga:
        await saga.run("reserve", multiply(amount), undo=record_call)
        if amount > 100:
            raise Overdrawn(amount - 100)
        saga.complete()
    return amount


class AccountFlow(Workflow[Account]):
    closing = State(initial=True)
    closed = Success()
    failed = Failure()

    @closing.enter
    async def close_account(self):
        self.item.balance -= await withdraw(self.item.balance)
        return self.closed
