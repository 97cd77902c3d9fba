"""The button, form and view that send an event."""

from functools import cache, partial
from typing import Any
from uuid import uuid4

from django.contrib import messages
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Model
from django.forms import BaseForm
from django.http import Http404, HttpResponse, HttpResponseRedirect
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from sagas import access
from sagas.admin.consequences import Consequences
from sagas.admin.context import AdminContext, Button, Link, VisibleRun
from sagas.admin.history import get_history_page
from sagas.admin.themes import MEDIA
from sagas.definition.declarations import EventDefinition, get_condition_label
from sagas.definition.forms import build_form
from sagas.definition.graph import EdgeKind, get_edges
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import HistoryKind, RunStatus
from sagas.errors import EventForbidden, EventInvalid, OperationRejected, WorkflowError
from sagas.formatting import get_state_label
from sagas.models import HistoryEntry, Run
from sagas.services import events
from sagas.services.events import RejectionReason

_RESERVED_FIELDS = ("csrfmiddlewaretoken", "_key")
_UNSUCCESSFUL = (RunStatus.FAILED, RunStatus.CANCELLED)
_WRONG_STATE_MESSAGE = gettext_lazy("“%(event)s” is not possible in the state “%(state)s”.")
_REJECTION_MESSAGES = frozendict(
    {
        RejectionReason.BODY_STUCK: gettext_lazy("“%(event)s” is not possible until the stuck run is retried."),
        RejectionReason.UNWINDING: gettext_lazy("“%(event)s” is not possible until earlier work has been undone."),
        RejectionReason.CONDITION_NOT_MET: gettext_lazy("The conditions of “%(event)s” are not met."),
    }
)


def describe_rejection(definition: WorkflowDefinition, event: EventDefinition, run: Run, row: Model) -> str:
    """Return why ``event`` cannot be sent now, worded for staff, or an empty string if it can."""
    if (rejection := events.get_rejection(definition, event, run, row)) is None:
        return ""
    access.refresh_state_name(run, row)
    labels = {"event": event.label, "state": get_state_label(run.state, run.workflow)}
    message = _REJECTION_MESSAGES.get(rejection.reason, _WRONG_STATE_MESSAGE)
    return get_condition_label(rejection.condition) or message % labels


@cache
def can_end_unsuccessfully(definition: WorkflowDefinition, event: EventDefinition) -> bool:
    """Whether the event's target, or a state that its handler references, is a failure or a cancellation."""
    targets = [edge.target for edge in get_edges(definition) if (edge.kind, edge.name) == (EdgeKind.EVENT, event.name)]
    return any(definition.states[name].outcome in _UNSUCCESSFUL for name in targets)


def describe_target(definition: WorkflowDefinition, event: EventDefinition) -> str:
    if event.target and is_final(event):
        return _("The run ends in the state “%(state)s”. This is final.") % {"state": event.target.label}
    return _("This can end the run as failed or cancelled.") if can_end_unsuccessfully(definition, event) else ""


def build_event_buttons(
    context: AdminContext, run: Run, sendable_events: list[EventDefinition], url_name: str, next_url: str
) -> list[Button]:
    buttons = []
    for event in sendable_events:
        query: dict[str, object] = {"_visit": run.visit, "_next": next_url}
        if event.form or (run.definition and can_end_unsuccessfully(run.definition, event)):
            url = context.get_url(url_name, run.id, event.name)
            buttons.append(Button(event.label, "get", url, query, get_button_class(event)))
        else:
            url = context.get_url(url_name, run.id, event.name, **query)
            buttons.append(Button(event.label, "post", url, {"_key": uuid4().hex}, get_button_class(event)))
    return buttons


def is_final(event: EventDefinition) -> bool:
    return event.target is not None and event.target.outcome in _UNSUCCESSFUL


def get_button_class(event: EventDefinition) -> str:
    return "destructive" if is_final(event) else "primary"


def get_event_or_404(definition: WorkflowDefinition | None, name: str) -> tuple[WorkflowDefinition, EventDefinition]:
    if definition is None or name not in definition.events:
        raise Http404(_("The workflow has no event named %(name)r.") % {"name": name})
    return definition, definition.events[name]


def get_form_data(context: AdminContext) -> MultiValueDict[str, Any]:
    data: MultiValueDict[str, Any] = context.request.POST.copy()
    data.update(context.request.FILES)
    for name in _RESERVED_FIELDS:
        data.pop(name, None)
    return data


def build_event_form(
    context: AdminContext, event: EventDefinition, row: Model | None, is_bound: bool
) -> BaseForm | None:
    form = build_form(event, row=row, actor=context.user, data=get_form_data(context) if is_bound else None)
    if form is not None:
        access.restrict_choices(form, context.request, context.site)
    return form


