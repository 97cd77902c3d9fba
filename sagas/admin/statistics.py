"""The page that shows where the runs of one workflow wait."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from django.http import Http404, HttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _

from sagas import access
from sagas.admin.context import AdminContext, Link
from sagas.admin.counts import RunCount, get_live_counts
from sagas.admin.diagram import build_workflow_diagram
from sagas.enums import RunStatus
from sagas.formatting import format_count, format_duration, format_undone_label, get_state_label
from sagas.queries.runs import disable_jit
from sagas.queries.visits import get_visit_statistics

_PERIOD_DAYS = (1, 7, 30, 90, 365)
_DEFAULT_PERIOD_DAYS = 30


class Share(NamedTuple):
    label: object
    run_count: int
    percent: str
    status: str | None = ""


class StateRow(NamedTuple):
    label: object
    live: RunCount | None
    visit_count: int
    median: str
    percentile_90: str
    targets: list[Share]


@disable_jit()
def render_statistics_page(context: AdminContext, workflow: str) -> HttpResponse:
    visibilities = access.get_row_visibilities(context.request, context.site, for_counting=True)
    if (visibility := next((each for each in visibilities if each.definition.name == workflow), None)) is None:
        raise Http404(_("The workflow does not exist, or you do not have permission to view it."))
    definition = visibility.definition
    days = days if (days := context.get_integer("days")) in _PERIOD_DAYS else _DEFAULT_PERIOD_DAYS
    since = timezone.now() - timedelta(days=days)
    statistics = get_visit_statistics(definition, since, visibility.run_condition, visibility.exceeds_key_limit)
    live_counts = get_live_counts(context, workflow).states[workflow]

    rows, captions = [], {}
    for name in dict.fromkeys([*definition.states, *live_counts]):
        live, visits = live_counts.get(name), statistics.visits[name]
        if name in statistics.state_outcomes:
            captions[name] = format_count(statistics.state_outcomes[name])
            if not live:
                continue
        durations = [visits.get_percentile(percent) for percent in (50, 90)]
        median, percentile_90 = ["" if each is None else format_duration(each) for each in durations]
        targets = [
            Share(get_state_label(target, workflow), count, _format_percent(count, visits.targets.total()))
            for target, count in visits.targets.most_common()
        ]
        rows.append(
            StateRow(get_state_label(name, workflow), live, len(visits.durations), median, percentile_90, targets)
        )
        live_caption = _("%(count)s live") % {"count": live.formatted_count if live else 0}
        captions.setdefault(name, " · ".join(filter(None, [live_caption, median])))

    outcomes: Counter[tuple[object, str | None]] = Counter()
    for name, count in statistics.state_outcomes.items():
        outcomes[definition.states[name].label, definition.states[name].outcome or ""] += count
    for name, count in statistics.undone_outcomes.items():
        outcomes[format_undone_label(get_state_label(name, workflow)), None] += count
    for status, count in statistics.status_outcomes.items():
        outcomes[RunStatus(status).label, status] += count
    return context.render_page(
        "sagas/statistics.html",
        workflow,
        [*context.get_breadcrumbs(), Link(_("Overview"), context.get_url("sagas_overview_changelist"))],
        period_days=_PERIOD_DAYS,
        days=days,
        diagram=build_workflow_diagram(definition, captions, live_counts),
        rows=rows,
        outcomes=[
            Share(label, count, _format_percent(count, outcomes.total()), status)
            for (label, status), count in outcomes.items()
        ],
        outcome_count=outcomes.total(),
        statistics=statistics,
        is_incomplete=bool(visibility.undercounted_statuses),
    )


def _format_percent(count: int, total: int) -> str:
    """Rounding never gives 0% or 100% for a share that is neither."""
    percent = 100 * count / (total or 1)
    return "<1%" if 0 < percent < 1 else ">99%" if 99 < percent < 100 else f"{percent:.0f}%"
