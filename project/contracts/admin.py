from django import forms
from django.contrib import admin

from project.contracts.models import Contract, Signature
from project.demo.inlines import LinkedInline
from sagas.admin import WorkflowAdminMixin


class SignatureInline(LinkedInline):
    model = Signature


class ContractForm(forms.ModelForm):
    def clean(self):
        """Reject a new title from a page that was loaded while the contract was a draft. The admin would ignore it."""
        if self.instance.status != "draft" and self.data.get("title", self.instance.title) != self.instance.title:
            raise forms.ValidationError("Nothing was saved: this contract is no longer a draft, so its title is final.")
        return super().clean()


@admin.register(Contract)
class ContractAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["title", "deadline", "status"]
    list_filter = ["status"]
    search_fields = ["title"]
    form = ContractForm
    fields = ["title", "deadline", "signers", "status"]
    readonly_fields = ["signers"]
    inlines = [SignatureInline]

    def get_readonly_fields(self, request, obj=None):
        # The deadline remains editable, because its timer follows it.
        is_sent = obj is not None and obj.status != "draft"
        return [*super().get_readonly_fields(request, obj), *(["title"] if is_sent else [])]


@admin.register(Signature)
class SignatureAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "reminders", "status"]
    list_filter = ["status"]
    search_fields = ["contract__title", "party"]
    readonly_fields = ["contract", "party", "reminders"]

    def has_add_permission(self, request):
        return False
