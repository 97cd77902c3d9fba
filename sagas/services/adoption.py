"""Starting runs for existing rows."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sagas.definition.workflows import WorkflowDefinition
from sagas.models import Run, get_database_alias
from sagas.queries.pagination import Keyset
from sagas.services import starting
from sagas.store.transactions import is_transient_error

_BATCH_SIZE = 500
_MAX_UNKNOWN_VALUES = 5


@dataclass
class AdoptionPlan:
    start_counts: Counter[str] = field(default_factory=Counter)  # by state name
    live_count: int = 0
    # Rows that are not in a terminal state, but whose run has ended.
    ended_count: int = 0
    terminal_count: int = 0
    unknown_count: int = 0
    unknown_values: list[object] = field(default_factory=list)


class AdoptionResult(NamedTuple):
    started_count: int
    failures: dict[str, Exception]  # by row key


@dataclass(frozen=True)
class Adoption:
    definition: WorkflowDefinition
    states: Collection[str] = ()  # empty for all of them
    # Whether a row whose run has ended gets another. If not, repeating an adoption restarts no cancelled run.
    again: bool = False

    def build_plan(self) -> AdoptionPlan:
        plan = AdoptionPlan()
        for _ in self._iter_key_batches(plan):
            pass
        return plan

    def start_runs(self) -> Iterator[AdoptionResult]:
        """Yield a result after each transaction."""
        for keys in self._iter_key_batches(AdoptionPlan()):
            yield self._start_batch(keys)

    def _start_batch(self, keys: list[str]) -> AdoptionResult:
        try:
            return AdoptionResult(starting.start_rows(self.definition, dict.fromkeys(keys, ())), {})
        except Exception as error:
            if is_transient_error(error):
                raise
            if len(keys) == 1:
                return AdoptionResult(0, {keys[0]: error})
        # A timer's `when` or save() raised for at least one row. Start each row separately to isolate the failures.
        results = [self._start_batch([key]) for key in keys]
        failures = {key: error for each in results for key, error in each.failures.items()}
        return AdoptionResult(sum(each.started_count for each in results), failures)

    def _iter_key_batches(self, plan: AdoptionPlan) -> Iterator[list[str]]:
        model, column = self.definition.model, self.definition.field.attname
        # The default manager is used, so that soft-deleted rows and those that a proxy filters out are skipped.
        rows = model._default_manager.using(get_database_alias())
        for page in Keyset(model, "pk").iter_pages(rows, _BATCH_SIZE, column):
            statuses = {str(model._meta.pk.to_python(row["pk"])): row[column] for row in page}
            runs = Run.objects.filter(subject=self.definition.subject, object_id__in=statuses)
            ends = dict(runs.order_by("generation").values_list("object_id", "finished_at"))
            if keys := [key for key in statuses if self._add_to_plan(plan, statuses[key], key in ends, ends.get(key))]:
                yield keys

    def _add_to_plan(self, plan: AdoptionPlan, value: object, has_run: bool, finished_at: object) -> bool:
        """Count a row whose status is ``value``, and return whether a run starts for it."""
        state = self.definition.get_starting_state(value)
        if self.states and (state is None or state.name not in self.states):
            return False
        if has_run and finished_at is None:
            plan.live_count += 1
        elif state is None:
            plan.unknown_count += 1
            if value not in plan.unknown_values and len(plan.unknown_values) < _MAX_UNKNOWN_VALUES:
                plan.unknown_values.append(value)
        elif state.outcome:
            plan.terminal_count += 1
        elif has_run and not self.again:
            plan.ended_count += 1
        else:
            plan.start_counts[state.name] += 1
            return True
        return False
