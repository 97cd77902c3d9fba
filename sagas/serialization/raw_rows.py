"""Rows as the database driver returned them, before any field has converted or decrypted a value."""

import ipaddress
import json
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

from sagas.serialization import codec

type RawRows = Sequence[Sequence[object]]

# The only key of a JSON object that stands for another type. No database returns this string.
_TAG = "\0"


def encode_rows(rows: RawRows) -> str:
    """Return one line of JSON. Raise ``Unrecordable`` for a type that is not known."""
    return _dump([_tag_tuples(row) if tuple in map(type, row) else row for row in rows])


def decode_rows(text: str) -> list[tuple[Any, ...]]:
    return list(map(tuple, json.loads(text, object_hook=_decode_object)))


def _tag_tuples(values: Iterable[object]) -> list[object]:
    return [{_TAG: ["tuple", *_tag_tuples(value)]} if type(value) is tuple else value for value in values]


def _encode_object(value: Any) -> object:
    node: list[object]
    if isinstance(value, (memoryview, bytearray)):
        node = ["value", codec.encode(bytes(value), limited=False)]
    elif type(value).__module__ == "ipaddress":
        node = ["ipaddress", type(value).__name__, str(value)]
    elif type(value).__name__.endswith("Multirange"):
        node = ["multirange", *value]
    elif type(value).__name__.endswith("Range"):
        bounds = ("[" if value.lower_inc else "(") + ("]" if value.upper_inc else ")")
        node = ["range", value.lower, value.upper, bounds, value.isempty]
    else:
        node = ["value", codec.encode(value, limited=False)]
    return {_TAG: node}


def _decode_object(mapping: dict[str, Any]) -> object:
    match mapping.get(_TAG):
        case ["value", text]:
            return codec.decode(text, lambda label, key: None)
        case ["tuple", *values]:
            return tuple(values)
        case ["ipaddress", name, text]:
            return getattr(ipaddress, name)(text)
        case ["range", *arguments]:
            return import_module("psycopg.types.range").Range(*arguments)
        case ["multirange", *ranges]:
            return import_module("psycopg.types.multirange").Multirange(ranges)
    return mapping


_dump = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_encode_object).encode
