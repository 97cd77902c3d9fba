"""The names under which functions, classes, rows and text are stored."""

from contextlib import suppress
from functools import cache, reduce
from importlib import import_module
from typing import Any

from django.apps import apps
from django.db.models import Model

from sagas.errors import CodeMismatch, Unrecordable


def get_import_path(target: Any) -> str:
    """Return ``module:qualified.name`` for a function or class that another process can import."""
    qualname = getattr(target, "__qualname__", None)
    if qualname is None or "<" in qualname:
        raise Unrecordable(
            f"{qualname or type(target).__name__} cannot be stored by name: it is a lambda or a local definition.",
            "Define it at the top level of a module, and bind any arguments with functools.partial.",
        )
    name = f"{target.__module__}:{qualname}"
    if not is_installed(target.__module__):
        raise Unrecordable(f"{name} cannot be stored by name: it is outside INSTALLED_APPS.", "Move it into an app.")
    with suppress(CodeMismatch):
        if import_object(name) == target:
            return name
    raise Unrecordable(f"{qualname} cannot be stored: {name} imports another object.", "Use a module-level function.")


def import_object(name: str) -> Any:
    module, _, qualname = name.partition(":")
    with suppress(ImportError, AttributeError):
        if is_installed(module):
            found = reduce(getattr, qualname.split("."), import_module(module))
            # An app's module may import anything, so the object itself must belong to an app too.
            if is_installed(getattr(found, "__module__", None) or ""):
                return found
    raise CodeMismatch(
        f"The run has stored {name}, which no installed app defines.",
        f"If it was renamed or moved, keep the old name as an alias: `{qualname} = new_name` in {module}.",
        subject=name,
    )


@cache
def is_installed(module: str) -> bool:
    return apps.get_containing_app_config(module) is not None


def get_object_id(row: Model) -> str:
    """Return the canonical string form of a row's primary key."""
    return str(row._meta.pk.to_python(row.pk))


def sanitize_text(text: object, limit: int = 20_000) -> str:
    """Escape NUL and lone surrogates, which databases reject, and elide the middle of a string above ``limit``."""
    try:
        string = str(text)
    except Exception:
        string = f"<unprintable {type(text).__name__}>"
    string = string.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
    half = (limit - 1) // 2
    return string if len(string) <= limit else f"{string[:half]}…{string[-half:]}"
