from datetime import datetime, timedelta

from django.db import models
from django.utils import timezone
from django_fsm import FSMField


def get_default_deadline() -> datetime:
    return timezone.now() + timedelta(weeks=2)


class Contract(models.Model):
    Status = models.TextChoices("Status", "draft collecting signed fell_through expired dropped")

    title = models.CharField(max_length=80)
    deadline = models.DateTimeField(default=get_default_deadline)
    signers = models.CharField(max_length=200, blank=True)
    status = FSMField(choices=Status, default="draft")

    def __str__(self):
        return self.title


class Signature(models.Model):
    Status = models.TextChoices("Status", "requested signed refused withdrawn")

    contract = models.ForeignKey(Contract, models.CASCADE, related_name="signatures")
    party = models.CharField(max_length=80)
    reminders = models.PositiveIntegerField(default=0)
    status = FSMField(choices=Status, default="requested")

    def __str__(self):
        return f"The {self.party}'s signature on {self.contract}"
