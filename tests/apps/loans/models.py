from django.conf import settings
from django.db import models

# With no migrations, these tables are created before the user table, so their foreign keys have no constraint.


class Loan(models.Model):
    prepared_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", db_constraint=False)
    amount = models.PositiveIntegerField()
    round = models.PositiveIntegerField(default=0)
    status = models.CharField(max_length=20, default="underwriting")

    class Meta:
        permissions = [("underwrite_loan", "Can underwrite loan")]


class Opinion(models.Model):
    loan = models.ForeignKey(Loan, models.CASCADE, related_name="opinions")
    underwriter = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+", db_constraint=False)
    round = models.PositiveIntegerField()
    status = models.CharField(max_length=20, default="asked")


class FileNote(models.Model):
    loan = models.ForeignKey(Loan, models.CASCADE, related_name="notes")
    text = models.CharField(max_length=200)

    class Meta:
        ordering = ["pk"]
