from typing import TYPE_CHECKING
from uuid import UUID

from django.conf import settings
from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas.enums import HistoryKind
from sagas.models.base import ActorMixin, BaseModel, build_foreign_key, build_text_field, build_value_field
from sagas.models.natural_keys import ReferenceCharField

if TYPE_CHECKING:
    from sagas.models.runs import Run


class HistoryEntry(ActorMixin):
    """An entry of a run's audit log. Entries are ordered by id."""

    id = models.BigAutoField(primary_key=True)
    run: Run = build_foreign_key("sagas.Run", "history", cascade=True)
    run_id: UUID
    at = models.DateTimeField(_("when"))
    kind = models.CharField(_("what"), max_length=15, choices=HistoryKind.choices)
    # The name of the event, body or timer, or the label of the leg or undo.
    name: str = build_text_field(200)
    # Whether the entry concerns the undo of the leg `name`, and not the leg itself.
    is_undo = models.BooleanField(default=False)
    # State names. The target is empty if the state did not change.
    source: str = build_text_field(100)
    target: str = build_text_field(100)
    actor_name: str = build_text_field(255)
    # The user as whose delegate the actor acted.
    on_behalf_of_key = ReferenceCharField(
        max_length=255, blank=True, default="", get_label=lambda entry: settings.AUTH_USER_MODEL.lower()
    )
    on_behalf_of_name: str = build_text_field(255)
    reason: str = build_text_field()
    # An event's recorded data.
    data: str = build_value_field()

    class Meta:
        verbose_name = _("history entry")
        verbose_name_plural = _("history")
        default_permissions = ()
        ordering = ("id",)
        indexes = (models.Index(fields=("run", "id"), name="sagas_history_order"),)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()


class LateResult(BaseModel):
    """An activity with no undo that succeeded after its visit had ended. It is deleted when it is acknowledged."""

    id = models.UUIDField(primary_key=True, editable=False)  # that of the leg
    run: Run = build_foreign_key("sagas.Run", "late_results", cascade=True)
    run_id: UUID
    label: str = build_text_field(200)
    finished_at = models.DateTimeField(_("finished"))

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("run",), name="sagas_lateresult_run"),)

    def __str__(self) -> str:
        return self.label
