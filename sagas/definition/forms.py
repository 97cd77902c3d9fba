"""The construction of an event's form, for Python, the admin and REST."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

from django.core.exceptions import ValidationError
from django.core.files import File
from django.core.files.uploadedfile import TemporaryUploadedFile, UploadedFile
from django.db.models import Model
from django.db.models.fields.files import FieldFile
from django.forms import BaseForm, BaseModelForm, ComboField, Field, FileField, MultiValueField
from django.template.defaultfilters import filesizeformat
from django.utils.datastructures import MultiValueDict
from django.utils.translation import gettext as _

from sagas.actors import Actor
from sagas.conf import get_config
from sagas.definition.declarations import EventDefinition


def build_form(
    event: EventDefinition,
    *,
    row: Model | None,
    actor: Actor | None = None,
    data: Mapping[str, Any] | None = None,
    files: Mapping[str, Any] | None = None,
    **options: Any,
) -> BaseForm | None:
    """Return the form of ``event``, or ``None`` if it has none. The form is bound if ``data`` is given.

    ``files`` defaults to the ``File`` values of ``data``. The form gets ``row`` and ``actor`` if its ``__init__``
    declares them, and a ``ModelForm`` of the row's model gets the row as ``instance``. It gets a copy of the row,
    since validation assigns the submitted values to it. ``options`` are passed to the form.
    """
    form_class: Any = event.form
    if form_class is None:
        return None
    uploads = None if data is None and files is None else get_uploads((data if files is None else files) or {})
    names = get_context_parameters(form_class)
    is_instance = issubclass(form_class, BaseModelForm) and row is not None and isinstance(row, form_class._meta.model)
    context = {"row": _copy_row(row) if row is not None and (is_instance or "row" in names) else None, "actor": actor}
    if is_instance:
        options["instance"] = context["row"]
    if names:
        form: BaseForm = form_class(data=data, files=uploads, **{name: context[name] for name in names}, **options)
    else:
        form = form_class(data, uploads, **options)
    for field in iter_fields(form.fields.values()):
        if isinstance(field, FileField):
            field.validators = [*field.validators, _validate_upload_size]
    return form


def requires_row(event: EventDefinition) -> bool:
    form_class: Any = event.form
    return form_class is not None and "row" in get_context_parameters(form_class)


@cache
def get_context_parameters(form_class: type[BaseForm]) -> frozenset[str]:
    """Return which of ``row`` and ``actor`` the form declares, in its own ``__init__`` or through ``**kwargs``."""
    names: set[str] = set()
    for base in form_class.__mro__:
        if inspect.isfunction(initializer := vars(base).get("__init__")):
            parameters = inspect.signature(initializer, annotation_format=Format.FORWARDREF).parameters
            names |= parameters.keys() & {"row", "actor"}
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return frozenset(names)


def iter_fields(fields: Iterable[Field]) -> Iterator[Field]:
    """Yield ``fields`` and the fields that they are composed of."""
    for field in fields:
        yield field
        if isinstance(field, MultiValueField | ComboField):
            yield from iter_fields(field.fields)


def get_uploads(data: Mapping[str, Any]) -> MultiValueDict[str, Any]:
    """Return the files in ``data``, each positioned at its start."""
    uploads: MultiValueDict[str, Any] = MultiValueDict()
    for name, values in data.lists() if isinstance(data, MultiValueDict) else data.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, TemporaryUploadedFile):
                # A storage would move the temporary file, which a bulk action needs again for the next row.
                value = UploadedFile(value.file, value.name, value.content_type, value.size, value.charset)
            if isinstance(value, File):
                uploads.appendlist(name, value)
                if not isinstance(value, FieldFile) and not value.closed and value.seekable():
                    value.seek(0)
    return uploads


def _validate_upload_size(upload: File[Any]) -> None:
    if upload.size > (limit := get_config().MAX_UPLOAD_BYTES):
        message = _("The file is too large (%(size)s). The limit is %(limit)s.")
        raise ValidationError(
            message, "too_large", {"size": filesizeformat(upload.size), "limit": filesizeformat(limit)}
        )


def _copy_row(row: Model) -> Model:
    """Return a copy that shares no mutable field value or related object with ``row``."""
    duplicate = copy.copy(row)
    duplicate._state.fields_cache.clear()
    values = vars(duplicate)
    for field in row._meta.concrete_fields:
        match values.get(field.attname):
            case list() | dict() as value:
                values[field.attname] = copy.deepcopy(value)
            case FieldFile(name=name):
                values[field.attname] = name
    return duplicate
