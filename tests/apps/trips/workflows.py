from django.db.models import F, Model

from sagas import Event, Failure, State, Success, Workflow, WorkflowError, activity, begin_saga, once, when_all
from tests.apps.trips.models import Flight, Hotel, Tally, Trip


class Booking[M: Model](Workflow[M]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="none to be had")

    confirm = Event(source=pending, target=confirmed)
    refuse = Event(source=pending, target=refused)


class FlightFlow(Booking[Flight]):
    pass


class HotelFlow(Booking[Hotel]):
    pass


def release_booking(booking):
    type(booking).objects.filter(pk=booking.pk).update(undone=F("undone") + 1)


class TripFlow(Workflow[Trip]):
    planning = State(initial=True)
    booked = Success()
    abandoned = Failure(message="trip abandoned")

    @planning.enter
    async def book(self):
        try:
            async with begin_saga() as saga:
                flight = once("make-flight", Flight.objects.create, trip=self.item)
                hotel = once("make-hotel", lambda: Hotel.objects.create(trip=self.item))
                await when_all(
                    saga.run("flight", flight, undo=release_booking), saga.run("hotel", hotel, undo=release_booking)
                )
                saga.complete()
        except WorkflowError:
            return self.abandoned
        return self.booked


@activity
def double_number(number):
    return 2 * number


class TallyFlow(Workflow[Tally]):
    counting = State(initial=True)
    counted = Success()

    @counting.enter
    async def count(self):
        total = 0
        for number in range(self.item.steps):
            total += await double_number(number)
        async with begin_saga() as saga:
            total += sum(await saga.map("double", double_number, range(self.item.steps), concurrency=2))
            saga.complete()
        self.item.total = total
        return self.counted
