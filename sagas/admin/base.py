"""The base classes of the pages in the Sagas section."""

from collections.abc import Callable
from typing import Any

from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.views.decorators.http import require_safe

from sagas import access
from sagas.admin.context import AdminContext, get_url_prefix
from sagas.admin.repairs import get_run
from sagas.admin.themes import ModelAdmin
from sagas.admin.worker_warning import add_worker_warning


class SectionAdmin(ModelAdmin):
    """A read-only admin, for users who may see the rows of at least one workflow."""

    def get_context(self, request: HttpRequest) -> AdminContext:
        return AdminContext(request, self.admin_site)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        if obj is not None:
            return access.can_view_run(request, get_run(obj), self.admin_site)
        return bool(access.get_visible_definitions(request, self.admin_site))

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_module_permission = has_view_permission
    has_add_permission = has_delete_permission = has_change_permission

    def build_route(self, pattern: str, view: Callable[..., Any], name: str) -> URLPattern:
        return path(pattern, self.admin_site.admin_view(view), name=f"{get_url_prefix(self.model)}_{name}")


class PageAdmin(SectionAdmin):
    """A page that has no table."""

    actions = None

    def render_page(self, context: AdminContext) -> HttpResponse:
        raise NotImplementedError

    def get_urls(self) -> list[URLPattern]:
        return [self.build_route("", require_safe(self.changelist_view), "changelist")]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return add_worker_warning(self.render_page(self.get_context(request)))
