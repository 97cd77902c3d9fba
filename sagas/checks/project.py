"""Checks of the Django project: the SAGAS setting, the installed packages and the databases."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from importlib import metadata, util

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage
from django.db import connections, router

from sagas.checks.assignments import describe_expected_calendar
from sagas.checks.messages import build_message, suggest_name
from sagas.conf import RUNNERS, Config
from sagas.definition import registry
from sagas.models import get_database_alias
from sagas.store.backends import get_backend, get_connection

_FSM_DISTRIBUTIONS = ("django-fsm", "django-fsm-2")


def check_setting() -> Iterator[CheckMessage]:
    options = getattr(settings, "SAGAS", {})
    if not isinstance(options, Mapping):
        problem = f"The SAGAS setting is a {type(options).__name__}, not a dict."
        yield build_message("E002", None, problem, 'Use a dict: SAGAS = {"RUNNER": "celery"}.')
        return
    defaults = asdict(Config())
    for key, value in options.items():
        if key not in defaults:
            hint = f"{suggest_name(key, defaults)}The keys are {', '.join(defaults)}."
            yield build_message("E001", None, f"SAGAS has the unknown key {key!r}.", hint)
        elif expected := _describe_expected_value(key, value, defaults[key]):
            hint = f"Use {expected}. The default is {defaults[key]!r}."
            yield build_message("E002", None, f"SAGAS[{key!r}] cannot be {value!r}.", hint)
    if options.get("RUNNER") == "celery" and util.find_spec("celery") is None:
        problem = "SAGAS['RUNNER'] is 'celery', but Celery is not installed."
        yield build_message("E003", None, problem, "Install the `celery` extra, or remove the key.")


def _describe_expected_value(key: str, value: object, default: object) -> str:
    """Return an empty string if ``value`` is valid."""
    if key == "RUNNER":
        return "" if value in RUNNERS else " or ".join(map(repr, RUNNERS))
    if key == "CALENDAR":
        return describe_expected_calendar(value)
    if key == "SITE_URL":
        is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
        return "" if is_url or value is None else 'an absolute URL, such as "https://example.com"'
    if isinstance(default, bool):
        return "" if isinstance(value, bool) else "True or False"
    if isinstance(default, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
        return "" if is_number else "a number of seconds above 0"
    minimum = 0 if key == "UNDO_RETRIES" else 1
    return "" if type(value) is int and value >= minimum else f"an integer of at least {minimum}"


def check_fsm_distributions() -> Iterator[CheckMessage]:
    names = [name for name in _FSM_DISTRIBUTIONS if any(metadata.distributions(name=name))]
    if len(names) > 1:
        installed = " and ".join(f"{name} {metadata.version(name)}" for name in names)
        problem = f"{installed} are both installed, so one has overwritten the other's django_fsm module."
        hint = "Run `pip uninstall django-fsm django-fsm-2`, then install the one that the project uses."
        yield build_message("E004", None, problem, hint)


def check_routing() -> Iterator[CheckMessage]:
    alias = get_database_alias()
    for model in apps.get_app_config("sagas").get_models():
        if (other := router.db_for_write(model)) != alias:
            problem = f"{model._meta.label} is routed to the database {other!r}, and sagas.Run to {alias!r}."
            yield build_message("E005", None, problem, "Route the whole sagas app to one database.")


def check_isolation_level(databases: Collection[str]) -> Iterator[CheckMessage]:
    """``databases`` are the aliases that may be queried, for a level that is set on the server."""
    alias = get_database_alias()
    if alias not in connections or any(check_setting()):
        return
    level = get_backend(get_connection(alias)).get_isolation_level(alias in databases)
    if level not in (None, "READ COMMITTED"):
        problem = (
            f"The database {alias!r} uses the isolation level {level}. The engine must read what was committed before "
            "it locked a run, or a cancellation can skip an undo."
        )
        hint = f"Set DATABASES[{alias!r}]['OPTIONS']['isolation_level'] to read committed, which is Django's default."
        yield build_message("E006", None, problem, hint)


def check_tenant_apps() -> Iterator[CheckMessage]:
    """django-tenants gives each tenant its own tables of these apps, but a run and a worker have no tenant."""
    tenant_apps = {*getattr(settings, "TENANT_APPS", ())}
    for name, tenant_type in getattr(settings, "TENANT_TYPES", {}).items():
        if name != getattr(settings, "PUBLIC_SCHEMA_NAME", "public"):
            tenant_apps.update(tenant_type.get("APPS", ()))
    tracked_models = [definition.model._meta.concrete_model for definition in registry.definitions.values()]
    labels = {"sagas", *(model._meta.app_label for model in tracked_models if model)}
    for app in apps.get_app_configs():
        if app.label in labels and tenant_apps & {app.name, f"{type(app).__module__}.{type(app).__name__}"}:
            problem = (
                f"{app.name} is a tenant app of django-tenants. A run does not record a schema, so the rows of "
                "different tenants would share runs, and workers read only the public schema."
            )
            hint = "List sagas and the apps of tracked models only in SHARED_APPS, and give the rows a tenant field."
            yield build_message("E007", None, problem, hint)
