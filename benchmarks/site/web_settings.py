"""Adds the admin and the REST API, which the worker benchmarks do not need."""

from benchmarks.site.settings import *  # noqa: F403
from tests.site import settings as web

INSTALLED_APPS = [*(app for app in web.INSTALLED_APPS if not app.startswith("tests.")), "benchmarks.site"]
MIDDLEWARE, TEMPLATES, STATIC_URL, ALLOWED_HOSTS = web.MIDDLEWARE, web.TEMPLATES, web.STATIC_URL, web.ALLOWED_HOSTS
ROOT_URLCONF = "benchmarks.site.urls"
