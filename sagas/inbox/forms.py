"""The inbox's own forms."""

from datetime import datetime
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from sagas.access.work_items import find_active_user
from sagas.actors import Actor
from sagas.definition import registry
from sagas.models.assignments import WorkItemQuerySet

_MAX_WORD_COUNT = 10


class FilterForm(forms.Form):
    q = forms.CharField(label=_("Search"), required=False, max_length=200, widget=forms.SearchInput)
    # The name of a workflow, a slash, and optionally the name of a state.
    show = forms.ChoiceField(label=_("Show"), required=False)
    sort = forms.ChoiceField(label=_("Sort by"), required=False, choices=[("", _("Priority")), ("due", _("Due date"))])
    overdue = forms.BooleanField(label=_("Overdue only"), required=False)

    def __init__(self, data: Any) -> None:
        super().__init__(data, label_suffix="")
        choices: list[tuple[str, object]] = [("", _("Everything"))]
        for workflow, definition in sorted(registry.definitions.items()):
            model_name = capfirst(definition.model._meta.verbose_name_plural)
            labels = {name: definition.states[name].label for name in definition.assignments}
            if labels:
                choices.append((f"{workflow}/", _("%(name)s: any state") % {"name": model_name}))
                choices += [(f"{workflow}/{name}", f"{model_name}: {label}") for name, label in labels.items()]
        self.fields["show"].choices = choices  # type: ignore[attr-defined]

    def get_values(self) -> dict[str, Any]:
        """Return the valid values that are not blank."""
        self.is_valid()
        return {name: value for name, value in self.cleaned_data.items() if value}

    def filter_items(self, items: WorkItemQuerySet) -> WorkItemQuerySet:
        values = self.get_values()
        workflow, _separator, state = values.get("show", "").rpartition("/")
        lookups = {"workflow": workflow, "state": state, "sort_at__lte": values.get("overdue") and timezone.now()}
        words = [Q(title__icontains=word) for word in values.get("q", "").split()[:_MAX_WORD_COUNT]]
        return items.filter(*words, **{name: value for name, value in lookups.items() if value})


class UsernameField(forms.CharField):
    """Takes an exact username, so that the page discloses no list of users."""

    def __init__(self, **options: Any) -> None:
        widget = forms.TextInput({"autocapitalize": "none", "autocomplete": "off", "spellcheck": "false"})
        super().__init__(widget=widget, **options)

    def clean(self, value: object) -> Any:
        if (user := find_active_user(username := super().clean(value))) is None:
            raise ValidationError(_("No active user has the username “%(name)s”."), "unknown", {"name": username})
        return user


class AssignForm(forms.Form):
    assignee = UsernameField(label=_("Username of the new assignee"))
    reason = forms.CharField(label=_("Reason (optional)"), required=False, max_length=2000)


class DelegationForm(forms.Form):
    delegate = UsernameField(label=_("Username of the delegate"))
    starts_at, ends_at = (
        forms.DateTimeField(label=label, widget=forms.DateTimeInput({"type": "datetime-local"}, "%Y-%m-%dT%H:%M"))
        for label in (_("From"), _("Until"))
    )

    def __init__(self, user: Actor, data: Any = None) -> None:
        super().__init__(data, initial={"starts_at": timezone.now()})
        self._user = user

    def clean_delegate(self) -> Actor:
        delegate: Actor = self.cleaned_data["delegate"]
        if delegate.pk == self._user.pk:
            raise ValidationError(_("You cannot delegate to yourself."))
        return delegate

    def clean_ends_at(self) -> datetime:
        ends_at: datetime = self.cleaned_data["ends_at"]
        if ends_at <= max(self.cleaned_data.get("starts_at", timezone.now()), timezone.now()):
            raise ValidationError(_("The end must be in the future, and later than the start."))
        return ends_at
