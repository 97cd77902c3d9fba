"""The workflow panel above a row's change form."""

from typing import NamedTuple

from django.contrib.admin.utils import display_for_field
from django.db.models import Model
from django.utils.crypto import salted_hmac
from django.utils.translation import gettext as _

from sagas import access
from sagas.admin.columns import StatusColumn
from sagas.admin.context import AdminContext, Button, get_url_prefix
from sagas.admin.summary import Summary, build_summary
from sagas.enums import HistoryKind
from sagas.models import HistoryEntry, Run
from sagas.queries.runs import get_latest_run
from sagas.serialization.references import get_object_id


class Panel(NamedTuple):
    title: object
    field_name: str
    # The field's value as the read-only form field shows it.
    field_text: str
    badge: str | None
    summary: Summary | None
    buttons: list[Button]


class Panels(NamedTuple):
    panels: list[Panel]
    refresh_url: str
    refresh_ms: int | None
    # Whether a run has changed state since the change form was rendered, and whether the buttons are then omitted.
    has_state_changed: bool
    is_form_outdated: bool
    page_url: str


def build_panels(
    context: AdminContext, model: type[Model], columns: list[StatusColumn], row: Model, page_url: str, is_poll: bool
) -> Panels:
    """``page_url`` is the URL of the change form. A poll's parameters describe the row when that was rendered."""
    prefix, object_id = f"{get_url_prefix(model)}_sagas", get_object_id(row)
    runs = [get_latest_run(column.subject, object_id) for column in columns]
    has_one_workflow = sum(len(column.definitions) for column in columns) == 1
    panels = []
    for column, run in zip(columns, runs, strict=True):
        value = column.field.value_from_object(row)
        summary = build_summary(context, context.describe_run(run, row), f"{prefix}_send", page_url) if run else None
        buttons = list(summary.buttons) if summary else []
        for definition in column.definitions if run is None or not run.is_live else ():
            state = definition.get_starting_state(value)
            if state and not state.outcome and access.can_start_run(context.request, definition, row, context.site):
                label = _("Start") if has_one_workflow else _("Start %(name)s") % {"name": definition.name}
                fields: dict[str, object] = {"workflow": definition.name, "object_id": object_id}
                buttons.append(
                    Button(label, "post", context.get_url(f"{prefix}_start", _next=page_url), fields, "primary")
                )
        title = column.field.verbose_name if len(columns) > 1 else _("Workflow")
        text = display_for_field(value, column.field, "-")
        panels.append(Panel(title, column.field.name, text, column(row), summary, buttons))
    digest = _compute_digest(row, columns)
    visits = {f"visit_{run.id.hex}": run.visit for run in runs if run}
    url = context.get_url(f"{prefix}_panels", object_id=object_id, digest=digest, _next=page_url, **visits)
    intervals = [panel.summary.refresh_ms for panel in panels if panel.summary and panel.summary.refresh_ms]
    changed_runs = [run for run in runs if is_poll and run and run.visit != _get_rendered_visit(context, run)]
    is_outdated = any(_is_form_outdated(context, run, digest) for run in changed_runs)
    return Panels(panels, url, min(intervals, default=None), bool(changed_runs), is_outdated, page_url)


def _compute_digest(row: Model, columns: list[StatusColumn]) -> str:
    tracked = [column.field for column in columns]
    values = [str(vars(row).get(field.attname)) for field in row._meta.concrete_fields if field not in tracked]
    return salted_hmac(__name__, repr(values), algorithm="sha256").hexdigest()[:16]


def _get_rendered_visit(context: AdminContext, run: Run) -> int:
    return context.get_integer(f"visit_{run.id.hex}")


def _is_form_outdated(context: AdminContext, run: Run, digest: str) -> bool:
    """Whether a button would act on data that the user has not seen, such as a claim that was revised meanwhile."""
    rendered_visit = _get_rendered_visit(context, run)
    if not rendered_visit or context.request.GET.get("digest") != digest:
        return True
    # An event may have come with changes to related rows, which the digest does not cover.
    transitions = HistoryEntry.objects.filter(run=run).exclude(target="").order_by("id")
    return HistoryKind.EVENT in transitions.values_list("kind", flat=True)[rendered_visit:]
