"""The test site with only the apps that the comparison needs, so that each process starts quickly."""

from tests.site.settings import *  # noqa: F403
from tests.site.settings import DATABASES

INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "sagas", "tests.apps.differential_app"]
DATABASES["default"]["TEST"]["MIGRATE"] = False
