"""The pages for holders of ``sagas.assign_workitem``: each person's items, and their reassignment."""

from django.contrib import messages
from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import Count, Q, QuerySet
from django.http import Http404, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from sagas.access.work_items import ASSIGN_PERMISSION, select_assignable_items
from sagas.actors import Actor, find_user
from sagas.errors import CannotAssign
from sagas.inbox.forms import AssignForm
from sagas.inbox.skins import Skin
from sagas.models import WorkItem
from sagas.models.assignments import WorkItemQuerySet
from sagas.queries.pagination import ITEMS_BY_PRIORITY, InvalidCursor
from sagas.queries.runs import disable_jit
from sagas.services import assignments

PAGE_SIZE = 50
# One request reassigns at most this many items, so that it ends before a server's timeout.
MAX_REASSIGNED_COUNT = 500


def _select_items(skin: Skin) -> WorkItemQuerySet:
    if not skin.request.user.has_perm(ASSIGN_PERMISSION):
        raise PermissionDenied
    return select_assignable_items(skin.request, skin.site)


@disable_jit()
def show_workload(skin: Skin) -> HttpResponse:
    items, term, user_model = _select_items(skin), skin.request.GET.get("q", "").replace("\0", ""), get_user_model()
    if term := term.strip():
        items = items.filter(**{f"assignee__{user_model.USERNAME_FIELD}__icontains": term})
    counts = items.values_list("assignee").annotate(
        open_count=Count("*"), overdue_count=Count("sort_at", filter=Q(sort_at__lte=timezone.now()))
    )
    page = list(counts.order_by("-overdue_count", "-open_count", "assignee")[: PAGE_SIZE + 1])
    users: dict[object, Actor] = QuerySet(user_model).in_bulk([key for key, *_counts in page if key is not None])
    rows = [
        (users.get(key), skin.get_url("person", **({} if key is None else {"user": key})), open_count, overdue_count)
        for key, open_count, overdue_count in page[:PAGE_SIZE]
    ]
    variables = {"rows": rows, "term": term, "is_truncated": len(page) > PAGE_SIZE}
    variables["unactionable_url"] = skin.get_url("person", unactionable=1)
    return skin.render_page("sagas/inbox/workload.html", _("Workload"), 200, **variables)


def show_person(skin: Skin) -> HttpResponse:
    """Without the parameter ``user``, list the items that have no assignee, or those on which nobody can act."""
    request, items, person = skin.request, _select_items(skin), None
    query = {name: request.GET[name] for name in ("user", "unactionable") if name in request.GET}
    if "user" in query:
        try:
            person = find_user(str(query["user"]).replace("\0", ""))
        except ValueError, ValidationError:
            person = None
        if person is None or not (items := items.filter(assignee=person.pk)).exists():  # type: ignore[misc]
            return skin.redirect_with_message(skin.get_url("workload"), _("That user has no open item."), messages.INFO)
        title = _("Assigned to %(user)s") % {"user": person}
    elif query:
        items, title = items.filter_unactionable(), _("Items on which nobody can act")
    else:
        items, title = items.filter(assignee=None), _("Items with no assignee")
    form = AssignForm(request.POST if request.method == "POST" else None)
    if person is not None and form.is_valid():
        _reassign_items(skin, items, person, form.cleaned_data["assignee"], form.cleaned_data["reason"])
        return HttpResponseRedirect(skin.get_url("workload"))
    try:
        with disable_jit():
            page, cursor = ITEMS_BY_PRIORITY.fetch_page(items, PAGE_SIZE, request.GET.get("after"))
    except InvalidCursor:
        raise Http404(_("That link to a later page is invalid.")) from None
    return skin.render_page(
        "sagas/inbox/person.html",
        title,
        rows=[(item, skin.get_url("detail", item.id), None) for item in page],
        assign_form=person and form,
        assign_url=skin.get_url("person", **query),
        first_url="after" in request.GET and skin.get_url("person", **query),
        next_url=cursor and skin.get_url("person", **query, after=cursor),
    )


def _reassign_items(skin: Skin, items: QuerySet[WorkItem], person: Actor, assignee: Actor, reason: str) -> None:
    assigned_count = 0
    for item in list(items.select_related("run").order_by(*ITEMS_BY_PRIORITY.order)):
        try:
            assignments.assign_item(item.run, assignee, skin.request.user, reason, item.visit, person)
        except CannotAssign:
            continue
        if (assigned_count := assigned_count + 1) == MAX_REASSIGNED_COUNT:
            break
    values = {"count": assigned_count, "user": assignee, "limit": MAX_REASSIGNED_COUNT}
    text = ngettext("Assigned %(count)d item to %(user)s.", "Assigned %(count)d items to %(user)s.", assigned_count)
    skin.add_message(messages.SUCCESS, text % values)
    if person != assignee and (remaining_count := items.count()):
        if assigned_count == MAX_REASSIGNED_COUNT:
            text = _("Not reassigned: %(count)d. One request assigns at most %(limit)d items, so repeat it.")
        else:
            text = _("Not reassigned: %(count)d, from which %(user)s is excluded.")
        skin.add_message(messages.WARNING, text % (values | {"count": remaining_count}))
