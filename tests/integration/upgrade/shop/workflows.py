"""The dump holds journals of these workflows, so a change to a body requires a new dump."""

from datetime import timedelta
from decimal import Decimal
from functools import partial

from django import forms
from django.contrib.auth.models import User
from django.utils import timezone

from sagas import (
    Cancelled,
    Event,
    Failure,
    JoinError,
    JoinTimeout,
    Losers,
    State,
    Success,
    Workflow,
    WorkflowError,
    begin_saga,
    branch,
    first_finished,
    once,
    patched,
    run,
    run_as,
    sleep,
    start_task,
    wait_for,
    when,
    when_all,
    when_any,
)

from .models import Order, Part
from .services import (
    Declined,
    add_fee,
    charge,
    raise_if_failing,
    record_effect,
    refund,
    refund_to_account,
    reject_coupon,
    release_part,
    reserve_stock,
    revert_effect,
    send_email,
)

# Contains "fraud-check" from the deployment that adds that `patched` call.
deployed_patches = {"fraud-check"}
undo_reservation = partial(revert_effect, "undo", suffix="!")


class NoteForm(forms.Form):
    note = forms.CharField(required=False)
    amount = forms.DecimalField(required=False)


class PartFlow(Workflow[Part]):
    pending = State(initial=True)
    confirmed = Success()
    rejected = Failure(message="out of stock")
    withdrawn = Cancelled()

    confirm = Event(source=pending, target=confirmed)
    reject = Event(source=pending, target=rejected)

    @pending.enter
    async def collect_deposit(self):
        """A part named "assembly" has an undo and a child run of its own."""
        if self.item.name != "assembly":
            return None
        async with begin_saga() as saga:
            await saga.run("deposit", charge(self.item.order, "deposit"), undo=refund)
            await saga.run("bolt", create_part(self.item.order, "bolt"), undo=release_part)
            saga.complete()
        return self.confirmed


def create_part(order, name):
    return once(f"create-{name}", Part.objects.create, order=order, name=name)


class OrderFlow(Workflow[Order]):
    processing = State(initial=True)
    completed = Success()
    failed = Failure()
    cancelled = Cancelled()

    approve = Event(source=processing, form=NoteForm)

    def record_step(self, text):
        return once(text.split()[0], record_effect, self.item.pk, text)

    def start_parts(self, saga, *names):
        return [saga.run(name, create_part(self.item, name), undo=release_part) for name in names]

    def get_timeout(self):
        return self.item.timeout_days and timedelta(days=self.item.timeout_days)

    async def complete_after_approval(self, result):
        """Park once more, so that the recorded `result` is the one that a replay computes."""
        await wait_for(self.approve)
        self.record_step(f"result {result}")
        return self.completed


class CheckoutFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        self.record_step("validate")
        try:
            async with begin_saga() as saga:
                payment = await saga.run("card", charge(self.item, "card", amount=Decimal("25.00")), undo=refund)
                await saga.run("stock", partial(reserve_stock, self.item, "stock"), undo=undo_reservation)
                await self.start_parts(saga, "parcel")[0]
                saga.complete()
        except WorkflowError as error:
            self.record_step(f"error {type(error).__name__} {'out of stock' in error.message}")
            return self.failed
        raise_if_failing("notify")
        self.record_step(f"notify {payment.amount}")
        return self.completed


class JoinFlow(OrderFlow):
    """Subclasses define `join_parts`."""

    @OrderFlow.processing.enter
    async def process_order(self):
        try:
            async with begin_saga() as saga:
                result = await self.join_parts(self.start_parts(saga, "a", "b", "c"))
                saga.complete()
        except JoinTimeout:
            self.record_step("timeout")
            return self.failed
        except JoinError as error:
            result = [each.message for each in error.errors]
        return await self.complete_after_approval(result)


class WhenAllFlow(JoinFlow):
    async def join_parts(self, handles):
        return [part.name for part in await when_all(handles, timeout=self.get_timeout())]


class WhenAnyFlow(JoinFlow):
    async def join_parts(self, handles):
        return (await when_any(handles, timeout=self.get_timeout())).label


class QuorumFlow(JoinFlow):
    async def join_parts(self, handles):
        return [winner.label for winner in await when(2, handles, timeout=self.get_timeout())]


class ContinuingLosersFlow(JoinFlow):
    async def join_parts(self, handles):
        return (await when_any(handles, losers=Losers.CONTINUE)).label


class FirstFinishedFlow(JoinFlow):
    async def join_parts(self, handles):
        """The third leg is still running when the scope completes."""
        first = await first_finished(handles)
        second = await first_finished([handle for handle in handles if handle is not first])
        return [first.label, second.label]


class TaskFlow(OrderFlow):
    async def order_part(self, name):
        async with begin_saga() as saga:
            await saga.run("payment", charge(self.item, name), undo=refund)
            part = await self.start_parts(saga, name)[0]
            saga.complete()
        return part.name

    async def order_parts(self, *names):
        return await when_all([start_task(self.order_part(name)) for name in names])

    @OrderFlow.processing.enter
    async def process_order(self):
        async with begin_saga() as saga:
            winner = await when_any(start_task(self.order_parts("a", "b")), start_task(self.order_part("c")))
            saga.complete()
        return await self.complete_after_approval(winner.result)


class ParallelFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        async with begin_saga() as saga:
            payment, part, reservation = await saga.parallel(
                branch("card", charge(self.item, "card"), undo=refund),
                branch("a", create_part(self.item, "a"), undo=release_part),
                branch("stock", partial(reserve_stock, self.item, "stock"), undo=undo_reservation),
                concurrency=1,
            )
            saga.complete()
        return await self.complete_after_approval([payment.name, part.name, reservation.text])


class FailFastFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        parts = [create_part(self.item, name) for name in "abcde"]
        try:
            async with begin_saga() as saga:
                await saga.map("part", lambda part: part, parts, undo=release_part, concurrency=2, fail_fast=True)
                saga.complete()
        except WorkflowError as error:
            return await self.complete_after_approval(error.message)
        return self.completed


class MapFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        undo = partial(refund_to_account, self.item, account="Zoë 🏦")
        async with begin_saga() as saga:
            await saga.map("payment", lambda name: charge(self.item, name), ["x", "y", "z"], undo=undo, concurrency=1)
            await wait_for(self.approve)
        return self.failed


class DeclinedFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        errors = []
        try:
            once("coupon", reject_coupon, self.item)
        except Declined as error:
            errors.append((error.message, error.code))
        try:
            await charge(self.item, "expired")
        except Declined as error:
            errors.append((error.message, error.code))
        return await self.complete_after_approval(errors)


class NestedScopeFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        async with begin_saga() as outer:
            await outer.run("outer", charge(self.item, "outer"), undo=refund)
            async with begin_saga() as completed_scope:
                await completed_scope.run("inner", charge(self.item, "inner"), undo=refund)
                completed_scope.complete()
            async with begin_saga() as unwound_scope:
                await unwound_scope.run("trial", charge(self.item, "trial"), undo=refund)
            await self.start_parts(outer, "assembly")[0]
            outer.complete()
        return self.completed


class RetainedUndoFlow(OrderFlow):
    shipping = State()

    deliver = Event(source=shipping, target=OrderFlow.completed, form=NoteForm, hold=True)
    lose = Event(source=shipping, target=OrderFlow.failed)

    @OrderFlow.processing.enter
    async def process_order(self):
        async with begin_saga() as saga:
            await saga.run("card", charge(self.item, "card"), undo=refund)
            saga.complete(keep=True)
        await wait_for(self.approve)
        return self.shipping

    @deliver.handler
    def record_delivery(self, data):
        record_effect(self.item.pk, f"deliver {data['note']} {data['amount']!r} by {self.actor}")
        send_email(self.item, "delivered").enqueue()


class EventFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        first = await wait_for(self.approve)
        await run("a", create_part(self.item, "a"))
        second = await wait_for(self.approve)
        third = await wait_for(self.approve)
        self.record_step(f"result {[data['note'] for data in (first, second, third)]}")
        return self.completed

    @OrderFlow.approve.handler
    def record_approval(self, data):
        record_effect(self.item.pk, f"approve {data['note']} by {self.actor}")


class SleepFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        """Reads the database and the clock outside `once`."""
        username = User.objects.order_by("pk").values_list("username", flat=True).first()
        self.record_step(f"before {username}")
        await sleep(timezone.now() + timedelta(days=1))
        await sleep(timedelta(days=1))
        self.record_step(f"after {username} on {timezone.now():%a}")
        return self.completed


class ItemFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        self.item.total += 1
        once("fee", add_fee, self.item, 10)
        reservation = once("reserve", reserve_stock, self.item, "stock")
        snapshots = [(self.item.total, self.item.note)]
        await wait_for(self.approve)
        self.item.total += 100
        snapshots.append((self.item.total, self.item.note))
        await run("a", create_part(self.item, "a"))
        snapshots.append((self.item.total, self.item.note))
        return await self.complete_after_approval([*snapshots, reservation.text])


class ActorFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        with run_as(self.actor):
            self.record_step("sign")
            await charge(self.item, "card")
            await wait_for(self.approve)
            self.record_step("countersign")
        self.record_step("archive")
        return self.completed


class PatchedFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        is_patched = "fraud-check" in deployed_patches and patched("fraud-check")
        if is_patched:
            self.record_step("fraud-check")
        await charge(self.item, "card")
        return await self.complete_after_approval(is_patched)


class TimerFlow(OrderFlow):
    def record_timer(self, name):
        record_effect(self.item.pk, f"{name} on {timezone.now():%a}")

    @OrderFlow.processing.after(timedelta(days=1), every=timedelta(days=2))
    def send_reminder(self):
        self.record_timer("remind")

    @OrderFlow.processing.after(lambda order: order.due_at)
    def report_due_date(self):
        self.record_timer("due")

    @OrderFlow.processing.after(timedelta(days=4))
    def expire_order(self):
        self.record_timer("expire")
        return self.failed


class OverdueFlow(OrderFlow):
    @OrderFlow.processing.after(lambda order: order.due_at, every=timedelta(days=2))
    def send_reminder(self):
        record_effect(self.item.pk, f"remind on {timezone.now():%a}")

    @OrderFlow.processing.after(timedelta(days=4))
    def expire_order(self):
        return self.failed


class ReadFlow(OrderFlow):
    @OrderFlow.processing.enter
    async def process_order(self):
        total, part_count = self.item.total, self.item.parts.count()
        quote = f"quote {part_count}"
        once("quote", record_effect, self.item.pk, quote)
        await send_email(self.item, quote)
        await wait_for(self.approve)
        return await self.complete_after_approval(f"total={total} part_count={part_count}")
