"""Several django-fsm distributions provide the module django_fsm. Each must work as the project installed it."""

import pytest

from tests.integration.install.sites import BOOKED_STATUSES

pytestmark = pytest.mark.install

MODELS = "travel/models.py"


def use_django_fsm(site):
    site.replace_code(MODELS, "from django.db import models\n\n\n", "from django.db import models\nimport django_fsm\n")
    site.replace_code(MODELS, "status = models.CharField(", "status = django_fsm.FSMField(protected=True, ")


@pytest.mark.parametrize(
    ("name", "version", "mixins"),
    [
        # In 2.8.2 and 4.0.0, ConcurrentTransitionMixin cannot save any row on Django 6.1.
        ("django-fsm", "2.8.2", []),
        ("django-fsm", "3.0.1", ["ConcurrentTransitionMixin", "FSMModelMixin"]),
        ("django-fsm", "5.0.1", ["ConcurrentTransitionMixin", "FSMModelMixin"]),
        ("django-fsm-2", "4.0.0", ["FSMModelMixin"]),
        ("django-fsm-2", "4.3.0", ["ConcurrentTransitionMixin", "FSMModelMixin"]),
    ],
)
def test_state_changes_of_protected_field_are_fsm_transitions(site, name, version, mixins):
    site.add_packages(f"{name}=={version}")
    use_django_fsm(site)
    site.run_readme_commands()
    assert site.call_client("create_trip", "confirm_flight", "confirm_hotel") == BOOKED_STATUSES
    assert {
        package: number for package, number in site.call_client("get_installed_versions").items() if "fsm" in package
    } == {name: version}

    original_source = (site.directory / MODELS).read_text()
    for mixin in [None, *mixins]:
        if mixin:
            (site.directory / MODELS).write_text(
                original_source.replace("(models.Model)", f"(django_fsm.{mixin}, models.Model)")
            )
        assert site.call_client("record_fsm_transitions", "exercise_django_fsm") == {
            "signals": [["pending", "confirmed"]],
            "graph": [["pending", "confirmed"], ["pending", "refused"]],
            "statuses": ["confirmed", "confirmed", "confirmed"],
            "available_transitions": [],
        }, mixin


@pytest.mark.parametrize("packages", ["django-fsm-log==5.0.2 django-fsm-2", "django-fsm-log==3.1.0 django-fsm==2.8.2"])
def test_django_fsm_log_records_each_transition_once_with_its_actor(site, packages):
    site.add_packages("django-appconf", "typing-extensions", *packages.split())
    use_django_fsm(site)
    site.append_code("mysite/settings.py", 'INSTALLED_APPS += ["django_fsm_log"]')
    site.run_readme_commands()
    log = site.call_client("create_trip", "confirm_flight", "confirm_hotel", "get_state_log")
    assert [transition for *transition, _ in log] == [
        *[["booking", "pending", "confirmed"]] * 2,
        ["trip", "planning", "booked"],
    ]
    assert [actor for *_, actor in log[:2]] == ["staff@example.com"] * 2


def test_check_reports_conflicting_distributions(site):
    site.add_packages("django-fsm==2.8.2", "django-fsm-2==4.0.0")
    report = site.run_manage_py("check", "--fail-level", "WARNING", expected_status=1).stderr
    assert "sagas." in report
    assert "django-fsm-2" in report
