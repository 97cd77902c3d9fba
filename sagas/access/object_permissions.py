"""Permissions on single rows. Django has no API that lists such rows, so they are selected through django-guardian."""

from typing import Any

from django.apps import apps
from django.contrib.auth import get_permission_codename
from django.db.models import Model, QuerySet
from django.http import HttpRequest
lazy from guardian.shortcuts import get_objects_for_user

from sagas.actors import is_active_user
from sagas.models import get_database_alias


def select_permitted_rows(request: HttpRequest, model: type[Model]) -> QuerySet[Any] | None:
    """Select the rows that the user may view or change individually. Return ``None`` if there is none."""
    if not apps.is_installed("guardian") or not is_active_user(request.user):
        return None
    cache: dict[object, QuerySet[Any] | None] = vars(request).setdefault("_sagas_permitted_rows", {})
    if (key := (request.user.pk, model)) not in cache:
        codenames = [get_permission_codename(action, model._meta) for action in ("view", "change")]
        rows: QuerySet[Any] = QuerySet(model, using=get_database_alias())
        rows = get_objects_for_user(request.user, codenames, rows, any_perm=True, accept_global_perms=False)
        cache[key] = rows if rows.exists() else None
    return cache[key]
