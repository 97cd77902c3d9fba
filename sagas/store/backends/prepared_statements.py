"""Prepared statements. PostgreSQL takes longer to plan one of the store's statements than to execute it."""

import re
from collections import Counter
from hashlib import blake2b
from typing import Any

# A connection that serves a single request stays below this, and so never pays for PREPARE.
_PREPARE_THRESHOLD = 5
_MAX_PREPARED = 200
# A plan made for a nearly empty table scans all of it. Discarding plans at this interval bounds the cost.
_PLAN_LIFETIME_SECONDS = 0.25
# The statement no longer exists, or a migration changed its result columns or the types of its parameters.
_INVALIDATED_SQLSTATES = ("26000", "0A000", "22003", "42804", "42883")
_WRITE_TARGET = re.compile(r"(?:INSERT INTO|DELETE FROM) \S+|UPDATE \S+(?= SET)")


class PreparedStatements:
    """The statements of one session. PREPARE bypasses Django's cursor, to keep a project's query counts constant."""

    def __init__(self) -> None:
        self._use_counts: Counter[str] = Counter()
        self._execute_sql: dict[str, str] = {}
        self._is_enabled: bool | None = None
        self._existing_names: list[str] = []  # prepared by an earlier client of a pooler in session mode
        self.execution_seconds = 0.0

    def get_sql(self, driver: Any, sql: str) -> str:
        """Return ``sql``, or an EXECUTE that takes the same parameters."""
        if sql not in self._execute_sql and self._is_enabled is not False and len(self._execute_sql) < _MAX_PREPARED:
            self._use_counts[sql] += 1
            if self._use_counts[sql] >= _PREPARE_THRESHOLD and self._is_dedicated_session(driver):
                self._prepare_statement(driver, sql)
        return self._execute_sql.get(sql, sql)

    def take_maintenance_sql(self) -> list[str]:
        """Return the statements to put at the start of the next batch."""
        if self.execution_seconds < _PLAN_LIFETIME_SECONDS or not self._execute_sql:
            return []
        self.execution_seconds = 0.0
        return ["DISCARD PLANS"]

    def disable_if_invalidated(self, error: Exception) -> bool:
        is_invalidated = bool(self._execute_sql) and getattr(error.__cause__, "sqlstate", "") in _INVALIDATED_SQLSTATES
        if is_invalidated:
            self._execute_sql, self._is_enabled = {}, False
        return is_invalidated

    def _is_dedicated_session(self, driver: Any) -> bool:
        """A pooler reports a synthetic process id, and may give the next transaction another session."""
        if self._is_enabled is None:
            query = "SELECT pg_backend_pid(), ARRAY(SELECT name FROM pg_prepared_statements)"
            process_id, self._existing_names = driver.execute(query).fetchone()
            self._is_enabled = process_id == driver.info.backend_pid
        return self._is_enabled

    def _prepare_statement(self, driver: Any, sql: str) -> None:
        name = f"sagas_{blake2b(sql.encode(), digest_size=8).hexdigest()}"
        param_count = sql.count("%s")
        if name not in self._existing_names:
            driver.execute(f"PREPARE {name} AS {sql % tuple(f'${index + 1}' for index in range(param_count))}")
        arguments = f"({', '.join(['%s'] * param_count)})" if param_count else ""
        # Query caches search the SQL for writes and table names, to decide what to invalidate.
        writes = ", ".join(_WRITE_TARGET.findall(sql))
        self._execute_sql[sql] = f"EXECUTE {name}{arguments}" + (f" /* {writes} */" if writes else "")
