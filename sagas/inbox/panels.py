"""A row's state and event buttons on the site's own pages, and the view to which they submit."""

from functools import partial
from uuid import uuid4

from django.contrib import messages
from django.core import signing
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from sagas import access
from sagas.actors import get_user_key, is_active_user
from sagas.definition import registry
from sagas.definition.forms import get_context_parameters
from sagas.inbox.events import EventForm, EventRequest
from sagas.inbox.items import render_unavailable
from sagas.inbox.skins import Skin
from sagas.models import Run
from sagas.queries.runs import get_latest_run
from sagas.serialization.references import get_object_id

_SALT = "sagas.inbox.panels"
_MAX_TOKEN_AGE_SECONDS = 24 * 3600


def build_panels(request: HttpRequest, row: Model) -> dict[str, object]:
    """Only the site's view knows that the user may see ``row``, so the buttons carry a signed token that says so."""
    user, panels = request.user, []
    for subject in dict.fromkeys(each.subject for each in registry.get_definitions_for_model(type(row))):
        if row.pk is not None and (run := get_latest_run(subject, get_object_id(row))):
            access.refresh_state_name(run, row)
            token = signing.dumps([get_user_key(user), str(run.id), run.visit, request.get_full_path()], salt=_SALT)
            events = access.get_sendable_events(user, run, row) if is_active_user(user) else []
            panels.append((run, [EventForm(each, Skin(request).get_url("panel", token, each.name)) for each in events]))
    return {"panels": panels, "idempotency_key": uuid4().hex}


def send_panel_event(skin: Skin, token: str, name: str) -> HttpResponse:
    request = skin.request
    try:
        user_key, run_id, visit, next_url = signing.loads(token, salt=_SALT, max_age=_MAX_TOKEN_AGE_SECONDS)
    except signing.BadSignature:
        return render_unavailable(skin, _("The page with this button is too old. Go back and reload it."))
    run = Run.objects.filter(pk=run_id).first() if user_key == get_user_key(request.user) else None
    if run is None or run.definition is None or (row := run.item) is None or name not in run.definition.events:
        raise Http404(_("There is no such event."))
    event, next_url = run.definition.events[name], f"/{next_url.lstrip('/')}"
    # A form that declares `row` or `actor` restricts its own choices.
    is_restricted = event.form is None or get_context_parameters(event.form)  # type: ignore[arg-type]
    restrict = None if is_restricted else partial(access.restrict_choices, request=request)
    event_request = EventRequest(request, run.definition, event, run, row, visit, restrict)
    is_available = visit == run.visit and event in access.get_sendable_events(request.user, run, row)
    success_text = _("%(event)s: done for %(title)s.") % {"event": event.label, "title": row}
    if not is_available:
        if event_request.is_repeated():
            return skin.redirect_with_message(next_url, success_text)
        return render_unavailable(skin, _("“%(event)s” is no longer possible.") % {"event": event.label}, 409)
    form, rejection = event_request.build_form(), ""
    if request.method == "POST":
        if (error := event_request.send()) is None:
            return skin.redirect_with_message(next_url, success_text, messages.SUCCESS)
        form = event_request.build_rejected_form(error)
        rejection = _("Correct the errors below.") if form and form.errors else event_request.describe_error(error)
    variables = {"rejection": rejection, "next_url": next_url, "idempotency_key": uuid4().hex}
    return skin.render_page(
        "sagas/inbox/event.html", str(row), 200, event_form=EventForm(event, request.path, form), **variables
    )
