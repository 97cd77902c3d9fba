"""The hooks on a tracked model: the status guard, autostart and the rescheduling of timers."""

from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router, transaction
from django.db.models import Model, QuerySet

from sagas import compat
from sagas.definition.workflows import WorkflowDefinition
from sagas.errors import CannotStart, StatusIsTracked, UsageError
from sagas.models import get_database_alias
from sagas.rows import fsm, writer
from sagas.rows.state import (
    MISSING,
    get_row_state,
    override_row_state,
    record_loaded_status,
    set_saved_expressions,
)
from sagas.services import messages, request_scopes, starting
from sagas.store.backends import get_backend, get_connection
from sagas.store.selects import Lock
from sagas.tracking import guards, querysets
from sagas.tracking.fields import (
    StatusField,
    get_autostart_definitions,
    get_message_definitions,
    get_row_timer_fields,
    get_tracked_fields,
    track_field,
)
from sagas.tracking.stale_saves import is_status_unchanged, save_with_current_status, update_if_current

_before_insert: ContextVar[Callable[[Model], None] | None] = ContextVar("before_insert", default=None)


def install_tracking(definition: WorkflowDefinition, *, is_module_loaded: bool = False) -> None:
    try:
        field = definition.field
    except UsageError:
        return  # the system checks report it
    if field.is_relation:
        return
    compat.install_model_hooks(field.model, _save_and_load_expressions, _update_columns, _refresh_row, _clean_fields)
    compat.install_save_hook(field.model, save_with_current_status)
    compat.install_delete_hook(field.model, guards.check_delete)
    querysets.install_queryset_guards()
    if _SerializerValidator(field) not in field.validators:
        field.validators.append(_SerializerValidator(field))
    if definition.workflow.autostart:
        request_scopes.install_request_scopes()
    track_field(field)
    # Finding the transitions executes the module's lazy imports, which may need it to be complete.
    if fsm.is_fsm_field(field) and (apps.ready or is_module_loaded):
        fsm.declare_transitions(definition)
        fsm.guard_transitions(_check_transition)


def _check_transition(instance: Model, field: object = None, target: object = None, **kwargs: object) -> None:
    """Reject the project's own transition before its receivers, such as django-fsm-log, have seen it."""
    is_own = get_row_state(instance).writing_attname is not None or instance._state.adding
    for each in get_tracked_fields(type(instance)) if isinstance(target, str | int) and not is_own else ():
        if each is field and target != vars(instance).get(each.attname):
            guards.check_assigned_status(instance, each, target, Lock.NONE)


def _is_insert(row: Model) -> bool:
    return row.pk is None or (row._state.adding and row._meta.pk.has_default())


def _get_assigned_fields(row: Model) -> list[StatusField]:
    """Return the tracked fields that code other than the engine has assigned since ``row`` was loaded."""
    return [
        field
        for field in get_tracked_fields(type(row))
        if not (is_status_unchanged(row, field.attname) or _is_insert(row))
        and field.attname != get_row_state(row).writing_attname
    ]


def _refresh_row(refresh: Callable[..., None], row: Model, *args: Any, **kwargs: Any) -> None:
    with override_row_state(row, is_refreshing=True):
        refresh(*args, **kwargs)
        is_full_refresh = not (args[1:] or kwargs.get("fields"))
        if is_full_refresh and (skipped := fsm.get_unrefreshed_attnames(row, get_tracked_fields(type(row)))):
            refresh(*args, **{**kwargs, "fields": skipped})


def _clean_fields(clean: Callable[..., None], row: Model, exclude: Collection[str] | None = None) -> None:
    """Report an assigned status as a field error, so that a form does not fail in ``save()``."""
    clean(exclude=exclude)
    for field in _get_assigned_fields(row):
        if field.name not in (exclude or ()):
            try:
                guards.check_assigned_status(row, field, vars(row)[field.attname], Lock.NONE)
            except StatusIsTracked as error:
                raise ValidationError({field.name: ValidationError(str(error), error.code)}) from None


@dataclass(frozen=True)
class _SerializerValidator:
    """REST framework copies a model field's validators, and never calls ``clean_fields()``."""

    field: StatusField
    requires_context = True

    def __call__(self, value: object, serializer_field: Any = None) -> None:
        row = getattr(serializer_field and serializer_field.parent, "instance", None)
        if isinstance(row, self.field.model) and value != getattr(row, self.field.attname):
            try:
                guards.check_assigned_status(row, self.field, value, Lock.NONE)
            except StatusIsTracked as error:
                raise ValidationError(str(error), error.code) from None

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _save_and_load_expressions(save: Callable[..., None], row: Model, *args: Any, **options: Any) -> None:
    """Without UPDATE ... RETURNING, Django defers a saved expression's field. The engine must see its new value."""
    _save_row(save, row, *args, **options)
    if attnames := [name for name in get_row_state(row).saved_expressions or () if name not in vars(row)]:
        rows: QuerySet[Model] = QuerySet(type(row), using=row._state.db)
        vars(row).update(rows.values(*attnames).get(pk=row.pk))


