"""Recorded values as ASCII JSON text, so that type, value and order survive every database.

JSON scalars are stored as they are. Any other value is a list whose first element is a tag.
"""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model, QuerySet
from django.utils.functional import Promise
from django.utils.safestring import SafeString

from sagas import compat
from sagas.conf import get_config
from sagas.errors import CodeMismatch, Unrecordable
from sagas.serialization import objects
from sagas.serialization.references import get_import_path, get_object_id, import_object

RowReference = tuple[str, str]  # the model's label and the row's key
FetchRow = Callable[[str, str], Any]

_STRING = r'"(?:[^"\\]|\\.)*"'
_ROW = re.compile(rf'\["row","([^"]+)",({_STRING})\]')
load_json = json.loads
dump_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
# A tag is the name of its type.
_COLLECTIONS = frozendict[str, Any](list=list, tuple=tuple, set=set, frozenset=frozenset)
_MAPPINGS = frozendict[str, Any](dict=dict, frozendict=frozendict)
_CONTAINER_TYPES = frozenset((*_COLLECTIONS.values(), *_MAPPINGS.values()))
_STRING_ENCODERS: dict[type, tuple[str, Callable[[Any], str]]] = {
    Decimal: ("decimal", str),
    UUID: ("uuid", str),
    date: ("date", date.isoformat),
    bytes: ("bytes", lambda value: b64encode(value).decode()),
    SafeString: ("html", str.__str__),
}
_STRING_DECODERS: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal,
    "uuid": UUID,
    "date": date.fromisoformat,
    "bytes": b64decode,
    "html": SafeString,
    "surrogates": lambda text: b64decode(text).decode(errors="surrogatepass"),
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def encode(value: object, *, limited: bool = True) -> str:
    limits = get_config()
    encoder = _Encoder(limits.MAX_VALUE_BYTES if limited else float("inf"))
    try:
        text = dump_json(encoder.encode_node(value, limits.MAX_VALUE_DEPTH))
    except ValueError as error:
        raise Unrecordable(f"The value cannot be recorded: {error}") from error
    if limited and len(text) > limits.MAX_VALUE_BYTES:
        raise _build_size_error()
    return text


def decode(text: str, fetch_row: FetchRow) -> Any:
    return _decode_node(json.loads(text), fetch_row)


def find_row_references(text: str) -> list[RowReference]:
    return [(label, json.loads(key) if "\\" in key else key[1:-1]) for label, key in _ROW.findall(text)]


def replace_row_keys(text: str, keys: Mapping[RowReference, str]) -> str:
    def replace_key(match: re.Match[str]) -> str:
        key = json.loads(match[2])
        return dump_json(["row", match[1], keys.get((match[1], key), key)])

    return _ROW.sub(replace_key, text)


def format_value(text: str) -> str:
    """Format a recorded value for display. It imports nothing and executes no query, so it works after any deploy."""
    return _format_node(json.loads(text)) if text else ""


def format_items(text: str) -> list[tuple[str, str]]:
    """Format a recorded dict that has string keys. Its string values are not quoted."""
    _tag, *parts = json.loads(text)
    values = [part if isinstance(part, str) else _format_node(part) for part in parts[1::2]]
    return list(zip(parts[::2], values, strict=True))


def format_arguments(text: str) -> str:
    """Format the recorded ``(args, kwargs)`` of a call as an argument list."""
    _tag, (_args_tag, *args), (_kwargs_tag, *kwargs) = json.loads(text)
    keywords = [f"{name}={_format_node(value)}" for name, value in zip(kwargs[::2], kwargs[1::2], strict=True)]
    return ", ".join([*map(_format_node, args), *keywords])


def _build_size_error() -> Unrecordable:
    return Unrecordable(
        f"The value is larger than MAX_VALUE_BYTES ({get_config().MAX_VALUE_BYTES:,} bytes).",
        "Store it in a row or a file, and return that row or the file's name.",
    )


