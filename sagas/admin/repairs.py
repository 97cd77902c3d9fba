"""The buttons, confirmations and admin actions of the repairs."""

from collections.abc import Collection, Mapping
from typing import Any
from uuid import UUID, uuid4

from django import forms
from django.contrib import messages
from django.contrib.admin import ModelAdmin
from django.db.models import QuerySet
from django.http import HttpResponse, HttpResponseRedirect
from django.utils.translation import gettext_lazy as _

from sagas.admin.bulk import BulkAction, Preview, Target
from sagas.admin.consequences import Consequence, Consequences
from sagas.admin.context import AdminContext, Button, Link, VisibleRun, get_url_prefix
from sagas.admin.events import render_confirmation, render_unavailable
from sagas.bulk_operations import FormData
from sagas.enums import RepairAction
from sagas.errors import CannotRepair, CannotRestart, OperationRejected
from sagas.formatting import describe_repetition, describe_restart_error
from sagas.models import Compensation, Join, Leg, Run
from sagas.services.idempotency import KeyedRequest, RequestResult, execute_once
from sagas.services.repairs import REPAIRS, get_restart_rejections

type Repairable = Run | Leg | Compensation


class ReasonForm(forms.Form):
    reason = forms.CharField(
        label=_("Reason"),
        max_length=2_000,
        widget=forms.Textarea({"rows": 3}),
        help_text=_("It is recorded in the run's history with your name."),
    )


class RetryForm(ReasonForm):
    reread = forms.BooleanField(
        label=_("Read current data"),
        required=False,
        help_text=_(
            "Discards what the workflow's code has read from the database in this state, so that it sees data that "
            "you have corrected. The retry is rejected if finished work would get different arguments."
        ),
    )


class RestartForm(ReasonForm):
    force = forms.BooleanField(
        label=_("Repeat finished steps"),
        required=False,
        help_text=_("Without this, a run is not restarted if it would repeat a step that has no undo."),
    )


_FORM_CLASSES = frozendict({RepairAction.RETRY: RetryForm, RepairAction.RESTART: RestartForm})


class AdminRepair(BulkAction[Repairable]):
    def __init__(self, action: RepairAction, label: object, css_class: str, description: object) -> None:
        super().__init__(action.value, label, label)
        self.repair, self.css_class, self.description = REPAIRS[action], css_class, description

    def build_button(self, context: AdminContext, record_id: UUID, run: Run) -> Button:
        url = context.get_url(f"{get_url_prefix(self.repair.model)}_repair", record_id, self.__name__)
        return Button(self.title, "get", url, {"_visit": run.visit}, self.css_class)

    def fetch_targets(
        self, context: AdminContext, admin: ModelAdmin[Repairable], keys: Collection[str]
    ) -> dict[str, Target[Repairable]]:
        records = select_with_runs(self.repair.model).filter(pk__in=keys)
        runs = context.filter_visible(map(get_run, records))
        return {str(each.pk): _build_target(each, run) for each in records if (run := runs.get(get_run(each).id))}

    def get_rejection(self, context: AdminContext, target: Target[Repairable]) -> str:
        run, labels = get_run(target.record), {"label": str(target.record)}
        if run.definition is None:
            return str(_("The project's code no longer defines its workflow."))
        if not self.repair.get_rejection(target.record):
            return ""
        if self.repair.action in (RepairAction.ABANDON_ACTIVITY, RepairAction.ABANDON_UNDO):
            return _("“%(label)s” has no running attempt.") % labels
        if self.repair.action == RepairAction.ACKNOWLEDGE_RESULT:
            return _("“%(label)s” has no late result to acknowledge.") % labels
        if self.repair.action in (RepairAction.CANCEL, RepairAction.RESTART):
            return str(_("The run has already ended."))
        return str(_("The run is not stuck.")) if target.record is run else _("“%(label)s” is not stuck.") % labels

    def preview_targets(
        self, context: AdminContext, targets: Mapping[str, Target[Repairable]], form: forms.BaseForm | None
    ) -> dict[str, Preview]:
        is_forced = form is not None and "force" in form.fields and form["force"].value()
        consequences = Consequences(context, runs := {get_run(target.record) for target in targets.values()})
        rejections, previews = self._get_restart_rejections(runs), {}
        for key, (record, _run, _get_link) in targets.items():
            effects = consequences.describe_repair(self.repair.action, record, run := get_run(record))
            warnings = [effect.text for effect in effects if effect.is_warning]
            if (error := rejections.get(run.id)) and not (is_forced and error.steps):
                previews[key] = Preview(describe_restart_error(error))
            else:
                previews[key] = Preview(warnings=[*warnings, describe_repetition(error)] if error else warnings)
        return previews

    def _get_restart_rejections(self, runs: Collection[Run]) -> Mapping[UUID, CannotRestart]:
        return get_restart_rejections(runs) if self.repair.action == RepairAction.RESTART else {}

    def build_form(self, context: AdminContext, targets: object, is_bound: bool) -> ReasonForm:
        form_class = _FORM_CLASSES.get(self.repair.action, ReasonForm)
        return form_class(context.request.POST if is_bound else None)

    def get_data(self, context: AdminContext, form: forms.BaseForm | None) -> FormData:
        return form.cleaned_data if form else {}

    def handle_request(self, context: AdminContext, record: Repairable, visible: VisibleRun) -> HttpResponse:
        request, run, target = context.request, visible.run, _build_target(record, visible)
        next_url, form = context.get_next_url(visible.run_url), self.build_form(context, (), request.method == "POST")
        labels = {"repair": self.title, "name": target.get_link().text}
        title, breadcrumbs = _("%(repair)s: %(name)s") % labels, [*context.get_breadcrumbs(Run), visible.run_link]
        rejection = self.get_rejection(context, target)
        if not rejection and record is run and context.get_integer("_visit") != run.visit:
            rejection = _("The state of %(name)s has changed since that page was opened.") % labels
        if rejection and not form.is_bound:
            return render_unavailable(context, title, breadcrumbs, run, rejection, next_url)
        if form.is_valid():
            try:
                if self._apply_once(context, target, form, rejection):
                    messages.success(request, _("“%(repair)s” was applied to %(name)s.") % labels)
                else:
                    messages.info(
                        request, _("“%(repair)s” had already been applied to %(name)s from that page.") % labels
                    )
                return HttpResponseRedirect(next_url)
            except OperationRejected as error:
                rejection = _("Nothing was changed. %s") % error
        consequences = list(Consequences(context, [run]).describe_repair(self.repair.action, record, run))
        if not rejection and (restart_error := self._get_restart_rejections([run]).get(run.id)):
            consequences.append(Consequence(describe_restart_error(restart_error), is_warning=True))
        variables = {"run": run, "next_url": next_url, "rejection": rejection, "consequences": consequences}
        return render_confirmation(context, title, breadcrumbs, form, action=self, **variables)

    def _apply_once(self, context: AdminContext, target: Target[Repairable], form: ReasonForm, rejection: str) -> bool:
        """Return ``False`` if this rendering of the form has been applied before, and so is not rejected."""
        run, key = get_run(target.record), context.request.POST.get("_key") or uuid4().hex

        def apply_repair() -> RequestResult:
            if rejection:
                raise CannotRepair(rejection)
            try:
                self.repair.apply(target.record, context.user, visit=context.get_integer("_visit"), **form.cleaned_data)
            except CannotRestart as error:
                raise CannotRestart(describe_restart_error(error), error.steps) from error
            return RequestResult(run)

        if run.definition is None:
            raise CannotRepair(rejection)
        request = KeyedRequest(context.user, key, [["admin", self.__name__, str(target.record.pk)]], None)
        return not execute_once(request, run.definition, run.object_id, apply_repair).is_replay


