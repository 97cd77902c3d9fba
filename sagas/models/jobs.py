from typing import TYPE_CHECKING
from uuid import UUID, uuid7

from django.db import models

from sagas.definition.permits import Permit
from sagas.enums import ACTIVITY_JOB_KINDS, HeartbeatKind, JobKind, SchedulingClass
from sagas.models.base import ActorMixin, BaseModel, build_foreign_key, build_text_field, build_value_field
from sagas.serialization.calls import StoredCall

if TYPE_CHECKING:
    from sagas.models.runs import Run


class Job(ActorMixin):
    """Work that is due for a run. It is inserted with its cause and deleted with its effect."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    run: Run = build_foreign_key("sagas.Run", "jobs", cascade=True)
    run_id: UUID
    workflow = models.CharField(max_length=200)
    kind = models.CharField(max_length=20, choices=JobKind.choices)
    scheduling_class = models.SmallIntegerField(choices=SchedulingClass.choices, default=0)
    queue: str = build_text_field(200)
    priority = models.IntegerField(default=0)
    # When a worker may claim the job; while it is leased, when the lease ends. Null while it is suspended.
    due_at = models.DateTimeField(null=True, blank=True)
    # When a pass of its run may handle the job, whether or not it is leased. Null for activities.
    ready_at = models.DateTimeField(null=True, blank=True)
    visit = models.IntegerField(default=0)
    # The id of the leg, join or compensation.
    record_id = models.UUIDField(null=True, blank=True)
    # A timer's name, an activity's label, or a finished child's outcome.
    name: str = build_text_field(200)
    # The StoredCall of an activity or undo. For a finished durable function, `arguments` is its result or error.
    function: str = build_text_field()
    arguments: str = build_value_field()
    options: str = build_text_field()
    # The key of the Budget that must admit each attempt, and whether the job waits for it, with no due_at.
    budget_key: str = build_text_field(32)
    is_throttled = models.BooleanField(default=False)
    # A finished child's failure message.
    message: str = build_text_field()
    # The datetime that a timer's `when` last gave. A repeating timer is moved only if that changes.
    timer_start_at = models.DateTimeField(null=True, blank=True)
    # When a one-shot timer that reads the row last fired. Its job is kept, because the datetime may be moved.
    fired_at = models.DateTimeField(null=True, blank=True)
    # The span that caused the job, if the project uses OpenTelemetry.
    trace_context: str = build_text_field(55)
    # The fencing token of the current lease.
    lease_token: str = build_text_field(32)
    # When the current lease began. It has no meaning while lease_token is empty.
    leased_at = models.DateTimeField(null=True, blank=True)
    # Attempts that ended, and leases that expired.
    attempt_count = models.IntegerField(default=0)
    crash_count = models.IntegerField(default=0)
    # Attempts that raised RetryAfter or preceded the last manual retry. They do not count against `retries`.
    attempt_offset = models.IntegerField(default=0)
    # How many times a worker with old code has deferred the job to a worker with newer code.
    deferral_count = models.IntegerField(default=0)
    # Whether an attempt may have taken effect without reporting a result.
    in_doubt = models.BooleanField(default=False)
    cancel_requested = models.BooleanField(default=False)

    # Set in the worker that admitted the job under a rate limit.
    permit: Permit | None = None

    class Meta:
        default_permissions = ()
        indexes = (
            models.Index(fields=("scheduling_class", "due_at"), name="sagas_job_due"),
            models.Index(fields=("priority", "scheduling_class", "due_at"), name="sagas_job_priority"),
            models.Index(fields=("run", "ready_at"), name="sagas_job_inbox"),
            models.Index(fields=("budget_key", "is_throttled", "-priority", "id"), name="sagas_job_budget"),
        )

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()

    @property
    def is_activity(self) -> bool:
        return self.kind in ACTIVITY_JOB_KINDS

    @property
    def is_expended_timer(self) -> bool:
        return self.fired_at is not None and self.ready_at is None

    @property
    def call(self) -> StoredCall:
        return StoredCall(self.function, self.arguments, self.options)


class Heartbeat(BaseModel):
    """When a worker, or Celery's sweep, was last seen."""

    name = models.CharField(max_length=200, primary_key=True)
    kind = models.CharField(max_length=10, choices=HeartbeatKind.choices)
    seen_at = models.DateTimeField()
    is_stopped = models.BooleanField(default=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name


class CodeVersion(BaseModel):
    """When a version of a workflow's code first appeared."""

    id = models.BigIntegerField(primary_key=True)
    first_seen_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.id:x}"
