"""Models with autostart, and with columns that are derived from the status."""

from uuid import uuid4

from django.db import models
from django.db.models.functions import Upper
from model_utils.fields import MonitorField


class Ticket(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    status = models.CharField(max_length=20, default="open")
    reference = models.CharField(max_length=20, unique=True, null=True, blank=True)
    title = models.CharField(max_length=100, blank=True)
    is_open = models.BooleanField(default=True)

    def save(self, **kwargs):
        self.is_open = self.status == "open"
        super().save(**kwargs)


class Incident(Ticket):
    is_resolved = models.BooleanField(default=False)

    def save(self, **kwargs):
        self.is_resolved = self.status == "closed"
        super().save(**kwargs)


class Memo(models.Model):
    status = models.CharField(max_length=20, default="open")
    title = models.CharField(max_length=100, blank=True)
    status_changed_at = MonitorField(monitor="status")


class Notice(models.Model):
    status = models.CharField(max_length=20, default="open")
    caption = models.GeneratedField(
        expression=Upper("status"), output_field=models.CharField(max_length=20), db_persist=True
    )
    updated_at = models.DateTimeField(auto_now=True)


class Basket(models.Model):
    status = models.CharField(max_length=20, default="billing")
    billed_count = models.IntegerField(null=True)
    due_at = models.DateTimeField(null=True)


class BasketLine(models.Model):
    basket = models.ForeignKey(Basket, models.CASCADE, related_name="lines")
