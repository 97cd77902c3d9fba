"""A cursor that lasts as long as its session. Setting up one of psycopg's costs twice as much as a round trip."""

from collections.abc import Sequence
from typing import Any

lazy from psycopg import adapt, errors

from sagas import compat
from sagas.store.backends.generic import Connection, Rows

_FATAL_ERROR = 7  # libpq's PGRES_FATAL_ERROR


class SessionCursor(compat.LoggedCursor):
    """Binds parameters on the client, as Django's cursor does, and never sends BEGIN itself."""

    def __init__(self, connection: Connection) -> None:
        self.connection: Any = connection.connection
        self.sent_count = 0
        self._transformer: Any = adapt.Transformer(compat.create_driver_cursor(connection))
        self._configuration = connection.timezone, compat.get_adapter_tables(self.connection)
        self._results: list[Any] = []

    def is_current(self, connection: Connection) -> bool:
        """Return false if the time zone or an adapter has changed, since both are cached."""
        return self._configuration == (connection.timezone, compat.get_adapter_tables(self.connection))

    def execute(self, sql: str, params: Sequence[object]) -> None:
        driver, encoding, quote = self.connection, self._transformer.encoding, self._transformer.as_literal
        self.query = sql.encode(encoding) % tuple([b"NULL" if param is None else quote(param) for param in params])
        with driver.lock:
            driver.pgconn.send_query(self.query)
            self.sent_count += 1
            self._results = compat.wait_for_results(driver)
        for index, result in enumerate(self._results):
            # An error after the COMMIT must not make the transaction look rolled back.
            if result.status == _FATAL_ERROR and b"COMMIT" not in [r.command_status for r in self._results[:index]]:
                raise errors.error_from_result(result, encoding=encoding)

    def take_rows(self, first_index: int, count: int) -> list[Rows]:
        """Return the rows of ``count`` statements of the last query, and free its results."""
        results, self._results, self.query = self._results[first_index : first_index + count], [], b""
        return [self._load_rows(result) if result.ntuples else [] for result in results]

    def _load_rows(self, result: Any) -> Rows:
        self._transformer.set_pgresult(result)
        rows: Rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return rows
