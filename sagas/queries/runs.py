"""The current run and state of a row."""

from collections.abc import Collection

from sagas.engine.locked_run import get_run_state
from sagas.engine.unit_of_work import find_locked_run
from sagas.enums import UNFINISHED_RUN_STATUSES
from sagas.models import Run, get_database_alias
from sagas.store import reads
from sagas.store.backends import get_connection
from sagas.store.transactions import disable_jit

__all__ = ["disable_jit", "get_latest_run", "get_latest_runs", "get_run_state", "get_unfinished_states"]


def get_latest_runs(subject: str, object_ids: Collection[str]) -> dict[str, Run]:
    """Return the latest stored run of each row that has one, by object id."""
    return reads.fetch_latest_runs(get_connection(get_database_alias()), subject, object_ids)


def get_latest_run(subject: str, object_id: str) -> Run | None:
    """Code that is called during a pass of the row's run gets that run with its unwritten changes."""
    return find_locked_run(subject, object_id) or get_latest_runs(subject, [object_id]).get(object_id)


def get_unfinished_states() -> set[tuple[str, str]]:
    """Return each workflow and state name that an unfinished run has, reading one index entry for each."""
    return reads.fetch_states(get_connection(get_database_alias()), UNFINISHED_RUN_STATUSES)
