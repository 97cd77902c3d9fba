"""The models of the admin's tests."""

import uuid

from django.db import models


class TeamModel(models.Model):
    """A user sees the rows whose `team` is the name of one of the user's groups."""

    title = models.CharField(max_length=200)
    team = models.CharField(max_length=20, default="north")
    status = models.CharField(max_length=20, blank=True)

    class Meta:
        abstract = True

    def __str__(self):
        return self.title


class Claim(TeamModel):
    amount = models.IntegerField(default=100)
    notes = models.TextField(blank=True)

    class Meta:
        permissions = (("approve_claim", "Can approve claims"),)


class Tour(TeamModel):
    # The code that raises: "body", "charge" or "undo".
    failure_mode = models.CharField(max_length=20, blank=True)


class Booking(TeamModel):
    tour = models.ForeignKey(Tour, models.CASCADE, null=True, blank=True)


class Convoy(TeamModel):
    """Waits for `depth` levels of child convoys and then `tour`, or without a tour for two failing activities."""

    depth = models.IntegerField(default=0)
    tour = models.ForeignKey(Tour, models.CASCADE, null=True, blank=True)


class Invoice(TeamModel):
    # The activities that raise: any of "charge", "refund" and "notify".
    failure_mode = models.CharField(max_length=20, blank=True)


class Excursion(TeamModel):
    booking = models.ForeignKey(Booking, models.CASCADE)


class StatusModel(models.Model):
    status = models.CharField(max_length=20, blank=True)

    class Meta:
        abstract = True


class Voucher(StatusModel):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)


class Meter(StatusModel):
    serial = models.BigIntegerField(primary_key=True)


class Directory(StatusModel):
    path = models.CharField(primary_key=True, max_length=50)


class Parcel(models.Model):
    """Has two tracked fields. One is an integer with no default."""

    name = models.CharField(max_length=50)
    stage = models.IntegerField()
    payment = models.CharField(max_length=20, blank=True)
