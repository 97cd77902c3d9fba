"""The identity of a call on replay: digests of the rows and of the other arguments that it is given."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from hashlib import blake2b
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any, NamedTuple
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db.models import Model, QuerySet
from django.db.models.manager import BaseManager
from django.utils.functional import Promise

from sagas import compat
from sagas.serialization import objects
from sagas.serialization.references import get_object_id
from sagas.serialization.renames import Naming

NO_ROWS = "-"
_SCALAR_TYPES = frozenset((type(None), bool, int, float, str, bytes))
_MAX_DEPTH = 20


class Identity(NamedTuple):
    rows: str
    arguments: str
    # The rows in the arguments, saved or not.
    instances: Sequence[Model] = ()
    # Computes the identity with other names of the models. None if there is no saved row.
    rename: Callable[[Naming], Identity] | None = None


class Identifiable:
    """An engine object that can be an argument of a call."""

    def get_identity_parts(self) -> object:
        return ()


def compute_identity(value: object, extra_arguments: object = None, naming: Naming = str) -> Identity:
    """The rows in ``extra_arguments`` count only as arguments."""
    describer = _Describer(naming)
    arguments = describer.describe(value, _MAX_DEPTH)
    rows = compute_digest(" ".join(sorted(describer.rows))) if describer.rows else NO_ROWS
    if extra_arguments is not None:
        arguments += describer.describe(extra_arguments, _MAX_DEPTH)
    rename = partial(compute_identity, value, extra_arguments) if describer.rows else None
    return Identity(rows, compute_digest(arguments), describer.instances, rename)


def describe_value(value: object) -> str:
    return repr(value) if type(value) in _SCALAR_TYPES else _Describer(str).describe(value, _MAX_DEPTH)


def compute_digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


class _Describer:
    """A description has no address, hash order or function name, so it is equal in every process and deploy."""

    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self.rows: set[str] = set()
        self.instances: list[Model] = []
        self._ancestor_ids: set[int] = set()

    def describe(self, value: object, depth: int) -> str:
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if type(value) is tuple and depth:  # the most common container, and one that cannot contain itself
            return f"({','.join([self.describe(part, depth - 1) for part in value])})"
        if type(value) is dict and not value:  # the keyword arguments of most calls
            return "()" if depth else "…"
        if isinstance(value, Model):
            self.instances.append(value)
            if not value._state.adding:
                name = f"{self._naming((value._meta.concrete_model or value)._meta.label_lower)}:{get_object_id(value)}"
                self.rows.add(name)
                return name
        if isinstance(value, Enum):
            return self.describe(value.value, depth)
        if isinstance(value, (str, Promise, Decimal, UUID, date, time, timedelta)):
            return str(value)
        if not depth or id(value) in self._ancestor_ids:
            return "…"
        self._ancestor_ids.add(id(value))
        parts = [self.describe(part, depth - 1) for part in _get_parts(value)]
        self._ancestor_ids.remove(id(value))
        return f"({','.join(sorted(parts) if isinstance(value, (dict, frozendict, set, frozenset)) else parts)})"


def _get_parts(value: object) -> Iterable[object]:
    match value:
        case list() | tuple() | set() | frozenset():
            return value
        case dict() | frozendict():
            return value.items()
        case MethodType() | BuiltinMethodType():
            # A container whose method is called is the step's output, not its input.
            return () if isinstance(value.__self__, (list, dict, set)) else (value.__self__,)
        case FunctionType():
            # A module-level function is the same in every call, whatever its decorators close over.
            return (*_get_closure(value), value.__defaults__, value.__kwdefaults__) if "<" in value.__qualname__ else ()
        case partial():
            return (value.func, value.args, value.keywords)
        case Identifiable():
            return (value.get_identity_parts(),)
        case BaseManager():
            return (getattr(value, "instance", None),)
        case QuerySet():
            return (compat.get_queryset_instance(value), _get_query_params(value))
        case Model():
            return _get_unsaved_values(value)
        case range():
            return (value.start, value.stop, value.step)
    if (contents := objects.get_contents(value)) is not None:
        return contents
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _get_closure(function: FunctionType) -> list[object]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not assigned yet
            contents.append(cell.cell_contents)
    return contents


def _get_query_params(queryset: QuerySet[Any]) -> object:
    try:
        return compat.get_query_params(queryset)
    except EmptyResultSet:
        return ()


def _get_unsaved_values(row: Model) -> list[object]:
    """Fields with a callable default are left out, because they differ on each replay."""
    fields = [field for field in row._meta.concrete_fields if not callable(field.default) or not field.has_default()]
    related = [row._state.fields_cache.get(field.name) for field in fields if field.is_relation]
    return [*related, *(vars(row).get(field.attname) for field in fields)]
