from decimal import Decimal

from django.conf import settings
from django.core.validators import MinValueValidator
from django.db import models


class Expense(models.Model):
    title = models.CharField(max_length=100)
    amount = models.DecimalField(max_digits=9, decimal_places=2, validators=[MinValueValidator(Decimal("0.01"))])
    receipt = models.FileField(upload_to="receipts")
    employee = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="expenses")
    manager = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    approved_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+")
    question = models.TextField(blank=True)
    status = models.CharField(max_length=20, default="manager_review")

    def __str__(self):
        return f"{self.title}, {self.amount:,.2f}"


class Payout(models.Model):
    expense = models.OneToOneField(Expense, models.PROTECT)
    provider_id = models.CharField(max_length=80, blank=True, db_index=True)
    status = models.CharField(max_length=20, default="paying")

    def __str__(self):
        return f"Payout of {self.expense}"
