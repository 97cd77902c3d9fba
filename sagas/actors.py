"""The users on whose behalf runs are started, events are sent and steps are executed."""

from typing import Any, Protocol

from django.contrib.auth import get_permission_codename, get_user_model
from django.db import router
from django.db.models import Model, QuerySet


class Actor(Protocol):
    """An instance of the project's user model, or ``AnonymousUser``."""

    @property
    def pk(self) -> object: ...
    def get_username(self) -> str: ...
    def has_perm(self, perm: str, obj: Any = None) -> bool: ...


def get_user_key(user: Actor | None) -> str:
    return "" if user is None or user.pk is None else str(user.pk)


def find_user(key: str) -> Actor | None:
    """Return ``None`` if ``key`` is empty or the user has been deleted."""
    if not key:
        return None
    model = get_user_model()
    return QuerySet(model, using=router.db_for_write(model)).filter(pk=key).first()


def has_model_permission(user: Actor, model: type[Model], action: str, row: Model | None = None) -> bool:
    """Test Django's permission on ``model`` or on ``row``, without consulting any ``ModelAdmin``."""
    permission = f"{model._meta.app_label}.{get_permission_codename(action, model._meta)}"
    return user.has_perm(permission) or (row is not None and user.has_perm(permission, row))


def has_view_permission(user: Actor, model: type[Model], row: Model | None = None) -> bool:
    # As in the admin, the change permission includes the view permission.
    return any(has_model_permission(user, model, action, row) for action in ("view", "change"))


def is_active_user(user: Actor) -> bool:
    return user.pk is not None and bool(getattr(user, "is_active", True))


def select_active_users() -> QuerySet[Any]:
    model = get_user_model()
    users: QuerySet[Any] = QuerySet(model, using=router.db_for_write(model))
    return users.filter(is_active=True) if _has_user_field("is_active") else users


def has_groups() -> bool:
    return _has_user_field("groups")


def _has_user_field(name: str) -> bool:
    options = get_user_model()._meta
    return any(field.name == name for field in (*options.concrete_fields, *options.many_to_many))
