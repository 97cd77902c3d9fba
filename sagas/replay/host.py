"""The operations that a replay needs from the engine."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from django.db.models import Model

from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import Disposition, JoinDecision
from sagas.errors import WorkflowError
from sagas.models import Compensation, Join, Leg
from sagas.replay.journal import Journal
from sagas.rows.state import FieldValues
from sagas.store.monitor import StatementMonitor
from sagas.store.row_cache import RowCache


class Transaction(Protocol):
    rows: RowCache
    monitor: StatementMonitor
    has_savepoints: bool

    @property
    def is_flushing_suspended(self) -> bool: ...

    def resume_flushing(self) -> None: ...

    def require_savepoints(self) -> None: ...


class ReplayHost(Protocol):
    journal: Journal
    definition: WorkflowDefinition

    @property
    def transaction(self) -> Transaction: ...

    def get_current_row(self) -> Model | None:
        """Return the run's row as the database has it now."""

    def save_item(self, values: FieldValues, is_final: bool) -> None:
        """If ``is_final``, the body has ended, and the write may be combined with that of the status."""

    def call_step(self, label: str, function: Callable[[], str], actor_key: str) -> str:
        """Call a synchronous function in the transaction. If it raises, its writes are rolled back."""

    def start_leg(self, leg: Leg) -> None: ...

    def fill_group(self, group: Join) -> Leg | None:
        """Start branches in the free slots. Return a function branch, which the replay must call."""

    def settle_leg(self, leg: Leg, value: str = "", error: WorkflowError | None = None) -> None: ...

    def cancel_legs(self, legs: Iterable[Leg], disposition: Disposition, /) -> None: ...

    def detach_leg(self, leg: Leg) -> None: ...

    def attach_leg(self, leg: Leg) -> None: ...

    def commit_legs(self, legs: Sequence[Leg], keep: bool, /) -> None:
        """Delete the undos of ``legs`` or, with ``keep``, retain them until the run ends."""

    def call_undos(self, undos: Sequence[Compensation]) -> bool:
        """Call undos now, and leave them pending. Return false if one is an activity or fails."""

    def finish_undos(self, undos: Sequence[Compensation]) -> None: ...

    def schedule_timeout(self, join: Join) -> None: ...

    def decide_join(self, join: Join, decision: JoinDecision, winners: Sequence[Leg]) -> None: ...

    def decode_scalar(self, text: str) -> object:
        """Decode a recorded value that is not a container, such as the result that ``call_step`` returned."""

    def verify_replay(self) -> None:
        """Raise if the replay will not match every record. Called before a new step that precedes recorded ones."""

    def report_skipped_cleanup(self, reason: str) -> None: ...
