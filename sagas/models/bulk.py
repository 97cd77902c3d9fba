"""The selection and the results of a bulk action in the admin."""

from uuid import UUID, uuid7

from django.db import models

from sagas.models.base import ActorMixin, BaseModel, build_text_field


class BulkOperation(ActorMixin):
    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    # The changelist's model, as app_label.model, and the name of its admin action.
    model_label = models.CharField(max_length=255)
    action = models.TextField()
    # Whether more rows were selected than one operation accepts.
    is_truncated = models.BooleanField(default=False)
    # The run of the durable function that applies a large selection.
    background_run = models.UUIDField(null=True, blank=True)
    created_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.action


class BulkItem(BaseModel):
    """One selected row. ``is_processed`` is set in the transaction that applies the action to the row."""

    id = models.BigAutoField(primary_key=True)
    operation = models.ForeignKey(BulkOperation, models.CASCADE, related_name="items", db_index=False)
    operation_id: UUID
    object_id = models.TextField()
    # The row's name and URL, and its run and visit, when it was selected.
    name: str = build_text_field()
    url: str = build_text_field()
    selected_run_id = models.UUIDField(null=True, blank=True)
    visit = models.IntegerField(default=0)
    is_processed = models.BooleanField(default=False)
    # Why the row was skipped; empty if it was accepted.
    rejection: str = build_text_field()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("operation", "is_processed", "id"), name="sagas_bulkitem_progress"),)

    def __str__(self) -> str:
        return self.name
