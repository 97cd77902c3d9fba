"""Keyset pagination: every page has the same cost, and no transaction stays open between pages."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import batched
from typing import Any
from uuid import UUID

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import Field, Model, Q, QuerySet
from django.db.models.functions import Coalesce
from django.utils.http import urlsafe_base64_decode, urlsafe_base64_encode

from sagas.models import Run, WorkItem, get_database_alias
from sagas.models.assignments import DUE_ORDER, PRIORITY_ORDER

_RUNS_PER_BATCH = 500
# Limits the memory of a batch whose runs have long journals.
_RECORDS_PER_BATCH = 10_000
# Each queue may list 1,000 keys, and the number of parameters in a statement is limited.
_QUEUES_PER_QUERY = 20
# How many of the newest runs are scanned for a status, and how many older matches are read from the status index.
RECENT = 5_000
PICKED = 500


class InvalidCursor(ValueError):
    pass


class Keyset:
    """A total ordering of rows, and the cursors that identify a position in it."""

    def __init__(self, model: type[Model], *order: str) -> None:
        self.order, meta = order, model._meta
        self._fields: list[Any] = [meta.pk if name == "pk" else meta.get_field(name.lstrip("-")) for name in order]

    def build_cursor(self, row: Model) -> str:
        return urlsafe_base64_encode(" ".join(field.value_to_string(row) for field in self._fields).encode())

    def parse_cursor(self, cursor: str | None, is_inclusive: bool = False) -> Q:
        """Return a filter for the rows after ``cursor``, and with ``is_inclusive`` also for the row at it."""
        if not cursor:
            return Q()
        try:
            strings = urlsafe_base64_decode(cursor).decode().split(" ")
            values = [_parse_value(field, string) for field, string in zip(self._fields, strings, strict=True)]
        except ValueError, ValidationError, OverflowError:
            raise InvalidCursor(cursor) from None
        return self._build_range_filter(values, is_inclusive)

    def _build_range_filter(self, values: Sequence[object], is_inclusive: bool = False) -> Q:
        later = Q()
        for name, value in reversed(list(zip(self.order, values, strict=True))):
            lookup = f"{name[1:]}__lt" if name.startswith("-") else f"{name}__gt"
            # The bound on the first field is a separate conjunct, so that an index scan can start from it.
            strict, inclusive = Q(**{lookup: value}), Q(**{f"{lookup}e": value})
            later = inclusive & (strict | later) if later else inclusive if is_inclusive else strict
        return later

    def iter_pages(self, rows: QuerySet[Any], page_size: int, *columns: str) -> Iterator[list[dict[str, Any]]]:
        """Yield all of ``rows``, as dictionaries of ``columns`` and the ordering fields."""
        names = [name.removeprefix("-") for name in self.order]
        ordered, remaining = rows.order_by(*self.order).values(*names, *columns), Q()
        while page := list(ordered.filter(remaining)[:page_size]):
            yield page
            if len(page) < page_size:
                return
            remaining = self._build_range_filter([page[-1][name] for name in names])

    def fetch_page(self, rows: QuerySet[Any], limit: int, cursor: str | None = None) -> tuple[list[Any], str | None]:
        """Return one page, and the cursor of the next."""
        return self.split_page(list(rows.filter(self.parse_cursor(cursor)).order_by(*self.order)[: limit + 1]), limit)

    def split_page(self, results: list[Any], limit: int) -> tuple[list[Any], str | None]:
        return results[:limit], self.build_cursor(results[limit - 1]) if len(results) > limit else None


def _parse_value(field: Field[Any, Any], string: str) -> object:
    value = field.to_python(string)
    if not isinstance(value, datetime):
        return value
    if (value.tzinfo is not None) != settings.USE_TZ:
        raise ValueError(string)
    return value.astimezone(UTC) if settings.USE_TZ else value


BY_ENTRY_TIME = Keyset(Run, "entered_at", "id")
BY_ENTRY_TIME_DESCENDING = Keyset(Run, "-entered_at", "-id")
NEWEST_FIRST = Keyset(Run, "-id")
ITEMS_BY_PRIORITY = Keyset(WorkItem, *PRIORITY_ORDER)
ITEMS_BY_DUE_DATE = Keyset(WorkItem, *DUE_ORDER)


def fetch_newest_by_status(matching: QuerySet[Run], visible: Q, size: int, after: Q) -> list[Run]:
    """Return the newest ``visible`` runs. ``matching`` filters by status, and ``after`` is the position of the page.

    There is no index on (status, id), because every status change would have to update it. The query planner assumes
    that matches are evenly distributed, so it would scan the whole table when they are all old.
    """
    runs = Run.objects.all()
    candidates = matching.filter(visible, after).order_by("-id")
    boundary_id = runs.filter(after).order_by("-id").values_list("id", flat=True)[RECENT:].first()
    if boundary_id is None:
        return list(candidates[:size])
    results = list(candidates.filter(id__gt=boundary_id)[:size])
    if len(results) == size:
        return results
    # Ordering by an expression makes the database read the matches, from the status index, and sort those.
    older = matching.filter(id__lte=boundary_id).order_by(Coalesce("id", "id").desc())
    ids = list(older.values_list("id", flat=True)[:PICKED])
    results += runs.filter(visible, id__in=ids).order_by("-id")[: size - len(results)]
    if len(results) < size and len(ids) == PICKED:
        results += candidates.filter(id__lt=ids[-1])[: size - len(results)]
    return results


def fetch_longest_waiting(queues: Sequence[QuerySet[Run]], size: int, keyset: Keyset = BY_ENTRY_TIME) -> list[Run]:
    """Return the first ``size`` runs of the merged ``queues``. Only the head of each is read."""
    heads = [queue.order_by(*keyset.order)[:size] for queue in queues]
    results: list[Run] = []
    for first, *rest in batched(heads, _QUEUES_PER_QUERY, strict=False):
        if not rest:
            results += first
        elif connections[get_database_alias()].features.supports_slicing_ordering_in_compound:
            results += first.union(*rest, all=True).order_by(*keyset.order)[:size]
        else:  # SQLite cannot limit the parts of a union, but it can limit subqueries
            in_any_head = Q(*[Q(id__in=head.values("id")) for head in (first, *rest)], _connector=Q.OR)
            results += Run.objects.filter(in_any_head).order_by(*keyset.order)[:size]
    return sorted(results, key=lambda run: (run.entered_at, run.id), reverse=keyset is BY_ENTRY_TIME_DESCENDING)[:size]


def iter_run_id_batches(runs: QuerySet[Run]) -> Iterator[list[UUID]]:
    for page in Keyset(Run, "id").iter_pages(runs, _RUNS_PER_BATCH, "last_position"):
        batch: list[UUID] = []
        record_count = 0
        for run in page:
            if batch and record_count + run["last_position"] > _RECORDS_PER_BATCH:
                yield batch
                batch, record_count = [], 0
            batch.append(run["id"])
            record_count += run["last_position"]
        yield batch
