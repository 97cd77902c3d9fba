"""Builds the form of an event, and sends the event that a request submits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Model
from django.forms import BaseForm
from django.http import HttpRequest
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from sagas.definition.declarations import EventDefinition, get_condition_label
from sagas.definition.forms import build_form
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import RunStatus
from sagas.errors import EventForbidden, EventInvalid, OperationRejected, WorkflowError
from sagas.models import Run
from sagas.services import events

_RESERVED_FIELDS = ("csrfmiddlewaretoken", "_key")


class EventForm(NamedTuple):
    event: EventDefinition
    url: str
    form: BaseForm | None = None

    @property
    def is_destructive(self) -> bool:
        return is_destructive(self.event)


class EventRequest(NamedTuple):
    request: HttpRequest
    definition: WorkflowDefinition
    event: EventDefinition
    run: Run
    row: Model
    visit: int
    prepare_form: Callable[[BaseForm], None] | None = None

    def build_form(self, is_bound: bool = False) -> BaseForm | None:
        data, auto_id = self._get_data() if is_bound else None, f"id_{self.event.name}_%s"
        if form := build_form(self.event, row=self.row, actor=self.request.user, data=data):
            form.auto_id = auto_id  # a page has several forms
            if self.prepare_form is not None:
                self.prepare_form(form)
        return form

    def send(self, has_data: bool = True) -> OperationRejected | WorkflowError | None:
        """Return the rejection, if there is one. A repeated request is accepted and has no effect."""
        data = self._get_data() if self.event.form and has_data else None
        options: dict[str, Any] = {"run_id": self.run.id, "visit": self.visit, "prepare_form": self.prepare_form}
        arguments = self.definition, self.event.name, self.row, self.request.user, data, self._get_key()
        try:
            events.send_event(*arguments, manual=True, **options)
        except (OperationRejected, WorkflowError) as error:
            return error
        return None

    def is_repeated(self) -> bool:
        key = self._get_key()
        return bool(key and events.find_send_by_key(self.definition, self.event, self.row, self.request.user, key))

    def build_rejected_form(self, error: Exception) -> BaseForm | None:
        form = self.build_form(is_bound=True)
        if form and isinstance(error, EventInvalid) and form.is_valid():  # the handler raised ValidationError
            for name, errors in error.errors.items():
                form.add_error(name if name in form.fields else None, ValidationError(errors))
        return form

    def describe_error(self, error: Exception) -> str:
        """The messages of the engine's own errors are written for programmers."""
        if isinstance(error, WorkflowError):
            return error.message or _("The workflow rejected the request.")
        if isinstance(error, EventInvalid):
            return " ".join(dict.fromkeys(text for texts in error.errors.values() for text in texts))
        if isinstance(error, EventForbidden):
            return _("You may not do this any more.")
        rejection = events.get_rejection(self.definition, self.event, self.run, self.row)
        label = get_condition_label(rejection.condition) if rejection else ""
        return label or _("“%(event)s” is not possible now.") % {"event": self.event.label}

    def _get_key(self) -> str | None:
        key = self.request.POST.get("_key", "")
        return f"inbox:{self.request.user.pk}:{self.visit}:{key}" if key.isalnum() and len(key) <= 32 else None

    def _get_data(self) -> MultiValueDict[str, Any]:
        data: MultiValueDict[str, Any] = self.request.POST.copy()
        data.update(self.request.FILES)
        for name in _RESERVED_FIELDS:
            data.pop(name, None)
        return data


def is_destructive(event: EventDefinition) -> bool:
    return event.target is not None and event.target.outcome in (RunStatus.FAILED, RunStatus.CANCELLED)
