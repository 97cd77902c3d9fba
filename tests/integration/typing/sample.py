"""Read by the type checkers and never run. Each ``type: ignore`` marks a mistake that they must report."""
# pyright: reportUnnecessaryTypeIgnoreComment=true

from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, assert_type

from django.db import models

from sagas import (
    Cron,
    Event,
    Handle,
    Limit,
    Overlap,
    State,
    Success,
    Workflow,
    activity,
    begin_saga,
    branch,
    cancel,
    durable,
    first_finished,
    once,
    patched,
    run,
    sleep,
    start_task,
    wait_for,
    when,
    when_all,
    when_any,
)
from sagas.models import Run


class Trip(models.Model):
    pass


class Flight(models.Model):
    pass


def get_price(trip: Trip, *, seats: int = 1) -> Decimal:
    return Decimal(seats)


def cancel_flight(flight: Flight) -> None:
    pass


@activity
def charge(trip: Trip, amount: Decimal) -> str:
    return "receipt"


@activity(retries=5, fails_on=(OSError,))
async def score(trip: Trip) -> float:
    return 0.5


@activity()
def refund(receipt: str) -> None:
    pass


@activity(limit=Limit("mail", rate=10, partition=lambda trip: trip))
def send_mail(trip: Trip) -> int:
    return 1


async def send_urgent_mail(trip: Trip) -> None:
    assert_type(await send_mail.using(priority=5)(trip), int)
    await send_mail.using(queue="mail")("trip")  # type: ignore[arg-type]


async def count_seats(trip: Trip) -> int:
    return 1


class TripFlow(Workflow[Trip]):
    planning = State(initial=True)
    booked = Success()
    poke = Event(source=[planning], conditions=[lambda trip: trip.pk], permission=lambda trip, user: True)

    @poke.handler
    def handle_poke(self, data: dict[str, Any]) -> None:
        assert_type(self.item, Trip)
        assert_type(self.run, Run)
        charge(self.item, Decimal(1)).enqueue()

    @planning.after(timedelta(days=1), every=timedelta(days=1))
    def expire(self) -> State | None:
        return self.booked

    async def call_steps(self) -> None:
        assert_type(once("price", get_price, self.item, seats=2), Decimal)
        assert_type(once("flight", lambda: Flight()), Flight)
        assert_type(await charge(self.item, Decimal(1)), str)
        assert_type(await score(self.item), float)
        charge.func(self.item)  # type: ignore[call-arg]
        assert_type(await run("price", partial(get_price, self.item)), Decimal)
        assert_type(await sleep(timedelta(days=1)), None)
        assert_type(await wait_for(self.poke), dict[str, Any])
        assert_type(patched("new"), bool)
        once("price", get_price, self.item, seats="two")  # type: ignore[arg-type]
        await charge(self.item)  # type: ignore[call-arg]
        await score("trip")  # type: ignore[arg-type]

    async def call_joins(self, flight: Flight) -> None:
        leg, task = run("flight", flight), start_task(count_seats(self.item))
        assert_type(leg, Handle[Flight])
        assert_type(task.result, int)
        assert_type(await when_all(leg, task), tuple[Flight, int])
        assert_type(
            await when_all(leg, count_seats(self.item), run("score", score(self.item))), tuple[Flight, int, float]
        )
        assert_type(await when_all([leg, leg]), list[Flight])
        assert_type((await when_any(leg, leg)).result, Flight)
        assert_type((await when_any([leg, leg])).result, Flight)
        assert_type(await when(2, [leg, leg]), list[Handle[Flight]])
        assert_type(await (await first_finished(task, task)), int)
        assert_type((await when_any(leg, sleep(timedelta(days=1)))).label, str)

    @planning.enter
    async def book(self) -> State:
        async with begin_saga() as saga:
            flight = Flight()
            assert_type(await saga.run("flight", flight, undo=cancel_flight), Flight)
            assert_type(await saga.run("pay", charge(self.item, Decimal(1)), undo=refund), str)
            both = saga.parallel(branch("flight", flight, undo=cancel_flight), branch("score", score(self.item)))
            assert_type(await both, tuple[Flight, float])
            assert_type(await saga.map("scores", score, [self.item], concurrency=2), list[float])
            assert_type(await saga.map("flights", lambda each: each, [flight], undo=cancel_flight), list[Flight])
            saga.complete()
        return self.booked


def call_public_api(trip: Trip) -> None:
    assert_type(TripFlow.start(trip), Run)
    assert_type(TripFlow.run_for(trip), Run | None)
    assert_type(cancel(TripFlow.poke.send(trip, data={"a": 1}, key="k")), Run)
    assert_type(TripFlow.available_events(trip), list[Event])
    assert_type(TripFlow().expire(), State | None)
    TripFlow.start(Flight())  # type: ignore[arg-type]


@durable
async def close_month(month: int, *, is_final: bool = False) -> Decimal:
    return Decimal(month)


def reopen_month(total: Decimal) -> None:
    pass


@durable(schedule=Cron("0 3 * * *", time_zone="Europe/Berlin", overlap=Overlap.QUEUE))
async def reconcile(scheduled_at: datetime) -> None:
    assert_type(await close_month(1), Decimal)
    assert_type(run("close", close_month(1)), Handle[Decimal])
    assert_type(await when_all(close_month(1), reconcile(scheduled_at)), tuple[Decimal, None])
    await close_month("January")  # type: ignore[arg-type]
    async with begin_saga() as saga:
        assert_type(await saga.map("close", close_month, [1, 2], undo=reopen_month), list[Decimal])
        pair = saga.parallel(
            branch("close", close_month(1), undo=reopen_month), branch("next", reconcile(scheduled_at))
        )
        assert_type(await pair, tuple[Decimal, None])


def start_functions() -> Run:
    started = close_month.using(key="2027-01", run_after=timedelta(hours=1)).start(1, is_final=True)
    assert_type(started.wait(5).result, Decimal)
    close_month.start("January")  # type: ignore[arg-type]
    close_month.using(key="2027-01").start()  # type: ignore[call-arg]
    return cancel(started)
