"""Groups: branches that start in order, with limited concurrency, and are undone together."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, overload
from uuid import UUID

from django.db.models import Model, QuerySet

from sagas.enums import Disposition, JoinDecision, JoinKind, LegStatus, StepKind
from sagas.errors import CodeMismatch
from sagas.models import Join, Leg, Step
from sagas.primitives import legs
from sagas.primitives.handles import Handle, get_error
from sagas.primitives.joins import Handles, Wait, build_join_error
from sagas.primitives.legs import Call, Work
from sagas.primitives.scope_rules import check_scope_open
from sagas.replay.driver import Suspending, get_replay
from sagas.replay.identity import Identity, compute_digest, compute_identity
from sagas.replay.matching import get_match_key
from sagas.replay.tasks import LegState, ScopeState
from sagas.replay.work import BoundCall, encode_result, encode_undo
from sagas.serialization.calls import StoredCall
from sagas.serialization.renames import Naming

type Undo[T] = Callable[[T], object] | None


@dataclass(frozen=True)
class Branch[T]:
    label: str
    work: Work
    undo: StoredCall
    workflow: type | None = None


@overload
def branch[M: Model](label: str, work: M, undo: Undo[M] = None, workflow: type | None = None) -> Branch[M]: ...
@overload
def branch[T](label: str, work: Call[T], undo: Undo[T] = None) -> Branch[T]: ...
def branch(label: str, work: object, undo: object = None, workflow: type | None = None) -> Branch[object]:
    """Describe one branch of ``saga.parallel``."""
    replay = get_replay("branch()")
    label = replay.clean_label(label)
    work = legs.clean_work(replay, label, work)
    with replay.engine:
        return Branch(label, work, encode_undo(undo, label), workflow)


class Group[T](Wait[T]):
    def __init__(self, scope: ScopeState, name: str, concurrency: int | None, fail_fast: bool) -> None:
        super().__init__(check_scope_open(scope, name), name)
        self._scope = scope
        self._concurrency = concurrency
        self._fail_fast = fail_fast
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise self._reject_argument("concurrency", "a positive integer or None", concurrency)

    def _run_branches(
        self, label: str, identity: Identity, branches: Sequence[Branch[object]], result_type: type
    ) -> Suspending[Callable[[], object]]:
        replay = check_scope_open(self._scope, self._name)
        replay.prepare_wait()
        join = replay.match_record(Join, JoinKind.GROUP, label, identity) or self._add_records(
            label, identity, branches
        )
        if join.total_count != len(branches):
            problem = f'The group "{label}" (created at {join.call_site}) had {join.total_count} branches'
            raise replay.guard.abort(CodeMismatch(f"{problem} and now has {len(branches)}.", code="group_changed"))
        records = [replay.journal.legs_by_position[join.position + 1 + index] for index in range(len(branches))]
        states = [LegState(leg, each.label, self._scope) for leg, each in zip(records, branches, strict=True)]
        self._scope.legs += states
        if join.arguments_digest != identity.arguments:
            for leg, each in zip(records, branches, strict=True):
                if isinstance(each.work, BoundCall) and leg.function:
                    replay.check_drift(leg, each.work, join.source_digest)
        for leg, each in zip(records, branches, strict=True):
            legs.replay_function_leg(replay, leg, each.work)
        yield from replay.wait(join, partial(self._poll, join, branches, records))
        replay.task.record_completions(records)
        for state in states:
            state.is_result_available = True
        handles: Handles = [Handle(replay, state) for state in states]
        return lambda: result_type(self._build_result(join, handles))

    def _add_records(self, label: str, identity: Identity, branches: Sequence[Branch[object]]) -> Join:
        replay, call_site = self._replay, self._call_site
        counts = dict.fromkeys(("total_count", "required_count"), len(branches))
        options = {"concurrency": self._concurrency, "fail_fast": self._fail_fast, "call_site": call_site}
        join = replay.add_record(Join, JoinKind.GROUP, label, identity, **counts, **options)
        common = {"join_id": join.id, "group_id": join.id, "scope_depth": self._scope.depth, "call_site": call_site}
        with replay.engine:
            for each in branches:
                values = legs.get_leg_values(each.label, each.work, each.undo, each.workflow)
                replay.add_record(Leg, legs.get_leg_kind(each.work), each.label, None, **values, **common)
        return join

    def _poll(self, join: Join, branches: Sequence[Branch[object]], records: list[Leg]) -> Collection[UUID]:
        """Start branches in the free slots, and decide the group when its counts allow."""
        replay = self._replay
        while not join.decision:
            with replay.engine:
                leg = replay.host.fill_group(join)
            if leg is not None and isinstance(work := branches[leg.position - join.position - 1].work, partial):
                join.started_count += 1
                replay.expire_rows_at(leg)
                legs.call_function_leg(replay, leg, work)
            elif decision := join.compute_decision():
                self._decide(join, decision, records)
            else:
                return (join.id,)
        return replay.get_unwinding_poll(leg for leg in records if join.winner_positions and leg.is_cancel_requested)()

    def _decide(self, join: Join, decision: JoinDecision, records: list[Leg]) -> None:
        failed = [leg for leg in records if join.fail_fast and leg.status in (LegStatus.FAILED, LegStatus.CANCELLED)]
        failed.sort(key=lambda leg: (leg.settled_at, leg.sequence_number))
        with self._replay.engine:
            self._replay.host.decide_join(join, decision, failed[:1])
            self._replay.host.cancel_legs([leg for leg in records if not leg.is_settled], Disposition.SIBLING_FAILED)

    def _build_result(self, join: Join, handles: Handles) -> list[object]:
        replay, states = self._replay, [handle.state for handle in handles]
        if join.decision == JoinDecision.MET:
            return self._get_results(handles)
        if join.winner_positions:  # the branch that failed first, with fail_fast
            raise replay.prepare_raise(get_error(replay, states[join.winner_positions[0] - join.position - 1]))
        raise replay.prepare_raise(build_join_error(replay, states))


class Parallel[T](Group[T]):
    def __init__(self, scope: ScopeState, branches: Sequence[object], concurrency: int | None, fail_fast: bool) -> None:
        super().__init__(scope, "saga.parallel", concurrency, fail_fast)
        self._branches = [each for each in branches if isinstance(each, Branch)]
        if len(self._branches) < max(2, len(branches)):
            raise self._replay.fail(
                f"saga.parallel() at {self._call_site} needs at least two branches, each from branch(label, work).",
                "Use saga.run() for one, and saga.map() for a list.",
                code="invalid_argument",
            )

    def _wait(self) -> Suspending[Callable[[], object]]:
        old_labels = {new: old for old, new in self._replay.host.definition.renamed.items() if new}
        identity = self._compute_identity(old_labels, str)
        if old_labels and not self._replay.matcher.has_candidates(
            get_match_key(self._replay.task.id, JoinKind.GROUP, "parallel", identity.rows)
        ):
            identity = self._compute_identity({}, str)
        return self._run_branches("parallel", identity, self._branches, tuple)

    def _compute_identity(self, labels: Mapping[str, str], naming: Naming) -> Identity:
        """Results are positional, so the identity includes the label and the rows of each position."""
        identities = [
            (labels.get(each.label, each.label), compute_identity(each.work, naming=naming)) for each in self._branches
        ]
        rows = compute_digest(repr([(label, identity.rows) for label, identity in identities]))
        arguments = compute_digest(repr([identity.arguments for _, identity in identities]))
        return Identity(rows, arguments, (), partial(self._compute_identity, labels))


@dataclass(frozen=True)
class MapArguments:
    label: str
    fn: Callable[[Any], object]
    items: Iterable[object]
    undo: object
    workflow: type | None


class Map[T](Group[T]):
    def __init__(self, scope: ScopeState, arguments: MapArguments, concurrency: int | None, fail_fast: bool) -> None:
        super().__init__(scope, "saga.map", concurrency, fail_fast)
        self._label = self._replay.clean_label(arguments.label)
        self._arguments = arguments
        if isinstance(arguments.items, str | bytes | Mapping) or not isinstance(arguments.items, Iterable):
            raise self._reject_argument("items", "a list or a queryset", type(arguments.items))

    def _wait(self) -> Suspending[Callable[[], object]]:
        replay, label, arguments = self._replay, self._label, self._arguments
        items = arguments.items if isinstance(arguments.items, QuerySet) else list(arguments.items)
        # The items are recorded, so they distinguish maps only where the label repeats.
        identity = compute_identity(arguments.fn, extra_arguments=items)
        step = replay.match_record(Step, StepKind.ITEMS, label, identity)
        with replay.engine:
            if step is None:
                value = encode_result(f'the items of "{label}"', items)
                step = replay.add_record(Step, StepKind.ITEMS, label, identity, value=value, call_site=self._call_site)
            undo = encode_undo(arguments.undo, label)
        branches: list[Branch[object]] = [
            Branch(
                f"{label[:190]}[{index}]", legs.clean_work(replay, label, arguments.fn(item)), undo, arguments.workflow
            )
            for index, item in enumerate(replay.decode_value(step))
        ]
        return self._run_branches(label, Identity(str(step.position), ""), branches, list)
