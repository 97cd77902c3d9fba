"""The version of a workflow's code, which depends only on the content of source files."""

import sys
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from django.apps import apps

from sagas.definition.activities import ActivityDefinition

_IGNORED_PACKAGES = ("migrations", "tests")


def compute_code_version(workflow: type) -> int:
    """Digest the apps that define the class and its bases, and the project's apps from which their modules import.

    Call it when the class is created: a deploy may later replace the files under a running process.
    """
    own_modules = {base.__module__ for base in workflow.__mro__}
    imported_modules = {
        _get_module_name(value)
        for name in own_modules & sys.modules.keys()
        if _get_source_path(name)
        for value in vars(sys.modules[name]).values()
    }
    digest = blake2b(digest_size=8)
    for name in sorted(own_modules | imported_modules):
        path = _get_source_path(name)
        if path is None or (name not in own_modules and "-packages" in str(path)):
            continue
        if app := apps.get_containing_app_config(name):
            digest.update(_digest_package(Path(app.path)))
        with suppress(OSError):
            digest.update(path.read_bytes())
    return int.from_bytes(digest.digest()) >> 1  # the column is a signed 64-bit integer


def _get_module_name(value: Any) -> str:
    cls = type(value)  # unlike isinstance(), this does not evaluate a lazy object
    if cls is ModuleType:
        return str(value.__name__)
    return str(value.__module__) if issubclass(cls, FunctionType | type | ActivityDefinition) else ""


def _get_source_path(module_name: str) -> Path | None:
    """Return ``None`` for this package and the standard library."""
    package = module_name.partition(".")[0]
    filename = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(filename) if filename and package != "sagas" and package not in sys.stdlib_module_names else None


@cache
def _digest_package(directory: Path) -> bytes:
    digest = blake2b()
    for path in sorted(directory.glob("*")):
        with suppress(OSError):  # an editor's lock file, for example
            if path.suffix == ".py":
                digest.update(path.name.encode(errors="surrogateescape") + path.read_bytes())
            elif path.name not in _IGNORED_PACKAGES and (path / "__init__.py").is_file():
                digest.update(_digest_package(path))
    return digest.digest()
