"""The usage of limits. An attempt's concurrency slot is its job's lease, so it has no row here."""

from uuid import uuid7

from django.db import models

from sagas.definition.limits import MAX_NAME_LENGTH
from sagas.models.base import BaseModel


class Budget(BaseModel):
    """One partition of a limit. Its row lock serializes the admission of the jobs with that ``budget_key``."""

    key = models.CharField(max_length=32, primary_key=True)
    # The limit, as declared by the code that last admitted a job.
    name = models.CharField(max_length=MAX_NAME_LENGTH)
    rate = models.IntegerField(null=True, blank=True)
    concurrency = models.IntegerField(null=True, blank=True)
    # When to check again whether throttled jobs can start. Null if there are none.
    due_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("due_at",), name="sagas_budget_due"),)

    def __str__(self) -> str:
        return self.name


class RateToken(BaseModel):
    """An attempt that counts against its budget's rate until ``expires_at``."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    budget_key = models.CharField(max_length=32)
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("budget_key", "expires_at"), name="sagas_ratetoken_expiry"),)

    def __str__(self) -> str:
        return f"{self.budget_key} {self.expires_at}"
