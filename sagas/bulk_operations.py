"""Applies the stored selection of an admin action: within the request or, if it is large, as a durable function."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any
from uuid import UUID

from django.db import transaction
from django.forms import BaseForm
from django.utils import timezone, translation
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from sagas.actors import Actor, is_active_user
from sagas.definition import registry
from sagas.enums import RepairAction
from sagas.errors import CannotRestart, OperationRejected, WorkflowError
from sagas.formatting import describe_restart_error
from sagas.functions import durable
from sagas.models import BulkItem, BulkOperation, get_database_alias
from sagas.primitives.activities import activity
from sagas.serialization.references import sanitize_text
from sagas.services import bulk
from sagas.services.events import EventRequest
from sagas.services.repairs import REPAIRS
from sagas.services.transactions import begin_write_transaction
from sagas.store.backends import get_connection
from sagas.store.changes import Changes
from sagas.store.transactions import is_transient_error

logger = logging.getLogger("sagas")

type FormData = Mapping[str, Any]
type FormHook = Callable[[BaseForm], None] | None


def get_event_action_name(workflow: str, event: str) -> str:
    return f"sagas:{workflow}:{event}"


def add_items(operation: BulkOperation, items: Sequence[Mapping[str, object]]) -> None:
    changes = Changes(get_connection(get_database_alias()))
    for values in items:
        changes.add(BulkItem, operation_id=operation.id, **values)
    with transaction.atomic(changes.connection.alias, savepoint=False):
        changes.flush()


def start_operation(operation: BulkOperation, data: FormData) -> None:
    """A repeated call does nothing."""
    values = dict(data.lists()) if isinstance(data, MultiValueDict) else dict(data)
    context = {"language": translation.get_language() or "", "time_zone": timezone.get_current_timezone_name()}
    with transaction.atomic(get_database_alias()):
        run = apply_bulk_operation.using(key=operation.id).start(operation.id, values, context)
        BulkOperation.objects.filter(id=operation.id).update(background_run=run.id)


@durable
async def apply_bulk_operation(operation_id: UUID, data: dict[str, Any], context: dict[str, str]) -> None:
    while await apply_next_items(operation_id, data, context):
        pass


@activity
def apply_next_items(operation_id: UUID, data: dict[str, Any], context: dict[str, str]) -> bool:
    """Return whether there were any."""
    unprocessed = BulkItem.objects.filter(operation=operation_id, is_processed=False)
    if not (items := list(unprocessed.order_by("id")[: bulk.BATCH_SIZE])):
        return False
    operation = BulkOperation.objects.get(id=operation_id)
    with translation.override(context["language"] or None), timezone.override(context["time_zone"]):
        if (user := operation.actor) is None or not is_active_user(user):
            reject_items({item.id: _("The user who started the action is no longer active.") for item in items})
        else:
            apply_items(operation, user, items, data if operation.action in REPAIRS else MultiValueDict(data))
    return True


def apply_items(
    operation: BulkOperation, user: Actor, items: Sequence[BulkItem], data: FormData, prepare_form: FormHook = None
) -> None:
    """``data`` is an event's submitted data, or a repair's cleaned data."""
    is_repair = operation.action in REPAIRS
    for batch in [[item] for item in items] if is_repair else [items]:
        with begin_write_transaction():
            # A concurrent duplicate of the request waits for these locks, and then finds no item.
            unprocessed = BulkItem.objects.filter(id__in=[item.id for item in batch], is_processed=False)
            locked_ids = set(unprocessed.order_by("id").select_for_update().values_list("id", flat=True))
            locked = [item for item in batch if item.id in locked_ids]
            if is_repair:
                errors = _apply_repair(RepairAction(operation.action), user, locked, data)
            else:
                errors = _send_event(operation.action, user, locked, data, prepare_form)
            keys = {item.object_id: item.id for item in locked}
            reject_items({keys[key]: _describe_error(operation, key, error) for key, error in errors.items()})
            unprocessed.update(is_processed=True)


def reject_items(rejections: Mapping[int, str]) -> None:
    for rejection, ids in groupby(sorted(rejections, key=rejections.__getitem__), rejections.__getitem__):
        items = BulkItem.objects.filter(id__in=list(ids), is_processed=False)
        items.update(is_processed=True, rejection=sanitize_text(rejection))


def _send_event(
    action: str, user: Actor, items: Sequence[BulkItem], data: FormData, prepare_form: FormHook
) -> bulk.Errors:
    workflow, _separator, name = action.partition(":")[2].rpartition(":")
    definition = registry.definitions[workflow]
    event = definition.events[name]
    request = EventRequest(definition, event, "", user, data, manual=True, prepare_form=prepare_form)
    requests = [
        request._replace(row_key=item.object_id, run_id=item.selected_run_id, visit=item.visit) for item in items
    ]
    return bulk.send_batch(requests, {})


def _apply_repair(action: RepairAction, user: Actor, items: Sequence[BulkItem], data: FormData) -> bulk.Errors:
    repair = REPAIRS[action]
    errors: bulk.Errors = {}
    for item in items:
        try:
            record = repair.model.objects.filter(pk=item.object_id).first()
            if record is None or not user.has_perm(repair.permission):
                raise OperationRejected(_("It has been deleted, or you may no longer see it."))
            repair.apply(record, user, visit=item.visit, **data)
        except Exception as error:
            if is_transient_error(error):
                raise
            errors[item.object_id] = error
    return errors


def _describe_error(operation: BulkOperation, key: str, error: Exception) -> str:
    if isinstance(error, CannotRestart):
        return describe_restart_error(error)
    if isinstance(error, OperationRejected | WorkflowError):
        return str(error) or type(error).__name__
    logger.error("The bulk action %s failed for pk=%s", operation.action, key, exc_info=error)
    return _("An unexpected error occurred, and nothing changed. It has been logged.")
