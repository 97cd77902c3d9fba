"""The badge and the filter of a tracked status field in a changelist."""

from collections.abc import Iterable
from typing import Any

from django.contrib.admin import ModelAdmin, SimpleListFilter
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import RunStatus
from sagas.formatting import render_badge, render_blocked_badge, render_status_badge
from sagas.queries.runs import get_latest_runs
from sagas.queries.stuck import find_stuck_descendants
from sagas.queries.undos import get_undo, prefetch_undos
from sagas.serialization.references import get_object_id


class StatusColumn:
    """A ``list_display`` entry for one field and the workflows that track it."""

    def __init__(self, definitions: list[WorkflowDefinition]) -> None:
        self.definitions, self.field, self.subject = definitions, definitions[0].field, definitions[0].subject
        self.__name__ = self.admin_order_field = self.field.name
        self.short_description = self.field.verbose_name
        self.states = {state.value: state for each in reversed(definitions) for state in each.states.values()}

    def __call__(self, row: Model) -> str | None:
        if (value := self.field.value_from_object(row)) in (None, ""):
            return None
        state = self.states.get(value)
        run, is_blocked = vars(row).get("_sagas_runs", {}).get(self.subject, (None, False))
        is_undone = run is not None and get_undo(run) is not None
        badge = (
            render_badge(state.label, None if is_undone else state.outcome or "")
            if state
            else render_badge(value, None)
        )
        if is_undone or (run and run.status == RunStatus.STUCK):
            return format_html("{} {}", badge, render_status_badge(run))
        return format_html("{} {}", badge, render_blocked_badge()) if is_blocked else badge

    def build_list_filter(self) -> type[SimpleListFilter]:
        column = self

        class StatusFilter(SimpleListFilter):
            title = column.field.verbose_name
            parameter_name = f"{column.field.name}__exact"

            def lookups(self, request: HttpRequest, model_admin: ModelAdmin[Model]) -> list[tuple[Any, str]]:
                return [(value, str(state.label)) for value, state in column.states.items()]

            def queryset(self, request: HttpRequest, queryset: QuerySet[Model]) -> QuerySet[Model]:
                if "\0" in (self.value() or ""):
                    raise IncorrectLookupParameters
                try:
                    return queryset if self.value() is None else queryset.filter(**{column.field.attname: self.value()})
                except (ValueError, ValidationError) as error:
                    raise IncorrectLookupParameters(error) from error

        return StatusFilter


def attach_runs(columns: list[StatusColumn], rows: Iterable[Model]) -> None:
    """Store on each of ``rows`` its latest runs, each with whether it has a stuck descendant."""
    rows_by_id = {get_object_id(row): row for row in rows}
    for column in columns:
        runs = get_latest_runs(column.subject, rows_by_id)
        prefetch_undos(runs.values())
        blocked = find_stuck_descendants([run.id for run in runs.values() if run.is_live])
        for object_id, row in rows_by_id.items():
            if run := runs.get(object_id):
                vars(row).setdefault("_sagas_runs", {})[column.subject] = run, run.id in blocked
