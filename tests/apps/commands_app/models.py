from django.db import models
from django.utils import timezone
from django_fsm import FSMField, transition


class Invoice(models.Model):
    status = models.CharField(max_length=20, default="draft", blank=True)
    note = models.CharField(max_length=50, blank=True)


class Approval(models.Model):
    status = models.CharField(max_length=20, default="asked")


class Entry(models.Model):
    """Something that a step, an activity or an undo did."""

    text = models.CharField(max_length=100)


class Document(models.Model):
    """Tracked only by workflows that tests load_module and then drop."""

    status = models.CharField(max_length=12, blank=True)
    level = models.PositiveSmallIntegerField(default=0)
    colour = models.CharField(max_length=10, blank=True, choices=[("red", "Red"), ("green", "Green")])
    due = models.DateField(null=True)
    note = models.CharField(max_length=50, blank=True)


def has_receipt(expense):
    return bool(expense.receipt)


class Expense(models.Model):
    """A django-fsm model that keeps its own transitions."""

    status = FSMField(default="filed")
    receipt = models.CharField(max_length=100, blank=True)
    paid_on = models.DateField(null=True)

    @transition(field=status, source="filed", target="approved", conditions=[has_receipt])
    def approve(self):
        pass

    @transition(field=status, source="approved", target="repaid")
    def repay(self):
        self.paid_on = timezone.localdate()
