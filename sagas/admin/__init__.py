"""The admin: a mixin for the project's ModelAdmin classes, and the Sagas section."""

from django.apps import apps
from django.contrib import admin

from sagas.admin.mixin import WorkflowAdminMixin
from sagas.admin.site import register_section

__all__ = ["WorkflowAdminMixin", "register_section"]

if apps.is_installed("django.contrib.admin"):
    register_section(admin.site)
