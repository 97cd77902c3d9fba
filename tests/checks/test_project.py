import sys
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.core.management.base import SystemCheckError


class Router:
    def __init__(self, *routed_labels):
        self.routed_labels = routed_labels

    def db_for_write(self, model, **hints):
        return "other" if {model._meta.app_label, model._meta.label} & set(self.routed_labels) else None

    def db_for_read(self, model, **hints):
        return "replica"


@pytest.mark.parametrize(
    ("options", "code", "expected_text"),
    [
        ({"runner": "celery"}, "E001", "Did you mean 'RUNNER'?"),
        ({"WORKERS": 3}, "E001", "The keys are RUNNER, "),
        ({"RUNNER": "Celery"}, "E002", "'database' or 'celery'"),
        ({"RUNNER": ["celery"]}, "E002", "'database' or 'celery'"),
        ({"LEASE": "15"}, "E002", "a number of seconds"),
        ({"LEASE": timedelta(seconds=15)}, "E002", "a number of seconds"),
        ({"POLL": 0}, "E002", "above 0"),
        ({"POLL": float("nan")}, "E002", "above 0"),
        ({"LISTEN": "false"}, "E002", "True or False"),
        ({"MAX_RECORDS": True}, "E002", "an integer of at least 1"),
        ({"UNDO_RETRIES": -1}, "E002", "an integer of at least 0"),
        ("celery", "E002", "not a dict"),
    ],
)
def test_invalid_setting_reports_expected_values(run_workflow_checks, settings, options, code, expected_text):
    settings.SAGAS = options

    (message,) = run_workflow_checks()

    assert message.id == f"sagas.{code}"
    assert expected_text in str(message)


def test_valid_settings_pass(run_workflow_checks, settings):
    settings.SAGAS = {"RUNNER": "celery", "LEASE": 30, "POLL": 0.1, "LISTEN": False, "UNDO_RETRIES": 0}

    assert run_workflow_checks() == []


def test_the_celery_runner_needs_celery(run_workflow_checks, settings, monkeypatch):
    settings.SAGAS = {"RUNNER": "celery"}
    monkeypatch.setitem(sys.modules, "celery", None)

    assert [each.id for each in run_workflow_checks()] == ["sagas.E003"]


def test_two_django_fsm_distributions_are_reported(run_workflow_checks, tmp_path, monkeypatch):
    for name, version in (("django_fsm", "2.8.1"), ("django_fsm_2", "4.0.0")):
        record = tmp_path / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)

    (message,) = run_workflow_checks()

    assert message.id == "sagas.E004"
    assert "django-fsm 2.8.1 and django-fsm-2 4.0.0" in message.msg


@pytest.mark.parametrize(
    ("routed_labels", "expected"),
    [(["sagas", "commands_app"], []), (["commands_app.Invoice"], ["sagas.E202"]), (["sagas.Job"], ["sagas.E005"])],
)
def test_a_row_and_its_run_must_share_a_database(run_workflow_checks, settings, routed_labels, expected):
    settings.DATABASE_ROUTERS = [Router(*routed_labels)]

    assert [each.id for each in run_workflow_checks()] == expected


def test_an_error_stops_manage_py(load_module):
    load_module("class Flow(Workflow[Document]):\n    a = State()")

    with pytest.raises(SystemCheckError, match=r"commands_app\.Flow: \(sagas\.E101\)"):
        call_command("check", "commands_app", tags=["sagas"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"TENANT_APPS": ["django.contrib.auth"]}, []),
        ({"TENANT_APPS": ["tests.apps.commands_app"]}, ["sagas.E007"]),
        ({"TENANT_APPS": ["sagas.apps.SagasConfig"]}, ["sagas.E007"]),
        ({"TENANT_TYPES": {"public": {"APPS": ["sagas"]}, "shop": {"APPS": []}}}, []),
        ({"TENANT_TYPES": {"public": {"APPS": []}, "shop": {"APPS": ["sagas"]}}}, ["sagas.E007"]),
    ],
)
def test_tenant_app_cannot_contain_runs_or_tracked_models(run_workflow_checks, settings, options, expected):
    for name, value in options.items():
        setattr(settings, name, value)

    assert [each.id for each in run_workflow_checks()] == expected