_ABANDON_DESCRIPTION = _(
    "The running attempt's result is discarded, although it may still take effect. The next attempt has the same "
    "idempotency key. If no retry remains, the run becomes stuck."
)
_DESCRIPTIONS = frozendict(
    {
        RepairAction.RETRY: _("The run continues from where it is stuck. Finished steps are not repeated."),
        RepairAction.RESTART: _("The work of the current state is cancelled and undone, and the state starts again."),
        RepairAction.CANCEL: _("The run and its child runs are cancelled, and their work is undone. This is final."),
        RepairAction.RETRY_ACTIVITY: _("Unless it is known to have succeeded, the activity gets new retries."),
        RepairAction.FAIL_ACTIVITY: _("The activity counts as failed and is not undone. Check that it had no effect."),
        RepairAction.RETRY_UNDO: _("The undo is called again. The remaining undos follow when it succeeds."),
        RepairAction.SKIP_UNDO: _("The undo is never executed, and the others continue. Reverse its work manually."),
        RepairAction.ABANDON_ACTIVITY: _ABANDON_DESCRIPTION,
        RepairAction.ABANDON_UNDO: _ABANDON_DESCRIPTION,
        RepairAction.ACKNOWLEDGE_RESULT: _(
            "The late result is no longer listed, and stays in the history. Nothing is undone: if the activity's "
            "effect must be reversed, do that manually."
        ),
    }
)
_ADMIN_REPAIRS = tuple(
    AdminRepair(action, label, css_class, _DESCRIPTIONS[action])
    for action, label, css_class in (
        (RepairAction.RETRY, _("Retry"), "primary"),
        (RepairAction.RESTART, _("Restart"), ""),
        (RepairAction.CANCEL, _("Cancel run"), "destructive"),
        (RepairAction.RETRY_ACTIVITY, _("Retry activity"), "primary"),
        (RepairAction.FAIL_ACTIVITY, _("Fail activity"), "destructive"),
        (RepairAction.RETRY_UNDO, _("Retry undo"), "primary"),
        (RepairAction.SKIP_UNDO, _("Skip undo"), "destructive"),
        (RepairAction.ABANDON_ACTIVITY, _("Abandon attempt"), "destructive"),
        (RepairAction.ABANDON_UNDO, _("Abandon attempt"), "destructive"),
        (RepairAction.ACKNOWLEDGE_RESULT, _("Acknowledge"), "primary"),
    )
)


def get_permitted_repairs(context: AdminContext, model: type[Repairable | Join]) -> dict[str, AdminRepair]:
    repairs = [each for each in _ADMIN_REPAIRS if each.repair.model is model]
    return {each.__name__: each for each in repairs if context.user.has_perm(each.repair.permission)}


def build_repair_buttons(context: AdminContext, record: Repairable, run: Run) -> dict[str, Button]:
    repairs = get_permitted_repairs(context, type(record))
    return {
        name: each.build_button(context, record.id, run)
        for name, each in repairs.items()
        if not each.repair.get_rejection(record)
    }


def get_run(record: Repairable | Join) -> Run:
    return record if isinstance(record, Run) else record.run


def select_with_runs(model: type[Repairable | Join]) -> QuerySet[Any]:
    records: QuerySet[Any] = model.objects.all()
    return records if model is Run else records.select_related("run")


def _build_target(record: Repairable, visible: VisibleRun) -> Target[Repairable]:
    link = visible.run_link if isinstance(record, Run) else Link(f"{record.label} ({visible.name})", visible.run_url)
    return Target(record, visible.run, lambda: link)
