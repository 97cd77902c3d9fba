from django.db import models


class Order(models.Model):
    case_name = models.CharField(max_length=100)
    status = models.CharField(max_length=20, default="processing")
    note = models.CharField(max_length=100, default="")
    total = models.IntegerField(default=0)
    timeout_days = models.IntegerField(null=True)
    due_at = models.DateTimeField(null=True)


class Part(models.Model):
    """The row of a child run."""

    order = models.ForeignKey(Order, models.CASCADE, related_name="parts")
    name = models.CharField(max_length=20)
    status = models.CharField(max_length=20, default="pending")


class Effect(models.Model):
    """One execution of a step, activity, undo, handler or timer."""

    order = models.ForeignKey(Order, models.CASCADE, related_name="effects")
    text = models.CharField(max_length=200)
    idempotency_key = models.CharField(max_length=100, default="")
