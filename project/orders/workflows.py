"""An order is checked, reviewed if it is high-risk, paid for, reserved line by line and sent to the warehouses."""

from collections.abc import Collection
from datetime import datetime
from decimal import Decimal
from functools import partial

from django import forms
from django.contrib.auth.models import User
from django.db.models import F
from django_fsm import can_proceed

from project.orders.activities import (
    calculate_tax,
    charge_order,
    get_captured_amount,
    is_high_risk,
    notify_warehouse,
    refund_payment,
)
from project.orders.models import Order, Product, Reservation, Review, Warehouse
from sagas import (
    Cancelled,
    Cron,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    begin_saga,
    branch,
    durable,
    once,
    run,
    when,
    when_all,
)


class ReservationFlow(Workflow[Reservation]):
    requested = State(initial=True)
    held = Success()
    out_of_stock = Failure(message="too few units are available")
    released = Cancelled()

    @requested.enter
    def reserve_stock(self) -> State:
        line = self.item.line
        in_stock = Product.objects.filter(pk=line.product_id, stock__gte=line.quantity)
        return self.held if in_stock.update(stock=F("stock") - line.quantity) else self.out_of_stock


def release_reservation(reservation: Reservation) -> None:
    if can_proceed(reservation.release):
        reservation.release()
        reservation.save()


class DeclineForm(forms.Form):
    reason = forms.CharField(widget=forms.Textarea)


def is_assigned_reviewer(review: Review, user: User) -> bool:
    return user.pk == review.reviewer_id or user.is_superuser


class ReviewFlow(Workflow[Review]):
    waiting = State(initial=True)
    approved = Success()
    declined = Failure(message="the reviewer did not approve the order")
    withdrawn = Cancelled()

    approve = Event(source=waiting, target=approved, permission=is_assigned_reviewer)
    decline = Event(source=waiting, target=declined, permission=is_assigned_reviewer, form=DeclineForm)

    @decline.handler
    def store_reason(self, data: dict[str, str]) -> None:
        self.item.reason = data["reason"]


def has_lines(order: Order) -> bool:
    return order.lines.exists()


def create_reviews(order: Order) -> list[Review]:
    reviewers = User.objects.filter(groups__name="Reviewers").order_by("username")
    return [order.reviews.create(reviewer=reviewer) for reviewer in reviewers]


def create_reservations(order: Order) -> list[Reservation]:
    return [order.reservations.create(line=line) for line in order.lines.order_by("pk")]


def describe_problem(prefix: str, names: Collection[str], error: WorkflowError) -> str:
    return f"{prefix} {', '.join(sorted(names))}" if names else error.message


class OrderFlow(Workflow[Order]):
    autostart = True

    draft = State(initial=True)
    checking = State()
    reviewing = State()
    fulfilling = State()
    fulfilled = Success()
    rejected = Failure(message="order rejected")
    cancelled = Cancelled(message="order cancelled")

    place = Event(source=draft, target=checking, conditions=[has_lines])
    cancel = Event(source=draft, target=cancelled)

    @place.handler
    def store_subtotal(self, data: dict[str, str]) -> None:
        # The tax, the reviews and the payment all use this amount, even if a price changes later.
        self.item.subtotal = self.item.calculate_subtotal()

    @checking.enter
    async def check_fraud_and_tax(self) -> State:
        async with begin_saga() as saga:
            is_risky, self.item.tax = await saga.parallel(
                branch("fraud", is_high_risk(self.item.subtotal)),
                branch("tax", calculate_tax(self.item.subtotal)),
            )
            saga.complete()
        return self.reviewing if is_risky else self.fulfilling

    @reviewing.enter
    async def collect_approvals(self) -> State:
        reviews = once("create-reviews", create_reviews, self.item)
        try:
            await when(2, [run("review", review) for review in reviews])
        except WorkflowError as error:
            declined = self.item.reviews.filter(status="declined").values_list("reviewer__username", flat=True)
            self.item.problem = describe_problem("Declined by", declined, error)
            return self.rejected
        return self.fulfilling

    @fulfilling.enter
    async def fulfil_order(self) -> State:
        order = self.item
        try:
            async with begin_saga() as saga:
                await saga.run("payment", charge_order(order, order.total), undo=refund_payment)

                reservations = once("create-reservations", create_reservations, order)
                await when_all(
                    [saga.run("reserve", reservation, undo=release_reservation) for reservation in reservations]
                )

                await saga.map(
                    "notify", partial(notify_warehouse, order), Warehouse.objects.order_by("pk"), concurrency=10
                )
                saga.complete()
        except WorkflowError as error:
            missing = order.reservations.filter(status="out_of_stock").values_list("line__product__name", flat=True)
            order.problem = describe_problem("Out of stock:", missing, error)
            return self.rejected
        return self.fulfilled


@durable(schedule=Cron("0 3 * * *", time_zone="Europe/Berlin"))
async def reconcile_payments(scheduled_at: datetime) -> dict[str, int | Decimal]:
    """Compare the finished orders with the records of the payment provider, every night."""
    orders = list(Order.objects.filter(status__in=["fulfilled", "rejected"]).order_by("pk"))
    async with begin_saga() as saga:
        amounts = await saga.map("fetch-amount", get_captured_amount, orders, concurrency=5)
        saga.complete()
    mismatches = [
        str(order)
        for order, amount in zip(orders, amounts, strict=True)
        if amount != (order.total if order.status == "fulfilled" else 0)
    ]
    if mismatches:
        raise WorkflowError(f"The provider's amount differs for: {', '.join(mismatches)}.")
    return {"order_count": len(orders), "captured_amount": sum(amounts, Decimal())}
