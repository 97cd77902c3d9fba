"""A trip needs a flight and a hotel. If either is refused, the other is cancelled."""

from django_fsm import can_proceed

from project.travel.models import Booking, Flight, Hotel, Trip
from sagas import (
    Cancelled,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    begin_saga,
    once,
    when_all,
    when_any,
)


class FlightFlow(Workflow[Flight]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="no seat available")
    cancelled = Cancelled()

    confirm = Event(source=pending, target=confirmed)
    refuse = Event(source=pending, target=refused)


class HotelFlow(Workflow[Hotel]):
    pending = State(initial=True)
    confirmed = Success()
    refused = Failure(message="no room available")
    cancelled = Cancelled()

    confirm = Event(source=pending, target=confirmed)
    refuse = Event(source=pending, target=refused)


def cancel_booking(booking: Booking) -> None:
    # A booking that was cancelled while it was pending has nothing to release.
    if can_proceed(booking.release):
        booking.release()
        booking.save()


class TripFlow(Workflow[Trip]):
    autostart = True

    planning = State(initial=True)
    booked = Success()
    abandoned = Failure(message="trip abandoned")
    cancelled = Cancelled(message="trip cancelled")

    @planning.enter
    async def book_trip(self) -> State:
        trip = self.item
        try:
            async with begin_saga() as saga:
                flight = once("create-flight", Flight.objects.create, trip=trip, route=trip.route)
                hotel = once("create-hotel", Hotel.objects.create, trip=trip, city=trip.city)

                flight_leg = saga.run("flight", flight, undo=cancel_booking)
                hotel_leg = saga.run("hotel", hotel, undo=cancel_booking)
                if trip.is_race:
                    await when_any(flight_leg, hotel_leg)
                else:
                    await when_all(flight_leg, hotel_leg)

                saga.complete()
        except WorkflowError:
            return self.abandoned
        return self.booked
