import os

import dj_database_url

SECRET_KEY = "benchmarks"
USE_TZ = True
TIME_ZONE = "UTC"
DATABASES = {"default": dj_database_url.parse(os.environ["BENCH_DATABASE"])}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "sagas", "benchmarks.site"]
TASKS = {"default": {"BACKEND": "sagas.task_backend.SagasBackend"}}

if CELERY_BROKER_URL := os.environ.get("BENCH_BROKER"):
    SAGAS = {"RUNNER": "celery"}
