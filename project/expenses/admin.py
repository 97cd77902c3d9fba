from django.contrib import admin

from project.expenses.models import Expense, Payout
from sagas.admin import WorkflowAdminMixin


@admin.register(Expense)
class ExpenseAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["title", "amount", "employee", "status"]
    list_filter = ["status"]
    search_fields = ["title"]
    # Only the inbox serves receipts.
    exclude = ["receipt"]
    readonly_fields = ["title", "amount", "employee", "manager", "approved_by", "question"]

    def has_add_permission(self, request):
        return False


@admin.register(Payout)
class PayoutAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["expense", "provider_id", "status"]
    list_filter = ["status"]
    search_fields = ["expense__title", "provider_id"]
    readonly_fields = ["expense", "provider_id"]

    def has_add_permission(self, request):
        return False
