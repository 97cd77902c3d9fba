"""The page of one work item, and its actions."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate
from uuid import UUID, uuid4

from django.contrib import messages
from django.forms import BaseForm
from django.http import Http404, HttpResponse
from django.http.response import HttpResponseBase
from django.utils.translation import gettext as _

from sagas.access.work_items import VisibleItem, can_view_data, find_visible_item
from sagas.errors import CannotAssign
from sagas.formatting import format_event_data, get_event_label
from sagas.inbox.events import EventForm, EventRequest
from sagas.inbox.forms import AssignForm
from sagas.inbox.lists import ItemList
from sagas.inbox.skins import Skin
from sagas.models import WorkItem
from sagas.services import assignments


def _require_item[**P](
    view: Callable[Concatenate[Skin, VisibleItem, P], HttpResponseBase],
) -> Callable[..., HttpResponseBase]:
    @wraps(view)
    def call_with_item(skin: Skin, id: UUID, *args: P.args, **kwargs: P.kwargs) -> HttpResponseBase:
        visible = find_visible_item(skin.request, id, skin.site)
        return render_unavailable(skin) if visible is None else view(skin, visible, *args, **kwargs)

    return call_with_item


def render_unavailable(skin: Skin, notice: str = "", status: int = 404) -> HttpResponse:
    """The page repeats the submitted text, so that it is not lost."""
    texts = [
        value for name, value in skin.request.POST.items() if value and name not in ("csrfmiddlewaretoken", "_key")
    ]
    notice = notice or _("This work item is not available to you. Someone else may have claimed or completed it.")
    return skin.render_page("sagas/inbox/unavailable.html", _("Not available"), status, notice=notice, texts=texts)


def _render_item(
    skin: Skin, visible: VisibleItem, bound_forms: dict[str, BaseForm | None] | None = None, **variables: object
) -> HttpResponse:
    request, item, row, query = skin.request, visible.item, visible.row, ItemList(skin).query
    user, event_forms = request.user, []
    for event in visible.get_events(user):
        assert row is not None
        form = (bound_forms or {}).get(event.name)
        form = form or EventRequest(request, visible.definition, event, item.run, row, item.visit).build_form()
        event_forms.append(EventForm(event, skin.get_url("send", item.id, event.name, **query), form))
    is_assigned = assignments.is_assigned(item)
    actions = {
        "claim": row is not None and not is_assigned,
        "release": row is not None and is_assigned and assignments.can_release(item),
        "assign": visible.can_assign,
    }
    decisions = [
        (entry, get_event_label(entry.name, item.run), format_event_data(entry.data) * can_view_data(user, entry))
        for entry in visible.get_decisions()
    ]
    fields = [(each, each.is_file and skin.get_url("file", item.id, each.name)) for each in visible.get_fields()]
    defaults = {
        "item": item,
        "row": row,
        "assignee": item.assignee if is_assigned else None,
        "fields": fields,
        "decisions": decisions,
        "event_forms": event_forms,
        "action_urls": {name: skin.get_url(name, item.id, **query) for name, is_shown in actions.items() if is_shown},
        "assign_form": AssignForm(),
        "list_url": skin.get_url("list", **query),
        "idempotency_key": uuid4().hex,
    }
    template_name = row is not None and item.assignment and item.assignment.template_name
    title = item.title if row is None else str(row)
    return skin.render_page(template_name or "sagas/inbox/item.html", title, 200, **defaults | variables)


@_require_item
def show_item(skin: Skin, visible: VisibleItem) -> HttpResponse:
    return _render_item(skin, visible)


@_require_item
def download_file(skin: Skin, visible: VisibleItem, name: str) -> HttpResponseBase:
    return visible.build_file_response(name)


@_require_item
def send_event(skin: Skin, visible: VisibleItem, name: str) -> HttpResponse:
    item, event, row = visible.item, visible.definition.events.get(name), visible.item.run.item
    if event is None or not event.manual or item.state not in event.source_names:
        raise Http404(_("The work item has no event named %(name)r.") % {"name": name})
    if row is None or (item.is_open and visible.row is None):
        return render_unavailable(skin)
    event_request = EventRequest(skin.request, visible.definition, event, item.run, row, item.visit)
    if not item.is_open and not event_request.is_repeated():
        return render_unavailable(skin, _("This work item had already been closed, so nothing was changed."), 409)
    if item.is_open and (error := event_request.send()):
        if (current := find_visible_item(skin.request, item.id, skin.site)) is None or current.row is None:
            return render_unavailable(skin)
        form = event_request.build_rejected_form(error)
        rejection = _("Correct the errors below.") if form and form.errors else event_request.describe_error(error)
        return _render_item(skin, current, {name: form}, rejection=rejection)
    item_list, labels = ItemList(skin), {"event": event.label, "title": item.title}
    if not WorkItem.objects.filter_open().filter(pk=item.id).exists():
        return skin.redirect_with_message(item_list.get_next_url(), _("%(event)s: done for %(title)s.") % labels)
    is_held = item.run.messages.filter(name=name, value_digest="").exists()
    text = _("“%(event)s” takes effect when the current work has finished.") if is_held else _("“%(event)s” was sent.")
    return skin.redirect_with_message(skin.get_url("detail", item.id, **item_list.query), text % labels)


@_require_item
def claim_item(skin: Skin, visible: VisibleItem) -> HttpResponse:
    item, user = visible.item, skin.request.user
    try:
        assignments.claim_item(item.run, user, item.visit)
    except CannotAssign:
        # A repeated request finds the item assigned to this user.
        if (current := find_visible_item(skin.request, item.id, skin.site)) is None or current.row is None:
            return render_unavailable(skin)
    url = skin.get_url("detail", item.id, **ItemList(skin).query)
    return skin.redirect_with_message(url, _("You have claimed %(title)s.") % {"title": item.title})


@_require_item
def release_item(skin: Skin, visible: VisibleItem) -> HttpResponse:
    item, url = visible.item, skin.get_url("list", **ItemList(skin).query)
    try:
        assignments.release_item(item.run, skin.request.user, item.visit)
    except CannotAssign:
        item.refresh_from_db()
        if not item.is_open or assignments.is_assigned(item):  # otherwise the request is a repeat
            return skin.redirect_with_message(url, _("You cannot release %s now.") % item.title, messages.ERROR)
    return skin.redirect_with_message(url, _("You have released %(title)s.") % {"title": item.title})


@_require_item
def assign_item(skin: Skin, visible: VisibleItem) -> HttpResponse:
    item, form = visible.item, AssignForm(skin.request.POST)
    if not visible.can_assign:
        return render_unavailable(skin, _("You may not assign this work item."), 403)
    if form.is_valid():
        assignee = form.cleaned_data["assignee"]
        try:
            assignments.assign_item(item.run, assignee, skin.request.user, form.cleaned_data["reason"], item.visit)
        except CannotAssign:
            form.add_error("assignee", _("This user is excluded from the work item, or the item has been closed."))
        else:
            text = _("%(title)s is assigned to %(user)s.") % {"title": item.title, "user": assignee}
            return skin.redirect_with_message(skin.get_url("detail", item.id, **ItemList(skin).query), text)
    return _render_item(skin, visible, assign_form=form)
