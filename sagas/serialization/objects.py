"""Recorded objects that consist of a class name and fields, such as dataclasses and the types of ``register_codec``."""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from importlib import import_module
from typing import Any, NamedTuple

from django.db.models import Model
from django.tasks import TaskResult, TaskResultStatus
from django.tasks.base import Task, TaskError
lazy import pydantic

from sagas.errors import CodeMismatch, Unrecordable, UsageError
from sagas.serialization.references import get_import_path, import_object, is_installed

type Fields = dict[str, Any]
# Converts a field's value to a JSON node, or raises Unrecordable.
type EncodeNode = Callable[[object], Any]

_TASK_OPTIONS = ("priority", "queue_name", "run_after", "backend")
# A pydantic model's state includes these entries in addition to its fields.
_PYDANTIC_STATE = ("__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
# Marks a pydantic field that is stored in pydantic's own JSON form.
_JSON_PREFIX = "json:"


class CustomCodec(NamedTuple):
    encode: Callable[[Any], object]
    decode: Callable[[Any], object]


custom_codecs: dict[type, CustomCodec] = {}


def register_codec[T](cls: type[T], encode: Callable[[T], object], decode: Callable[[Any], T]) -> None:
    """Make instances of ``cls`` recordable. ``decode`` receives the recordable value that ``encode`` returned."""
    for name, value, is_valid in (
        ("cls", cls, isinstance(cls, type)),
        ("encode", encode, callable(encode)),
        ("decode", decode, callable(decode)),
    ):
        if not is_valid:
            problem = f"register_codec() got {name}={value!r}."
            raise UsageError(problem, "Pass a class and two functions of one argument.", code="invalid_codec")
    if issubclass(cls, Model) or cls in (type(None), bool, int, float, str, list, tuple, set, dict):
        problem = f"register_codec() got cls={cls.__qualname__}, whose recorded form cannot be replaced."
        raise UsageError(problem, "Remove the call: this type is already recordable.", code="invalid_codec")
    custom_codecs[cls] = CustomCodec(encode, decode)


def encode_object(value: Any, encode_node: EncodeNode) -> tuple[str, str, Fields]:
    """Return the tag, the name of the class and the encoded fields."""
    cls = type(value)
    if cls in custom_codecs:
        tag, name, fields = "custom", _get_class_name(cls), {"value": _call_custom_encoder(value)}
    elif cls is TaskResult:
        tag, name, fields = "task_result", _get_class_name(cls), _get_task_result_fields(value)
    elif dataclasses.is_dataclass(cls):
        tag, name, fields = "dataclass", get_import_path(cls), _get_dataclass_fields(value)
    elif _is_named_tuple(cls):
        # A class that has no import path, such as that of values_list(named=True), is rebuilt from its field names.
        name = _get_class_name(cls) if _find_object(_get_class_name(cls)) is cls else f":{cls.__name__}"
        tag, fields = "namedtuple", dict(zip(value._fields, value, strict=True))
    elif _is_pydantic_model(cls):
        return "pydantic", *_encode_pydantic_model(value, encode_node)
    else:
        raise Unrecordable(
            f"A value of type {cls.__qualname__} cannot be recorded.",
            "Use None, numbers, strings, bytes, Decimal, UUID, dates and times, enums, dataclasses, named tuples, "
            "pydantic models, saved rows, or lists, tuples, sets and dicts of these; or call "
            f"register_codec({cls.__name__}, encode, decode).",
        )
    return tag, name, {field: encode_node(each) for field, each in fields.items()}


def get_contents(value: Any) -> tuple[object] | None:
    """Return the values that identify an instance of a registered type, a pydantic model or a task result."""
    if type(value) in custom_codecs:
        return (_call_custom_encoder(value),)
    if type(value) is TaskResult:
        return (value.id,)
    # A field that was not set may have a default that differs on each replay.
    return (
        ({name: getattr(value, name, None) for name in value.model_fields_set},)
        if _is_pydantic_model(type(value))
        else None
    )


def _get_class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _find_object(name: str) -> Any:
    """Unlike ``import_object``, also search the packages that are already imported."""
    module, _, qualname = name.partition(":")
    package = module.partition(".")[0]
    is_known = is_installed(module) or package in sys.modules
    with suppress(ImportError, AttributeError):
        if is_known and "__main__" not in module:
            return reduce(getattr, qualname.split("."), import_module(module))
    return None


def _build_mismatch(name: str, expected: str) -> CodeMismatch:
    module, _, qualname = name.partition(":")
    hint = f"If it was renamed or moved, keep the old name as an alias: `{qualname} = NewName` in {module}."
    return CodeMismatch(
        f"The recorded class {name} is not {expected} that this process has loaded.", hint, subject=name
    )


def _select_fields(name: str, recorded: Fields, defaults: Mapping[str, Callable[[], object] | None]) -> Fields:
    """Return the fields that the class has now. One that was added after the value was recorded gets its default."""
    fields = {}
    for field, get_default in defaults.items():
        if field in recorded:
            fields[field] = recorded[field]
        elif get_default is not None:
            fields[field] = get_default()
        else:
            raise CodeMismatch(f"The recorded {name} has no field {field}.", "Give it a default.", subject=name)
    return fields


def _call_custom_encoder(value: object) -> object:
    try:
        return custom_codecs[type(value)].encode(value)
    except Exception as error:
        problem = f"The encode function registered for {type(value).__qualname__} raised {error!r}."
        raise Unrecordable(problem, "Fix the function that was passed to register_codec().") from error


def _decode_custom(name: str, fields: Fields) -> object:
    cls = next((each for each in custom_codecs if _get_class_name(each) == name), None) or _find_object(name)
    if not isinstance(cls, type) or cls not in custom_codecs:
        hint = "Call register_codec() for it in a workflows module. If it was renamed, keep the old name as an alias."
        raise CodeMismatch(f"No codec is registered for the recorded class {name}.", hint, subject=name)
    return custom_codecs[cls].decode(fields["value"])


def _get_dataclass_fields(value: Any) -> Fields:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _build_dataclass(cls: Any, name: str, recorded: Fields) -> object:
    # __init__ is skipped, because __post_init__ has already been applied to these values.
    instance = object.__new__(cls)
    fields = dataclasses.fields(cls)
    defaults = {each.name: each.default for each in fields if each.default is not dataclasses.MISSING}
    factories = {each.name: each.default_factory if callable(each.default_factory) else None for each in fields}
    for field, value in _select_fields(name, defaults | recorded, factories).items():
        object.__setattr__(instance, field, value)
    return instance


def _decode_dataclass(name: str, fields: Fields) -> object:
    cls = import_object(name)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise _build_mismatch(name, "a dataclass")
    return _build_dataclass(cls, name, fields)


def _get_task_result_fields(result: Any) -> Fields:
    task = {"path": result.task.module_path} | {option: getattr(result.task, option) for option in _TASK_OPTIONS}
    errors = [_get_dataclass_fields(error) for error in result.errors]
    return _get_dataclass_fields(result) | {"task": task, "status": str(result.status), "errors": errors}


def _decode_task_result(name: str, fields: Fields) -> object:
    path = fields["task"].pop("path")
    task = _find_object(":".join(path.rsplit(".", 1)))
    if not isinstance(task, Task):
        hint = "If it was renamed or moved, keep the old name as an alias."
        raise CodeMismatch(f"The recorded task {path} no longer exists.", hint, subject=path)
    fields["task"] = _build_dataclass(type(task), path, _get_dataclass_fields(task) | fields["task"])
    fields["status"] = TaskResultStatus(fields["status"])
    fields["errors"] = [TaskError(**error) for error in fields["errors"]]
    return _build_dataclass(TaskResult, name, fields)


def _is_named_tuple(cls: object) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


@cache
def _build_named_tuple_class(name: str, field_names: tuple[str, ...]) -> type:
    return namedtuple(name, field_names, rename=True)


def _decode_named_tuple(name: str, fields: Fields) -> object:
    cls: Any = _build_named_tuple_class(name[1:], tuple(fields)) if name.startswith(":") else _find_object(name)
    if not _is_named_tuple(cls):
        raise _build_mismatch(name, "a named tuple")
    return tuple.__new__(cls, _select_fields(name, cls._field_defaults | fields, dict.fromkeys(cls._fields)).values())


def _is_pydantic_model(cls: object) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_fields__") and issubclass(cls, pydantic.BaseModel)


def _encode_pydantic_model(model: Any, encode_node: EncodeNode) -> tuple[str, Fields]:
    """The state is recorded, not ``model_dump()``, which omits excluded fields and loses the types of values."""
    cls = type(model)
    origin = cls.__pydantic_generic_metadata__["origin"] or cls
    if _find_object(name := _get_class_name(origin)) is not origin:
        raise Unrecordable(f"{name} cannot be stored by name.", "Define it at the top level of a module.")
    fields = {}
    for field, info in cls.model_fields.items():
        try:
            fields[field] = encode_node(getattr(model, field))
        except Unrecordable as error:
            fields[_JSON_PREFIX + field] = encode_node(_dump_field(info, getattr(model, field), error, field))
    state = model.__getstate__()
    state["__pydantic_fields_set__"] = sorted(model.model_fields_set)
    return name, fields | {key: encode_node(state[key]) for key in _PYDANTIC_STATE if state[key] is not None}


def _dump_field(info: Any, value: object, error: Unrecordable, field: str) -> str:
    """Return pydantic's JSON for a type that only it supports, such as HttpUrl, if that restores the same value."""
    with suppress(Exception):
        adapter = pydantic.TypeAdapter(info.annotation)
        text = adapter.dump_json(value, warnings="error").decode()
        if adapter.validate_json(text) == value:
            return text
    raise error.add_context(f"The field {field} is not recordable.")


def _decode_pydantic_model(name: str, recorded: Fields) -> object:
    cls = _find_object(name)
    if not _is_pydantic_model(cls):
        raise _build_mismatch(name, "a pydantic model")
    factories = {}
    for field, info in cls.model_fields.items():
        if _JSON_PREFIX + field in recorded:
            recorded[field] = pydantic.TypeAdapter(info.annotation).validate_json(recorded[_JSON_PREFIX + field])
        get_default = partial(info.get_default, call_default_factory=True, validated_data=recorded)
        factories[field] = None if info.is_required() else get_default
    state = {key: recorded.get(key) for key in _PYDANTIC_STATE}
    state["__pydantic_fields_set__"] = set(recorded["__pydantic_fields_set__"])
    # As in unpickling, validators are skipped, because they have already been applied to these values.
    model = cls.__new__(cls)
    model.__setstate__(state | {"__dict__": _select_fields(name, recorded, factories)})
    return model


DECODERS = frozendict[str, Callable[[str, Fields], object]](
    custom=_decode_custom,
    dataclass=_decode_dataclass,
    namedtuple=_decode_named_tuple,
    pydantic=_decode_pydantic_model,
    task_result=_decode_task_result,
)