def _save_row(save: Callable[..., None], row: Model, *args: Any, **options: Any) -> None:
    model, is_new = type(row), row._state.adding or row.pk is None
    for field in get_tracked_fields(model) if is_new else ():
        record_loaded_status(row, field.attname, vars(row).get(field.attname))
    assigned_fields, timer_fields = [], []
    if not (options.get("force_insert") or _is_insert(row)):
        update_fields = options.get("update_fields")
        assigned_fields = [
            field for field in _get_assigned_fields(row) if update_fields is None or field.attname in update_fields
        ]
        timer_fields = [field for field in get_row_timer_fields(model) if not guards.is_saved_by_run(row, field)]
    definitions, recipients = get_autostart_definitions(model), get_message_definitions(model)
    if options.get("raw") or not (assigned_fields or definitions or timer_fields or recipients):
        save(*args, **options)
        return
    alias = options.get("using") or router.db_for_write(model, instance=row)
    is_created = is_new or bool(options.get("force_insert"))
    with ExitStack() as stack:

        def begin_insert(inserted_row: Model) -> None:
            # The UPDATE matched nothing, as for a copy with a new key. Its INSERT and its run commit together.
            nonlocal is_created
            if inserted_row is row and not is_created:
                is_created = True
                stack.enter_context(transaction.atomic(alias, savepoint=False))

        if assigned_fields or timer_fields or is_created:
            stack.enter_context(transaction.atomic(alias))
            get_backend(get_connection(get_database_alias())).acquire_write_lock()
        checked_statuses = {field.attname: vars(row)[field.attname] for field in assigned_fields}
        for field in assigned_fields:
            guards.check_assigned_status(row, field, checked_statuses[field.attname])
        with override_row_state(row, checked_statuses=checked_statuses), _before_insert.set(begin_insert):
            save(*args, **options)
        for field in timer_fields:
            guards.request_timer_rescheduling(row, field)
        for definition in recipients:
            if not guards.is_saved_by_run(row, definition.field):
                messages.observe_saved_row(definition, row, options.get("update_fields"))
        for definition in definitions if is_created else ():
            with suppress(CannotStart):  # the row was created in a terminal state
                starting.start_run(definition, row, scope=request_scopes.get_open_scope())


def _update_columns(update: compat.Update, row: Model, queryset: QuerySet[Any], values: compat.ColumnValues) -> object:
    """Omit from the UPDATE each status that is unchanged since ``row`` was loaded, because it may be stale."""
    state = get_row_state(row)
    if state.writing_attname is not None:
        values |= writer.get_derived_values(row, set(queryset.model._meta.local_concrete_fields) - values.keys())
        queryset = QuerySet(queryset.model, using=queryset.db)  # the base manager may hide soft-deleted rows
    if state.saved_expressions is not None:
        expressions = {field.attname: value for field, value in values.items() if hasattr(value, "resolve_expression")}
        set_saved_expressions(row, {**state.saved_expressions, **expressions})
    written_statuses = {}
    for field in get_tracked_fields(type(row)):
        if is_status_unchanged(row, field.attname):
            # A MonitorField of django-model-utils would take the refresh of a stale status for a change.
            omitted = [field, *(each for each in values if getattr(each, "monitor", None) == field.name)]
            values = {each: value for each, value in values.items() if each not in omitted}
        elif field in values:
            status = written_statuses[field.attname] = vars(row)[field.attname]
            is_checked = state.checked_statuses.get(field.attname, MISSING) == status
            if is_checked or state.writing_attname == field.attname or queryset.db != get_database_alias():
                continue
            if not row._state.adding:  # a pre_save receiver assigned it
                guards.check_assigned_status(row, field, status)
            elif protected := guards.find_protected_status(row, field):
                # A new instance overwrites the row, as in loaddata, which bypasses _save_row(). It is a stale copy.
                values[field] = vars(row)[field.attname] = written_statuses[field.attname] = protected[0]
                if field in get_row_timer_fields(type(row)):
                    guards.request_timer_rescheduling(row, field)
    result = update_if_current(update, row, queryset, values)
    if not result and (before_insert := _before_insert.get()):
        before_insert(row)
    for attname, status in written_statuses.items():
        record_loaded_status(row, attname, status)
    return result
