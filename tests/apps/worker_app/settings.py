"""Settings of the app's subprocesses. WORKER_APP_SETTINGS contains further settings, as JSON."""

import json
import os
import time

lazy import time_machine

from tests.apps.worker_app.celery import app  # noqa: F401  (a project imports this in its package's __init__)

SECRET_KEY = "tests"
USE_TZ = True
TIME_ZONE = "UTC"
ALLOWED_HOSTS = ["testserver"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "sagas", "tests.apps.worker_app"]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "runs": {
            "format": "%(levelname)s run=%(run)s workflow=%(workflow)s step=%(step)s %(message)s",
            "defaults": {"run": "-", "workflow": "-", "step": "-"},
            "()": "logging.Formatter",
        }
    },
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "runs"}},
    "loggers": {"sagas": {"handlers": ["console"], "level": "INFO", "propagate": False}},
}

globals().update(json.loads(os.environ["WORKER_APP_SETTINGS"]))

if offset := globals().get("CLOCK_OFFSET_SECONDS"):
    time_machine.travel(time.time() + offset).start()
