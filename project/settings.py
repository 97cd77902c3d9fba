"""Settings for the demo project, which accepts only local connections."""

import os

from project.paths import BASE_DIRECTORY, DATA_DIRECTORY, get_or_create_secret

SECRET_KEY = get_or_create_secret("secret-key", 32)
DEBUG = True
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "project.urls"
STATIC_URL = "static/"
MEDIA_ROOT = DATA_DIRECTORY / "media"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "sagas-inbox:list"
TIME_ZONE = "UTC"
# Mail on the console would scroll the printed credentials out of view.
MAILERS = {
    "default": {
        "BACKEND": "django.core.mail.backends.filebased.EmailBackend",
        "OPTIONS": {"file_path": DATA_DIRECTORY / "mail"},
    }
}
FIXTURE_DIRS = [BASE_DIRECTORY / "fixtures"]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATA_DIRECTORY / "db.sqlite3",
        # Django recommends these options for SQLite with concurrent writers, here the server and the worker.
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
    }
}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
    "drf_spectacular",
    "sagas",
    "project.contracts",
    "project.demo",
    "project.expenses",
    "project.orders",
    "project.travel",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [BASE_DIRECTORY / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "loggers": {
        "project": {"handlers": ["console"], "level": "INFO"},
        # Logging every request would scroll the printed credentials out of view.
        "django.server": {"handlers": ["console"], "level": "ERROR", "propagate": False},
    },
}

REST_FRAMEWORK = {
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAdminUser"],
    "DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema",
}
SPECTACULAR_SETTINGS = {
    "TITLE": "django-sagas demo",
    "VERSION": "1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_PERMISSIONS": ["rest_framework.permissions.IsAdminUser"],
}

SAGAS = {
    "RUNNER": os.environ.get("SAGAS_DEMO_RUNNER", "database"),
    "SITE_URL": os.environ.get("SAGAS_DEMO_URL", "http://127.0.0.1:8000"),
}
CELERY_BROKER_URL = os.environ.get("CELERY_BROKER_URL", "redis://127.0.0.1:6379/0")
# A dedicated queue prevents the demo from consuming another project's tasks on a shared broker.
CELERY_TASK_DEFAULT_QUEUE = "sagas-demo"
CELERY_BEAT_SCHEDULE_FILENAME = str(DATA_DIRECTORY / "beat-schedule")
