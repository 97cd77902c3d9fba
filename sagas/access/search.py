"""Finds runs by id, by their row's key or name, or by the ``search_fields`` of the row's admin."""

import operator
import re
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple
from uuid import UUID

from django.db import models
from django.db.models import FETCH_PEERS, Model, Q, QuerySet
from django.db.models.functions import Cast
from django.db.models.lookups import IContains

from sagas.access.visibility import RowVisibility, get_model_admins, is_shown_by_admin
from sagas.models import get_database_alias

# The maximum number of rows that one query of a search loads or matches, highest primary key first.
MAX_ROW_COUNT = 1_000
_MAX_WORD_COUNT = 10


class SearchResult(NamedTuple):
    """``condition`` selects runs, and does not check their visibility."""

    condition: Q
    is_truncated: bool


def search_runs(term: str, scopes: Iterable[tuple[RowVisibility, Q]]) -> SearchResult:
    """Search the rows of each workflow in ``scopes`` that satisfy its condition."""
    try:
        return SearchResult(Q(id=UUID(term)) | Q(object_id__in=[term, str(UUID(term))]), False)
    except ValueError:
        condition, is_truncated = Q(object_id=term), False
    for visibility, scope in scopes:
        for keys, is_capped in _iter_matches(visibility, scope, term):
            condition |= Q(subject=visibility.definition.subject, object_id__in=[str(key) for key in keys])
            is_truncated |= is_capped
    return SearchResult(condition, is_truncated)


def _iter_matches(visibility: RowVisibility, scope: Q, term: str) -> Iterator[tuple[list[object], bool]]:
    request, site = visibility.request, visibility.site
    for admin in get_model_admins(site, visibility.definition.model) if site else ():
        if admin.get_search_fields(request) and is_shown_by_admin(admin, request):
            rows = admin.get_queryset(request).using(get_database_alias()).filter(scope)
            matches, _may_have_duplicates = admin.get_search_results(request, rows, term)
            keys = list(matches.order_by("-pk").values_list("pk", flat=True).distinct()[: MAX_ROW_COUNT + 1])
            yield keys[:MAX_ROW_COUNT], len(keys) > MAX_ROW_COUNT
    yield _match_names(visibility.rows.filter(scope), term.casefold())


def _match_names(rows: QuerySet[Any], term: str) -> tuple[list[object], bool]:
    """``__str__()`` is Python code, so it is compared for the newest rows and for older rows that SQL preselects."""
    names, is_capped = _fetch_names(rows)
    if is_capped:
        # A word that every name contains, such as "Trip" in f"Trip to {city}", need not be in any column.
        words = [word for word in re.findall(r"\w+", term) if not all(word in name for name in names.values())]
        conditions = [_build_word_condition(rows.model, word) for word in words[:_MAX_WORD_COUNT]]
        older_names, is_capped = _fetch_names(rows.filter(*conditions, pk__lt=[*names][-1]))
        names |= older_names
    return [key for key, name in names.items() if all(word in name for word in term.split())], is_capped


def _fetch_names(rows: QuerySet[Any]) -> tuple[dict[object, str], bool]:
    newest = list(rows.fetch_mode(FETCH_PEERS).order_by("-pk")[: MAX_ROW_COUNT + 1])
    return {row.pk: str(row).casefold() for row in newest[:MAX_ROW_COUNT]}, len(newest) > MAX_ROW_COUNT


def _build_word_condition(model: type[Model], word: str) -> Q:
    """Match ``word`` in the primary key, or in a string field of the row or of a row that it refers to."""
    names = _get_string_field_names(model)
    for field in model._meta.concrete_fields:
        if isinstance(field, models.ForeignKey):
            names += [f"{field.name}__{name}" for name in _get_string_field_names(field.related_model)]
    in_key = Q(IContains(Cast("pk", models.CharField()), word))
    return reduce(operator.or_, [Q(**{f"{name}__icontains": word}) for name in names], in_key)


def _get_string_field_names(model: type[Model]) -> list[str]:
    fields = [field for field in model._meta.concrete_fields if isinstance(field, models.CharField | models.TextField)]
    return [field.name for field in fields if field.get_lookup("icontains")]
