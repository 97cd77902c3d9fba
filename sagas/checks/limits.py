"""Checks of the limits that activities declare."""

from collections.abc import Iterator

from django.core.checks import CheckMessage

from sagas.checks.messages import build_message
from sagas.definition.limits import Limit, limits_by_activity


def check_limits() -> Iterator[CheckMessage]:
    first_uses: dict[str, tuple[str, Limit]] = {}
    for path, limit in sorted(limits_by_activity.items()):
        first_path, first_limit = first_uses.setdefault(limit.name, (path, limit))
        if _get_options(limit) != _get_options(first_limit):
            problem = f"The activities {first_path} and {path} have different limits that are named {limit.name!r}."
            yield build_message("E111", None, problem, "Pass both the same Limit, or give each limit its own name.")


def _get_options(limit: Limit) -> tuple[object, ...]:
    return limit.rate, limit.period_seconds, limit.concurrency, limit.partition
