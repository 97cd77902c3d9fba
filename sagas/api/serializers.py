"""The serializers of requests and responses. A response contains only what the context's user may see."""

# A field may be named like an attribute of Serializer (label, source, data), since the metaclass removes it.
# mypy: disable-error-code="assignment"

from functools import cache, cached_property
from typing import Any
from uuid import UUID

from django.utils.text import Truncator
from rest_framework import serializers as s

from sagas import access
from sagas.api.forms import describe_fields
from sagas.definition.declarations import State
from sagas.definition.forms import requires_row
from sagas.enums import HistoryKind, RunStatus, UndoStatus
from sagas.models import FunctionCall, Leg, Run
from sagas.serialization import codec

MAX_VALUE_LENGTH = 2000


class BaseSerializer(s.Serializer[Any]):
    def __init_subclass__(cls) -> None:
        # The prefix avoids conflicts with the OpenAPI components of the project's serializers.
        cls.Meta = type("Meta", (), {"ref_name": f"Sagas{cls.__name__.removesuffix('Serializer')}"})  # type: ignore[attr-defined]


class PermissionField(s.CharField):
    action: str

    @cached_property
    def is_permitted(self) -> bool:
        return access.has_action_permission(self.context["request"].user, self.action)


class ErrorField(PermissionField):
    action = "view_traceback"

    def to_representation(self, value: Any) -> str:
        return str(value.error_with_traceback if self.is_permitted else value.error)


class RecordedValueField(PermissionField):
    action = "view_values"

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, help_text="For display only. Null without sagas.view_values.", **options)

    def to_representation(self, value: str) -> Any:
        if not self.is_permitted:
            return None
        return Truncator(codec.format_value(value)[: MAX_VALUE_LENGTH + 1]).chars(MAX_VALUE_LENGTH)


class ErrorValuesField(s.DictField):
    def __init__(self, **options: Any) -> None:
        help_text = "The recorded values that `error` concerns. Null without sagas.view_values."
        super().__init__(child=s.CharField(), allow_null=True, help_text=help_text, **options)

    def to_representation(self, value: Any) -> Any:
        if not access.has_action_permission(self.context["request"].user, "view_values"):
            return None
        return value.failure.values if value.failure else {}


class RelatedRunField(s.UUIDField):
    """The id of a parent or child run, if the user may see it."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, help_text="Null if there is none, or it is hidden from you.", **options)

    def to_representation(self, value: UUID) -> Any:
        return str(value) if value in self.context["related"].visible_run_ids else None


class LabelledSerializer(BaseSerializer):
    label = s.CharField()


class ChoiceSerializer(LabelledSerializer):
    value = s.CharField()


class FormFieldSerializer(LabelledSerializer):
    name = s.CharField()
    type = s.CharField()
    choices = ChoiceSerializer(many=True, allow_null=True)
    required = s.BooleanField()
    help_text = s.CharField()


class FormFieldListSerializer(s.ListSerializer[Any]):
    def get_attribute(self, instance: Any) -> Any:
        row = self.context.get("row") if requires_row(instance) else None
        return self._describe_fields(instance, row, self.context["request"].user)

    @cached_property
    def _describe_fields(self) -> Any:
        """A page of runs builds each event's form once, unless the form depends on the row."""
        return cache(describe_fields)


class UndoStatusField(s.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(help_text=f"Empty if there is no undo, or one of {', '.join(UndoStatus.values)}.", **options)

    def get_attribute(self, instance: Any) -> str:
        undo = self.context["related"].undos.get(super().get_attribute(instance))
        return undo.status if undo else ""


class UndoTimeField(s.DateTimeField):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, help_text="When its undo reversed its effect, or null.", **options)

    def get_attribute(self, instance: Any) -> Any:
        undo = self.context["related"].undos.get(super().get_attribute(instance))
        return undo.finished_at if undo and undo.status == UndoStatus.DONE else None


class AwaitedLimitField(s.CharField):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_null=True, help_text="The limit for which its next attempt waits, or null.", **options)

    def get_attribute(self, instance: Any) -> Any:
        return self.context["related"].awaited_limits.get(instance)


class EventSerializer(LabelledSerializer):
    name = s.CharField()
    fields = FormFieldListSerializer(child=FormFieldSerializer())


