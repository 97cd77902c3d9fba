"""The tag that puts a row's state and event buttons on the site's own pages."""

from django import template
from django.db.models import Model

from sagas.errors import UsageError
from sagas.inbox.panels import build_panels

register = template.Library()


@register.inclusion_tag("sagas/inbox/panel.html", takes_context=True)
def workflow_panel(context: template.Context, row: Model) -> dict[str, object]:
    if not isinstance(row, Model):
        raise UsageError(f"workflow_panel needs a model instance; got {row!r}.", "Check the variable's name.")
    if (request := getattr(context, "request", None)) is None:
        raise UsageError("workflow_panel needs the request.", "Render the template with render(request, ...).")
    return build_panels(request, row) | {"csp_nonce": context.get("csp_nonce")}
