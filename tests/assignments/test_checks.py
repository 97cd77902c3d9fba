import pytest
from django import forms
from django.contrib.auth.models import User

from sagas import Assignment, BusinessTime, Event, State, Success, Workflow
from sagas.checks import check_project
from sagas.checks.assignments import check_assignments
from tests.apps.approvals.models import Claim


class UnrestrictedForm(forms.Form):
    reviewer = forms.ModelChoiceField(User.objects.all())


class RestrictedForm(UnrestrictedForm):
    def __init__(self, *args, actor, **kwargs):
        super().__init__(*args, **kwargs)


def get_check_ids(assignment, **event_options):
    class CheckedFlow(Workflow[Claim]):
        review = State(initial=True, assignment=assignment)
        paid = Success()
        pay = Event(source=review, target=paid, **event_options)

    return [message.id.removeprefix("sagas.") for message in check_assignments(CheckedFlow.workflow_definition)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"due": BusinessTime(days=1), "fields": ["amount"], "priority": lambda row: 1}, []),
        ({"assignee": "manager"}, ["E601"]),
        ({"candidates": [1]}, ["E601"]),
        ({"exclude": lambda row, user: []}, ["E601"]),
        ({"due": 2}, ["E601"]),
        ({"priority": "high"}, ["E601"]),
        ({"notify": "no"}, ["E601"]),
        ({"candidates": []}, ["W602"]),
        ({"fields": ["amont"]}, ["E603"]),
        ({"fields": "amount"}, ["E603"]),
        ({"template_name": "missing.html"}, ["E604"]),
    ],
)
def test_arguments(arguments, expected):
    assert get_check_ids(Assignment(**{"candidates": "Finance"} | arguments)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"manual": False}, ["W605"]), ({"form": UnrestrictedForm}, ["E606"]), ({"form": RestrictedForm}, [])],
)
def test_events(options, expected):
    assert get_check_ids(Assignment(candidates="Finance"), **options) == expected


def test_assignment_of_another_type():
    assert get_check_ids("Finance") == ["E601"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"CALENDAR": {"COUNTRY": "DE", "SUBDIVISION": "BY"}}, []),
        ({"SITE_URL": None}, ["sagas.W607"]),
        ({"SITE_URL": "example.com"}, ["sagas.E002"]),
        *(
            ({"CALENDAR": calendar}, ["sagas.E002"])
            for calendar in ([], {"DAYS": []}, {"WEEKDAYS": []}, {"HOURS": (17, 9)}, {"COUNTRY": "Atlantis"})
        ),
    ],
)
def test_settings(settings, options, expected):
    settings.SAGAS = {"SITE_URL": "https://example.com"} | options
    assert [message.id for message in check_project()] == expected
