"""The overview page. Counts of finished runs stop at MAX_COUNT."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched

from django.db.models import Exists, IntegerField, OuterRef, QuerySet, Subquery, Value
from django.db.models.functions import Cast
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from sagas import access
from sagas.access.work_items import ASSIGN_PERMISSION, has_assignments
from sagas.admin import counts
from sagas.admin.base import PageAdmin
from sagas.admin.context import AdminContext, Link, VisibleRun, get_url_prefix
from sagas.admin.counts import RunCount, get_live_counts
from sagas.admin.late_results import get_late_result_rows
from sagas.admin.statistics import render_statistics_page
from sagas.admin.worker_warning import add_worker_warning
from sagas.definition import registry
from sagas.enums import FINISHED_RUN_STATUSES, RunStatus
from sagas.formatting import format_undone_label, get_state_label
from sagas.models import Compensation, Job, Leg, Run, WorkItem
from sagas.queries.health import select_long_attempts
from sagas.queries.late_results import select_late_results
from sagas.queries.pagination import fetch_longest_waiting
from sagas.queries.runs import disable_jit
from sagas.queries.stuck import get_stuck_groups
from sagas.queries.undos import build_undone_condition

_MAX_LISTED_RUNS = 10
_MAX_LISTED_CAUSES = 25
_MAX_LISTED_ATTEMPTS = 25
_MAX_LISTED_ITEMS = 25
_COUNTS_PER_QUERY = 25


@dataclass
class WorkflowCounts:
    live: dict[str, RunCount] = field(default_factory=dict)
    finished: list[RunCount] = field(default_factory=list)

    @property
    def max_live_count(self) -> int:
        return max(each.count for each in self.live.values())


class OverviewAdmin(PageAdmin):
    def get_urls(self) -> list[URLPattern]:
        return [*super().get_urls(), self.build_route("<path:workflow>/", require_safe(self.workflow_view), "workflow")]

    def workflow_view(self, request: HttpRequest, workflow: str) -> HttpResponse:
        return add_worker_warning(render_statistics_page(self.get_context(request), workflow))

    @disable_jit()
    def render_page(self, context: AdminContext) -> HttpResponse:
        runs = access.get_visible_runs(context.request, context.site, for_counting=True)
        live_counts = get_live_counts(context)
        workflows = defaultdict(
            WorkflowCounts, {name: WorkflowCounts(each) for name, each in live_counts.states.items()}
        )
        # One queryset for each workflow, because the condition of `runs` may list 1,000 keys for every workflow.
        visibilities = access.get_row_visibilities(context.request, context.site, for_counting=True)
        runs_by_workflow = {each.definition.name: Run.objects.filter(each.run_condition) for each in visibilities}
        undercounted = [
            each.definition.name for each in visibilities if RunStatus.SUCCEEDED in each.undercounted_statuses
        ]
        for workflow, run_count in _iter_finished_counts(context, runs_by_workflow):
            run_count.is_capped |= workflow in undercounted
            workflows[workflow].finished.append(run_count)
        for name, workflow_counts in workflows.items():
            live = workflow_counts.live
            order = list(registry.definitions[name].states) if name in registry.definitions else []
            workflow_counts.live = {state: live[state] for state in [*order, *sorted(live)] if state in live}
        queues = [
            runs_by_workflow.get(name, runs).filter(status=RunStatus.WAITING, workflow=name, state=state)
            for _entered_at, name, state in sorted(live_counts.waits)[:_MAX_LISTED_RUNS]
        ]
        return context.render_page(
            "sagas/overview.html",
            _("Overview"),
            context.get_breadcrumbs(),
            totals=live_counts.totals.values(),
            workflows=sorted(workflows.items()),
            oldest_runs=context.filter_visible(fetch_longest_waiting(queues, _MAX_LISTED_RUNS)).values(),
            causes=get_stuck_groups(runs, _MAX_LISTED_CAUSES),
            long_attempts=list(_iter_long_attempts(context, runs)),
            unactionable_items=list(_iter_unactionable_items(context, runs)) if has_assignments() else [],
            late_results=get_late_result_rows(
                context, select_late_results().filter(Exists(runs.filter(pk=OuterRef("run_id"))))
            ),
            defined_workflows=runs_by_workflow.keys(),
        )


def _iter_long_attempts(context: AdminContext, runs: QuerySet[Run]) -> Iterator[tuple[Job, Link, VisibleRun]]:
    """Yield the oldest attempts, each with a link to its leg or compensation, where it can be abandoned."""
    attempts = select_long_attempts().filter(Exists(runs.filter(pk=OuterRef("run_id"))))
    jobs = list(attempts.defer("arguments").order_by("leased_at")[:_MAX_LISTED_ATTEMPTS])
    visible_runs = context.fetch_visible(job.run_id for job in jobs)
    for job in jobs:
        if visible := visible_runs.get(job.run_id):
            url_name = f"{get_url_prefix(Compensation if job.record_id else Leg)}_change"
            yield job, Link(job.name, context.get_url(url_name, job.record_id or job.id)), visible


def _iter_unactionable_items(context: AdminContext, runs: QuerySet[Run]) -> Iterator[tuple[WorkItem, VisibleRun, str]]:
    """Yield the oldest items, each with the URL of the page on which the user can assign it."""
    unactionable = WorkItem.objects.filter_unactionable().filter(Exists(runs.filter(pk=OuterRef("run_id"))))
    items = list(unactionable.order_by("opened_at")[:_MAX_LISTED_ITEMS])
    visible_runs, can_assign = (
        context.fetch_visible(item.run_id for item in items),
        context.user.has_perm(ASSIGN_PERMISSION),
    )
    for item in items:
        if visible := visible_runs.get(item.run_id):
            yield item, visible, context.get_url("sagas_inbox_detail", item.id) if can_assign else ""


class _CountSubquery(Subquery):
    """A subquery yields one value, so this is ``undone_count * base + total_count``."""

    template = "(SELECT COALESCE(SUM(is_undone), 0) * %(base)d + COUNT(*) FROM (%(subquery)s) capped)"
    output_field = IntegerField()
    empty_result_set_value = 0


def _iter_finished_counts(context: AdminContext, runs: dict[str, QuerySet[Run]]) -> Iterator[tuple[str, RunCount]]:
    """Yield a count for each terminal state, and for each finished status that has no terminal state."""
    groups = []
    for workflow in runs:
        states = registry.definitions[workflow].states
        for status in FINISHED_RUN_STATUSES:
            terminals = [{"state": name} for name, state in states.items() if state.outcome == status]
            groups += [(workflow, status, terminal) for terminal in terminals or [{}]]
    for batch in batched(groups, _COUNTS_PER_QUERY, strict=False):
        subqueries = [
            _count_runs(runs[workflow].filter(status=status, **terminal), status)
            for workflow, status, terminal in batch
        ]
        # The ORM selects only from a table. Any run serves, and if there is none, every count is 0.
        values = Run.objects.values_list(*subqueries).first() or ()
        for (workflow, status, terminal), value in zip(batch, values, strict=False):
            undone_count, total_count = divmod(value, counts.MAX_COUNT + 1)
            label = get_state_label(terminal["state"], workflow) if terminal else status.label
            get_url = partial(
                context.get_url, "sagas_run_changelist", workflow=workflow, status__exact=status, **terminal
            )
            is_capped = total_count == counts.MAX_COUNT
            if count := total_count - undone_count:
                url = get_url(undone="no") if undone_count else get_url()
                yield workflow, RunCount(label, url, status, count, is_capped)
            if undone_count:
                yield (
                    workflow,
                    RunCount(format_undone_label(label), get_url(undone="yes"), None, undone_count, is_capped),
                )


def _count_runs(runs: QuerySet[Run], status: RunStatus) -> _CountSubquery:
    is_undone = Cast(build_undone_condition(), IntegerField()) if status == RunStatus.SUCCEEDED else Value(0)
    # Ordered like the index, so that the database reads only MAX_COUNT of its entries.
    window = runs.order_by("state", "entered_at").values(is_undone=is_undone)[: counts.MAX_COUNT]
    return _CountSubquery(window, base=counts.MAX_COUNT + 1)
