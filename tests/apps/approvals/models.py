from django.conf import settings
from django.db import models


class Claim(models.Model):
    title = models.CharField(max_length=200, default="Taxi")
    status = models.CharField(max_length=30, default="review")
    amount = models.IntegerField(default=10)
    secret = models.CharField(max_length=50, default="undeclared-value")
    receipt = models.FileField(blank=True)
    employee = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", db_constraint=False
    )
    manager = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", db_constraint=False
    )
    approver = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", db_constraint=False
    )
    due_at = models.DateTimeField(null=True, blank=True)
    escalate_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        permissions = (("withdraw_claim", "Can withdraw claims"),)

    def __str__(self):
        return self.title
