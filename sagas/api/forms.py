"""Conversion between an event's Django form and a request or response."""

import json
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import time
from itertools import islice
from typing import Any

from django import forms
from django.core.files import File
from django.db.models import Model
from django.forms.utils import pretty_name
from django.http import QueryDict
from django.utils.datastructures import MultiValueDict
from django.utils.dateparse import parse_date, parse_datetime
from django.utils.translation import gettext as _

from sagas.actors import Actor
from sagas.api.errors import build_field_error, get_unknown_name_errors
from sagas.definition.declarations import EventDefinition
from sagas.definition.forms import build_form, iter_fields, requires_row
from sagas.errors import EventInvalid

MAX_CHOICE_COUNT = 100
# Subclasses come before their bases.
TYPE_NAMES: dict[type[forms.Field], str] = {
    forms.BooleanField: "boolean",
    forms.DecimalField: "decimal",
    forms.FloatField: "number",
    forms.IntegerField: "integer",
    forms.DateTimeField: "datetime",
    forms.DateField: "date",
    forms.TimeField: "time",
    forms.DurationField: "duration",
    forms.ModelMultipleChoiceField: "choices",
    forms.MultipleChoiceField: "choices",
    forms.ChoiceField: "choice",
    forms.JSONField: "json",
    forms.FileField: "file",
    forms.Field: "string",
}
# The parser of each temporal type, and an example for the error message.
_ISO_FORMATS: dict[str, tuple[Callable[[str], object], str]] = {
    "date": (parse_date, "2027-03-04"),
    "datetime": (parse_datetime, "2027-03-04T14:30:00Z"),
    "time": (time.fromisoformat, "14:30"),
}
_FORM_BOOLEANS = {"1": "true", "yes": "true", "on": "true", "0": "false", "no": "false", "off": "false"}


def describe_fields(event: EventDefinition, row: Model | None, actor: Actor) -> list[dict[str, object]]:
    if row is None and requires_row(event):
        fields: Mapping[str, forms.Field] = getattr(event.form, "base_fields", {})
    else:
        fields = {} if (form := build_form(event, row=row, actor=actor)) is None else form.fields
    return [
        {
            "name": name,
            "type": _get_type_name(field),
            "label": field.label or pretty_name(name),
            "required": field.required,
            "help_text": field.help_text,
            "choices": list(islice(_iter_choices(field), MAX_CHOICE_COUNT)) or None,
        }
        for name, field in fields.items()
    ]


