import os
import time
from datetime import timedelta

from benchmarks.site.forms import ConfirmationForm
from benchmarks.site.models import Booking, Payout, Refund, Sum, Trip
from sagas import (
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    activity,
    begin_saga,
    current_activity,
    durable,
    once,
    run,
    sleep,
    wait_for,
    when_all,
)


class BookingFlow(Workflow[Booking]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="not available")

    confirm = Event(source=pending, target=confirmed, form=ConfirmationForm)
    refuse = Event(source=pending, target=refused)

    @confirm.handler
    def store_reference(self, data):
        self.item.reference = data["reference"]


def release_booking(booking):
    Refund.objects.create(booking=booking)


class PayoutFlow(Workflow[Payout]):
    paying = State(initial=True)
    paid = Success()

    settled = Event(source=paying, target=paid, manual=False, correlation_field="provider_id")


class TripFlow(Workflow[Trip]):
    planning = State(initial=True)
    booked = Success()
    abandoned = Failure(message="trip abandoned")

    @planning.enter
    async def book_trip(self):
        try:
            async with begin_saga() as saga:
                flight = once("make-flight", Booking.objects.create, trip=self.item, is_flight=True)
                hotel = once("make-hotel", Booking.objects.create, trip=self.item)
                await when_all(
                    saga.run("flight", flight, undo=release_booking), saga.run("hotel", hotel, undo=release_booking)
                )
                saga.complete()
        except WorkflowError:
            return self.abandoned
        return self.booked


@activity
def add_one(total):
    return total + 1


@durable
async def count_to_one():
    return await add_one(0)


@activity
def sleep_briefly(index):
    time.sleep(0.1)
    return 1


@activity
def fail_or_await_signal(index):
    """Branch 0 fails after two seconds. The others return their process id and the time of the signal."""
    if index == 0:
        time.sleep(2)
        raise WorkflowError(time.time())
    current_activity().signal.wait(60)
    return os.getpid(), time.time()


async def run_one_activity(index):
    return await add_one(0)


@activity
def create_blob():
    return "x" * 1_000_000


async def await_booking(booking):
    once("release", release_booking, await run("booking", booking))
    return 1


def create_bookings(count):
    return Booking.objects.bulk_create(Booking() for _ in range(count))


def read_rows(key, count):
    return sum(len(Sum.objects.filter(pk=key, size__gt=index)) for index in range(count))


def create_children(count):
    return Sum.objects.bulk_create(Sum() for _ in range(count))


class SumFlow(Workflow[Sum]):
    """Counts to `size` with the method that `shape` selects."""

    adding = State(initial=True)
    added = Success()

    tick = Event(source=adding)

    @adding.enter
    async def compute_total(self):
        self.item.total = await getattr(self, f"run_{self.item.shape}")(self.item.size)
        return self.added

    async def run_steps(self, size):
        total = 0
        for _ in range(size):
            total = await add_one(total)
        return total

    async def run_fanout(self, size):
        children = await when_all([run("child", child) for child in once("children", create_children, size)])
        return sum(child.total for child in children)

    async def run_tasks(self, size):
        return sum(await when_all([run_one_activity(index) for index in range(size)]))

    async def run_map(self, size):
        async with begin_saga() as saga:
            ones = await saga.map("add", add_one, [0] * size)
            saga.complete()
        return sum(ones)

    async def run_fail_fast(self, size):
        try:
            async with begin_saga() as saga:
                await saga.map("listen", fail_or_await_signal, range(size), fail_fast=True)
                saga.complete()
        except WorkflowError:
            return size

    async def run_naps(self, size):
        async with begin_saga() as saga:
            ones = await saga.map("sleep", sleep_briefly, range(size), concurrency=10)
            saga.complete()
        return sum(ones)

    async def run_sleeps(self, size):
        for _ in range(size):
            await sleep(timedelta(milliseconds=1))
        return size

    async def run_events(self, size):
        for _ in range(size):
            await wait_for(self.tick)
        return size

    async def run_reads(self, size):
        row_count = read_rows(self.item.pk, size)
        await wait_for(self.tick)
        return row_count

    async def run_children(self, size):
        return sum(await when_all([await_booking(each) for each in once("bookings", create_bookings, size)]))

    async def run_blobs(self, size):
        byte_count = 0
        for _ in range(size):
            byte_count += len(await create_blob())
            await sleep(timedelta(milliseconds=1))
        return byte_count // 1_000_000