class _Encoder:
    def __init__(self, max_bytes: float) -> None:
        self.remaining_bytes = max_bytes  # an upper bound, so that an oversized value is rejected early

    def encode_node(self, value: Any, depth: int) -> Any:
        cls = type(value)
        self.remaining_bytes -= len(value) if cls is str else 1
        if self.remaining_bytes < 0:
            raise _build_size_error()
        if cls is str:
            if value.isascii() or not _SURROGATE.search(value):
                return value
            return ["surrogates", b64encode(value.encode(errors="surrogatepass")).decode()]
        if value is None or cls is int or cls is bool or cls is float:
            return value
        if cls in _CONTAINER_TYPES:
            return self._encode_container(value, depth - 1)
        if isinstance(value, Model):
            return self._encode_row(value)
        if cls in objects.custom_codecs:
            return self._encode_container(value, depth - 1)
        if isinstance(value, Promise) and hasattr(value, "casefold"):  # a lazy string, in the active language
            return self.encode_node(str(value), depth)
        if cls in _STRING_ENCODERS:
            tag, to_string = _STRING_ENCODERS[cls]
            return [tag, to_string(value)]
        if isinstance(value, Enum):
            return ["enum", get_import_path(cls), self.encode_node(value.value, depth)]
        if isinstance(value, (datetime, time)):
            return _encode_datetime(value)
        if isinstance(value, date):
            return ["date", value.isoformat()]
        if cls is timedelta:
            return ["timedelta", value.days, value.seconds, value.microseconds]
        return self._encode_container(value, depth - 1)

    def _encode_row(self, row: Model) -> list[str]:
        if row.pk is None or row._state.adding or isinstance(row.pk, tuple):
            raise Unrecordable(
                f"This {type(row).__name__} cannot be recorded: it is unsaved, deleted or has a composite key.",
                "Rows are stored by reference. Save it first, or return its fields.",
            )
        return ["row", row._meta.label_lower, get_object_id(row)]

    def _encode_container(self, value: Any, depth: int) -> list[Any]:
        if depth < 0:
            raise Unrecordable(
                f"The value is recursive, or deeper than MAX_VALUE_DEPTH ({get_config().MAX_VALUE_DEPTH} levels).",
                "Return a value with fewer levels.",
            )
        cls = type(value)
        if cls in _CONTAINER_TYPES and cls not in objects.custom_codecs:
            parts = chain.from_iterable(value.items()) if cls.__name__ in _MAPPINGS else value
            return [cls.__name__, *[self.encode_node(part, depth) for part in parts]]
        encode_part = partial(self.encode_node, depth=depth)
        if isinstance(value, QuerySet) and cls not in objects.custom_codecs:
            # Evaluating the caller's queryset would hide a later read of it from the record.
            return ["list", *map(encode_part, (value if compat.is_evaluated(value) else value.all()))]
        tag, name, fields = objects.encode_object(value, encode_part)
        return [tag, name, *chain.from_iterable(fields.items())]


def _encode_datetime(value: datetime | time) -> list[Any]:
    zone = value.tzinfo
    if zone is not None and not isinstance(zone, (ZoneInfo, timezone)) and value.utcoffset() is None:
        raise Unrecordable(f"The time zone {zone!r} cannot be recorded.", "Use zoneinfo.")
    tag = "datetime" if isinstance(value, datetime) else "time"
    return [tag, value.isoformat(), zone.key if isinstance(zone, ZoneInfo) else None, value.fold]


def _decode_node(node: Any, fetch_row: FetchRow) -> Any:
    if type(node) is not list:
        return node
    tag, *rest = node
    if tag == "row":
        return fetch_row(*rest)
    if tag in _STRING_DECODERS:
        return _STRING_DECODERS[tag](rest[0])
    if tag == "timedelta":
        return timedelta(*rest)
    if tag in ("datetime", "time"):
        parsed = (datetime if tag == "datetime" else time).fromisoformat(rest[0])
        return parsed.replace(tzinfo=ZoneInfo(rest[1]) if rest[1] else parsed.tzinfo, fold=rest[2])
    parts = [_decode_node(part, fetch_row) for part in rest]
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](zip(parts[::2], parts[1::2], strict=True))
    if tag == "enum":
        return _decode_enum_member(*parts)
    if tag in objects.DECODERS:
        return objects.DECODERS[tag](parts[0], dict(zip(parts[1::2], parts[2::2], strict=True)))
    return _COLLECTIONS[tag](parts)


def _decode_enum_member(name: str, value: Any) -> Enum:
    cls = import_object(name)
    with suppress(ValueError):
        if isinstance(cls, type) and issubclass(cls, Enum):
            return cls(value)
    raise CodeMismatch(f"The recorded value {value!r} is no longer a member of {name}.", "Restore it.", subject=name)


def _format_node(node: Any) -> str:
    if type(node) is not list:
        return repr(node)
    tag, *rest = node
    if tag == "row":
        return f"<{rest[0]} {rest[1]}>"
    if tag == "timedelta":
        return str(timedelta(*rest))
    if tag in ("decimal", "uuid", "date", "datetime", "time"):
        return str(rest[0])
    if tag in _STRING_DECODERS:
        return repr(_STRING_DECODERS[tag](rest[0]))
    name = rest.pop(0).rpartition(":")[2] if tag == "enum" or tag in objects.DECODERS else ""
    parts = [_format_node(part) for part in rest]
    if tag in _MAPPINGS or tag in objects.DECODERS:
        return name + "{" + ", ".join(f"{k}: {v}" for k, v in zip(parts[::2], parts[1::2], strict=True)) + "}"
    return f"{name}({parts[0]})" if name else f"[{', '.join(parts)}]"
