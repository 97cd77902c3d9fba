"""The records of what a body has done, from which it is replayed."""

from typing import TYPE_CHECKING, ClassVar
from uuid import UUID, uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas.enums import (
    CANCELLING_DISPOSITIONS,
    Disposition,
    JoinDecision,
    JoinKind,
    LegKind,
    LegStatus,
    StepKind,
    UndoStatus,
)
from sagas.models.base import (
    ActorMixin,
    BaseModel,
    FailureMixin,
    PrimaryManager,
    build_foreign_key,
    build_text_field,
    build_value_field,
)
from sagas.serialization import codec
from sagas.serialization.calls import StoredCall
from sagas.serialization.failures import FailureCode

if TYPE_CHECKING:
    from sagas.models.runs import Run

type VisitRecord = Step | Leg | Join
type JournalRecord = VisitRecord | Compensation


class Record(BaseModel):
    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    run: Run = build_foreign_key("sagas.Run", "%(class)ss", cascade=True)
    run_id: UUID
    visit = models.IntegerField()
    # One sequence for all the records of a run, in the order of their creation.
    position = models.IntegerField()
    # The task that created the record; null for the body itself.
    task: Leg | None = build_foreign_key("sagas.Leg", null=True)
    task_id: UUID | None
    label: str = build_text_field(200)
    # Digests of the call's rows and of its other arguments. With the task and the label, they identify the record.
    rows_digest: str = build_text_field(24)
    arguments_digest: str = build_text_field(24)
    # A digest of the code that made the call.
    source_digest: str = build_text_field(16)
    # As path:line.
    call_site: str = build_text_field(255)
    created_at = models.DateTimeField(_("started"))

    class Meta:
        abstract = True
        default_permissions = ()
        indexes = (models.Index(fields=("run", "position"), name="sagas_%(class)s_order"),)

    def __str__(self) -> str:
        return self.label


class Step(Record, ActorMixin):
    kind = models.CharField(_("kind"), max_length=10, choices=StepKind.choices)
    # The recorded result, or the recorded error if `failed`.
    value: str = build_value_field()
    failed = models.BooleanField(default=False)
    # The fields of `self.item` that the step's function assigned. A replay assigns them again.
    assignments: str = build_value_field()
    # For an event: whether a wait_for has consumed it, and its order among the legs that settled at the same time.
    is_consumed = models.BooleanField(default=False)
    sequence_number = models.IntegerField(default=0)

    class Meta(Record.Meta):
        verbose_name = _("step")
        verbose_name_plural = _("steps")


class LegManager(PrimaryManager["Leg"]):
    def get_queryset(self) -> models.QuerySet[Leg]:
        return super().get_queryset().exclude(kind=LegKind.UNDO)


class Leg(Record, ActorMixin, FailureMixin):
    """Anything that a body can wait for."""

    kind = models.CharField(_("kind"), max_length=8, choices=LegKind.choices)
    status = models.CharField(_("status"), max_length=9, choices=LegStatus.choices)
    disposition: str = build_text_field(15, choices=Disposition.choices)
    # The StoredCall of an activity or of a durable function, and that of the undo.
    function: str = build_text_field()
    arguments: str = build_value_field()
    options: str = build_text_field()
    undo_function: str = build_text_field()
    undo_arguments: str = build_value_field()
    undo_options: str = build_text_field()
    child: Run | None = build_foreign_key("sagas.Run", null=True)
    child_id: UUID | None
    child_workflow: str = build_text_field(200)
    # The id of the step that holds the event that a wait_for consumed.
    event_id = models.UUIDField(null=True, blank=True)
    # The join that last waited for the leg, and the group of which it is a branch.
    join: Join | None = build_foreign_key("sagas.Join", "legs", null=True)
    join_id: UUID | None
    group: Join | None = build_foreign_key("sagas.Join", null=True)
    group_id: UUID | None
    # The recorded result, or the recorded error. A child's result, its row, is stored when the leg is created.
    value: str = build_value_field()
    attempts = models.IntegerField(_("attempts"), default=0)
    # When a sleep ends.
    due_at = models.DateTimeField(null=True, blank=True)
    settled_at = models.DateTimeField(_("settled"), null=True, blank=True)
    # Orders legs that have the same `settled_at`.
    sequence_number = models.IntegerField(default=0)
    # The nesting depth of the scope that owns the leg's undo.
    scope_depth = models.IntegerField(default=0)
    # Whether the body becomes runnable when the leg settles, whatever its join's counts are.
    is_awaited = models.BooleanField(default=False)
    # The snapshot of the row that the body saw after awaiting the leg; 0 until then.
    snapshot_number = models.IntegerField(default=0)

    objects: ClassVar[LegManager] = LegManager()

    class Meta(Record.Meta):
        verbose_name = _("leg")
        verbose_name_plural = _("legs")

    @property
    def call(self) -> StoredCall:
        return StoredCall(self.function, self.arguments, self.options)

    @property
    def undo_call(self) -> StoredCall:
        return StoredCall(self.undo_function, self.undo_arguments, self.undo_options)

    @property
    def row_key(self) -> str:
        """The key of a child's row. It is available until the leg fails."""
        return str(self.id) if self.is_function_child else codec.find_row_references(self.value)[0][1]

    @property
    def is_function_child(self) -> bool:
        """Whether the leg is the run of a durable function. Its value is then that function's result."""
        return self.kind == LegKind.CHILD and bool(self.function)

    @property
    def is_settled(self) -> bool:
        return self.settled_at is not None

    @property
    def is_detached(self) -> bool:
        return self.disposition == Disposition.DETACHED

    @property
    def is_outstanding(self) -> bool:
        return self.settled_at is None and not self.is_detached

    @property
    def has_unrecordable_result(self) -> bool:
        """Whether the activity is stuck although it succeeded."""
        return (self.error_details or {}).get("code") == FailureCode.RESULT_UNRECORDABLE

    @property
    def is_cancel_requested(self) -> bool:
        return self.disposition in CANCELLING_DISPOSITIONS


