from datetime import timedelta

from django.db import models
from django.utils import timezone
from django_fsm import FSMField


def get_default_deadline():
    return timezone.now() + timedelta(days=30)


class Order(models.Model):
    kind = models.CharField(max_length=20)
    status = FSMField(default="placing")


class Part(models.Model):
    order = models.ForeignKey(Order, models.CASCADE, null=True)
    deadline = models.DateTimeField(default=get_default_deadline)
    status = models.CharField(max_length=20, default="pending")


class Case(models.Model):
    scenario = models.CharField(max_length=30)
    size = models.IntegerField(default=1)
    result = models.TextField(default="")
    status = models.CharField(max_length=20, default="running")


class Crate(models.Model):
    status = models.CharField(max_length=20, default="packing")


class Effect(models.Model):
    """A database write. There is no unique constraint, so a duplicate write creates a second row."""

    subject = models.CharField(max_length=30)
    name = models.CharField(max_length=30)


class Payout(models.Model):
    provider_id = models.CharField(max_length=30, db_index=True, blank=True)
    status = models.CharField(max_length=20, default="paying")
