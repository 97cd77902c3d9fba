from django.contrib import admin
from django.urls import include, path

from benchmarks.site.models import Booking
from sagas.admin import WorkflowAdminMixin


@admin.register(Booking)
class BookingAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    pass


urlpatterns = [path("admin/", admin.site.urls), path("api/", include("sagas.api.urls"))]
