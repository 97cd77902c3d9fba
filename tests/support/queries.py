"""Inspection of captured queries, independent of which statements the session has prepared."""

import re

from sagas.store.backends import get_connection
from sagas.store.backends.prepared_statements import PreparedStatements
from sagas.store.selects import get_table

_PREFIXES = r"^(?:(?:DISCARD PLANS|(?:RELEASE )?SAVEPOINT sagas_\d+); )*"
_EXECUTE = r"EXECUTE (sagas_\w+)"


def get_statements(queries):
    """Return each query without the store's prefixes, and with the SQL of each prepared statement."""
    _, prepared = getattr(get_connection("default").connection, "sagas_session", (None, PreparedStatements()))
    sql_by_name = {re.match(_EXECUTE, text)[1]: sql for sql, text in prepared._execute_sql.items()}
    texts = [re.sub(_PREFIXES, "", query["sql"]) for query in queries]
    return [re.sub(_EXECUTE, lambda match: sql_by_name[match[1]], text) for text in texts]


def count_reads(queries):
    return sum(statement.lstrip("(").startswith(("SELECT", "WITH RECURSIVE")) for statement in get_statements(queries))


def read_all(model):
    """Uses the store's compiled SELECT, because a queryset after every action would take 25% of a simulation's time."""
    database = get_connection("default")
    rows = get_table(database, model)
    with database.cursor() as cursor:
        cursor.execute(f"{rows.sql} ORDER BY id")
        return [rows.build(database, raw) for raw in cursor.fetchall()]
