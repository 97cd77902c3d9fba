from django.db import models
from django_fsm import FSMField


class Trip(models.Model):
    city = models.CharField(max_length=60, default="New York")
    status = FSMField(default="planning", protected=True)


class Flight(models.Model):
    trip = models.ForeignKey(Trip, models.CASCADE)
    status = FSMField(default="pending")
    undone = models.IntegerField(default=0)


class Hotel(models.Model):
    trip = models.ForeignKey(Trip, models.CASCADE)
    status = models.CharField(max_length=20, default="pending")
    undone = models.IntegerField(default=0)


class Tally(models.Model):
    steps = models.IntegerField(default=3)
    total = models.IntegerField(default=0)
    status = models.CharField(max_length=20, default="counting")
