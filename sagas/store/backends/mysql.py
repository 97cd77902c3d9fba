"""MariaDB and MySQL."""

from sagas.store.backends.generic import Backend, Statement


class MySQLBackend(Backend):
    # InnoDB would scan a small table, and wait for every row that another pass has locked.
    primary_key_hint = " FORCE INDEX (PRIMARY)"
    delete_sql = "DELETE {table} FROM {table} FORCE INDEX (PRIMARY)"
    nests_savepoints = False
    has_loose_index_scan = True
    # InnoDB detects a deadlock immediately, and aborts the smaller transaction, which is not the batch.
    safe_lock_wait_seconds = 0.0

    def disable_lock_waits(self) -> None:
        self._execute_unobserved(
            "SET @sagas_lock_wait_timeout = COALESCE(@sagas_lock_wait_timeout, @@innodb_lock_wait_timeout), "
            "SESSION innodb_lock_wait_timeout = 0"
        )

    def enable_lock_waits(self) -> None:
        self._execute_unobserved("SET SESSION innodb_lock_wait_timeout = CAST(@sagas_lock_wait_timeout AS UNSIGNED)")

    def get_isolation_level(self, can_connect: bool) -> str | None:
        level: str | None = self.connection.settings_dict["OPTIONS"].get("isolation_level", "read committed")
        if not level and can_connect:
            sql = "SHOW VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')"
            level = self.execute([Statement(sql)])[0][0][1]
        return level.upper().replace("-", " ") if level else None
