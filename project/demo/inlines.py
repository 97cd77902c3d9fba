from django.contrib import admin


class LinkedInline(admin.TabularInline):
    """A read-only inline for rows that a workflow creates, with a link to each row's page."""

    show_change_link = True
    can_delete = False

    def has_add_permission(self, request, obj=None):
        return False

    def has_change_permission(self, request, obj=None):
        return False