class RunStateSerializer(BaseSerializer):
    state = s.CharField(source="run.state")
    status = s.CharField(source="run.status", help_text=", ".join(RunStatus.values))
    visit = s.IntegerField(source="run.visit")
    started_at = s.DateTimeField(source="run.started_at")
    entered_at = s.DateTimeField(source="run.entered_at")
    finished_at = s.DateTimeField(source="run.finished_at", allow_null=True)
    undone_at = UndoTimeField(source="run.parent_leg")
    events = EventSerializer(many=True)

    def to_representation(self, instance: Any) -> dict[str, Any]:
        self.context["row"] = instance["row"]  # type: ignore[index]
        return super().to_representation(instance)


class RunIdentitySerializer(BaseSerializer):
    id = s.UUIDField(source="run.id")
    workflow = s.CharField(source="run.workflow")
    object_id = s.CharField(source="run.object_id")


class RunSummarySerializer(RunIdentitySerializer, RunStateSerializer):
    error = ErrorField(source="run")
    undo_status = UndoStatusField(source="run.parent_leg")
    priority = s.IntegerField(source="run.priority")
    parent = RelatedRunField(source="run.parent_id")

    def to_representation(self, instance: Any) -> dict[str, Any]:
        data, run = super().to_representation(instance), instance["run"]
        if run.id in self.context["related"].redacted_run_ids and not run.stuck_count:
            data["error"] = _get_declared_message(run)
        return data


def _get_declared_message(run: Run) -> str:
    state = run.definition and run.definition.get_state(run.state)
    return str(state.message) if state else ""


class RecordSerializer(LabelledSerializer):
    id = s.UUIDField()
    kind = s.CharField()
    visit = s.IntegerField()
    task = s.UUIDField(source="task_id", allow_null=True)
    started_at = s.DateTimeField(source="created_at")


class StepSerializer(RecordSerializer):
    failed = s.BooleanField()
    value = RecordedValueField()


class LegSerializer(RecordSerializer):
    status = s.CharField()
    disposition = s.CharField()
    join = s.UUIDField(source="join_id", allow_null=True)
    child = RelatedRunField(source="child_id")
    attempts = s.IntegerField()
    awaited_limit = AwaitedLimitField()
    value = RecordedValueField()
    error = ErrorField(source="*")
    due_at = s.DateTimeField(allow_null=True)
    settled_at = s.DateTimeField(allow_null=True)
    undo_status = UndoStatusField(source="id")
    undone_at = UndoTimeField(source="id")
    has_late_result = s.SerializerMethodField(help_text="True until the late result has been acknowledged.")

    def get_has_late_result(self, leg: Leg) -> bool:
        return leg.id in self.context["related"].late_result_ids

    def to_representation(self, instance: Any) -> dict[str, Any]:
        data = super().to_representation(instance)
        return {**data, "value": None, "error": ""} if self.context["related"].is_leg_redacted(instance) else data


class JoinSerializer(RecordSerializer):
    total = s.IntegerField(source="total_count")
    needed = s.IntegerField(source="required_count")
    succeeded = s.IntegerField(source="succeeded_count")
    failed = s.IntegerField(source="failed_count")
    decision = s.CharField(help_text="Empty while the join waits.")
    deadline = s.DateTimeField(allow_null=True)
    decided_at = s.DateTimeField(allow_null=True)


class CompensationSerializer(LabelledSerializer):
    id = s.UUIDField(help_text="The id of the leg that it undoes, unless add_undo() registered it.")
    status = s.CharField()
    function = s.CharField()
    attempts = s.IntegerField()
    awaited_limit = AwaitedLimitField()
    error = ErrorField(source="*")
    finished_at = s.DateTimeField(allow_null=True)


class MoreSerializer(BaseSerializer):
    legs = s.CharField(allow_null=True)
    joins = s.CharField(allow_null=True)
    compensations = s.CharField(allow_null=True)


class ResultField(RecordedValueField):
    """Null unless the run is that of a durable function, and has succeeded."""

    def get_attribute(self, instance: Any) -> str | None:
        call = instance["row"]
        return (
            call.result if isinstance(call, FunctionCall) and instance["run"].outcome == RunStatus.SUCCEEDED else None
        )


class RunSerializer(RunSummarySerializer):
    result = ResultField()
    error_values = ErrorValuesField(source="run")
    legs = LegSerializer(many=True)
    joins = JoinSerializer(many=True)
    compensations = CompensationSerializer(many=True)
    more = MoreSerializer(help_text="For each truncated list, the cursor from which its endpoint continues.")


