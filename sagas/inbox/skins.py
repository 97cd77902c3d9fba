"""What differs between the inbox in the admin and the inbox on the site's own pages."""

from dataclasses import dataclass
from typing import Any

from django.contrib import messages
from django.contrib.admin import AdminSite
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse

from sagas.access.work_items import ASSIGN_PERMISSION


@dataclass(frozen=True)
class Skin:
    """The site's skin. The admin subclasses it."""

    request: HttpRequest
    site: AdminSite | None = None

    def get_url(self, name: str, /, *args: object, **query: Any) -> str:
        return reverse(f"sagas-inbox:{name}", args=args, query=query)

    def get_page_context(self) -> dict[str, object]:
        return {"base_template": "sagas/inbox/base.html"}

    def render_page(self, name: str, title: object, status: int = 200, **variables: object) -> TemplateResponse:
        names = ["list", "delegation", *["workload"] * self.request.user.has_perm(ASSIGN_PERMISSION)]
        context = self.get_page_context() | {"title": title, "urls": {each: self.get_url(each) for each in names}}
        return TemplateResponse(self.request, name, context | variables, status=status)

    def add_message(self, level: int, text: str) -> None:
        messages.add_message(self.request, level, text, fail_silently=True)

    def redirect_with_message(self, url: str, text: str, level: int = messages.SUCCESS) -> HttpResponse:
        self.add_message(level, text)
        return HttpResponseRedirect(url)
