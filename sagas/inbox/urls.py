"""The inbox for any signed-in user: ``path("inbox/", include("sagas.inbox.urls"))``."""

from django.contrib.auth.decorators import login_required
from django.urls import path
from django.views.decorators.cache import never_cache

from sagas.inbox import lists, panels
from sagas.inbox.routes import GET, POST, ROUTES, Route
from sagas.inbox.skins import Skin

app_name = "sagas-inbox"

_SITE_ROUTES = (
    Route("", "list", lists.render_list, GET),
    Route("events/<str:token>/<str:name>/", "panel", panels.send_panel_event, GET + POST),
)
urlpatterns = [
    path(route.pattern, never_cache(login_required(route.build_view(Skin))), name=route.name)
    for route in (*_SITE_ROUTES, *ROUTES)
]