def send_event(
    context: AdminContext, definition: WorkflowDefinition, event: EventDefinition, row: Model, run: Run, visit: int
) -> events.SendResult:
    raw_key = context.request.POST.get("_key", "")
    key = f"admin:{raw_key}" if raw_key.isalnum() and len(raw_key) <= 32 else None
    data = get_form_data(context) if event.form else None
    restrict = partial(access.restrict_choices, request=context.request, site=context.site)
    return events.send_event(
        definition,
        event.name,
        row,
        context.user,
        data,
        key,
        manual=True,
        run_id=run.id,
        visit=visit,
        prepare_form=restrict,
    )


def render_confirmation(
    context: AdminContext, title: object, breadcrumbs: list[Link], form: BaseForm | None, **variables: object
) -> HttpResponse:
    # Each rendering has its own idempotency key, so that a double click counts once.
    variables |= {"form": form, "media": MEDIA + form.media if form else MEDIA, "idempotency_key": uuid4().hex}
    return context.render_page("sagas/confirm.html", title, breadcrumbs, **variables)


def render_unavailable(
    context: AdminContext, title: object, breadcrumbs: list[Link], run: Run, notice: object, next_url: str
) -> HttpResponse:
    """Render the page that replaces an outdated confirmation. Its history shows whether the action took place."""
    variables = {"run": run, "notice": notice, "next_url": next_url, "history": get_history_page(context, [run], 5)}
    return context.render_page("sagas/unavailable.html", title, breadcrumbs, **variables)


def _describe_visit_end(event: EventDefinition, visible: VisibleRun, visit: int) -> str:
    transitions = HistoryEntry.objects.filter(run=visible.run).exclude(target="").order_by("id")
    entry = transitions[visit : visit + 1].first() if 0 < visit < visible.run.visit else None
    labels = {"event": event.label, "row": visible.name, "actor": entry and entry.actor_name}
    if entry and (entry.kind, entry.name) == (HistoryKind.EVENT, event.name) and entry.actor_name:
        return _("“%(event)s” has already been sent to %(row)s, by %(actor)s.") % labels
    return _("The state of %(row)s has changed since that page was opened.") % labels


def handle_event_request(
    context: AdminContext, visible: VisibleRun, name: str, breadcrumbs: list[Link]
) -> HttpResponse:
    request, run, row = context.request, visible.run, visible.row
    definition, event = get_event_or_404(run.definition, name)
    if row is None:
        raise Http404(_("The row has been deleted."))
    next_url, visit = context.get_next_url(breadcrumbs[-1].url), context.get_integer("_visit")
    labels = {"event": event.label, "row": visible.name}
    title = _("%(event)s: %(row)s") % labels

    def render_form(form: BaseForm | None, rejection: str = "") -> HttpResponse:
        description = describe_target(definition, event)
        action = {"label": event.label, "css_class": get_button_class(event), "description": description}
        consequences = (
            list(Consequences(context, [run]).describe_ending(run)) if is_final(event) and not run.outcome else []
        )
        variables = {"run": run, "next_url": next_url, "rejection": rejection, "consequences": consequences}
        return render_confirmation(context, title, breadcrumbs, form, action=action, **variables)

    if request.method != "POST":
        is_in_source = not events.get_state_rejection(definition, event, run, row)
        if not event.manual or (is_in_source and not events.is_permitted(definition, event, row, context.user)):
            raise PermissionDenied
        if visit != run.visit:
            return render_unavailable(
                context, title, breadcrumbs, run, _describe_visit_end(event, visible, visit), next_url
            )
        if rejection := describe_rejection(definition, event, run, row):
            return render_unavailable(context, title, breadcrumbs, run, rejection, next_url)
        return render_form(build_event_form(context, event, row, is_bound=False))
    try:
        result = send_event(context, definition, event, row, run, visit)
    except EventForbidden:
        raise
    except (OperationRejected, WorkflowError) as error:
        if visit != run.visit:
            rejection = _("%s This request changed nothing.") % _describe_visit_end(event, visible, visit)
        else:
            reason = describe_rejection(definition, event, run, row) or error
            rejection = _("Nothing was sent: %(reason)s") % {"reason": reason}
        if form := build_event_form(context, event, row, is_bound=True):  # Rendered again, so that no input is lost.
            if isinstance(error, EventInvalid) and form.is_valid():  # The handler raised ValidationError.
                for field, errors in error.errors.items():
                    form.add_error(field if field in form.fields else None, ValidationError(errors))
            return render_form(form, "" if isinstance(error, EventInvalid) else rejection)
        messages.error(request, rejection)
        return HttpResponseRedirect(next_url)
    if result.repeated:
        messages.info(request, _("“%(event)s” had already been sent to %(row)s from that page.") % labels)
    elif result.held:
        messages.success(request, _("“%(event)s” is held until %(row)s is ready for it.") % labels)
    else:
        messages.success(request, _("“%(event)s” was sent to %(row)s.") % labels)
    return HttpResponseRedirect(next_url)
