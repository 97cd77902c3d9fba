from uuid import uuid4

from django.db import models
from django_fsm import FSMField


class KeyedModel(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)

    class Meta:
        abstract = True


class Trip(KeyedModel):
    status = FSMField(default="planning")


class Booking(KeyedModel):
    trip = models.ForeignKey(Trip, models.CASCADE, null=True)
    is_flight = models.BooleanField(default=False)
    reference = models.CharField(max_length=20, blank=True)
    status = FSMField(default="pending")


class Refund(KeyedModel):
    booking = models.ForeignKey(Booking, models.CASCADE)


class Sum(KeyedModel):
    shape = models.CharField(max_length=20, default="steps")
    size = models.IntegerField(default=1)
    total = models.IntegerField(null=True)
    status = FSMField(default="adding")


class Payout(KeyedModel):
    provider_id = models.CharField(max_length=40, db_index=True, blank=True)
    status = FSMField(default="paying")


class Note(KeyedModel):
    """Like Trip, but tracked by no workflow."""

    status = FSMField(default="planning")
