"""The ``SAGAS`` setting, read lazily and again when a test overrides it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

RUNNERS = ("database", "celery")


@dataclass(frozen=True)
class Config:
    RUNNER: str = "database"
    # Seconds after which the jobs of an unresponsive worker can be claimed by another.
    LEASE: float = 15.0
    # Seconds between the polls of an idle worker.
    POLL: float = 0.5
    # Whether a worker on PostgreSQL wakes by LISTEN/NOTIFY as well as by polling.
    LISTEN: bool = True
    # Whether statements on PostgreSQL with psycopg 3 are batched and prepared.
    POSTGRES_FAST_PATH: bool = True
    # The maximum number of concurrent activities in one worker process or Celery task.
    THREADS: int = 16
    UNDO_RETRIES: int = 3
    MAX_RECORDS: int = 200_000
    MAX_CHILD_DEPTH: int = 100
    MAX_VALUE_DEPTH: int = 100
    MAX_VALUE_BYTES: int = 2 * 1024 * 1024
    MAX_UPLOAD_BYTES: int = 25 * 1024 * 1024
    MAX_READ_BYTES: int = 64 * 1024 * 1024
    MAX_STATE_CHANGES: int = 1_000
    # The arguments of definition.business_time.Calendar.
    CALENDAR: Mapping[str, Any] = frozendict()
    # The start of the links in mail.
    SITE_URL: str | None = None


@cache
def get_config() -> Config:
    """Return the current settings. A system check reports unknown keys."""
    values = getattr(settings, "SAGAS", {})
    return Config(**{field.name: values[field.name] for field in fields(Config) if field.name in values})


@receiver(setting_changed)
def _clear_config_cache(setting: str, **kwargs: object) -> None:
    if setting == "SAGAS":
        get_config.cache_clear()
