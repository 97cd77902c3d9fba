"""Reads the rows that recorded values refer to, in batches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from django.db import router
from django.db.models import Model

from sagas.serialization import codec
from sagas.serialization.renames import get_model
from sagas.store.backends import get_connection
from sagas.store.selects import Table, get_table

_MAX_PREFETCH_SIZE = 1000


class RowCache:
    """``fetch`` returns a new instance each time. Expected rows are prefetched with the first one that is needed."""

    def __init__(self) -> None:
        # Changes whenever a row that was read may have been overwritten.
        self.generation = 0
        self._expected_keys: dict[str, dict[str, None]] = defaultdict(dict)
        self._raw_rows: dict[codec.RowReference, Sequence[object] | None] = {}
        self._written_models: dict[str, tuple[type[Model], ...]] = {}  # by row key
        self._loaded_generation = 0
        self._prefetch_size = _MAX_PREFETCH_SIZE

    def invalidate(self) -> None:
        self.generation += 1

    @contextmanager
    def ignore_writes(self) -> Iterator[None]:
        """For writes to the engine's own tables, which are never cached."""
        generation = self.generation
        yield
        self.generation = generation

    def record_own_write(self, generation: int, model: type[Model], key: str) -> None:
        """The only write since ``generation`` was the engine's UPDATE of this row, so all others are still valid."""
        self.generation = generation
        self._written_models[key] = (*{model, *self._written_models.get(key, ())},)

    def expect_value(self, recorded_value: str) -> None:
        if '["row",' in recorded_value:
            self.expect_rows(codec.find_row_references(recorded_value))

    def expect_rows(self, references: Iterable[codec.RowReference]) -> None:
        for label, key in references:
            self._expected_keys[label][key] = None

    def decode(self, recorded_value: str) -> Any:
        self.expect_value(recorded_value)
        return codec.decode(recorded_value, self.fetch)

    def fetch(self, label: str, key: str) -> Model:
        """A row that has been deleted is returned with only its key."""
        table, raw_row = self.fetch_raw(label, key)
        if raw_row is None:
            return table.model.from_db(table.alias, [table.pk], [table.model._meta.pk.to_python(key)])
        return table.build(get_connection(table.alias), raw_row)

    def fetch_raw(self, label: str, key: str) -> tuple[Table[Model], Sequence[object] | None]:
        model = get_model(label)
        if self._loaded_generation != self.generation or issubclass(model, self._written_models.get(key, ())):
            self._clear()
        connection = get_connection(router.db_for_write(model))
        table = get_table(connection, model)
        to_python = model._meta.pk.to_python
        expected_keys = self._expected_keys[label]
        expected_keys.pop(key, None)
        if (label, key) not in self._raw_rows:
            unread_keys = (each for each in expected_keys if (label, each) not in self._raw_rows)
            keys = [key, *islice(unread_keys, self._prefetch_size)]
            self._prefetch_size = min(self._prefetch_size * 4 + 3, _MAX_PREFETCH_SIZE)
            self._raw_rows.update(dict.fromkeys([(label, each) for each in keys]))
            for raw_row in table.select_where_in(connection, table.pk, [*map(to_python, keys)]).read_raw(connection):
                primary_key = table.convert_value(connection, table.pk, raw_row[table.pk_index])
                self._raw_rows[label, str(to_python(primary_key))] = raw_row
        return table, self._raw_rows[label, key]

    def _clear(self) -> None:
        self._raw_rows.clear()
        self._written_models.clear()
        # Prefetch less, in case the invalidations continue.
        self._loaded_generation, self._prefetch_size = self.generation, 0
