"""SQLite."""

from collections.abc import Collection
from functools import cache, lru_cache

from django.apps import apps
from django.db import IntegrityError
from django.db.models import ForeignKey

from sagas.store.backends.generic import Backend, Statement


class SQLiteBackend(Backend):
    has_single_writer = observes_cursors = True
    unix_time_sql = "(julianday('now') - 2440587.5) * 86400"

    @property
    def cursor_count(self) -> int:
        return 0  # there is no callproc(), so execute wrappers see every statement

    def acquire_write_lock(self) -> None:
        # Upgrading a read lock fails immediately if another connection is writing; a first write waits.
        self.execute([Statement("DELETE FROM sagas_heartbeat WHERE 0")])

    def check_constraints(self, written_sql: Collection[str]) -> list[Statement]:
        """SQLite cannot report pending violations, so this scans the tables in which ``written_sql`` may cause one."""
        for table in sorted({table for sql in written_sql for table in _get_tables_to_check(sql)}):
            if self.execute([Statement(_FIND_VIOLATION, [table])])[0]:
                raise IntegrityError(f"A row of the table {table} violates a foreign key constraint.")
        return []


_FIND_VIOLATION = "SELECT 1 FROM sqlite_master, pragma_foreign_key_check(name) WHERE name = %s LIMIT 1"


@lru_cache(maxsize=1000)
def _get_tables_to_check(sql: str) -> set[str]:
    is_delete = "DELETE" in sql.upper()
    return {
        table
        for table, column, target_table in _get_foreign_keys()
        if (target_table in sql if is_delete else table in sql and column in sql)
    }


@cache
def _get_foreign_keys() -> list[tuple[str, str, str]]:
    return [
        (model._meta.db_table, str(field.column), field.target_field.model._meta.db_table)
        for model in apps.get_models(include_auto_created=True)
        for field in model._meta.local_fields
        if isinstance(field, ForeignKey) and vars(field)["db_constraint"]
    ]
