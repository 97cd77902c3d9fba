import pytest
from django.apps import apps
from django.core.checks import run_checks

from tests.apps.commands_app.dynamic_modules import load_module  # noqa: F401


@pytest.fixture
def run_workflow_checks(load_module):  # noqa: F811
    """Loads `source` as a module of commands_app, and returns the messages of the system checks."""

    def check_source(source="", **names):
        load_module(source, **names)
        return run_checks(app_configs=[apps.get_app_config("commands_app")], tags=["sagas"])

    return check_source
