"""The rows of durable functions' runs, and their schedules."""

from typing import TYPE_CHECKING
from uuid import UUID, uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas.definition.schedules import MAX_EXPRESSION_LENGTH, Cron
from sagas.enums import OccurrenceStatus, OccurrenceTrigger, SkipReason
from sagas.models.base import ActorMixin, BaseModel, build_foreign_key, build_text_field, build_value_field
from sagas.serialization.calls import StoredCall

if TYPE_CHECKING:
    from sagas.models.runs import Run

FUNCTION_SUBJECT = "sagas.functioncall.status"


class FunctionCall(BaseModel):
    """The row that the run of a durable function tracks. A child's row has the id of its parent's leg."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    run: Run = build_foreign_key("sagas.Run", cascade=True)
    run_id: UUID
    workflow = models.CharField(max_length=200)
    status = models.CharField(max_length=10)
    # For display: the caller's key, or the time of the occurrence.
    key: str = build_text_field()
    # A digest of the workflow's name and the caller's key.
    key_digest = models.CharField(max_length=64, null=True, blank=True, unique=True)
    run_after = models.DateTimeField(null=True, blank=True)
    # The recorded (args, kwargs).
    arguments: str = build_value_field()
    # The recorded return value, or the recorded error if the run has failed.
    result: str = build_value_field()

    class Meta:
        verbose_name = _("function call")
        verbose_name_plural = _("function calls")
        default_permissions = ()
        permissions = (("view_function_runs", "Can see the runs and schedules of durable functions"),)
        indexes = (models.Index(fields=("run",), name="sagas_functioncall_run"),)

    def __str__(self) -> str:
        return f"{self.workflow.rpartition('.')[2]} {self.key or self.id.hex[-8:]}"

    @property
    def call(self) -> StoredCall:
        return StoredCall(self.workflow, self.arguments)


class Schedule(ActorMixin):
    """The stored state of a function's schedule. Its actor is the user who paused it."""

    workflow = models.CharField(max_length=200, primary_key=True)
    # The schedule that has applied since `recorded_until`.
    expression = models.CharField(max_length=MAX_EXPRESSION_LENGTH)
    time_zone = models.CharField(max_length=100)
    # Every occurrence up to this time has been recorded.
    recorded_until = models.DateTimeField()
    paused_at = models.DateTimeField(null=True, blank=True)
    has_queued_occurrences = models.BooleanField(default=False)

    class Meta:
        verbose_name = _("schedule")
        verbose_name_plural = _("schedules")
        default_permissions = ()
        permissions = (("manage_schedules", "Can pause, resume, run and backfill schedules"),)

    def __str__(self) -> str:
        return self.workflow

    def is_defined_by(self, cron: Cron) -> bool:
        return (self.expression, self.time_zone) == (cron.expression, cron.zone_name)


class Occurrence(ActorMixin):
    """One time at which a schedule was due. It is written only under the lock of its schedule."""

    # Derived from the workflow and the time, or from the key of a manual request, so that neither is recorded twice.
    id = models.UUIDField(primary_key=True, editable=False)
    workflow = models.CharField(max_length=200)
    scheduled_at = models.DateTimeField()
    trigger = models.CharField(max_length=10, choices=OccurrenceTrigger.choices)
    status = models.CharField(max_length=10, choices=OccurrenceStatus.choices)
    skip_reason: str = build_text_field(10, choices=SkipReason.choices)
    run: Run | None = build_foreign_key("sagas.Run", null=True, cascade=True)
    run_id: UUID | None

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("workflow", "scheduled_at"), name="sagas_occurrence_time"),
            models.Index(fields=("workflow", "status", "scheduled_at"), name="sagas_occurrence_status"),
            models.Index(fields=("run",), name="sagas_occurrence_run"),
        )

    def __str__(self) -> str:
        return f"{self.workflow} {self.scheduled_at}"


class TaskAttempt(BaseModel):
    """One call of a ``django.tasks`` task. It has no ``finished_at`` while it runs, or if its worker crashed."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    run: Run = build_foreign_key("sagas.Run", cascade=True)
    run_id: UUID
    worker_id = models.CharField(max_length=255)
    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True, blank=True)
    return_value: str = build_value_field()
    exception_class_path: str = build_text_field(255)
    traceback: str = build_text_field()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=("run",), name="sagas_taskattempt_run"),)

    def __str__(self) -> str:
        return self.worker_id
