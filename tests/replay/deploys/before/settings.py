import os

import dj_database_url

SECRET_KEY = "tests"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "sagas.api.urls"
DATABASES = {"default": dj_database_url.parse(os.environ["BILLING_DATABASE_URL"])}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "rest_framework", "sagas", "billing"]
