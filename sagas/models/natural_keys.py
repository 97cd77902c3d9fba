"""Keeps stored row keys correct through ``dumpdata --natural-primary`` and ``loaddata``, which renumber rows.

These tables hold keys as text, so Django cannot translate them as it does foreign keys. A serialized value is followed
by the natural keys of the rows that it references, and loading it replaces each key with that row's new key.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from django.apps import apps
from django.core.exceptions import ObjectDoesNotExist
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models
from django.db.models.signals import post_save, pre_save

from sagas.serialization import codec

_SEPARATOR = "\n#natural-keys:"

# A model's label, a row's key when it was serialized, and its natural key, or None if the row had been deleted.
type Reference = tuple[str, str, list[Any] | None]


class ReferenceMixin(models.Field):
    """``get_label`` gives the model whose key is the field's whole value. Without it, the value is a recorded one."""

    def __init__(self, *args: Any, get_label: Callable[[Any], str] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.get_label = get_label

    def contribute_to_class(self, cls: type[models.Model], name: str, private_only: bool = False) -> None:
        super().contribute_to_class(cls, name, private_only)
        if not cls._meta.abstract:
            pre_save.connect(_translate_loaded_keys, sender=cls)

    def deconstruct(self) -> Any:
        # The column is an ordinary one, so migrations do not depend on these classes.
        name, _, args, kwargs = super().deconstruct()
        return name, f"django.db.models.{self.get_internal_type()}", args, kwargs

    def value_to_string(self, obj: models.Model) -> str:
        text = str(self.value_from_object(obj))
        keys = [(self.get_label(obj), text)] if self.get_label and text else codec.find_row_references(text)
        references = [
            (label, key, _fetch_natural_key(model, key, obj._state.db))
            for label, key in dict.fromkeys(keys)
            if (model := _find_model(label))
        ]
        return text + _SEPARATOR + json.dumps(references, cls=DjangoJSONEncoder) if references else text


class ReferenceCharField(ReferenceMixin, models.CharField):
    pass


class ReferenceTextField(ReferenceMixin, models.TextField):
    pass


@dataclass
class _LoadedValue:
    record: models.Model
    field: ReferenceMixin
    text: str
    references: list[Reference]
    alias: str

    def translate_keys(self) -> str:
        keys = {(label, key): _find_new_key(label, key, natural, self.alias) for label, key, natural in self.references}
        return next(iter(keys.values())) if self.field.get_label else codec.replace_row_keys(self.text, keys)

    def update_record(self) -> None:
        name = self.field.attname
        old_text, new_text = getattr(self.record, name), self.translate_keys()
        records = type(self.record)._base_manager.using(self.alias)
        records.filter(pk=self.record.pk, **{name: old_text}).update(**{name: new_text})
        setattr(self.record, name, new_text)


# Values that a row later in the fixture may affect, by its label and its natural key or key.
_pending_values: defaultdict[tuple[str, str], list[_LoadedValue]] = defaultdict(list)


def _translate_loaded_keys(instance: models.Model, raw: bool, using: str, **kwargs: object) -> None:
    for field in instance._meta.concrete_fields if raw else ():
        if not isinstance(field, ReferenceMixin) or _SEPARATOR not in getattr(instance, field.attname):
            continue
        text, _, references = getattr(instance, field.attname).rpartition(_SEPARATOR)
        value = _LoadedValue(instance, field, text, json.loads(references), using)
        setattr(instance, field.attname, value.translate_keys())
        for label, key, natural in value.references:
            if (model := _find_model(label)) and _fetch_by_natural_key(model, natural, using) is None:
                for lookup in (key, _dump_natural_key(natural)):
                    _pending_values[label, lookup].append(value)
                post_save.connect(_update_pending_values, sender=model)


def _update_pending_values(sender: type[models.Model], instance: Any, raw: bool, **kwargs: object) -> None:
    for lookup in (str(instance.pk), _dump_natural_key(instance.natural_key())) if raw else ():
        for value in _pending_values.pop((sender._meta.label_lower, lookup), ()):
            value.update_record()


def _dump_natural_key(natural_key: object) -> str:
    return json.dumps(natural_key, cls=DjangoJSONEncoder)


def _find_model(label: str) -> Any:
    """Return the model only if it has natural keys."""
    try:
        model = apps.get_model(label)
    except LookupError:
        return None
    return model if hasattr(model, "natural_key") and hasattr(model._default_manager, "get_by_natural_key") else None


def _fetch_natural_key(model: Any, key: str, alias: str | None) -> object:
    row = model._base_manager.using(alias).filter(pk=key).first()
    return row and row.natural_key()


def _fetch_by_natural_key(model: Any, natural_key: list[Any] | None, alias: str) -> Any:
    try:
        return model._default_manager.db_manager(alias).get_by_natural_key(*natural_key) if natural_key else None
    except ObjectDoesNotExist:
        return None


def _find_new_key(label: str, key: str, natural_key: list[Any] | None, alias: str) -> str:
    if (model := _find_model(label)) is None or natural_key == []:  # an empty natural key keeps the primary key
        return key
    if row := _fetch_by_natural_key(model, natural_key, alias):
        return str(row.pk)
    # The row does not exist, and another one may have been given its number. No row gets a negative one.
    is_reused = key.isdecimal() and model._base_manager.using(alias).filter(pk=key).exists()
    return f"-{key}" if is_reused else key
