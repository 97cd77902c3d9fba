from django.contrib import admin

from sagas.admin import WorkflowAdminMixin
from tests.apps.admin_app.models import (
    Booking,
    Claim,
    Convoy,
    Directory,
    Excursion,
    Invoice,
    Meter,
    Parcel,
    Tour,
    Voucher,
)


class PlainAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    pass


class TeamAdmin(PlainAdmin):
    list_display = ("title", "status", "team")

    def get_queryset(self, request):
        rows = super().get_queryset(request)
        return rows if request.user.is_superuser else rows.filter(team__in=request.user.groups.values("name"))


admin.site.register([Claim, Tour, Booking, Convoy, Invoice, Excursion], TeamAdmin)
admin.site.register([Voucher, Meter, Directory, Parcel], PlainAdmin)
