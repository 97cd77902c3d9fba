"""A URLconf with two admin sites of its own and without the default one."""

from django.contrib import admin
from django.urls import path

from sagas.admin import register_section
from tests.apps.admin_app.admin import TeamAdmin
from tests.apps.admin_app.models import Claim


class BrandedAdmin(TeamAdmin):
    change_form_template = "branded.html"


def build_site(name, model_admin):
    site = admin.AdminSite(name=name)
    site.register(Claim, model_admin)
    return site


plain, full = build_site("plain", BrandedAdmin), build_site("full", TeamAdmin)
register_section(full)
urlpatterns = [path("plain/", plain.urls), path("full/", full.urls)]
