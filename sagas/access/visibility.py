"""The rows and runs that a user may see.

The project's ``ModelAdmin`` decides which rows a user sees, and a run is as visible as its row. If ``site`` registers
the model, that admin site decides. Otherwise every admin site that registers the model must show the row.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any
from uuid import UUID

from django.apps import apps
from django.contrib.admin import AdminSite, ModelAdmin
from django.contrib.admin.sites import all_sites
from django.db import connections, models
from django.db.models import Case, Exists, Model, OuterRef, Q, QuerySet, Value, When
from django.db.models.expressions import Combinable
from django.db.models.functions import Cast, Replace
from django.db.models.lookups import Exact, IsNull
from django.http import HttpRequest

from sagas.access.object_permissions import select_permitted_rows
from sagas.access.permissions import has_action_permission
from sagas.actors import has_model_permission, has_view_permission
from sagas.definition import registry
from sagas.definition.workflows import WorkflowDefinition
from sagas.enums import BUSY_RUN_STATUSES, FINISHED_RUN_STATUSES, RunStatus
from sagas.models import FunctionCall, Run, get_database_alias
from sagas.queries.runs import get_run_state
from sagas.serialization.references import get_object_id

# If a user sees at most this many rows, their runs are selected by key. Otherwise a subquery tests each run.
MAX_KEY_COUNT = 1000


@dataclass
class ModelVisibility:
    """The rows of one model that one request may see."""

    request: HttpRequest
    model: type[Model]
    site: AdminSite | None

    @property
    def has_admin(self) -> bool:
        return bool(self._admins_by_site)

    @cached_property
    def _admins_by_site(self) -> list[list[ModelAdmin[Any]]]:
        """The model's admins on each admin site that decides visibility."""
        if self.site is not None and (admins := get_model_admins(self.site, self.model)):
            return [admins]
        by_site = {site: admins for site in all_sites if (admins := get_model_admins(site, self.model))}
        # An admin site that denies the user access was written for other users, so it is only the fallback.
        return [admins for site, admins in by_site.items() if site.has_permission(self.request)] or [*by_site.values()]

    @cached_property
    def _permitted_admins(self) -> list[list[ModelAdmin[Any]]]:
        return [[each for each in admins if is_shown_by_admin(each, self.request)] for admins in self._admins_by_site]

    @cached_property
    def _querysets(self) -> list[dict[ModelAdmin[Any], QuerySet[Any]]]:
        return [{admin: self._get_queryset(admin) for admin in admins} for admins in self._permitted_admins]

    def _get_queryset(self, admin: ModelAdmin[Any]) -> QuerySet[Any]:
        rows = admin.get_queryset(self.request).using(get_database_alias())
        return rows if admin.has_view_permission(self.request) else self._filter_permitted(rows)

    def _filter_permitted(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        permitted = select_permitted_rows(self.request, rows.model)
        return rows.none() if permitted is None else rows.filter(pk__in=permitted.values("pk"))

    @cached_property
    def has_access(self) -> bool:
        """Whether the user may see any row."""
        if self.model is FunctionCall:
            return has_action_permission(self.request.user, "view_function_runs")
        if self._admins_by_site:
            return all(self._permitted_admins)
        return has_view_permission(self.request.user, self.model) or _has_permitted_rows(self.request, self.model)

    @cached_property
    def rows(self) -> QuerySet[Any]:
        """Based on an admin's queryset where possible, to keep its joins and annotations."""
        rows: QuerySet[Any] = QuerySet(self.model, using=get_database_alias())
        if not (self.has_admin or self.model is FunctionCall or has_view_permission(self.request.user, self.model)):
            return self._filter_permitted(rows)
        for by_admin in self._querysets:
            querysets = list(by_admin.values())
            if not querysets:
                return rows.none()
            if len(querysets) == 1 and querysets[0].model is rows.model and not _is_filtered(rows):
                rows = querysets[0]
            elif all(map(_is_filtered, querysets)):
                subqueries = [Exists(queryset.filter(pk=OuterRef("pk"))) for queryset in querysets]
                rows = rows.filter(reduce(operator.or_, subqueries, Q()))
        return rows

    @property
    def has_hidden_rows(self) -> bool:
        return _is_filtered(self.rows)

    @cached_property
    def has_row_permission(self) -> bool:
        """Whether an admin overrides ``has_view_permission()``, and so may hide rows that SQL cannot exclude."""
        return any(_overrides(admin, "has_view_permission") for admins in self._permitted_admins for admin in admins)

    def find_rows(self, keys: Collection[object], *, for_change: bool = False) -> dict[str, Model | None]:
        """Return the visible rows by object id. If no row is hidden, a deleted row is included as ``None``."""
        if not self.has_access:
            return {}
        rows = _fetch_rows(self.rows, keys)
        deleted = {} if self.has_hidden_rows else dict.fromkeys({*map(str, keys)} - {*rows})
        if for_change and not self._admins_by_site:
            user = self.request.user
            rows = {key: row for key, row in rows.items() if has_model_permission(user, self.model, "change", row)}
        for by_admin in self._querysets:
            allowed_keys = {
                key
                for admin, queryset in by_admin.items()
                # An admin's permission methods may rely on the annotations of its own queryset.
                for key, row in (rows if queryset is self.rows else _fetch_rows(queryset, rows)).items()
                if (not _overrides(admin, "has_view_permission") or admin.has_view_permission(self.request, row))
                and (not for_change or _is_permitted_by_admin(admin, self.request, "change", row))
            }
            rows = {key: row for key, row in rows.items() if key in allowed_keys}
        return rows | deleted


@dataclass
class RowVisibility(ModelVisibility):
    """The rows and runs of one workflow that one request may see."""

    definition: WorkflowDefinition

    @cached_property
    def _keys(self) -> list[str] | None:
        keys = self.rows.order_by().values_list("pk", flat=True)[: MAX_KEY_COUNT + 1]
        return [str(key) for key in keys] if len(keys) <= MAX_KEY_COUNT else None

    @cached_property
    def run_condition(self) -> Q:
        condition = Q(workflow=self.definition.name)
        if not self.has_hidden_rows:
            return condition
        if self._keys is not None:
            return condition & Q(object_id__in=self._keys)
        return condition & build_row_condition(self.definition, self.rows)

    @property
    def exceeds_key_limit(self) -> bool:
        """Whether some rows are hidden and more than ``MAX_KEY_COUNT`` are visible."""
        return self.has_hidden_rows and self._keys is None

    @cached_property
    def for_counting(self) -> RowVisibility:
        return (
            CountedVisibility(self.request, self.model, self.site, self.definition) if self.has_row_permission else self
        )

    @property
    def undercounted_statuses(self) -> Collection[str]:
        """The statuses for which ``run_condition`` may omit visible runs."""
        return ()


class CountedVisibility(RowVisibility):
    """A visibility whose ``run_condition`` includes the per-row checks, for results that cannot be filtered later.

    It checks the rows of at most ``MAX_KEY_COUNT`` busy, waiting and finished runs each, and omits the other runs.
    """

    has_hidden_rows = True
    exceeds_key_limit = False

    @cached_property
    def _base(self) -> RowVisibility:
        return get_row_visibility(self.request, self.definition, self.site)

    @cached_property
    def _candidates(self) -> dict[tuple[str, ...], list[str]]:
        runs = Run.objects.filter(self._base.run_condition).values_list("object_id", flat=True)
        groups = (BUSY_RUN_STATUSES, "entered_at"), ((RunStatus.WAITING,), "entered_at"), (FINISHED_RUN_STATUSES, "-id")
        return {
            group: list(runs.filter(status__in=group).order_by(order)[: MAX_KEY_COUNT + 1]) for group, order in groups
        }

    @cached_property
    def run_condition(self) -> Q:
        keys = {key for keys in self._candidates.values() for key in keys[:MAX_KEY_COUNT]}
        return Q(workflow=self.definition.name, object_id__in=list(self._base.find_rows(keys)))

    @property
    def undercounted_statuses(self) -> Collection[str]:
        return [status for group, keys in self._candidates.items() if len(keys) > MAX_KEY_COUNT for status in group]


def get_row_visibility(
    request: HttpRequest, definition: WorkflowDefinition, site: AdminSite | None = None
) -> RowVisibility:
    """The result is cached on ``request``, since ``ModelAdmin.get_queryset()`` may execute queries."""
    cache: dict[object, RowVisibility] = vars(request).setdefault("_sagas_visibilities", {})
    return cache.setdefault(
        (request.user.pk, definition, site), RowVisibility(request, definition.model, site, definition)
    )


def get_row_visibilities(
    request: HttpRequest, site: AdminSite | None = None, *, for_counting: bool = False
) -> list[RowVisibility]:
    """Pass ``for_counting`` unless each selected run is then checked with ``get_visible_rows()``."""
    visibilities = [get_row_visibility(request, definition, site) for definition in registry.definitions.values()]
    return [each.for_counting if for_counting else each for each in visibilities if each.has_access]


def get_visible_definitions(request: HttpRequest, site: AdminSite | None = None) -> list[WorkflowDefinition]:
    return [visibility.definition for visibility in get_row_visibilities(request, site)]


def is_shown_by_admin(admin: ModelAdmin[Any], request: HttpRequest, row: Model | None = None) -> bool:
    """Whether the user may see ``row``, which is in the admin's queryset, or any row if ``row`` is ``None``."""
    # Not has_view_or_change_permission(): a row that the admin hides from viewers is hidden from editors too.
    if row is None:
        return admin.has_view_permission(request) or _has_permitted_rows(request, admin.model)
    return _is_permitted_by_admin(admin, request, "view", row)


def _is_permitted_by_admin(admin: ModelAdmin[Any], request: HttpRequest, action: str, row: Model) -> bool:
    """Django's own methods ignore permissions on single rows. A method that the project overrides decides alone."""
    if getattr(admin, name := f"has_{action}_permission")(request, row):
        return True
    if _overrides(admin, name) or not _has_permitted_rows(request, admin.model):
        return False
    return any(has_model_permission(request.user, admin.model, each, row) for each in {action, "change"})


def _overrides(admin: ModelAdmin[Any], name: str) -> bool:
    return getattr(getattr(admin, name), "__func__", None) is not getattr(ModelAdmin, name)


def _has_permitted_rows(request: HttpRequest, model: type[Model]) -> bool:
    return select_permitted_rows(request, model) is not None


def can_start_run(
    request: HttpRequest, definition: WorkflowDefinition, row: Model, site: AdminSite | None = None
) -> bool:
    """Starting a run requires the change permission on a visible row."""
    rows = get_row_visibility(request, definition, site).find_rows([row.pk], for_change=True)
    return any(each is not None for each in rows.values())


def find_visible_row(request: HttpRequest, definition: WorkflowDefinition, keys: Iterable[object]) -> Model | None:
    """Return the first visible row that has one of ``keys``."""
    visibility = get_row_visibility(request, definition)
    return next((row for key in keys for row in visibility.find_rows([key]).values() if row is not None), None)


def get_run_condition(
    request: HttpRequest,
    site: AdminSite | None = None,
    *,
    without: Collection[RowVisibility] = (),
    for_counting: bool = False,
) -> Q:
    """Return the part of the visibility rule that SQL can test. ``get_visible_rows()`` adds the per-row checks."""
    visibilities = [
        each for each in get_row_visibilities(request, site, for_counting=for_counting) if each not in without
    ]
    unrestricted = [each.definition.name for each in visibilities if not each.has_hidden_rows]
    condition = Q(workflow__in=unrestricted)
    if _can_view_unknown_workflows(request):
        if len(unrestricted) == len(registry.definitions):
            return Q()
        condition |= ~Q(workflow__in=list(registry.definitions))
    return reduce(operator.or_, [each.run_condition for each in visibilities if each.has_hidden_rows], condition)


def get_visible_runs(
    request: HttpRequest, site: AdminSite | None = None, *, for_counting: bool = False
) -> QuerySet[Run]:
    return Run.objects.filter(get_run_condition(request, site, for_counting=for_counting))


def can_view_run(request: HttpRequest, run: Run, site: AdminSite | None = None) -> bool:
    return run.id in get_visible_rows(request, [run], site)


def get_visible_rows(
    request: HttpRequest, runs: Iterable[Run], site: AdminSite | None = None
) -> dict[UUID, Model | None]:
    """Return the row of each visible run by run id (``None`` if deleted), and refresh those runs' state names."""
    runs_by_definition = defaultdict(list)
    for run in runs:
        runs_by_definition[run.definition].append(run)
    visible_rows: dict[UUID, Model | None] = {}
    for definition, group in runs_by_definition.items():
        if definition is None:
            visible_rows |= {run.id: None for run in group if _can_view_unknown_workflows(request)}
            continue
        rows = get_row_visibility(request, definition, site).find_rows([run.object_id for run in group])
        for run in group:
            if run.object_id in rows:
                visible_rows[run.id] = rows[run.object_id]
                refresh_state_name(run, rows[run.object_id])
    return visible_rows


def refresh_state_name(run: Run, row: Model | None) -> None:
    """A parked run stores a renamed state's old name until its next pass. This changes only the instance."""
    if run.definition is not None and (state := get_run_state(run.definition, run, row)):
        run.state = state.name


def get_model_admins(site: AdminSite, model: type[Model]) -> list[ModelAdmin[Any]]:
    """Return the admin of ``model`` or of its nearest base class, or else the admins of its proxies."""
    for base in model.__mro__:
        if site.is_registered(base):
            return [site.get_model_admin(base)]
    proxies = [other for other in apps.get_models() if other._meta.concrete_model is model._meta.concrete_model]
    return [site.get_model_admin(proxy) for proxy in proxies if site.is_registered(proxy)]


def build_row_condition(definition: WorkflowDefinition, rows: QuerySet[Any]) -> Q:
    """Return a condition that selects the runs whose row is in ``rows``."""
    # A scalar subquery tests each run in turn and stops at a full page. For EXISTS, PostgreSQL reads every row.
    row = rows.filter(pk=_cast_object_id(definition)).order_by().values("pk")[:1]
    return Q(IsNull(models.Subquery(row), False))


class _ExactString(models.Func):
    """MariaDB cannot compare two columns that have different binary collations, unless one is stated explicitly."""

    template = "%(expressions)s"

    def as_mysql(self, compiler: Any, connection: Any, **kwargs: Any) -> Any:
        collation = "utf8mb4_nopad_bin" if connection.mysql_is_mariadb else "utf8mb4_0900_bin"
        return self.as_sql(compiler, connection, template=f"(%(expressions)s COLLATE {collation})")


def _cast_object_id(definition: WorkflowDefinition) -> Combinable:
    """Convert the outer run's ``object_id`` to the type of the model's primary key, so that its index is used."""
    field: Any = definition.model._meta.pk
    while field.is_relation:
        field = field.target_field
    object_id = OuterRef("object_id")
    if isinstance(field, models.CharField | models.TextField):
        return _ExactString(object_id, output_field=models.CharField())
    if isinstance(field, models.UUIDField) and not connections[get_database_alias()].features.has_native_uuid_field:
        return Replace(object_id, Value("-"), output_field=models.CharField())
    # PostgreSQL may cast before it has compared the workflow, and another model's key would fail to convert.
    workflow = models.ExpressionWrapper(OuterRef("workflow"), models.CharField())
    own_id = Case(When(Exact(workflow, Value(definition.name)), then=object_id), output_field=models.CharField())
    return Cast(own_id, models.BigIntegerField() if isinstance(field, models.IntegerField) else field)


def _can_view_unknown_workflows(request: HttpRequest) -> bool:
    """A run whose workflow was removed has no model to define a permission."""
    return bool(request.user.is_active and getattr(request.user, "is_superuser", False))


def _fetch_rows(rows: QuerySet[Any], keys: Collection[object]) -> dict[str, Model]:
    # A client's key may overflow its column, which only the exact lookup handles.
    matches = rows.filter(pk=next(iter(keys))) if len(keys) == 1 else rows.filter(pk__in=set(keys))
    return {get_object_id(row): row for row in matches}


def _is_filtered(rows: QuerySet[Any]) -> bool:
    return bool(rows.query.where or rows.query.distinct_fields)
