"""The filters of the Sagas changelists. Every parameter that restricts a list has a visible filter."""

import operator
from functools import reduce
from typing import Any

from django.contrib.admin import ModelAdmin, SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from sagas import access
from sagas.access.states import build_state_conditions, get_former_state_names
from sagas.definition import registry
from sagas.enums import UNFINISHED_RUN_STATUSES, RunStatus
from sagas.models import Run
from sagas.queries.late_results import select_late_results
from sagas.queries.stuck import build_cause_condition
from sagas.queries.undos import build_undone_condition

UNFINISHED = "unfinished"
# Changing a key's filter removes these parameters, which would otherwise contradict it.
DEPENDENT_PARAMETERS = frozendict(
    status__exact=("cause", "state", "undone"),
    workflow=("cause", "state", "undone", "run", "join", "group"),
    state=("undone",),
)


class RunStatusFilter(SimpleListFilter):
    title = _("status")
    parameter_name = "status__exact"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, Any]]:
        return [(UNFINISHED, _("Not finished")), *RunStatus.choices]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (status := self.value()):
            return queryset
        return queryset.filter(status__in=UNFINISHED_RUN_STATUSES if status == UNFINISHED else [status])


class WorkflowFilter(SimpleListFilter):
    """Its choices come from the registry, so that no table is scanned for them."""

    title = _("workflow")
    parameter_name = "workflow"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, str]]:
        names = {definition.name for definition in access.get_visible_definitions(request, model_admin.admin_site)}
        return [(name, name) for name in sorted(filter(None, {*names, self.value()}))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        prefix = "" if queryset.model is Run else "run__"
        # Listing every status lets the (status, workflow, ...) index find the runs of a rare workflow.
        filters = {f"{prefix}workflow": self.value(), f"{prefix}status__in": RunStatus.values}
        return queryset.filter(**filters) if self.value() else queryset


class StateFilter(SimpleListFilter):
    """Its choices are the states of the selected workflow."""

    title = _("state")
    parameter_name = "state"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, str]]:
        definitions = access.get_visible_definitions(request, model_admin.admin_site)
        selected = [definition for definition in definitions if definition.name == request.GET.get("workflow")]
        labels = {name: str(state.label) for definition in selected for name, state in definition.states.items()}
        if name := self.value():
            labels.setdefault(name, name)
        return list(labels.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if not (name := self.value()):
            return queryset
        if (definition := registry.definitions.get(request.GET.get("workflow", ""))) is None:
            return queryset.filter(state=name)
        conditions = build_state_conditions(definition, [name], get_former_state_names([definition])[definition.name])
        return queryset.filter(reduce(operator.or_, conditions))


class LinkFilter(SimpleListFilter):
    """A filter that only a link from another page sets. It is displayed while it is set, so that it can be cleared."""

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, Any]]:
        return [] if (value := self.value()) is None else [(value, value or _("Unknown"))]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        try:
            return queryset.filter(**{str(self.parameter_name): self.value()})
        except ValidationError as error:
            raise IncorrectLookupParameters(error) from error


class CauseFilter(LinkFilter):
    title = _("cause")
    parameter_name = "cause"

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(build_cause_condition(self.value() or ""))


class UndoneFilter(LinkFilter):
    title = _("undo")
    parameter_name = "undone"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, Any]]:
        return [("yes", _("Undone")), ("no", _("Not undone"))] if self.value() else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() not in ("yes", "no"):
            raise IncorrectLookupParameters
        return queryset.filter(build_undone_condition() if self.value() == "yes" else ~build_undone_condition())


class LateResultFilter(LinkFilter):
    title = _("late result")
    parameter_name = "late"

    def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[str, Any]]:
        return [("yes", _("Not acknowledged"))] if self.value() else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() != "yes":
            raise IncorrectLookupParameters
        return queryset.filter(id__in=select_late_results().values("id"))


class RunFilter(LinkFilter):
    title = _("run")
    parameter_name = "run"


class JoinFilter(LinkFilter):
    title = _("join")
    parameter_name = "join"


class GroupFilter(LinkFilter):
    title = _("group")
    parameter_name = "group"
