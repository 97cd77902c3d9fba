"""The admin's skin of the inbox, and the admin of delegations."""

from typing import Any

from django.contrib.auth import get_user_model
from django.http import HttpRequest
from django.urls import reverse
from django.utils.translation import gettext as _

from sagas.access.work_items import has_assignments
from sagas.admin.context import AdminContext, Link
from sagas.admin.themes import MEDIA, ModelAdmin
from sagas.inbox.skins import Skin


class AdminSkin(Skin):
    def get_url(self, name: str, /, *args: object, **query: Any) -> str:
        name = "changelist" if name == "list" else name
        return reverse(
            f"admin:sagas_inbox_{name}", args=args, query=query, current_app=getattr(self.site, "name", None)
        )

    def get_page_context(self) -> dict[str, object]:
        assert self.site is not None
        self.request.current_app = self.site.name
        breadcrumbs = AdminContext(self.request, self.site).get_breadcrumbs()
        if self.request.path != (list_url := self.get_url("list")):
            breadcrumbs.append(Link(_("Inbox"), list_url))
        variables = {"base_template": "sagas/base.html", "subtitle": None, "breadcrumbs": breadcrumbs, "media": MEDIA}
        return self.site.each_context(self.request) | variables


class DelegationAdmin(ModelAdmin):
    list_display = ("user", "delegate", "starts_at", "ends_at")
    list_select_related = raw_id_fields = ("user", "delegate")
    ordering = ("-ends_at",)

    def get_search_fields(self, request: HttpRequest) -> list[str]:
        return [f"{name}__{get_user_model().USERNAME_FIELD}" for name in ("user", "delegate")]

    def has_module_permission(self, request: HttpRequest) -> bool:
        return has_assignments() and super().has_module_permission(request)
