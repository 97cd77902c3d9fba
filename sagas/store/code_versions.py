"""Orders code versions by their first appearance. A process queries only for a run that other code has advanced."""

from collections.abc import Mapping
from datetime import datetime

from sagas.definition import registry
from sagas.models import CodeVersion, Run

# The rows never change, so they are cached for the life of the process.
first_seen_cache: dict[int, datetime] = {}


def register_versions(first_seen: Mapping[int, datetime]) -> dict[int, datetime]:
    """Store the versions that are not stored yet, and return when each of ``first_seen`` first appeared."""
    if uncached := first_seen.keys() - first_seen_cache.keys():
        first_seen_cache.update(CodeVersion.objects.filter(id__in=uncached).values_list("id", "first_seen_at"))
    # A new row is not cached, because its transaction may be rolled back.
    missing = sorted(first_seen.keys() - first_seen_cache.keys())
    rows = [CodeVersion(id=version, first_seen_at=first_seen[version]) for version in missing]
    CodeVersion.objects.bulk_create(rows, ignore_conflicts=True)
    return {version: first_seen_cache.get(version, seen_at) for version, seen_at in first_seen.items()}


def register_loaded_versions(now: datetime) -> None:
    register_versions({definition.code_version: now for definition in registry.definitions.values()})


def has_newer_code(run: Run, version: int, now: datetime) -> bool:
    """Whether the code that last advanced ``run`` first appeared after ``version`` did."""
    if run.code_version == version:
        return False
    # Code that advances another version's run is stored here first. So a version that is missing started this run.
    first_seen = register_versions({run.code_version: run.started_at, version: now})
    return first_seen[run.code_version] > first_seen[version]
