"""The request and admin site of a page, with its URLs, visibility checks and rendering."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from django.contrib.admin import AdminSite
from django.contrib.admin.utils import quote
from django.db.models import Model
from django.http import Http404, HttpRequest
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.http import url_has_allowed_host_and_scheme
from django.utils.text import Truncator, capfirst
from django.utils.translation import gettext as _

from sagas import access
from sagas.actors import Actor
from sagas.admin.themes import MEDIA
from sagas.models import Run
from sagas.queries.undos import prefetch_undos

_MAX_LINK_LENGTH = 120


class Link(NamedTuple):
    text: str
    url: str = ""

    def __str__(self) -> str:
        """Return safe HTML: an anchor, or plain text if ``url`` is empty."""
        text = self.text if len(self.text) <= _MAX_LINK_LENGTH else Truncator(self.text).chars(_MAX_LINK_LENGTH)
        return format_html('<a href="{}">{}</a>', self.url, text) if self.url else format_html("{}", text)


class Button(NamedTuple):
    """A form with one button. With ``method="get"`` it opens a page and changes nothing."""

    label: object
    method: str
    url: str
    fields: dict[str, object]
    css_class: str = ""


@dataclass(frozen=True)
class VisibleRun:
    """A run that the user may see. ``row`` is ``None`` if the row has been deleted."""

    run: Run
    row: Model | None
    name: str
    row_url: str
    run_url: str

    @property
    def row_link(self) -> Link:
        return Link(self.name, self.row_url or self.run_url)

    @property
    def run_link(self) -> Link:
        return Link(self.name, self.run_url or self.row_url)

    @property
    def model_name(self) -> str:
        definition = self.run.definition
        return str(capfirst(definition.model._meta.verbose_name)) if definition else self.run.workflow

    @property
    def name_suffix(self) -> str:
        """``model_name``, unless ``name`` already contains it."""
        return "" if self.model_name.casefold() in self.name.casefold() else self.model_name


@dataclass(frozen=True)
class AdminContext:
    request: HttpRequest
    site: AdminSite

    @property
    def user(self) -> Actor:
        return self.request.user

    def has_permission(self, action: str) -> bool:
        return access.has_action_permission(self.user, action)

    def get_url(self, name: str, /, *args: object, **query: Any) -> str:
        """Return an empty string if this admin site has no URL named ``name``."""
        try:
            return reverse(f"admin:{name}", args=args, current_app=self.site.name, query=query)
        except NoReverseMatch:
            return ""

    def get_row_url(self, row: Model | None) -> str:
        for model in type(row).__mro__:
            if row is not None and issubclass(model, Model) and self.site.is_registered(model):
                return self.get_url(f"{get_url_prefix(model)}_change", quote(row.pk))
        return ""

    def get_next_url(self, default: str) -> str:
        """Return the ``_next`` parameter if it is a path on this host, and otherwise ``default``."""
        url = self.request.GET.get("_next", "")
        is_local = url.startswith("/") and url.isprintable() and url_has_allowed_host_and_scheme(url, None)
        return url if is_local else default

    def get_integer(self, name: str) -> int:
        """Return a query parameter. An invalid one gives 0, which is no visit, position or id."""
        text = self.request.GET.get(name, "").strip()
        return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else 0

    def get_breadcrumbs(self, model: type[Model] | None = None) -> list[Link]:
        """Return links to the Sagas section and to the changelist of ``model``."""
        links = [Link(_("Sagas"), self.get_url("app_list", "sagas"))] if is_in_section(model) else []
        if model is not None:
            url = self.get_url(f"{get_url_prefix(model)}_changelist")
            links.append(Link(str(capfirst(model._meta.verbose_name_plural)), url))
        return links

    def describe_run(self, run: Run, row: Model | None) -> VisibleRun:
        access.refresh_state_name(run, row)
        fallback_name = _("%(key)s (deleted)") % {"key": run.object_id} if run.definition else run.object_id
        name = fallback_name if row is None else str(row)
        return VisibleRun(run, row, name, self.get_row_url(row), self.get_url("sagas_run_change", run.id))

    def filter_visible(self, runs: Iterable[Run]) -> dict[UUID | None, VisibleRun]:
        """Return those of ``runs`` that the user may see, by id."""
        runs = list(runs)
        rows = access.get_visible_rows(self.request, runs, self.site)
        prefetch_undos(run for run in runs if run.id in rows)
        return {run.id: self.describe_run(run, rows[run.id]) for run in runs if run.id in rows}

    def fetch_visible(self, run_ids: Iterable[UUID | None]) -> dict[UUID | None, VisibleRun]:
        return self.filter_visible(Run.objects.filter(id__in=list(filter(None, run_ids))))

    def get_visible_or_404(self, run: Run | None) -> VisibleRun:
        if run is None or not (visible := self.filter_visible([run])):
            raise Http404(_("The run does not exist, or you do not have permission to view it."))
        return visible[run.id]

    def render_page(self, name: str, title: object, breadcrumbs: list[Link], **variables: object) -> TemplateResponse:
        self.request.current_app = self.site.name
        defaults = {"title": title, "subtitle": None, "breadcrumbs": breadcrumbs, "media": MEDIA}
        return TemplateResponse(self.request, name, self.site.each_context(self.request) | defaults | variables)


def is_in_section(model: type[Model] | None) -> bool:
    return model is None or model._meta.app_label == Run._meta.app_label


def get_url_prefix(model: type[Model]) -> str:
    return f"{model._meta.app_label}_{model._meta.model_name}"
