"""The system checks. Importing this package registers them with the tag ``sagas``."""

from collections.abc import Sequence

from django.apps import AppConfig, apps
from django.core.checks import CheckMessage, Tags, register

from sagas.checks import assignments, columns, events, functions, limits, methods, project, source, states
from sagas.definition import registry

_DEFINITION_CHECKS = (
    states.check_states,
    columns.check_column,
    events.check_events,
    methods.check_methods,
    functions.check_function,
    assignments.check_assignments,
)


@register("sagas")
def check_project(**kwargs: object) -> list[CheckMessage]:
    return [
        *project.check_setting(),
        *project.check_fsm_distributions(),
        *project.check_routing(),
        *limits.check_limits(),
        *project.check_tenant_apps(),
        *(() if any(project.check_setting()) else assignments.check_project()),
    ]


@register("sagas")
def check_database_options(**kwargs: object) -> list[CheckMessage]:
    return [*project.check_isolation_level(())]


@register(Tags.database)
def check_database_server(databases: Sequence[str] | None = None, **kwargs: object) -> list[CheckMessage]:
    """Only ``migrate``, ``check --database`` and ``sagas worker`` run this check."""
    return [] if check_database_options() else [*project.check_isolation_level(databases or ())]


@register("sagas")
def check_workflows(app_configs: Sequence[AppConfig] | None = None, **kwargs: object) -> list[CheckMessage]:
    definitions = [
        definition
        for definition in registry.definitions.values()
        if app_configs is None or apps.get_containing_app_config(definition.workflow.__module__) in app_configs
    ]
    messages = [message for definition in definitions for check in _DEFINITION_CHECKS for message in check(definition)]
    return [*messages, *source.analyze_workflows(definitions).messages.values()]
