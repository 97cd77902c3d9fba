"""The responses that contain runs and their records."""

import copy
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import Model, QuerySet
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from sagas import access
from sagas.access.inbox import InboxEntry
from sagas.api.idempotency import REPLAY_HEADER
from sagas.api.serializers import BaseSerializer, RunSerializer, RunStateSerializer, RunSummarySerializer
from sagas.compat import get_http_request
from sagas.enums import HistoryKind, LegKind
from sagas.models import Compensation, HistoryEntry, Join, Leg, Run, get_database_alias
from sagas.queries.attempts import get_awaited_limits
from sagas.queries.late_results import can_have_late_result, select_late_results
from sagas.queries.pagination import Keyset
from sagas.services.idempotency import RequestResult

MAX_EMBEDDED_COUNT = 100
# The lists in a run's response, and their ordering. Compensations are in unwind order.
EMBEDDED_LISTS: dict[str, tuple[type[Leg | Join | Compensation], str]] = {
    "legs": (Leg, "position"),
    "joins": (Join, "position"),
    "compensations": (Compensation, "-position"),
}


@dataclass
class RunContext:
    """What the serializers need to know about other runs and records. Each property is loaded on first use."""

    request: Request
    runs: Sequence[Run]
    records: Sequence[object] = ()
    # Only an admin can tell whether a parent or child is visible. Without one, they are all hidden.
    uses_admin: bool = True

    @cached_property
    def _legs(self) -> list[Leg]:
        return [record for record in self.records if isinstance(record, Leg)]

    @cached_property
    def visible_run_ids(self) -> Collection[UUID]:
        ids = {*filter(None, [run.parent_id for run in self.runs] + [leg.child_id for leg in self._legs])}
        return self._get_visible_ids(Run.objects.filter(id__in=ids).defer("error", "message", "traceback"))

    @cached_property
    def undos(self) -> dict[UUID, Compensation]:
        """The compensations of the legs, and those that the runs' parents hold for them, by leg id."""
        ids = {run.parent_leg for run in self.runs if run.parent_leg}
        ids |= {leg.id for leg in self._legs if leg.undo_function}
        return {undo.id: undo for undo in Compensation.objects.filter(id__in=ids).only("status", "finished_at")}

    @cached_property
    def awaited_limits(self) -> dict[Leg | Compensation, str]:
        return get_awaited_limits(record for record in self.records if isinstance(record, Leg | Compensation))

    @cached_property
    def late_result_ids(self) -> set[UUID]:
        ids = [leg.id for leg in self._legs if can_have_late_result(leg)]
        return set(select_late_results().filter(id__in=ids).values_list("id", flat=True))

    @cached_property
    def _hidden_failure_run_ids(self) -> set[UUID]:
        failed_legs = [leg for leg in self._legs if leg.error]
        ids = {run.id for run in self.runs if run.outcome and run.error}
        ids |= {leg.child_id or leg.run_id for leg in failed_legs if leg.child_id or leg.kind == LegKind.TASK}
        return access.get_runs_with_hidden_failures(ids, self._get_visible_ids)

    @cached_property
    def redacted_run_ids(self) -> set[UUID]:
        """The runs whose body raised an error that may quote a hidden child's message."""
        entries = HistoryEntry.objects.filter(run__in=self._hidden_failure_run_ids, kind=HistoryKind.BODY)
        return set(entries.exclude(reason="").values_list("run", flat=True))

    def is_leg_redacted(self, leg: Leg) -> bool:
        """A child's leg has its row and message, and a task may have raised the error of any leg of its run."""
        if leg.child_id:
            return leg.child_id not in self.visible_run_ids or bool(leg.error and leg.child_id in self.redacted_run_ids)
        return bool(leg.kind == LegKind.TASK and leg.error and leg.run_id in self._hidden_failure_run_ids)

    def serialize(self, serializer_class: type[BaseSerializer], instance: object, *, many: bool = False) -> Any:
        return serializer_class(instance, many=many, context={"request": self.request, "related": self}).data

    def _get_visible_ids(self, runs: Iterable[Run]) -> Collection[UUID]:
        return access.get_visible_rows(get_http_request(self.request), runs) if self.uses_admin else ()


def build_page_response(request: Request, results: object, cursor: str | None = None) -> Response:
    next_url = cursor and replace_query_param(request.build_absolute_uri(), "cursor", cursor)
    return Response({"results": results, "next": next_url})


def build_summaries_response(request: Request, entries: Sequence[InboxEntry], cursor: str | None) -> Response:
    context = RunContext(request, [entry.run for entry in entries])
    results = context.serialize(RunSummarySerializer, [entry._asdict() for entry in entries], many=True)
    return build_page_response(request, results, cursor)


def build_run_response(
    request: Request, result: RequestResult, *, has_details: bool = True, queryset: QuerySet[Any] | None = None
) -> Response:
    """Without ``has_details``, return only the run's state. A viewset's ``queryset`` replaces the admin."""
    run, row = copy.copy(result.run), _fetch_row(request, result.run, queryset)
    access.refresh_state_name(run, row)
    events = access.get_sendable_events(request.user, run, row)
    data: dict[str, Any] = {"run": run, "row": row, "events": events, "more": {}}
    for name, (model, ordering) in EMBEDDED_LISTS.items() if has_details else ():
        records = model.objects.filter(run_id=run.id)
        data[name], data["more"][name] = Keyset(model, ordering).fetch_page(records, MAX_EMBEDDED_COUNT)
    embedded = [*data.get("legs", ()), *data.get("compensations", ())]
    context = RunContext(request, [run], embedded, uses_admin=queryset is None)
    body = context.serialize(RunSerializer if has_details else RunStateSerializer, data)
    return Response(body, result.status_code, headers={REPLAY_HEADER: "true"} if result.is_replay else None)


def _fetch_row(request: Request, run: Run, rows: QuerySet[Any] | None) -> Model | None:
    if run.definition is None:
        return None
    if rows is None:
        rows = access.get_row_visibility(get_http_request(request), run.definition).rows
    is_tracked = issubclass(rows.model, run.definition.model)
    # The request may have moved the row out of the queryset.
    row: Model | None = (is_tracked and rows.using(get_database_alias()).filter(pk=run.object_id).first()) or run.item
    return row