class RowRunSerializer(RunSerializer):
    """A user who is not staff, or may not view the row, gets only the required fields."""

    def get_fields(self) -> dict[str, Any]:
        fields = super().get_fields()
        for name in fields.keys() - RunStateSerializer().fields.keys():
            fields[name].required = False
        return fields


class HistoryEntrySerializer(BaseSerializer):
    at = s.DateTimeField()
    kind = s.CharField()
    name = s.CharField()
    is_undo = s.BooleanField(help_text="Whether the entry concerns the undo of the leg `name`, and not the leg itself.")
    target = s.CharField()
    actor = s.CharField(source="actor_name", help_text="Empty if no user acted.")
    on_behalf_of = s.CharField(source="on_behalf_of_name", help_text="Empty unless the actor was a delegate.")
    reason = s.CharField()
    source = s.CharField()
    data = RecordedValueField()

    def to_representation(self, instance: Any) -> dict[str, Any]:
        data = super().to_representation(instance)
        is_redacted = instance.kind == HistoryKind.BODY and instance.run_id in self.context["related"].redacted_run_ids
        return {**data, "reason": ""} if is_redacted else data


class StateSerializer(LabelledSerializer):
    name = s.CharField()
    outcome = s.SerializerMethodField(help_text="Empty unless the state is terminal.")
    initial = s.BooleanField()

    def get_outcome(self, state: State) -> str:
        return state.outcome or ""


class EventDefinitionSerializer(EventSerializer):
    sources = s.ListField(child=s.CharField(), source="source_names")
    target = s.CharField(source="target.name", allow_null=True)
    manual = s.BooleanField()
    hold = s.BooleanField()


class DictValuesSerializer(s.ListSerializer[Any]):
    def to_representation(self, data: Any) -> list[Any]:
        return super().to_representation(data.values())


class WorkflowSerializer(BaseSerializer):
    name = s.CharField()
    model = s.CharField(source="model._meta.label")
    field = s.CharField(source="field.name")
    states = DictValuesSerializer(child=StateSerializer())
    events = DictValuesSerializer(child=EventDefinitionSerializer())


class ProblemSerializer(BaseSerializer):
    detail = s.CharField()
    code = s.CharField()
    steps = s.ListField(child=s.CharField(), required=False)
    errors = s.DictField(child=s.ListField(child=s.CharField()), required=False)


class StartSerializer(BaseSerializer):
    workflow = s.CharField(max_length=200)
    object_id = s.CharField(max_length=255, trim_whitespace=False)


class VisitSerializer(BaseSerializer):
    visit = s.IntegerField(required=False, help_text="Reject the request unless the run is in this visit.")


class RepairSerializer(VisitSerializer):
    reason = s.CharField(max_length=2000, allow_blank=True, default="")


class OverrideSerializer(VisitSerializer):
    reason = s.CharField(max_length=2000)


class RunRepairSerializer(RepairSerializer):
    pass


class RetrySerializer(RunRepairSerializer):
    reread = s.BooleanField(default=False, help_text="Discard the visit's recorded reads, and read current data.")


class RestartSerializer(RunRepairSerializer):
    force = s.BooleanField(default=False, help_text="Restart even if finished steps would be repeated.")


class WorkflowChoiceSerializer(BaseSerializer):
    workflow = s.CharField(max_length=200, required=False, allow_blank=True)


class RowEventQuerySerializer(VisitSerializer, WorkflowChoiceSerializer):
    pass


class PagingSerializer(BaseSerializer):
    cursor = s.CharField(max_length=500, required=False, allow_blank=True)
    limit = s.IntegerField(min_value=1, max_value=200, default=50)


class StatusFilterSerializer(PagingSerializer):
    status = s.CharField(max_length=20, required=False, allow_blank=True)


class RunFilterSerializer(StatusFilterSerializer, WorkflowChoiceSerializer):
    object_id = s.CharField(max_length=255, required=False, allow_blank=True, trim_whitespace=False)
    has_late_results = s.BooleanField(required=False, allow_null=True)


class RootSerializer(BaseSerializer):
    runs = s.URLField()
    inbox = s.URLField()
    workflows = s.URLField()
    schedules = s.URLField()
    messages = s.URLField()