def stringify_body(body: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the data for a form's ``__init__``, which expects strings. ``bind_body()`` then replaces it."""
    if isinstance(body, QueryDict):
        return body
    data = QueryDict(mutable=True)
    for name, value in body.items():
        data.setlist(name, [str(each) for each in (value if isinstance(value, list) else [value]) if each is not None])
    return data


def bind_body(form: forms.BaseForm, body: Mapping[str, Any]) -> None:
    """Set ``form.data`` to ``body``, or raise 400. On its own, a form ignores or misreads what no browser submits."""
    for field in iter_fields(form.fields.values()):
        field.localize = False
    inputs = {name: field for bound_field in form for name, field in _get_inputs(bound_field).items()}
    errors = get_unknown_name_errors(body, inputs)
    data: MultiValueDict[str, object] = MultiValueDict()
    for name in (name for name in body if name in inputs):
        try:
            if isinstance(body, QueryDict):
                values = _convert_form_values(inputs[name], body.getlist(name))
            else:
                values = _convert_json_value(inputs[name], body[name])
        except ValueError as error:
            errors[name] = [str(error)]
        else:
            if values:
                data.setlist(name, values)
    if errors:
        raise build_field_error(errors, EventInvalid.code)
    form.data = data


class _KeyRecorder(UserDict[str, object]):
    """Empty form data that records the keys that a widget looks up."""

    def get(self, key: str, default: Any = None) -> Any:
        self.setdefault(key, None)
        return default


def _get_inputs(bound_field: forms.BoundField) -> dict[str, forms.Field]:
    """Return the field that parses each input of ``bound_field``. A split widget has several, such as ``when_0``."""
    field, name, recorder = bound_field.field, bound_field.html_name, _KeyRecorder()
    if isinstance(field, forms.MultiValueField) and isinstance(field.widget, forms.MultiWidget):
        suffixes = vars(field.widget)["widgets_names"]
        return {name + suffix: part for suffix, part in zip(suffixes, field.fields, strict=False)}
    files: Any = {}
    field.widget.value_from_datadict(recorder, files, name)
    inputs: dict[str, forms.Field] = dict.fromkeys(recorder, forms.CharField())
    if isinstance(field.widget, forms.ClearableFileInput) and not field.required:
        inputs[field.widget.clear_checkbox_name(name)] = forms.BooleanField()
    return inputs | {name: field}


def _get_type_name(field: forms.Field) -> str:
    return next(name for field_class, name in TYPE_NAMES.items() if isinstance(field, field_class))


def _iter_choices(field: forms.Field) -> Iterator[dict[str, object]]:
    # A model's rows are not listed: there may be many, and some may be hidden from the user.
    if isinstance(field, forms.ChoiceField) and not isinstance(field, forms.ModelChoiceField):
        entries: Any = field.choices
        for key, entry in entries:
            for value, label in entry if isinstance(entry, list | tuple) else [(key, entry)]:
                yield {"value": "" if value is None else str(value), "label": label}


def _convert_form_values(field: forms.Field, values: list[Any]) -> list[object]:
    type_name = _get_type_name(field)
    if len(values) > 1 and type_name != "choices" and not getattr(field.widget, "allow_multiple_selected", False):
        raise ValueError(_("Expected one value, but got %d.") % len(values))
    # A browser submits an empty string for a file input with no file.
    if any(isinstance(value, File) != (type_name == "file") and value != "" for value in values):
        raise _build_file_error(type_name)
    match type_name, values:
        case "file", _:
            return []
        case "boolean", [value]:
            return _convert_json_value(field, _FORM_BOOLEANS.get(value.strip().lower(), value) or None)
        case "date" | "datetime" | "time", [value]:
            return _convert_json_value(field, value)
    return values


def _convert_json_value(field: forms.Field, value: object) -> list[object]:
    match _get_type_name(field), value:
        case _, None:
            return []
        case "file", _:
            raise _build_file_error("file")
        case "json", _:
            return [json.dumps(value)]
        case "boolean", _:
            if (text := str(value).strip().lower()) not in ("true", "false"):
                raise ValueError(_("Expected true or false."))
            return [text]
        case "date" | "datetime" | "time" as type_name, _:
            return [_parse_iso_value(type_name, value)]
        case "choices", list(elements):
            return [_convert_scalar(element) for element in elements]
        case "choices", _:
            raise ValueError(_("Expected a list."))
        case "choice", bool():
            return [str(value)]
    return [_convert_scalar(value)]


def _parse_iso_value(type_name: str, value: object) -> object:
    """A form would apply the locale's formats, in which 04/03/2027 may be in March or in April."""
    parse, example = _ISO_FORMATS[type_name]
    if isinstance(value, str):
        if not value.strip():
            return ""
        with suppress(ValueError):
            if (parsed := parse(value.strip())) is not None:
                return parsed
    raise ValueError(_("Expected a valid value in ISO 8601 format, such as %s.") % example)


def _convert_scalar(value: object) -> str:
    if value is None or isinstance(value, bool | dict | list):
        raise ValueError(_("Expected a string or a number."))
    return str(value)


def _build_file_error(type_name: str) -> ValueError:
    if type_name == "file":
        return ValueError(_("Expected a file. Send the request as multipart/form-data."))
    return ValueError(_("This field does not accept a file."))
