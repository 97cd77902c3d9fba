from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.http import HttpResponse
from django.urls import include, path
from django.views.generic import RedirectView
from drf_spectacular.views import SpectacularAPIView

from project.expenses.views import list_expenses

admin.site.site_header = admin.site.site_title = "django-sagas demo"
admin.site.site_url = None
admin.site.index_template = "demo/index.html"

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="admin:index")),
    path("favicon.ico", lambda request: HttpResponse(status=204)),
    path("admin/", admin.site.urls),
    path("accounts/login/", LoginView.as_view(extra_context={"title": "Log in"}), name="login"),
    path("accounts/logout/", LogoutView.as_view(), name="logout"),
    path("expenses/", list_expenses, name="expenses"),
    path("inbox/", include("sagas.inbox.urls")),
    path("api/sagas/", include("sagas.api.urls")),
    path("api/schema/", SpectacularAPIView.as_view(), name="schema"),
]
