"""Checks of assignments, and of the settings that they use."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

from django.contrib.auth import get_user_model
from django.core.checks import CheckMessage
from django.db import router
from django.forms import ModelChoiceField
from django.template import TemplateDoesNotExist
from django.template.loader import get_template

from sagas.actors import has_groups
from sagas.checks.messages import build_message, can_call, suggest_name
from sagas.conf import get_config
from sagas.definition import registry
from sagas.definition.assignments import Assignment
from sagas.definition.business_time import BusinessTime, Calendar
from sagas.definition.forms import get_context_parameters, iter_fields
from sagas.definition.workflows import WorkflowDefinition
from sagas.models import get_database_alias


def check_assignments(definition: WorkflowDefinition) -> Iterator[CheckMessage]:
    for name, state in definition.states.items():
        if name in definition.assignments:
            yield from _check_arguments(definition, name, definition.assignments[name])
            yield from _check_page(definition, name, definition.assignments[name])
            yield from _check_events(definition, name)
        elif state.assignment is not None:
            problem = f"The assignment of the state {name} cannot be {state.assignment!r}."
            yield build_message("E601", definition, problem, "Pass an Assignment(...).")


def _check_arguments(definition: WorkflowDefinition, name: str, assignment: Assignment) -> Iterator[CheckMessage]:
    candidates, due = assignment.candidates, assignment.due
    has_names = _is_name_list([candidates] if isinstance(candidates, str) else candidates)
    is_duration = isinstance(due, BusinessTime) or (isinstance(due, timedelta) and due >= timedelta(0))
    # Whether each value is a valid constant, and what else it may be besides a function.
    rules = {
        "assignee": (assignment.assignee is None, "that returns a user or None"),
        "candidates": (has_names, "that returns users and groups, a group name, or a list of group names"),
        "exclude": (assignment.exclude is None, "that returns users"),
        "due": (due is None or is_duration, "that returns a datetime, a non-negative timedelta, or a BusinessTime"),
        "priority": (type(assignment.priority) is int, "that returns an integer, or an integer"),
    }
    for parameter, (is_valid, description) in rules.items():
        if not is_valid and not can_call(value := getattr(assignment, parameter), 1):
            problem = f"{parameter} of the assignment of {name} cannot be {value!r}."
            yield build_message("E601", definition, problem, f"Pass a synchronous function f(row) {description}.")
    if not isinstance(assignment.notify, bool):
        problem = f"notify of the assignment of {name} cannot be {assignment.notify!r}."
        yield build_message("E601", definition, problem, "Pass True or False.")
    if assignment.assignee is None and not candidates:
        problem = f"The assignment of {name} has no assignee and no candidates, so nobody can act until assign()."
        yield build_message("W602", definition, problem, "Pass assignee or candidates.")
    if has_names and candidates and not has_groups():
        problem = f"The assignment of {name} names groups, but the user model has no groups field."
        yield build_message("E601", definition, problem, "Pass a function f(row) that returns users as candidates.")


def _is_name_list(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(each and isinstance(each, str) for each in value)


def _check_page(definition: WorkflowDefinition, name: str, assignment: Assignment) -> Iterator[CheckMessage]:
    options = definition.model._meta
    valid_names = [field.name for field in (*options.concrete_fields, *options.many_to_many)]
    if not _is_name_list(assignment.fields):
        problem = f"fields of the assignment of {name} cannot be {assignment.fields!r}."
        yield build_message("E603", definition, problem, 'Pass a list of field names, such as ["amount"].')
    else:
        for field_name in (each for each in assignment.fields if each not in valid_names):
            problem = f"The assignment of {name} shows {field_name!r}, which is not a field of {options.label}."
            hint = f"{suggest_name(field_name, valid_names)}The fields are {', '.join(valid_names)}."
            yield build_message("E603", definition, problem, hint)
    if assignment.template_name is not None:
        try:
            get_template(str(assignment.template_name))
        except TemplateDoesNotExist:
            problem = f"The template {assignment.template_name!r} of the assignment of {name} does not exist."
            yield build_message("E604", definition, problem, "Create it, or correct template_name.")


def _check_events(definition: WorkflowDefinition, name: str) -> Iterator[CheckMessage]:
    events = [event for event in definition.events.values() if event.manual and name in event.source_names]
    if not any(definition.is_assigned_event(event, name) for event in events):
        problem = f"The state {name} has an assignment, but no manual event without a permission of its own."
        yield build_message("W605", definition, problem, "Add the event that completes the work item.")
    for event in events:
        form: Any = event.form if isinstance(event.form, type) else None
        for field_name, field in getattr(form, "base_fields", {}).items():
            is_choice = any(isinstance(each, ModelChoiceField) for each in iter_fields([field]))
            if is_choice and not get_context_parameters(form):
                problem = (
                    f"The form of the event {event.name} offers rows in {field_name}. In the state {name}, "
                    "users who are not staff would see all of them."
                )
                hint = "Declare row or actor in the form's __init__, and restrict the field's queryset there."
                yield build_message("E606", definition, problem, hint)


def check_project() -> Iterator[CheckMessage]:
    definitions = registry.definitions.values()
    assignments = [assignment for each in definitions for assignment in each.assignments.values()]
    if any(assignment.notify for assignment in assignments) and not get_config().SITE_URL:
        problem = "SAGAS['SITE_URL'] is not set, so the mail about a work item has no link."
        yield build_message("W607", None, problem, 'Set it to the address of the site, such as "https://example.com".')
    if assignments and (alias := router.db_for_write(get_user_model())) != get_database_alias():
        problem = f"Work items refer to users, but users are in the database {alias!r} and sagas is not."
        yield build_message("E608", None, problem, "Route sagas and the user model to one database.")


def describe_expected_calendar(value: object) -> str:
    """Return an empty string if ``value`` is a valid ``SAGAS["CALENDAR"]``."""
    keys = asdict(Calendar())
    if not isinstance(value, Mapping) or value.keys() - keys:
        return f"a dict with some of the keys {', '.join(keys)}"
    calendar = Calendar(**value)
    weekdays, hours = calendar.WEEKDAYS, calendar.HOURS
    if not (isinstance(weekdays, list | tuple | range) and weekdays and all(day in range(7) for day in weekdays)):
        return "WEEKDAYS with at least one number from 0 (Monday) to 6"
    is_pair = isinstance(hours, list | tuple) and len(hours) == 2 and all(type(each) in (int, float) for each in hours)
    if not (is_pair and 0 <= hours[0] < hours[1] <= 24):
        return "HOURS with an opening and a later closing hour from 0 to 24, such as (9, 17)"
    if calendar.SUBDIVISION and not calendar.COUNTRY:
        return "a COUNTRY with the SUBDIVISION"
    if calendar.COUNTRY and find_spec("holidays") is None:
        return "no COUNTRY, or install the `holidays` extra"
    try:
        calendar.get_holidays()
    except NotImplementedError, TypeError:
        return "a COUNTRY and a SUBDIVISION that the holidays package supports, such as 'DE' and 'BY'"
    return ""
