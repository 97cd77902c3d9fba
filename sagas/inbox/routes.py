"""The routes that both skins have, apart from the list."""

from collections.abc import Callable
from typing import NamedTuple

from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from sagas.inbox import delegations, items, lists, workload
from sagas.inbox.skins import Skin

GET, POST = ("GET", "HEAD"), ("POST",)


class Route(NamedTuple):
    pattern: str
    name: str
    handler: Callable[..., HttpResponseBase]
    methods: tuple[str, ...]

    def build_view(self, get_skin: Callable[[HttpRequest], Skin]) -> Callable[..., HttpResponseBase]:
        @csrf_protect
        @require_http_methods(list(self.methods))
        def call_handler(request: HttpRequest, **arguments: object) -> HttpResponseBase:
            return self.handler(get_skin(request), **arguments)

        return call_handler


ROUTES = (
    Route("bulk/", "bulk", lists.send_to_selected, POST),
    Route("delegation/", "delegation", delegations.edit_delegations, GET + POST),
    Route("delegation/<int:id>/end/", "end_delegation", delegations.end_delegation, POST),
    Route("workload/", "workload", workload.show_workload, GET),
    Route("workload/items/", "person", workload.show_person, GET + POST),
    Route("<uuid:id>/", "detail", items.show_item, GET),
    Route("<uuid:id>/claim/", "claim", items.claim_item, POST),
    Route("<uuid:id>/release/", "release", items.release_item, POST),
    Route("<uuid:id>/assign/", "assign", items.assign_item, POST),
    Route("<uuid:id>/events/<str:name>/", "send", items.send_event, POST),
    Route("<uuid:id>/files/<str:name>/", "file", items.download_file, GET),
)
