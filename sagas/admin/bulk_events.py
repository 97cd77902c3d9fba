"""The admin action that sends an event to the selected rows."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import cast

from django.contrib.admin import ModelAdmin
from django.db.models import Model
from django.forms import BaseForm
from django.utils.translation import gettext as _

from sagas import access
from sagas.actors import Actor
from sagas.admin.bulk import BulkAction, Preview, Target
from sagas.admin.consequences import Consequences
from sagas.admin.context import AdminContext, Link
from sagas.admin.events import (
    build_event_form,
    describe_rejection,
    describe_target,
    get_button_class,
    get_form_data,
    is_final,
)
from sagas.bulk_operations import FormData, get_event_action_name
from sagas.definition.declarations import EventDefinition
from sagas.definition.forms import requires_row
from sagas.definition.workflows import WorkflowDefinition
from sagas.models import get_database_alias
from sagas.queries.runs import get_latest_runs
from sagas.serialization.references import get_object_id
from sagas.services.events import get_state_rejection, is_permitted


def _get_link(context: AdminContext, row: Model) -> Link:
    return Link(str(row), context.get_row_url(row))


class BulkEvent(BulkAction[Model]):
    def __init__(self, definition: WorkflowDefinition, event: EventDefinition, shows_workflow_name: bool) -> None:
        title = f"{event.label} ({definition.name})" if shows_workflow_name else event.label
        super().__init__(get_event_action_name(definition.name, event.name), title, event.label)
        self.definition, self.event, self.css_class = definition, event, get_button_class(event)

    @property
    def description(self) -> str:
        return describe_target(self.definition, self.event)

    def is_offered_to(self, user: Actor) -> bool:
        """A callable permission can be evaluated only for a row."""
        event, no_row = self.event, cast(Model, None)
        return event.manual and (callable(event.permission) or is_permitted(self.definition, event, no_row, user))

    def fetch_targets(
        self, context: AdminContext, admin: ModelAdmin[Model], keys: Collection[str]
    ) -> dict[str, Target[Model]]:
        queryset = admin.get_queryset(context.request).using(get_database_alias()).filter(pk__in=keys)
        rows = {get_object_id(row): row for row in queryset if access.is_shown_by_admin(admin, context.request, row)}
        runs = get_latest_runs(self.definition.subject, rows)
        return {key: Target(row, runs.get(key), partial(_get_link, context, row)) for key, row in rows.items()}

    def get_rejection(self, context: AdminContext, target: Target[Model]) -> str:
        # This also rejects an event with hold=True that is early: the admin never holds an event in bulk.
        if target.run is None or target.run.workflow != self.definition.name:
            return _("It has no run of this workflow.")
        is_in_source = not get_state_rejection(self.definition, self.event, target.run, target.record)
        if is_in_source and not is_permitted(self.definition, self.event, target.record, context.user):
            return _("You may not send “%(event)s” to it.") % {"event": self.event.label}
        return describe_rejection(self.definition, self.event, target.run, target.record)

    def build_form(self, context: AdminContext, targets: Collection[Target[Model]], is_bound: bool) -> BaseForm | None:
        if not requires_row(self.event):
            return build_event_form(context, self.event, None, is_bound)
        # The form is displayed for one row, and validated again for each.
        row = next((target.record for target in targets if not self.get_rejection(context, target)), None)
        return None if row is None else build_event_form(context, self.event, row, is_bound)

    def preview_targets(
        self, context: AdminContext, targets: Mapping[str, Target[Model]], form: BaseForm | None
    ) -> dict[str, Preview]:
        runs = {key: target.run for key, target in targets.items() if target.run and is_final(self.event)}
        consequences = Consequences(context, list(runs.values()))
        return {
            key: Preview(warnings=[each.text for each in consequences.describe_ending(run) if each.is_warning])
            for key, run in runs.items()
        }

    def get_data(self, context: AdminContext, form: BaseForm | None) -> FormData:
        return get_form_data(context) if self.event.form else {}
