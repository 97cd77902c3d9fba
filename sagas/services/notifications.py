"""Sends the mail about a work item."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from django.core.mail import send_mail
from django.template.loader import render_to_string
from django.urls import NoReverseMatch, reverse

from sagas.conf import get_config
from sagas.context import current_actor
from sagas.models import WorkItem
from sagas.primitives.activities import activity

_MAX_SUBJECT_LENGTH = 200


# The retries span between half a day and a day.
@activity(retries=30, backoff=30, timeout=120)
def send_notification(item_id: UUID, kind: str) -> None:
    """Send nothing if the recipient, who is the job's actor, can no longer act on the item."""
    user: Any = current_actor()
    address = user and getattr(user, user.get_email_field_name(), "")
    item = address and WorkItem.objects.filter(pk=item_id).for_user(user).select_related("run").first()
    if not item or item.run.definition is None:
        return
    state = item.run.definition.get_state(item.state)
    context = {"item": item, "kind": kind, "user": user, "row": item.run.item, "state": state}
    context["url"] = _build_item_url(item, user)
    subject = " ".join(render_to_string("sagas/mail/subject.txt", context).split())
    send_mail(subject[:_MAX_SUBJECT_LENGTH], render_to_string("sagas/mail/body.txt", context), None, [address])


def _build_item_url(item: WorkItem, user: object) -> str:
    names = ["sagas-inbox:detail", *["admin:sagas_inbox_detail"] * bool(getattr(user, "is_staff", False))]
    for name in names if (site_url := get_config().SITE_URL) else ():
        with suppress(NoReverseMatch):
            return f"{str(site_url).rstrip('/')}{reverse(name, args=[item.id])}"
    return ""
