from django.contrib import admin

from sagas.admin import WorkflowAdminMixin
from tests.apps.tenants.models import Bundle, Claim, Docket, Expense, Voucher


def is_secret(request, row):
    return getattr(row, "secret", False) and not request.user.is_superuser


@admin.register(Bundle, Claim, Docket, Expense, Voucher)
class TenantAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    def get_queryset(self, request):
        rows = super().get_queryset(request)
        return rows if request.user.is_superuser else rows.filter(tenant=request.user.last_name)

    def has_view_permission(self, request, obj=None):
        return not is_secret(request, obj) and super().has_view_permission(request, obj)

    def has_change_permission(self, request, obj=None):
        return not is_secret(request, obj) and super().has_change_permission(request, obj)
