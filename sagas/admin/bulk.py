"""Admin actions on a selection. The selection is stored, and one URL shows its preview and then its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import batched
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.admin import ModelAdmin
from django.core.exceptions import PermissionDenied
from django.db.models import Count, F, Model, Q, QuerySet
from django.db.models.lookups import Exact
from django.forms import BaseForm
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.translation import gettext as _

from sagas import access, bulk_operations
from sagas.actors import get_user_key
from sagas.admin.context import AdminContext, Link, get_url_prefix
from sagas.admin.events import render_confirmation
from sagas.admin.worker_warning import add_worker_warning
from sagas.bulk_operations import FormData
from sagas.enums import RunStatus
from sagas.models import BulkItem, BulkOperation, Run
from sagas.serialization.references import sanitize_text

# Up to this many rows are listed on a page, and processed within the request.
PAGE_SIZE = 1_000
MAX_SELECTION_SIZE = 100_000
_REFRESH_SECONDS = 2
RETENTION = timedelta(days=7)


class Target[M: Model](NamedTuple):
    record: M
    run: Run | None
    get_link: Callable[[], Link]  # needed only when the selection is stored


class Preview(NamedTuple):
    """Why the action would skip a target, or else what the user must know before applying it."""

    rejection: str = ""
    warnings: Sequence[str] = ()


class BulkAction[M: Model](ABC):
    """Django calls it with the selection. It redirects to the URL that ``handle_bulk_request`` serves."""

    do_not_call_in_templates = True

    def __init__(self, name: str, title: object, label: object) -> None:
        self.__name__, self.title, self.label = name, title, label

    @property
    def short_description(self) -> str:
        # The admin applies %-formatting to the description.
        return str(self.title).replace("%", "%%")

    @abstractmethod
    def fetch_targets(self, context: AdminContext, admin: ModelAdmin[M], keys: Collection[str]) -> dict[str, Target[M]]:
        """Return the records that the user may see, by primary key."""

    @abstractmethod
    def get_rejection(self, context: AdminContext, target: Target[M]) -> str: ...

    @abstractmethod
    def preview_targets(
        self, context: AdminContext, targets: Mapping[str, Target[M]], form: BaseForm | None
    ) -> dict[str, Preview]:
        """``targets`` are those that ``get_rejection()`` accepts."""

    @abstractmethod
    def build_form(self, context: AdminContext, targets: Collection[Target[M]], is_bound: bool) -> BaseForm | None: ...

    @abstractmethod
    def get_data(self, context: AdminContext, form: BaseForm | None) -> FormData:
        """Return the ``data`` for ``apply_items()``, from a valid form."""

    def __call__(self, admin: ModelAdmin[M], request: HttpRequest, queryset: QuerySet[M]) -> HttpResponse:
        context, now = AdminContext(request, admin.admin_site), timezone.now()
        keys = [str(key) for key in queryset.values_list("pk", flat=True)[: MAX_SELECTION_SIZE + 1]]
        BulkOperation.objects.filter(created_at__lt=now - RETENTION).delete()
        operation = BulkOperation.objects.create(
            actor_key=get_user_key(context.user),
            model_label=admin.opts.label_lower,
            action=self.__name__,
            is_truncated=len(keys) > MAX_SELECTION_SIZE,
            created_at=now,
        )
        for page in batched(dict.fromkeys(keys[:MAX_SELECTION_SIZE]), PAGE_SIZE, strict=False):
            targets = self.fetch_targets(context, admin, page)
            bulk_operations.add_items(
                operation, [_get_item_values(key, targets[key]) for key in page if key in targets]
            )
        url_name = f"{get_url_prefix(admin.model)}_sagas_bulk"
        return HttpResponseRedirect(context.get_url(url_name, operation.id, _next=request.get_full_path()))

    def handle_operation(self, context: AdminContext, admin: ModelAdmin[M], operation: BulkOperation) -> HttpResponse:
        request, breadcrumbs = context.request, context.get_breadcrumbs(admin.model)
        counts = operation.items.aggregate(
            total_count=Count("id"),
            processed_count=Count("id", filter=Q(is_processed=True)),
            skipped_count=Count("id", filter=~Q(rejection="")),
        )
        variables = {"operation": operation, "next_url": context.get_next_url(breadcrumbs[-1].url), **counts}
        pending_count = counts["total_count"] - counts["processed_count"]
        if not pending_count or operation.background_run:
            if request.method == "POST":
                return HttpResponseRedirect(request.get_full_path())
            render = self._render_progress if pending_count else self._render_results
            return add_worker_warning(render(context, operation, breadcrumbs, variables))
        pending = list(operation.items.filter(is_processed=False).order_by("id")[:PAGE_SIZE])
        targets = self.fetch_targets(context, admin, [item.object_id for item in pending])
        form = self.build_form(context, targets.values(), is_bound=request.method == "POST")
        if form is not None and form.is_bound and request.FILES and pending_count > PAGE_SIZE:
            form.add_error(None, _("A file can be sent to at most %(count)s rows at a time.") % {"count": PAGE_SIZE})
        if request.method == "POST" and (form is None or form.is_valid()):
            if pending_count > PAGE_SIZE:
                bulk_operations.start_operation(operation, self.get_data(context, form))
            else:
                self._apply_items(context, operation, pending, targets, self.get_data(context, form))
            return HttpResponseRedirect(request.get_full_path())
        previews = {
            item.object_id: Preview(self._check_item(context, item, targets.get(item.object_id))) for item in pending
        }
        accepted = {key: targets[key] for key, preview in previews.items() if not preview.rejection}
        previews |= self.preview_targets(context, accepted, form)
        return render_confirmation(
            context,
            self.title,
            breadcrumbs,
            form,
            action=self,
            results=[(Link(item.name, item.url), *previews[item.object_id]) for item in pending],
            ready_count=sum(not preview.rejection for preview in previews.values()),
            warning_count=sum(bool(preview.warnings) for preview in previews.values()),
            unlisted_count=pending_count - len(pending),
            max_selection_size=MAX_SELECTION_SIZE,
            **variables,
        )

    def _check_item(self, context: AdminContext, item: BulkItem, target: Target[M] | None) -> str:
        if target is None:
            return _("It has been deleted, or you may no longer see it.")
        if (rejection := self.get_rejection(context, target)) or target.run is None:
            return rejection
        if target.run.id != item.selected_run_id:
            return _("Its run was started after the selection was made.")
        return "" if target.run.visit == item.visit else _("Its state has changed since the selection was made.")

    def _apply_items(
        self,
        context: AdminContext,
        operation: BulkOperation,
        items: list[BulkItem],
        targets: Mapping[str, Target[M]],
        data: FormData,
    ) -> None:
        reasons = {item.id: self._check_item(context, item, targets.get(item.object_id)) for item in items}
        bulk_operations.reject_items({key: reason for key, reason in reasons.items() if reason})
        restrict = partial(access.restrict_choices, request=context.request, site=context.site)
        accepted = [item for item in items if not reasons[item.id]]
        bulk_operations.apply_items(operation, context.user, accepted, data, restrict)

    def _render_progress(
        self, context: AdminContext, operation: BulkOperation, breadcrumbs: list[Link], variables: dict[str, Any]
    ) -> HttpResponse:
        runs = Run.objects.filter(id=str(operation.background_run), outcome="")
        is_active = runs.exclude(status=RunStatus.STUCK).exists()
        response = context.render_page(
            "sagas/progress.html", self.title, breadcrumbs, is_stopped=not is_active, **variables
        )
        if is_active:
            response["Refresh"] = _REFRESH_SECONDS
        return response

    def _render_results(
        self, context: AdminContext, operation: BulkOperation, breadcrumbs: list[Link], variables: dict[str, Any]
    ) -> HttpResponse:
        skipped_first = operation.items.order_by(Exact(F("rejection"), ""), "id").values_list(
            "name", "url", "rejection"
        )
        results = [(Link(name, url), *Preview(rejection)) for name, url, rejection in skipped_first[:PAGE_SIZE]]
        variables["accepted_count"] = variables["total_count"] - variables["skipped_count"]
        variables["unlisted_count"] = variables["total_count"] - len(results)
        return context.render_page("sagas/results.html", self.title, breadcrumbs, results=results, **variables)


def handle_bulk_request(
    context: AdminContext, admin: ModelAdmin[Any], operation_id: UUID, actions: Mapping[str, BulkAction[Any]]
) -> HttpResponse:
    """``actions`` are those that the user may apply now, by name."""
    operations = BulkOperation.objects.filter(actor_key=get_user_key(context.user), model_label=admin.opts.label_lower)
    if (operation := operations.filter(id=operation_id, created_at__gte=timezone.now() - RETENTION).first()) is None:
        raise Http404(_("The bulk action has expired, or belongs to another user. Select the rows again."))
    if operation.action not in actions or not admin.has_view_permission(context.request):
        raise PermissionDenied
    return actions[operation.action].handle_operation(context, admin, operation)


def _get_item_values(key: str, target: Target[Any]) -> dict[str, object]:
    link = target.get_link()
    values: dict[str, object] = {"object_id": key, "name": sanitize_text(link.text, 200), "url": link.url}
    return values | {"selected_run_id": target.run.id, "visit": target.run.visit} if target.run else values
