"""The banner that reports due jobs when no worker is running."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from sagas import access
from sagas.queries.health import get_unattended_since


def add_worker_warning(response: HttpResponse) -> HttpResponse:
    """If no worker is running, extend the page's template, which may be the project's, with the banner."""
    if isinstance(response, TemplateResponse) and not response.is_rendered and (since := get_unattended_since()):
        variables = {
            "sagas_page_template": response.resolve_template(response.template_name),
            "unattended_since": since,
        }
        response.context_data = (response.context_data or {}) | variables
        response.template_name = "sagas/worker_warning.html"
    return response


def install_index_warning(site: AdminSite) -> None:
    """An app has no hook for the index pages of an admin site, so their views are wrapped."""

    def wrap_view(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
        @wraps(view)
        def render_with_warning(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
            response = view(request, *args, **kwargs)
            return add_worker_warning(response) if access.get_visible_definitions(request, site) else response

        return render_with_warning

    for name in ("index", "app_index"):
        setattr(site, name, wrap_view(getattr(site, name)))
