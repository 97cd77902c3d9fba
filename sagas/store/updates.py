"""Merges the engine's UPDATEs of tracked rows."""

from collections.abc import Iterable

from sagas.store.backends import Statement
from sagas.store.selects import build_placeholders, split_params


def merge_updates(updates: Iterable[Statement]) -> list[Statement]:
    """Each of ``updates`` ends with ``= %s``, for the primary key of a different row."""
    groups: dict[tuple[str, str], list[Statement]] = {}
    for update in updates:
        groups.setdefault((update.sql, repr(update.params[:-1])), []).append(update)
    merged: list[Statement] = []
    for first, *others in groups.values():
        if not others:
            merged.append(first)
            continue
        for keys in split_params(update.params[-1] for update in (first, *others)):
            sql = f"{first.sql.removesuffix('= %s')}IN ({build_placeholders(keys)})"
            merged.append(Statement(sql, [*first.params[:-1], *keys]))
    return merged
