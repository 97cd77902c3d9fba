"""The site without django-sagas."""

from benchmarks.site.settings import *  # noqa: F403

INSTALLED_APPS, TASKS = ["benchmarks.site"], {}
