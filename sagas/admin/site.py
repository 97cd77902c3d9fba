"""Registers the Sagas section on an admin site."""

from django.apps.registry import Apps
from django.contrib.admin import AdminSite
from django.db import models
from django.utils.translation import gettext_lazy as _

from sagas.admin.inbox import InboxAdmin
from sagas.admin.messages import MessageAdmin
from sagas.admin.overview import OverviewAdmin
from sagas.admin.records import CompensationAdmin, JoinAdmin, LegAdmin
from sagas.admin.runs import RunAdmin
from sagas.admin.schedules import ScheduleAdmin
from sagas.admin.work_items import DelegationAdmin
from sagas.admin.worker_warning import install_index_warning
from sagas.models import Compensation, Delegation, Join, Leg, Message, Run, Schedule


def _build_page_model(name: str, label: object) -> type[models.Model]:
    """The admin index lists only models. One in a separate registry gets no migration, table or permission."""
    options = {"apps": Apps(), "app_label": "sagas", "managed": False}
    options |= {"verbose_name": label, "verbose_name_plural": label}
    return type(name, (models.Model,), {"__module__": __name__, "Meta": type("Meta", (), options)})


_ADMIN_CLASSES = (
    (_build_page_model("Inbox", _("inbox")), InboxAdmin),
    (_build_page_model("Overview", _("overview")), OverviewAdmin),
    (Run, RunAdmin),
    (Schedule, ScheduleAdmin),
    (Message, MessageAdmin),
    (Leg, LegAdmin),
    (Join, JoinAdmin),
    (Compensation, CompensationAdmin),
    (Delegation, DelegationAdmin),
)


def register_section(site: AdminSite) -> None:
    """Add the Sagas section to ``site``. The default site has it already."""
    if not site.is_registered(Run):
        install_index_warning(site)
    for model, admin_class in _ADMIN_CLASSES:
        if not site.is_registered(model):
            site.register(model, admin_class)
