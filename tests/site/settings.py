"""The test site. SAGAS_TEST_DB takes a database URL; the default is SQLite.

SAGAS_TEST_FAST_PATH=0 disables the PostgreSQL fast path.
"""

import os
import tempfile
from pathlib import Path

import dj_database_url

TESTS = Path(__file__).parent.parent

SECRET_KEY = "tests"
USE_TZ = True
TIME_ZONE = "UTC"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.site.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]

DATABASES = {"default": dj_database_url.parse(os.environ.get("SAGAS_TEST_DB", "sqlite://:memory:"))}
# A name of its own lets several suites share a server, and a file lets worker processes share SQLite.
_name = f"test_sagas_{os.getpid()}"
if "sqlite" in DATABASES["default"]["ENGINE"]:
    _name = str(Path(tempfile.gettempdir(), f"{_name}.sqlite3"))
DATABASES["default"]["TEST"] = {"NAME": _name}

SAGAS = {"POSTGRES_FAST_PATH": os.environ.get("SAGAS_TEST_FAST_PATH") != "0"}

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework",
    "sagas",
    *sorted(f"tests.apps.{path.parent.name}" for path in TESTS.glob("apps/*/models.py")),
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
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
