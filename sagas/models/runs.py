from datetime import timedelta
from typing import Any, Self
from uuid import UUID, uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas import compat
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import BodyStatus, RunStatus
from sagas.models.assignments import WorkItem
from sagas.models.base import ActorMixin, FailureMixin, build_foreign_key, build_text_field, get_database_alias
from sagas.models.functions import FUNCTION_SUBJECT
from sagas.models.natural_keys import ReferenceCharField
from sagas.models.results import fetch_result, wait_until_finished


class Run(ActorMixin, FailureMixin):
    """One execution of a workflow for one row."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    workflow = models.CharField(_("workflow"), max_length=200)
    # The status column, as app_label.model.field.
    subject = models.CharField(max_length=200)
    object_id = ReferenceCharField(_("object id"), max_length=255, get_label=lambda run: run.subject.rpartition(".")[0])
    # Counts the runs of one row and column. Only the latest can be live.
    generation = models.IntegerField(default=1)
    state = models.CharField(_("state"), max_length=100)
    status = models.CharField(_("status"), max_length=10, choices=RunStatus.choices)
    parent: Run | None = build_foreign_key("self", "children", null=True)
    parent_id: UUID | None
    started_at = models.DateTimeField(_("started"))
    entered_at = models.DateTimeField(_("in this state since"))
    finished_at = models.DateTimeField(_("finished"), null=True, blank=True)
    # Counts the entries into a state. A timer or a page of an earlier visit has no effect.
    visit = models.IntegerField(default=1)
    priority = models.IntegerField(_("priority"), default=0)

    # The remaining fields are internal to the engine.
    parent_workflow: str = build_text_field(200)
    parent_leg = models.UUIDField(null=True, blank=True)
    depth = models.IntegerField(default=0)
    # Increases with every change, so that a worker can tell whether its cached replay is current.
    version = models.IntegerField(default=0)
    # The newest code that has advanced the run. CodeVersion orders these values.
    code_version = models.BigIntegerField(default=0)
    body_status: str = build_text_field(11, choices=BodyStatus.choices)
    # Whether the body is parked inside a try or with block, and the status of its cleanup after its visit has ended.
    needs_cleanup = models.BooleanField(default=False)
    cleanup_status: str = build_text_field(11, choices=BodyStatus.choices)
    # The status that the run gets once it has unwound, and the message that its parent then receives.
    outcome: str = build_text_field(10)
    message: str = build_text_field()
    # The reason that was given for ending the run. It is part of `error` whenever the run is not stuck.
    outcome_reason: str = build_text_field()
    # Whether a body, timer or held event is stuck. Activities and undos are counted in `stuck_count`.
    is_body_stuck = models.BooleanField(default=False)
    # The position of the last record, and that of the last record before this visit.
    last_position = models.IntegerField(default=0)
    visit_start_position = models.IntegerField(default=0)
    # The records that recent transactions changed. See sagas.replay.changed_positions.
    changed_positions = models.JSONField(default=list, blank=True)
    # Unsettled activities; cancelled legs that have not settled; scheduled undos; stuck activities and undos.
    activity_count = models.IntegerField(default=0)
    cancelling_count = models.IntegerField(default=0)
    pending_undo_count = models.IntegerField(default=0)
    stuck_count = models.IntegerField(default=0)
    held_event_count = models.IntegerField(default=0)
    has_work_item = models.BooleanField(default=False)
    # Consecutive transitions with no wait between them.
    transition_count = models.IntegerField(default=0)
    visited_states = models.JSONField(default=list, blank=True)
    # Set on the root of a tree whose values have been erased, so that pruning skips the tree.
    values_erased = models.BooleanField(default=False)

    class Meta:
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        default_permissions = ()
        permissions = (
            ("view_values", "Can see recorded values and event data"),
            ("view_traceback", "Can see tracebacks"),
            ("cancel_run", "Can cancel runs"),
            ("retry_run", "Can retry stuck runs, activities and undos"),
            ("restart_run", "Can restart runs"),
            ("skip_undo", "Can skip a stuck undo"),
            ("fail_activity", "Can declare a stuck activity failed"),
        )
        constraints = (models.UniqueConstraint(fields=("object_id", "subject", "generation"), name="sagas_run_row"),)
        indexes = (
            models.Index(fields=("status", "workflow", "state", "entered_at"), name="sagas_run_status"),
            models.Index(fields=("workflow", "id"), name="sagas_run_workflow"),
        )

    def __str__(self) -> str:
        return f"{self.workflow} {self.object_id}"

    @property
    def is_live(self) -> bool:
        return self.finished_at is None

    @property
    def is_function(self) -> bool:
        return self.subject == FUNCTION_SUBJECT

    @property
    def result(self) -> Any:
        """What a durable function returned, or else the row. Raises the error of a run that did not succeed."""
        return fetch_result(self)

    def wait(self, timeout: timedelta | float) -> Self:
        """Block until the run has finished, and refresh it. Raise ``TimeoutError`` after ``timeout``."""
        wait_until_finished(self, timeout)
        return self

    @property
    def definition(self) -> WorkflowDefinition | None:
        return registry.definitions.get(self.workflow)

    @property
    def work_item(self) -> WorkItem | None:
        """The open work item, freshly read."""
        item: WorkItem | None = WorkItem.objects.filter_open().filter(run=self.id).first()
        return item

    @property
    def item(self) -> Any:
        """The row, freshly read; ``None`` if it has been deleted or the workflow no longer exists."""
        if self.definition is None:
            return None
        model, alias = self.definition.model, get_database_alias()
        row = models.QuerySet(model, using=alias).filter(pk=self.object_id).first()
        if row is not None and compat.loads_subclasses(model):
            return model._base_manager.using(alias).filter(pk=row.pk).first() or row
        return row
