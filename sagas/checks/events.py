"""Checks of a workflow's events."""

from collections.abc import Iterator

from django.apps import apps
from django.conf import global_settings, settings
from django.core.checks import CheckMessage
from django.forms import BaseForm, FileField

from sagas.checks.messages import build_message, can_call, is_declared, suggest_name
from sagas.definition.declarations import EventDefinition, State
from sagas.definition.forms import requires_row
from sagas.definition.workflows import WorkflowDefinition


def check_events(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    for name, event in definition.events.items():
        yield from _check_source_and_target(definition, name, event)
        yield from _check_guards(definition, name, event)
        yield from _check_form(definition, name, event)
        if event.correlation_field is not None:
            yield from _check_correlation(definition, name, event)


def _check_source_and_target(
    definition: WorkflowDefinition, name: str, event: EventDefinition
) -> Iterator[CheckMessage]:
    hint = "Pass states of this class, not their names: Event(source=[draft, sent], target=paid)."
    if not event.sources:
        yield build_message("E301", definition, f"The event {name} has no source.", hint)
    endpoints: list[tuple[str, object]] = [("source", source) for source in event.sources]
    for parameter, state in endpoints if event.target is None else [*endpoints, ("target", event.target)]:
        if not isinstance(state, State) or not is_declared(definition, state):
            problem = f"The {parameter} of the event {name}, {state!r}, is not a state of this workflow."
            yield build_message("E301", definition, problem, hint)
        elif parameter == "source" and definition.states.get(state.name, state).outcome:
            problem = (
                f"The event {name} has the terminal {state.name} as a source, but a run in a terminal state has ended."
            )
            yield build_message("E302", definition, problem, "Remove that source, or declare it with State().")


def _check_guards(definition: WorkflowDefinition, name: str, event: EventDefinition) -> Iterator[CheckMessage]:
    permission = event.permission
    if isinstance(permission, str):
        # Another backend may define permissions that no model declares.
        is_default_backend = list(settings.AUTHENTICATION_BACKENDS) == global_settings.AUTHENTICATION_BACKENDS
        if is_default_backend and permission not in (declared := _get_declared_permissions()):
            problem = f"The event {name} requires the permission {permission!r}, which no model declares."
            hint = f'{suggest_name(permission, declared)}Use "app_label.codename", and list it in Meta.permissions.'
            yield build_message("W304", definition, problem, hint)
    # An async guard would return a coroutine, which is truthy, so it would allow every event.
    elif permission is not None and not can_call(permission, 2):
        problem = f"The permission of the event {name} cannot be {permission!r}."
        yield build_message("E303", definition, problem, 'Pass "app_label.codename", or a synchronous f(row, user).')
    for condition in event.conditions:
        if not can_call(condition, 1):
            problem = f"A condition of the event {name} cannot be {condition!r}."
            yield build_message("E305", definition, problem, "Pass a list of synchronous functions f(row).")


def _get_declared_permissions() -> set[str]:
    names = set()
    for model in apps.get_models():
        meta = model._meta
        names |= {f"{meta.app_label}.{action}_{meta.model_name}" for action in meta.default_permissions}
        names |= {f"{meta.app_label}.{codename}" for codename, _ in meta.permissions}
    return names


def _check_form(definition: WorkflowDefinition, name: str, event: EventDefinition) -> Iterator[CheckMessage]:
    form: object = event.form
    if form is not None and not (isinstance(form, type) and issubclass(form, BaseForm)):
        actual = form.__name__ if isinstance(form, type) else f"an instance of {type(form).__name__}"
        problem = f"The form of the event {name} is {actual}, not a Django form class."
        yield build_message("E306", definition, problem, "Pass a subclass of django.forms.Form.")
    elif (
        event.hold or event.correlation_field or name not in definition.handlers
    ):  # only the name of an upload is recorded
        for field_name, field in getattr(form, "base_fields", {}).items():
            if isinstance(field, FileField):
                reason = (
                    "hold=True" if event.hold else "a correlation_field" if event.correlation_field else "no handler"
                )
                problem = f"The event {name} has the file field {field_name} and {reason}, so an upload would be lost."
                hint = "Save the upload in a handler of the event, and set neither hold nor correlation_field."
                yield build_message("E307", definition, problem, hint)


def _check_correlation(definition: WorkflowDefinition, name: str, event: EventDefinition) -> Iterator[CheckMessage]:
    field_name, model = event.correlation_field, definition.model
    if not isinstance(field_name, str) or (field := definition.correlation_fields.get(field_name)) is None:
        problem = f"The correlation_field of the event {name}, {field_name!r}, is not a field of {model.__name__}."
        suggestion = suggest_name(str(field_name), [each.name for each in model._meta.concrete_fields])
        yield build_message("E308", definition, problem, f"{suggestion}Pass the name of a field that has a column.")
        return
    options = field.model._meta
    unconditional = [each for each in (*options.indexes, *options.constraints) if not getattr(each, "condition", None)]
    indexed_columns = [*options.unique_together, *(getattr(each, "fields", ()) for each in unconditional)]
    if not (field.unique or vars(field)["db_index"] or any(field.name in [*names][:1] for names in indexed_columns)):
        problem = (
            f"The correlation_field of the event {name}, {field.name}, has no index, so each message scans the table."
        )
        yield build_message("W309", definition, problem, "Add db_index=True to the field.")
    if requires_row(event):
        problem = f"The form of the event {name} takes the row, which is not known when a message is published."
        yield build_message("E310", definition, problem, "Validate against the row in a handler instead.")
