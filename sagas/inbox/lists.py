"""The list of a user's work items, and the event that is sent to several of them."""

from collections import defaultdict
from enum import StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple
from uuid import NIL, UUID, uuid4

from django import forms
from django.contrib import messages
from django.core.exceptions import BadRequest, ValidationError
from django.http import HttpResponse
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from sagas.access.work_items import find_visible_item
from sagas.definition import registry
from sagas.definition.declarations import EventDefinition
from sagas.formatting import format_labels
from sagas.inbox.events import EventRequest, is_destructive
from sagas.inbox.forms import FilterForm
from sagas.inbox.skins import Skin
from sagas.models import Delegation, WorkItem
from sagas.models.assignments import WorkItemQuerySet
from sagas.queries.pagination import ITEMS_BY_DUE_DATE, ITEMS_BY_PRIORITY, InvalidCursor
from sagas.queries.runs import disable_jit

PAGE_SIZE = 25
# A tab's count stops here, so that its cost is bounded.
MAX_COUNT = 99


class Tab(StrEnum):
    MINE = auto()
    AVAILABLE = auto()
    DELEGATED = auto()


_TAB_LABELS = frozendict(
    {
        Tab.MINE: gettext_lazy("Mine"),
        Tab.AVAILABLE: gettext_lazy("Available"),
        Tab.DELEGATED: gettext_lazy("Delegated to me"),
    }
)


class TabLink(NamedTuple):
    label: object
    url: str
    count_text: str
    is_current: bool


class ItemList:
    """The tab, filters and order that a request's query string selects. Other pages pass that string along."""

    def __init__(self, skin: Skin) -> None:
        self._skin, self.form = skin, FilterForm(skin.request.GET)
        self.filters = self.form.get_values()
        self.keyset = ITEMS_BY_DUE_DATE if "sort" in self.filters else ITEMS_BY_PRIORITY
        raw_tab = skin.request.GET.get("tab", "")
        self.tab = Tab(raw_tab) if raw_tab in Tab else None

    @property
    def query(self) -> dict[str, Any]:
        return self.filters | ({"tab": self.tab} if self.tab else {})

    @cached_property
    def items_by_tab(self) -> dict[Tab, WorkItemQuerySet]:
        user, items = self._skin.request.user, self.form.filter_items(WorkItem.objects.all())
        own = items.for_principals(user, [user.pk])
        delegated = items.for_principals(user, Delegation.get_delegator_keys(user))
        return {
            Tab.MINE: items.filter_assigned().filter(assignee=user.pk),
            Tab.AVAILABLE: own.exclude(assignee=user.pk),
            Tab.DELEGATED: delegated,
        }

    def get_next_url(self) -> str:
        """Return the URL of the first item, in the current tab if it has one, or else that of the list."""
        with disable_jit():
            for tab in dict.fromkeys([self.tab or Tab.MINE, *Tab]):
                if item := self.items_by_tab[tab].order_by(*self.keyset.order).first():
                    return self._skin.get_url("detail", item.id, **self.filters, tab=tab)
        return self._skin.get_url("list", **self.filters)


@disable_jit()
def render_list(skin: Skin, **variables: object) -> HttpResponse:
    item_list = ItemList(skin)
    counts = {tab: items.order_by()[: MAX_COUNT + 1].count() for tab, items in item_list.items_by_tab.items()}
    current = item_list.tab = item_list.tab or next((tab for tab in Tab if counts[tab]), Tab.MINE)
    query, cursor = item_list.query, skin.request.GET.get("after")
    first_url = skin.get_url("list", **query)
    queryset = item_list.items_by_tab[current].prefetch_related(*["assignee"] * (current == Tab.DELEGATED))
    try:
        items, next_cursor = item_list.keyset.fetch_page(queryset, PAGE_SIZE, cursor)
    except InvalidCursor:
        text = _("That link to a later page is invalid, so this is the first page.")
        return skin.redirect_with_message(first_url, text, messages.WARNING)
    tabs = [
        TabLink(_TAB_LABELS[tab], skin.get_url("list", **query | {"tab": tab}), _format_count(count), tab == current)
        for tab, count in counts.items()
    ]
    url_patterns = [skin.get_url(name, NIL, **query) for name in ("detail", "claim")]  # reverse() is slow
    return skin.render_page(
        "sagas/inbox/list.html",
        _("Inbox"),
        200,
        tabs=tabs,
        tab=current,
        filter_form=item_list.form,
        clear_url=item_list.filters and skin.get_url("list", tab=current),
        rows=[(item, *(url.replace(str(NIL), str(item.id), 1) for url in url_patterns)) for item in items],
        bulk_events={event.name: event for item in items for event in _get_bulk_events(item)}.values(),
        bulk_url=skin.get_url("bulk", **query),
        idempotency_key=uuid4().hex,
        first_url=cursor and first_url,
        next_url=next_cursor and skin.get_url("list", **query, after=next_cursor),
        **variables,
    )


def _format_count(count: int) -> str:
    return f"{MAX_COUNT}+" if count > MAX_COUNT else str(count)


def _get_bulk_events(item: WorkItem) -> list[EventDefinition]:
    """Return the events that need no input and do not end the run unsuccessfully."""
    if (definition := registry.definitions.get(item.workflow)) is None:
        return []
    return [
        event
        for event in definition.events.values()
        if definition.is_assigned_event(event, item.state)
        and not is_destructive(event)
        and not any(field.required for field in getattr(event.form, "base_fields", {}).values())
    ]


def send_to_selected(skin: Skin) -> HttpResponse:
    """Each item gets a transaction of its own, and is checked as on its own page."""
    request, url = skin.request, skin.get_url("list", **ItemList(skin).query)
    try:
        item_ids: list[UUID] = [forms.UUIDField().clean(each) for each in dict.fromkeys(request.POST.getlist("item"))]
    except ValidationError:
        raise BadRequest("Each value of item must be a UUID.") from None
    if not 0 < len(item_ids) <= PAGE_SIZE:
        return skin.redirect_with_message(url, _("Select from 1 to %d items.") % PAGE_SIZE, messages.WARNING)
    name, sent_count, titles_by_reason = request.POST.get("event"), 0, defaultdict(list)
    for item_id in item_ids:
        visible = find_visible_item(request, item_id, skin.site)
        if visible is None or (row := visible.item.run.item) is None:
            titles_by_reason[_("It is no longer available to you.")].append(_("an item"))
            continue
        item = visible.item
        if (event := next((each for each in _get_bulk_events(item) if each.name == name), None)) is None:
            titles_by_reason[_("Its state does not offer this action.")].append(item.title)
            continue
        event_request = EventRequest(request, visible.definition, event, item.run, row, item.visit)
        if error := event_request.send(has_data=False):
            titles_by_reason[event_request.describe_error(error)].append(item.title)
        else:
            sent_count += 1
    for reason, titles in titles_by_reason.items():
        text = _("Skipped %(titles)s: %(reason)s") % {"titles": format_labels(titles), "reason": reason}
        skin.add_message(messages.WARNING, text)
    text = ngettext("Done for %d item.", "Done for %d items.", sent_count) % sent_count
    return skin.redirect_with_message(url, text, messages.SUCCESS if sent_count else messages.WARNING)
