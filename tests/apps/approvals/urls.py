from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("inbox/", include("sagas.inbox.urls")),
    path("api/", include("sagas.api.urls")),
]
