from django.test import TestCase

from project.travel.models import Trip
from project.travel.workflows import FlightFlow, HotelFlow, TripFlow
from sagas import cancel
from sagas.testing import settle


class TripTests(TestCase):
    def create_trip(self, **fields):
        self.trip = Trip.objects.create(city="Lisbon", route="LHR-LIS", **fields)
        settle()
        self.flight, self.hotel = self.trip.flight_set.get(), self.trip.hotel_set.get()

    def settle_and_get_statuses(self):
        rows = self.trip, self.flight, self.hotel
        settle(*rows)
        return [row.status for row in rows]

    def test_trip_is_booked_only_when_both_legs_are_confirmed(self):
        self.create_trip()
        FlightFlow.confirm.send(self.flight)
        self.assertEqual(self.settle_and_get_statuses(), ["planning", "confirmed", "pending"])
        HotelFlow.confirm.send(self.hotel)
        self.assertEqual(self.settle_and_get_statuses(), ["booked", "confirmed", "confirmed"])

    def test_refused_hotel_cancels_confirmed_flight(self):
        self.create_trip()
        FlightFlow.confirm.send(self.flight)
        HotelFlow.refuse.send(self.hotel)
        self.assertEqual(self.settle_and_get_statuses(), ["abandoned", "cancelled", "refused"])

    def test_race_winner_cancels_loser(self):
        self.create_trip(is_race=True)
        HotelFlow.confirm.send(self.hotel)
        self.assertEqual(self.settle_and_get_statuses(), ["booked", "cancelled", "confirmed"])

    def test_race_continues_after_one_refusal(self):
        self.create_trip(is_race=True)
        HotelFlow.refuse.send(self.hotel)
        self.assertEqual(self.settle_and_get_statuses(), ["planning", "pending", "refused"])
        FlightFlow.confirm.send(self.flight)
        self.assertEqual(self.settle_and_get_statuses(), ["booked", "confirmed", "refused"])

    def test_cancelling_trip_cancels_confirmed_and_pending_legs(self):
        self.create_trip()
        FlightFlow.confirm.send(self.flight)
        cancel(TripFlow.run_for(self.trip))
        self.assertEqual(self.settle_and_get_statuses(), ["cancelled", "cancelled", "cancelled"])
