from django.contrib import admin

from sagas.admin import WorkflowAdminMixin
from tests.apps.approvals.models import Claim


@admin.register(Claim)
class ClaimAdmin(WorkflowAdminMixin, admin.ModelAdmin):
    pass
