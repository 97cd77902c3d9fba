"""Business failures as recorded values, so that a replay raises what the first pass raised."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sagas.errors import CodeMismatch, JoinError, Unrecordable, WorkflowError
from sagas.serialization import codec
from sagas.serialization.references import import_object, sanitize_text

_MAX_MESSAGE_LENGTH = 100_000


def encode_error(error: WorkflowError) -> str:
    """Omit the arguments and attributes that cannot be recorded, so that encoding never fails."""
    try:
        return codec.encode(_get_error_parts(error), limited=False)
    except Unrecordable:
        return codec.encode((_get_class_path(type(error)), (sanitize_text(error),), {}, []))


def decode_error(text: str, fetch_row: codec.FetchRow) -> WorkflowError:
    return _build_error(*codec.decode(text, fetch_row))


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _get_error_parts(error: WorkflowError) -> tuple[str, tuple[Any, ...], dict[str, Any], list[Any]]:
    attributes = {name: value for name, value in vars(error).items() if _is_recordable(value)}
    if len(attributes) < len(vars(error)) and not isinstance(error, JoinError):  # __str__ may need an omitted one
        attributes.setdefault("message", sanitize_text(error, _MAX_MESSAGE_LENGTH))
    args = error.args if _is_recordable(error.args) else (sanitize_text(error, _MAX_MESSAGE_LENGTH),)
    causes = [_get_error_parts(cause) for cause in error.errors] if isinstance(error, JoinError) else []
    return _get_class_path(type(error)), args, attributes, causes


def _is_recordable(value: object) -> bool:
    with suppress(Unrecordable):
        return bool(codec.encode(value))
    return False


def _build_error(name: str, args: tuple[Any, ...], attributes: dict[str, Any], causes: list[Any]) -> WorkflowError:
    # __init__ is skipped, because a subclass may give it any signature.
    cls = _get_error_class(name)
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: WorkflowError = builtin.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    if isinstance(error, JoinError):
        error.errors = [_build_error(*cause) for cause in causes]
    return error


def _get_error_class(name: str) -> type[WorkflowError]:
    with suppress(CodeMismatch):
        found = import_object(name)
        if isinstance(found, type) and issubclass(found, WorkflowError):
            return found
    module, _, qualname = name.partition(":")
    candidates = {cls for cls in _iter_subclasses(WorkflowError) if cls.__qualname__ == qualname}
    candidates = {cls for cls in candidates if cls.__module__ == module} or candidates
    if len(candidates) == 1:
        return candidates.pop()
    # Raising a base class instead could make the body take another `except` branch.
    raise CodeMismatch(
        f"The run has recorded an error of class {name}, which no longer exists.",
        f"If it was renamed, keep the old name as an alias: `{qualname} = NewName` in {module}.",
        subject=name,
    )


def _iter_subclasses(cls: type[WorkflowError]) -> Iterator[type[WorkflowError]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)
