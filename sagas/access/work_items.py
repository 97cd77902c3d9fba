"""The work items that a user may see, and what their pages show of a row and of its history."""

from datetime import datetime
from functools import cached_property, reduce
from operator import or_
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.auth import get_user_model
from django.db.models import BooleanField, FileField, Model, Q, QuerySet
from django.http import FileResponse, Http404, HttpRequest
from django.utils import formats, timezone
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from sagas.access.visibility import RowVisibility, get_row_visibility
from sagas.actors import Actor, get_user_key, select_active_users
from sagas.definition import registry
from sagas.definition.declarations import EventDefinition
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import SENT_EVENT_KINDS, HistoryKind
from sagas.models import HistoryEntry, Run, WorkItem
from sagas.models.assignments import WorkItemQuerySet
from sagas.services import assignments
from sagas.services.events import get_available_events

ASSIGN_PERMISSION = "sagas.assign_workitem"
_MAX_DECISION_COUNT = 50


class FieldValue(NamedTuple):
    name: str
    label: str
    text: str
    # The value as Django serializes it. None for a null, a relation or a file.
    value: str | None = None
    is_file: bool = False


class VisibleItem(NamedTuple):
    """``row`` is ``None`` unless the user may act on the item."""

    item: WorkItem
    definition: WorkflowDefinition
    row: Model | None
    can_assign: bool

    def get_events(self, user: Actor) -> list[EventDefinition]:
        return get_available_events(self.definition, self.item.run, self.row, user)

    def get_fields(self) -> list[FieldValue]:
        assignment = self.item.assignment
        return [_describe_field(self.row, name) for name in assignment.fields] if self.row and assignment else []

    def get_decisions(self) -> list[HistoryEntry]:
        """Return the latest events that users sent to the run, oldest first."""
        entries = HistoryEntry.objects.filter(run=self.item.run_id, kind=HistoryKind.EVENT).exclude(actor_key="")
        return [] if self.row is None else list(entries.order_by("-id")[:_MAX_DECISION_COUNT])[::-1]

    def build_file_response(self, name: str) -> FileResponse:
        """The file is an attachment, because a browser would execute the scripts of an uploaded page."""
        if not any(each.name == name and each.is_file for each in self.get_fields()):
            raise Http404(_("The work item has no such file."))
        file = getattr(self.row, name)
        try:
            return FileResponse(file.open("rb"), as_attachment=True, filename=PurePosixPath(file.name).name)
        except FileNotFoundError:
            raise Http404(_("The file is missing from the storage.")) from None


def has_assignments() -> bool:
    return any(definition.assignments for definition in registry.definitions.values())


def can_view_data(user: Actor, entry: HistoryEntry) -> bool:
    return entry.actor_key == get_user_key(user) or user.has_perm("sagas.view_values")


def find_active_user(username: str) -> Actor | None:
    model = get_user_model()
    users = select_active_users().filter(**{model.USERNAME_FIELD: model.normalize_username(username)})
    # MariaDB's comparison ignores case.
    return next((user for user in users if str(user.get_username()) == model.normalize_username(username)), None)


def find_visible_item(request: HttpRequest, item_id: UUID, site: AdminSite | None = None) -> VisibleItem | None:
    """An item is visible to those who may act on it or assign it and, once it is closed, to those who did act."""
    user, item = request.user, WorkItem.objects.select_related("run").filter(pk=item_id).first()
    if item is None or (definition := item.run.definition) is None:
        return None
    if not item.is_open:
        entries = item.run.history.filter(kind__in=SENT_EVENT_KINDS, source=item.state, actor_key=get_user_key(user))
        return VisibleItem(item, definition, None, False) if item.assignee_id == user.pk or entries.exists() else None
    row = item.run.item
    if row is not None and not assignments.can_act(definition, item.run, row, user):
        row = None
        if WorkItem.objects.filter(pk=item_id).for_user(user).exists():  # its stored exclusions are outdated
            assignments.refresh_item(item.run)
    can_assign = select_assignable_items(request, site).filter(pk=item_id).exists()
    return VisibleItem(item, definition, row, can_assign) if row is not None or can_assign else None


class _AssignerVisibility(RowVisibility):
    """Assigning needs no permission on the model, but the admin's ``get_queryset()`` still separates tenants."""

    @cached_property
    def _permitted_admins(self) -> list[list[ModelAdmin[Any]]]:
        return self._admins_by_site

    def _filter_permitted(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows


def select_assignable_items(request: HttpRequest, site: AdminSite | None = None) -> WorkItemQuerySet:
    items: WorkItemQuerySet = WorkItem.objects.filter_open()
    if not request.user.has_perm(ASSIGN_PERMISSION):
        return items.none()
    conditions = [Q(pk__in=[])]
    for definition in (each for each in registry.definitions.values() if each.assignments):
        visibility = get_row_visibility(request, definition, site)
        if visibility.has_access:
            visibility = visibility.for_counting
        else:
            visibility = _AssignerVisibility(request, definition.model, site, definition)
        runs = Q(run__in=Run.objects.filter(visibility.run_condition)) if visibility.has_hidden_rows else Q()
        conditions.append(Q(workflow=definition.name) & runs)
    return items.filter(reduce(or_, conditions))


def _describe_field(row: Model, name: str) -> FieldValue:
    field: Any = row._meta.get_field(name)
    label, value = str(capfirst(field.verbose_name)), getattr(row, name)
    if isinstance(field, FileField):
        return FieldValue(name, label, PurePosixPath(value.name or "").name, is_file=bool(value))
    if value is None:
        return FieldValue(name, label, "")
    if field.is_relation:
        return FieldValue(name, label, ", ".join(map(str, value.all())) if field.many_to_many else str(value))
    if field.choices:
        value = getattr(row, f"get_{name}_display")()
    elif isinstance(field, BooleanField):
        value = _("Yes") if value else _("No")
    elif isinstance(value, datetime) and timezone.is_aware(value):
        value = timezone.localtime(value)
    return FieldValue(name, label, str(formats.localize(value)), str(field.value_to_string(row)))