class Join(Record):
    kind = models.CharField(_("kind"), max_length=6, choices=JoinKind.choices)
    total_count = models.IntegerField(default=0)
    required_count = models.IntegerField(default=0)
    succeeded_count = models.IntegerField(default=0)
    failed_count = models.IntegerField(default=0)
    # For a group. Its branches have the positions that follow its own.
    started_count = models.IntegerField(default=0)
    concurrency = models.IntegerField(null=True, blank=True)
    fail_fast = models.BooleanField(default=False)
    deadline = models.DateTimeField(null=True, blank=True)
    expired = models.BooleanField(default=False)
    # Empty while the join waits.
    decision: str = build_text_field(9, choices=JoinDecision.choices, verbose_name=_("decision"))
    decided_at = models.DateTimeField(_("decided"), null=True, blank=True)
    # The positions of the legs that decided the join, in order.
    winner_positions = models.JSONField(default=list, blank=True)
    snapshot_number = models.IntegerField(default=0)

    class Meta(Record.Meta):
        verbose_name = _("join")
        verbose_name_plural = _("joins")

    def compute_decision(self) -> JoinDecision | None:
        """Return the decision that the counts imply, or ``None`` if the join must continue to wait."""
        settled_count = self.succeeded_count + self.failed_count
        if (settled_count if self.kind == JoinKind.FIRST else self.succeeded_count) >= self.required_count:
            return JoinDecision.MET
        if settled_count >= self.total_count or (self.fail_fast and self.failed_count):
            return JoinDecision.FAILED
        return JoinDecision.TIMED_OUT if self.expired else None


class Compensation(FailureMixin):
    """One undo on a run's stack. It is deleted when its scope completes."""

    # The id and position of the leg that it undoes. Undos are executed from the highest position down.
    id = models.UUIDField(primary_key=True, editable=False)
    run: Run = build_foreign_key("sagas.Run", "compensations", cascade=True)
    run_id: UUID
    position = models.IntegerField()
    label: str = build_text_field(200)
    status = models.CharField(_("status"), max_length=10, choices=UndoStatus.choices)
    # The StoredCall, and the leg's recorded result, which becomes its last positional argument.
    function: str = build_text_field()
    arguments: str = build_value_field()
    options: str = build_text_field()
    leg_result: str = build_value_field()
    # The undos of one group are executed together, at most `concurrency` at a time.
    group: Join | None = build_foreign_key("sagas.Join", null=True)
    group_id: UUID | None
    concurrency = models.IntegerField(null=True, blank=True)
    attempts = models.IntegerField(_("attempts"), default=0)
    finished_at = models.DateTimeField(_("finished"), null=True, blank=True)
    # Orders the undos that have finished.
    sequence_number = models.IntegerField(default=0)

    class Meta:
        verbose_name = _("compensation")
        verbose_name_plural = _("compensations")
        default_permissions = ()
        indexes = (models.Index(fields=("run", "status", "position"), name="sagas_compensation_order"),)

    def __str__(self) -> str:
        return self.label

    @property
    def job_id(self) -> UUID:
        """The idempotency key of an undo that is an activity. It differs from that of the activity that is undone."""
        return UUID(int=self.id.int ^ 1)

    @property
    def call(self) -> StoredCall:
        call = StoredCall(self.function, self.arguments, self.options)
        return call.append_argument(self.leg_result) if self.leg_result else call
