"""The rows that a staff user may choose in an event's form."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

from django.contrib.admin import AdminSite
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.forms import BaseForm, ModelChoiceField
from django.forms.models import ModelChoiceIterator
from django.http import HttpRequest

from sagas.access.visibility import ModelVisibility
from sagas.definition.forms import iter_fields
from sagas.serialization.references import get_object_id

_BATCH_SIZE = 500


def restrict_choices(form: BaseForm, request: HttpRequest, site: AdminSite | None = None) -> None:
    """Make each choice among rows list and accept only the rows that the user's admin shows."""
    for field in iter_fields(form.fields.values()):
        if isinstance(field, ModelChoiceField) and field.queryset is not None:
            visibility = ModelVisibility(request, field.queryset.model, site)
            if visibility.has_admin:
                _restrict_field(field, visibility)


def _restrict_field(field: Any, visibility: ModelVisibility) -> None:
    base_iterator: type[ModelChoiceIterator[Any]] = field.iterator
    clean = field.clean

    class VisibleChoiceIterator(base_iterator):  # type: ignore[valid-type, misc]
        def __iter__(self) -> Iterator[Any]:
            for batch in batched(super().__iter__(), _BATCH_SIZE, strict=False):
                # The empty choice, and a group of choices, have no instance.
                choices = [(choice, getattr(choice[0], "instance", None)) for choice in batch]
                visible = visibility.find_rows([row.pk for _choice, row in choices if row is not None])
                yield from (choice for choice, row in choices if row is None or get_object_id(row) in visible)

    def clean_visible(value: object) -> object:
        cleaned = clean(value)
        rows = [cleaned] if isinstance(cleaned, Model) else list(cleaned or ())
        visible = visibility.find_rows([row.pk for row in rows])
        for row in rows:
            if get_object_id(row) not in visible:
                params = {"value": field.prepare_value(row)}
                raise ValidationError(field.error_messages["invalid_choice"], "invalid_choice", params)
        return cleaned

    # SQL applies get_queryset(). has_view_permission() is applied only to the rows that are listed or chosen.
    field.iterator, field.clean = VisibleChoiceIterator, clean_visible
    rows = field.queryset
    if visibility.has_hidden_rows:
        rows = rows.filter(pk__in=visibility.rows.values("pk"))
    field.queryset = rows
