from datetime import datetime
from typing import TYPE_CHECKING
from uuid import UUID, uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas.enums import MessageStatus
from sagas.models.base import ActorMixin, BaseModel, build_foreign_key, build_text_field, build_value_field

if TYPE_CHECKING:
    from sagas.models.runs import Run


class Message(ActorMixin):
    """An event that is stored until a run can accept it: one that was published, or one with ``hold=True``.

    The latter has no ``value``, always has a run, and is deleted when it is applied.
    """

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    workflow = models.CharField(_("workflow"), max_length=200, blank=True, default="")
    name = models.CharField(_("event"), max_length=200)
    value = models.TextField(_("value"), blank=True, default="")
    # Of the workflow and the value. Unlike text, a digest is compared exactly on every database.
    value_digest: str = build_text_field(64)
    key_digest = models.CharField(max_length=64, null=True, blank=True, unique=True)
    data: str = build_value_field()
    status = models.CharField(_("status"), max_length=10, choices=MessageStatus.choices, default="pending")
    reason = models.TextField(_("reason"), blank=True, default="")
    # The run that holds the message or has received it.
    run: Run | None = build_foreign_key("sagas.Run", "messages", null=True, cascade=True)
    run_id: UUID | None
    created_at = models.DateTimeField(_("published"))
    expires_at = models.DateTimeField(_("expires"), null=True, blank=True)
    # When the sweep next examines a pending message.
    sweep_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)
    is_republished = models.BooleanField(_("published again"), default=False)

    class Meta:
        default_permissions = ("view", "change")
        verbose_name, verbose_name_plural = _("message"), _("messages")
        indexes = (
            models.Index(fields=("run", "status"), name="sagas_message_run"),
            models.Index(fields=("value_digest", "status"), name="sagas_message_value"),
            models.Index(fields=("sweep_at",), name="sagas_message_sweep"),
            models.Index(fields=("status", "finished_at"), name="sagas_message_status"),
        )

    def __str__(self) -> str:
        return self.name

    @property
    def is_published(self) -> bool:
        return bool(self.value_digest)

    def has_expired(self, now: datetime) -> bool:
        return self.expires_at is not None and self.expires_at <= now


class IdempotencyKey(BaseModel):
    """The key of an accepted event, or of a REST request that succeeded."""

    # A digest of the key and its scope: the row and the event, or the user and the request's target.
    id = models.CharField(primary_key=True, max_length=64)
    run: Run = build_foreign_key("sagas.Run", "idempotency_keys", cascade=True)
    run_id: UUID
    # For a REST request: a digest of its payload, and the status code of its response.
    payload_digest: str = build_text_field(64)
    status_code = models.IntegerField(default=200)

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("run",), name="sagas_idempotencykey_run"),)

    def __str__(self) -> str:
        return self.id
