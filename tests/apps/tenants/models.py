"""Rows that belong to a tenant, with every type of primary key. A user's tenant is their last name."""

from uuid import uuid4

from django.db import models


class TenantModel(models.Model):
    tenant = models.CharField(max_length=20, default="a", db_index=True)
    status = models.CharField(max_length=20, blank=True, default="")

    class Meta:
        abstract = True


class Claim(TenantModel):
    id = models.BigAutoField(primary_key=True)
    slug = models.SlugField(unique=True, default=uuid4)
    note = models.TextField(blank=True)
    blocked = models.BooleanField(default=False)
    secret = models.BooleanField(default=False)
    payment = models.CharField(max_length=20, blank=True, default="")

    class Meta:
        permissions = (("approve_claim", "Can approve claims"),)


class Voucher(TenantModel):
    id = models.UUIDField(primary_key=True, default=uuid4)


class GiftVoucher(Voucher):
    pass


class Docket(TenantModel):
    code = models.CharField(primary_key=True, max_length=50)


class Memo(TenantModel):
    """It has no admin."""


class Bundle(TenantModel):
    claims = models.ManyToManyField(Claim, blank=True)
    plan = models.CharField(max_length=20, default="claims")
    width = models.IntegerField(default=0)


class Expense(TenantModel):
    receipt = models.FileField(blank=True)
    note = models.TextField(blank=True)


class Attachment(models.Model):
    expense = models.ForeignKey(Expense, models.CASCADE, related_name="attachments")
    file = models.FileField(upload_to="attachments", blank=True)
