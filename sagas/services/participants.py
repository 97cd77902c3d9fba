"""Removes the references to a deleted user or group. They have no constraint: users may be in another database."""

from django.apps import apps
from django.conf import settings
from django.db.models import Model, Q
from django.db.models.signals import post_delete

from sagas.models import Delegation, Participant, WorkItem


def connect_receivers() -> None:
    for label, receiver in ((settings.AUTH_USER_MODEL, _remove_user), ("auth.Group", _remove_group)):
        concrete_model = apps.get_model(label)._meta.concrete_model
        for model in apps.get_models():
            if model._meta.concrete_model is concrete_model:  # a proxy is the sender of its own signals
                post_delete.connect(receiver, model)


def _remove_user(instance: Model, **kwargs: object) -> None:
    WorkItem.objects.filter(assignee=instance.pk).update(assignee=None, is_claimed=False)
    Participant.objects.filter(user=instance.pk).delete()
    Delegation.objects.filter(Q(user=instance.pk) | Q(delegate=instance.pk)).delete()


def _remove_group(instance: Model, **kwargs: object) -> None:
    Participant.objects.filter(group=instance.pk).delete()
