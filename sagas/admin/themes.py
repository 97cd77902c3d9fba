"""What the pages need under django-unfold, which replaces the admin's templates and stylesheets."""

from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.contrib import admin
from django.forms import Media

_has_unfold = apps.is_installed("unfold")

MEDIA = Media(css={"all": ["sagas/admin.css", *["sagas/unfold.css"] * _has_unfold]}, js=["sagas/buttons.js"])

if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
elif _has_unfold:
    from unfold.admin import ModelAdmin
else:
    ModelAdmin = admin.ModelAdmin

__all__ = ["MEDIA", "ModelAdmin"]
