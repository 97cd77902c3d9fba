from django.contrib import admin

from project.demo.inlines import LinkedInline
from project.travel.models import Flight, Hotel, Trip
from sagas.admin import WorkflowAdminMixin


class FlightInline(LinkedInline):
    model = Flight


class HotelInline(LinkedInline):
    model = Hotel


@admin.register(Trip)
class TripAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "route", "is_race", "status"]
    list_filter = ["status"]
    search_fields = ["city", "route"]
    inlines = [FlightInline, HotelInline]

    def get_readonly_fields(self, request, obj=None):
        # The workflow uses these fields as soon as the trip is created.
        return [*super().get_readonly_fields(request, obj), *(["city", "route", "is_race"] if obj else [])]


class BookingAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "trip", "status"]
    list_filter = ["status"]

    def has_add_permission(self, request):
        return False


admin.site.register(Flight, BookingAdmin, readonly_fields=["trip", "route"], search_fields=["route", "trip__city"])
admin.site.register(Hotel, BookingAdmin, readonly_fields=["trip", "city"], search_fields=["city"])
