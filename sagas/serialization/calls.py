"""A call of an activity or an undo, as stored."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from sagas.errors import Unrecordable
from sagas.serialization import codec
from sagas.serialization.references import get_import_path, import_object


def encode_arguments(name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
    try:
        return codec.encode((args, kwargs))
    except Unrecordable as error:
        raise error.add_context(f"The arguments of {name} cannot be recorded.") from None


class StoredCall(NamedTuple):
    function: str = ""  # the import path, as module:name
    arguments: str = ""  # the recorded (args, kwargs)
    options: str = ""  # what was passed to an activity's using(), as JSON

    @classmethod
    def encode(cls, function: object, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Self:
        path = get_import_path(function)
        return cls(path, encode_arguments(path.rpartition(":")[2], args, kwargs))

    def get_undo_values(self) -> dict[str, str]:
        """Return the fields of a leg that has this call as its undo."""
        return {f"undo_{name}": value for name, value in self._asdict().items()}

    def append_argument(self, recorded_value: str) -> Self:
        """Return this call with one more positional argument. It imports nothing and executes no query."""
        tag, args, kwargs = json.loads(self.arguments)
        return self._replace(arguments=codec.dump_json([tag, [*args, json.loads(recorded_value)], kwargs]))

    def load(self, decode: Callable[[str], Any]) -> tuple[object, tuple[object, ...], dict[str, object]]:
        function = import_object(self.function)
        args, kwargs = decode(self.arguments)
        return function, args, kwargs
