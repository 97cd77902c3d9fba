from django.db import models
from django_fsm import FSMField, transition


class Trip(models.Model):
    Status = models.TextChoices("Status", "planning booked abandoned cancelled")

    city = models.CharField(max_length=80)
    route = models.CharField(max_length=20)
    is_race = models.BooleanField(
        "race", default=False, help_text="Keep whichever of the flight and the hotel is confirmed first."
    )
    status = FSMField(choices=Status, default="planning")

    def __str__(self):
        return f"Trip to {self.city}"


class Booking(models.Model):
    Status = models.TextChoices("Status", "pending confirmed refused cancelled")

    trip = models.ForeignKey(Trip, models.CASCADE)
    status = FSMField(choices=Status, default="pending")

    class Meta:
        abstract = True

    @transition(field=status, source="confirmed", target="cancelled")
    def release(self):
        """A regular django-fsm transition, which can change the status after the row's run has ended."""


class Flight(Booking):
    route = models.CharField(max_length=20)

    def __str__(self):
        return f"Flight {self.route}"


class Hotel(Booking):
    city = models.CharField(max_length=80)

    def __str__(self):
        return f"Hotel in {self.city}"
