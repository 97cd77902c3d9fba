"""A storage has no transactions, so the files that a rejected event stored are deleted explicitly."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from django.core.files.storage import Storage

logger = logging.getLogger("sagas")
_created_files: ContextVar[list[tuple[Storage, str]] | None] = ContextVar("sagas_created_files", default=None)


@contextmanager
def delete_created_files_on_error() -> Iterator[None]:
    """If the block raises, delete the files that it created in any storage."""
    _observe_storages()
    created_files: list[tuple[Storage, str]] = []
    try:
        with _created_files.set(created_files):
            yield
    except BaseException:
        for storage, name in created_files:
            try:
                storage.delete(name)
            except Exception:
                logger.exception("Could not delete the file %r, which a rejected event stored.", name)
        raise
    if (outer_files := _created_files.get()) is not None:
        outer_files += created_files


@cache
def _observe_storages() -> None:
    """Django has no signal for ``Storage.save()``, and a handler may use any model's field or any storage."""
    save = Storage.save

    @wraps(save)
    def save_and_record(storage: Storage, name: str | None, content: Any, *args: Any, **kwargs: Any) -> str:
        if (created_files := _created_files.get()) is None:
            return save(storage, name, content, *args, **kwargs)
        requested_name = content.name if name is None else name
        existed = storage.exists(requested_name)
        stored_name = save(storage, name, content, *args, **kwargs)
        # A storage that overwrites returns the name of a file that committed rows may refer to.
        if not existed or stored_name != requested_name:
            created_files.append((storage, stored_name))
        return stored_name

    Storage.save = save_and_record  # type: ignore[method-assign, assignment]
