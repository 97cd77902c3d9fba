"""The text with which the admin's delete page explains that a run still needs a row."""

from collections.abc import Sequence

from django.contrib.admin.utils import NestedObjects
from django.db import router
from django.db.models import Model, QuerySet
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext as _

from sagas.admin.context import AdminContext, Link, VisibleRun
from sagas.formatting import get_state_label
from sagas.models import Run


def describe_protected(context: AdminContext, rows: Sequence[Model] | QuerySet[Model]) -> list[str]:
    """Describe the objects that protect ``rows``. Return an empty list if none of them is a run."""
    # ModelAdmin.get_deleted_objects() returns them only as text.
    collector = NestedObjects(using=router.db_for_write(type(rows[0])), origin=rows)
    collector.collect(rows)
    runs = [each for each in collector.protected if isinstance(each, Run)]
    visible = context.filter_visible(runs) | context.fetch_visible(run.parent_id for run in runs)
    others = [
        format_html("{}: {}", capfirst(each._meta.verbose_name), str(Link(str(each), context.get_row_url(each))))
        for each in collector.protected
        if runs and not isinstance(each, Run)
    ]
    return [_describe_run(run, visible.get(run.id), visible.get(run.parent_id)) for run in runs] + others


def _describe_run(run: Run, visible: VisibleRun | None, parent: VisibleRun | None) -> str:
    if visible and run.is_live and run.outcome:
        text = _("The run of {row}, which has ended but still has work to undo or cancel. Wait until it finishes.")
        return format_html(text, row=str(visible.run_link))
    if visible and run.is_live:
        text = _("The run of {row}, which is in the state “{state}”. Wait until it finishes, or cancel it first.")
        return format_html(text, row=str(visible.run_link), state=get_state_label(run.state, run.workflow))
    if visible and parent and not run.is_live:
        text = _("The run of {parent}, which may still have to undo {row}. Wait until it finishes, or cancel it first.")
        return format_html(text, parent=str(parent.run_link), row=visible.name)
    return _("A run that you do not have permission to view. Wait until it finishes, or ask an operator to cancel it.")
