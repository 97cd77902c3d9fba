"""What a repair, or an event that ends a run, will cause. Confirmation pages show this before the first attempt."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple
from uuid import UUID

from django.db.models import F
from django.utils.translation import gettext as _

from sagas.admin.context import AdminContext
from sagas.enums import (
    OPEN_UNDO_STATUSES,
    UNSETTLED_LEG_STATUSES,
    BodyStatus,
    LegKind,
    LegStatus,
    RepairAction,
    UndoStatus,
)
from sagas.formatting import format_labels, get_function_name, get_state_label
from sagas.models import Compensation, HistoryEntry, Leg, Run


class Consequence(NamedTuple):
    text: str
    # Whether the effect goes beyond what the action's name suggests.
    is_warning: bool = False


class Consequences:
    """Describes actions on ``runs`` or their records, with a number of queries that is independent of ``runs``."""

    def __init__(self, context: AdminContext, runs: Collection[Run]) -> None:
        self.context, self.runs = context, runs

    def describe_repair(
        self, action: RepairAction, record: Run | Leg | Compensation, run: Run
    ) -> Iterator[Consequence]:
        match action, record:
            case RepairAction.CANCEL, _:
                yield from self.describe_ending(run)
            case RepairAction.RESTART, _:
                yield from self._describe_restart(run)
            case RepairAction.RETRY, _:
                for leg in self._get_stuck_legs(run):
                    yield _describe_retry(leg, run)
                if undos := [undo for undo in self._undos[run.id] if undo.status == UndoStatus.STUCK]:
                    yield Consequence(_("These undos are called again: %s.") % _format_undos(undos))
            case RepairAction.RETRY_ACTIVITY, Leg() as leg:
                yield _describe_retry(leg, run)
            case RepairAction.FAIL_ACTIVITY, Leg() as leg:
                yield from self._describe_failure(leg, run)
            case RepairAction.SKIP_UNDO, Compensation() as undo:
                yield from self._describe_skip(undo, run)

    def describe_ending(self, run: Run) -> Iterator[Consequence]:
        """Describe the effects of ending ``run`` as failed or cancelled."""
        yield from self._describe_parent(run)
        yield from self._describe_unwinding(run, self._undos[run.id])

    def _describe_failure(self, leg: Leg, run: Run) -> Iterator[Consequence]:
        if leg.has_unrecordable_result:
            text = _("“%(label)s” has succeeded. If you fail it, its effect remains and its undo is never called.")
            yield Consequence(text % {"label": leg.label}, is_warning=True)
        if leg.is_outstanding and not leg.is_cancel_requested:
            yield Consequence(_("Unless the workflow handles the failure, the run fails and its work is undone."))
            yield from self._describe_parent(run)

    def _describe_parent(self, run: Run) -> Iterator[Consequence]:
        if run.id in self._parent_names:
            text = _(
                "%(parent)s is waiting for this run. Unless it has an alternative, it fails and its work is undone."
            )
            yield Consequence(text % {"parent": self._parent_names[run.id]}, is_warning=True)

    def _describe_unwinding(self, run: Run, undos: list[Compensation]) -> Iterator[Consequence]:
        legs = [leg for leg in self._legs[run.id] if not leg.is_detached]
        if labels := [leg.label for leg in legs if leg.status != LegStatus.STUCK]:
            yield Consequence(_("This unfinished work is cancelled: %s.") % format_labels(labels))
        if undos:
            yield Consequence(_("This finished work is undone: %s.") % _format_undos(undos))
        if labels := [leg.label for leg in legs if leg.has_unrecordable_result]:
            text = _("The result of %s cannot be recorded. The run stays stuck until you retry that activity.")
            yield Consequence(text % format_labels(labels), is_warning=True)
        if labels := [leg.label for leg in legs if leg.status == LegStatus.STUCK and not leg.has_unrecordable_result]:
            text = _("The outcome of %s is unknown. The run stays stuck until you retry or fail that activity.")
            yield Consequence(text % format_labels(labels), is_warning=True)
        if labels := [undo.label for undo in undos if undo.status == UndoStatus.STUCK]:
            text = _("The undo of %s is stuck. The run stays stuck until you retry or skip that undo.")
            yield Consequence(text % format_labels(labels), is_warning=True)

    def _describe_restart(self, run: Run) -> Iterator[Consequence]:
        # The retained undos of earlier visits stay on the stack.
        undos = [
            undo
            for undo in self._undos[run.id]
            if undo.status != UndoStatus.RETAINED or undo.position > run.visit_start_position
        ]
        yield from self._describe_unwinding(run, undos)
        if undos:
            text = _("The run then repeats %s. If an undo is skipped, that work takes effect twice.")
            yield Consequence(text % _format_undos(undos[::-1]), is_warning=True)

    def _describe_skip(self, undo: Compensation, run: Run) -> Iterator[Consequence]:
        labels = {"label": undo.label, "state": get_state_label(run.state, run.workflow)}
        if run.id in self._repeating_run_ids:
            text = _("The run then starts “%(state)s” again and repeats “%(label)s”, which takes effect a second time.")
            yield Consequence(text % labels, is_warning=True)
        elif not run.outcome:
            text = _("The run then continues. If it repeats “%(label)s”, that takes effect a second time.")
            yield Consequence(text % labels, is_warning=True)
        else:
            yield Consequence(_("“%(label)s” stays in effect although the run has ended.") % labels, is_warning=True)

    def _get_stuck_legs(self, run: Run) -> list[Leg]:
        return [leg for leg in self._legs[run.id] if leg.status == LegStatus.STUCK]

    def _get_ids_with_journals(self) -> list[UUID]:
        return [run.id for run in self.runs if run.last_position]

    @cached_property
    def _legs(self) -> dict[UUID, list[Leg]]:
        legs = Leg.objects.filter(kind__in=(LegKind.CHILD, LegKind.ACTIVITY), status__in=UNSETTLED_LEG_STATUSES)
        legs = legs.filter(run__in=self._get_ids_with_journals()).only(
            "run", "label", "status", "disposition", "undo_function", "error_details"
        )
        return _group_by_run(legs.order_by("position"))

    @cached_property
    def _undos(self) -> dict[UUID, list[Compensation]]:
        undos = Compensation.objects.filter(run__in=self._get_ids_with_journals(), status__in=OPEN_UNDO_STATUSES)
        return _group_by_run(undos.only("run", "label", "status", "position").order_by("-position"))

    @cached_property
    def _parent_names(self) -> dict[UUID | None, str]:
        """The name of the parent that still waits for the run, by the id of the run."""
        leg_ids = [run.parent_leg for run in self.runs if run.parent_leg]
        legs = Leg.objects.filter(id__in=leg_ids, settled_at=None, disposition="").only("run", "child")
        parents = self.context.fetch_visible(leg.run_id for leg in legs)
        return {leg.child_id: parents[leg.run_id].name if leg.run_id in parents else _("Another run") for leg in legs}

    @cached_property
    def _repeating_run_ids(self) -> set[UUID]:
        """The runs that have re-entered their state, and execute its body once the undos have finished."""
        waiting = [run for run in self.runs if run.body_status == BodyStatus.NOT_STARTED]
        entries = HistoryEntry.objects.filter(run__in=waiting, source=F("target"), at__gte=F("run__entered_at"))
        return set(entries.values_list("run", flat=True))


def _describe_retry(leg: Leg, run: Run) -> Consequence:
    labels = {"label": leg.label, "undo": get_function_name(leg.undo_function)}
    if leg.has_unrecordable_result:
        text = _(
            "“%(label)s” has succeeded, and is not called again. The workflow's code and the activity's undo receive "
            "its result, with text in place of each part that cannot be recorded."
        )
        return Consequence(text % labels, is_warning=True)
    if not leg.is_cancel_requested and not run.outcome:
        return Consequence(_("“%(label)s” is called again with the same idempotency key.") % labels)
    text = _("“%(label)s” is no longer needed, but it is called again to determine its outcome, so it may take effect.")
    if leg.undo_function and not leg.is_detached:
        effect = _("If it does, it is then undone by %(undo)s.")
    else:
        effect = _("Nothing will undo it.")
    return Consequence(f"{text % labels} {effect % labels}", is_warning=True)


def _format_undos(undos: list[Compensation]) -> str:
    return format_labels([undo.label for undo in undos])


def _group_by_run[R: (Leg, Compensation)](records: Iterable[R]) -> dict[UUID, list[R]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.run_id].append(record)
    return groups
