import pytest
from django.db import models
from django.test.utils import isolate_apps
from django_fsm import FSMKeyField

from tests.apps.commands_app.dynamic_modules import build_workflow_source

BASE = "a = State(initial=True)\nb = Success()\ngo = Event(source=a, target=b)\n"
OTHER_WORKFLOW = "class Other(Workflow[Document]):\n    a = State(initial=True)\n    poke = Event(source=a)"


def build_event_source(arguments):
    return f"{BASE}extra = Event({arguments})"


INVALID_CASES = {
    "no initial state": ("a = State()", "E101", "no initial"),
    "two initial states": ("a = State(initial=True)\nb = State(initial=True)", "E102", "a, b"),
    "a reserved state": ("start = State(initial=True)", "E103", "'start'"),
    "a reserved event": (BASE + "run = Event(source=a)", "E103", "'run'"),
    "a state called name": ("name = State(initial=True)", "E103", "'name'"),
    "a state called item": ("item = State(initial=True)", "E103", "'item'"),
    "an event called renamed": (BASE + "renamed = Event(source=a)", "E103", "'renamed'"),
    "a workflow name too long to store": (BASE + "name = 'x' * 201", "E105", "cannot be stored"),
    "renamed as a list": (BASE + "renamed = ['old']", "E106", "['old']"),
    "renamed to a state object": (BASE + "renamed = {'old': a}", "E106", "<State a>"),
    "a shared value": (BASE + "c = Cancelled(value='b')", "E107", "b and c"),
    "two cancelled with no default": (BASE + "c = Cancelled()\nd = Cancelled()\ne = Event(a, d)", "E108", "c, d"),
    "two defaults": (
        BASE + "c = Cancelled(default=True)\nd = Cancelled(default=True)\ne = Event(a, d)",
        "E108",
        "c, d",
    ),
    "two failures and a body": (
        BASE + "c = Failure()\nd = Failure()\n@a.enter\ndef f(self): return self.d",
        "E108",
        "c, d",
    ),
    "an unreachable state": (BASE + "island = State()", "W109", "island"),
    "an unknown field": (BASE + "tracks = 'Status '", "E203", "Did you mean 'status'?"),
    "a date field": (BASE + "tracks = 'due'", "E204", "DateField"),
    "the primary key": (BASE + "tracks = 'id'", "E204", "primary key"),
    "a value that is too long": ("waiting_for_payment = State(initial=True)", "E205", "max_length from 12 to 19"),
    "a number in a text field": ("a = State(initial=True, value=1)", "E205", "cannot store 1"),
    "text in an integer field": ("tracks = 'level'\na = State(initial=True)", "E205", "an integer"),
    "a number out of range": ("tracks = 'level'\na = State(initial=True, value=-1)", "E205", "from 0 to 32767"),
    "a value outside the choices": ("tracks = 'colour'\nreed = State(initial=True)", "E206", "Did you mean 'red'?"),
    "a source given by name": (build_event_source("source='a'"), "E301", "'a'"),
    "a target given by name": (build_event_source("source=a, target='b'"), "E301", "target"),
    "no source": (build_event_source("source=[]"), "E301", "no source"),
    "another workflow's source": (build_event_source("source=Other.a"), "E301", "not a state of this workflow"),
    "a terminal source": (build_event_source("source=[a, b]"), "E302", "terminal b"),
    "a permission that is a list": (build_event_source("a, permission=['x']"), "E303", "['x']"),
    "a permission with one parameter": (build_event_source("a, permission=lambda user: True"), "E303", "f(row, user)"),
    "an async permission": (
        "async def can_send(row, user): ...\n" + build_event_source("a, permission=can_send"),
        "E303",
        "synchronous",
    ),
    "a mistyped permission": (
        build_event_source("a, permission='commands_app.chnage_document'"),
        "W304",
        "'commands_app.change_document'",
    ),
    "a condition that is not a function": (build_event_source("a, conditions=[True]"), "E305", "True"),
    "a form instance": (build_event_source("a, form=forms.Form()"), "E306", "instance of Form"),
    "a form that is another class": (build_event_source("a, form=dict"), "E306", "dict"),
    "a file field and no handler": (
        "class F(forms.Form):\n    scan = forms.FileField()\n" + build_event_source("a, form=F"),
        "E307",
        "scan",
    ),
    "a file field in a held event": (
        "class F(forms.Form):\n    scan = forms.FileField()\n"
        + build_event_source("a, form=F, hold=True")
        + "\n@extra.handler\ndef save_scan(self, data): ...",
        "E307",
        "hold=True",
    ),
    "an unknown correlation field": (build_event_source("a, correlation_field='statsu'"), "E308", "statsu"),
    "an unindexed correlation field": (build_event_source("a, correlation_field='status'"), "W309", "no index"),
    "a published event whose form takes the row": (
        "class F(forms.Form):\n    def __init__(self, *args, row, **kwargs): ...\n"
        + build_event_source("a, form=F, correlation_field='id'"),
        "E310",
        "takes the row",
    ),
    "a body for another workflow": (BASE + "@Other.a.enter\ndef f(self): ...", "E401", "f()"),
    "a handler for another workflow": (BASE + "@Other.poke.handler\ndef f(self, data): ...", "E401", "poke"),
    "a body on a terminal": (BASE + "@b.enter\ndef f(self): ...", "E402", "terminal b"),
    "a timer on a terminal": (BASE + "@b.after(timedelta(1))\ndef f(self): ...", "E402", "terminal b"),
    "two bodies": (BASE + "@a.enter\ndef f(self): ...\n@a.enter\ndef g(self): ...", "E403", "f() and g()"),
    "two handlers": (BASE + "@go.handler\ndef f(self, d): ...\n@go.handler\ndef g(self, d): ...", "E403", "handler"),
    "an async handler": (BASE + "@go.handler\nasync def f(self, data): ...", "E404", "handler f()"),
    "an async timer": (BASE + "@a.after(timedelta(1))\nasync def f(self): ...", "E404", "timer f()"),
    "a handler without data": (BASE + "@go.handler\ndef f(self): ...", "E405", "(self, data)"),
    "a generator body": (BASE + "@a.enter\ndef f(self): yield", "E405", "yield"),
    "a timer in seconds": (BASE + "@a.after(60)\ndef f(self): ...", "E406", "after 60"),
    "a timer with no time": (BASE + "@a.after(None)\ndef f(self): ...", "E406", "after None"),
    "a timer at a fixed datetime": (BASE + "@a.after(datetime(2030, 1, 1))\ndef f(self): ...", "E406", "f(row)"),
    "a timer that has a zero interval": (
        BASE + "@a.after(timedelta(1), timedelta(0))\ndef f(self): ...",
        "E406",
        "every",
    ),
}

VALID_CASES = {
    "a minimal workflow": "a = State(initial=True)",
    "integer values": "tracks = 'level'\na = State(initial=True, value=0)\nb = Success(value=9)\ngo = Event(a, b)",
    "two failures and no body": BASE + "c = Failure()\nd = Failure()\ne = Event(a, c)\nf = Event(a, d)",
    "terminals reached by cancelling or failing": BASE + "c = Cancelled()\nd = Failure()\n@a.enter\ndef f(self): ...",
    "a state that a helper returns": BASE
    + "c = State()\ndef g(self): return self.c\n@a.enter\ndef f(self): return self.g()",
    "a state that is looked up": BASE + "c = State()\n@go.handler\ndef f(self, data): return getattr(self, data['to'])",
    "a state from a table": BASE + "c = State()\nto = {1: c}\n@a.enter\ndef f(self): return self.to[1]",
    "guards": build_event_source("a, permission='commands_app.view_document', conditions=[bool], form=forms.Form"),
    "two timers on a method": BASE + "@a.after(timedelta(1))\n@a.after(lambda row: row.due)\ndef f(self): ...",
    "a file field and a handler": "class F(forms.Form):\n    scan = forms.FileField()\n"
    + build_event_source("a, form=F")
    + "\n@extra.handler\ndef save_scan(self, data): ...",
    "renames": BASE + "renamed = {'old': 'a', 'gone': None}",
}


@pytest.mark.parametrize(("members", "code", "expected_text"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_invalid_definition_is_reported_with_hint(run_workflow_checks, members, code, expected_text):
    messages = run_workflow_checks(build_workflow_source(members, before=OTHER_WORKFLOW))

    assert [each.id for each in messages][:1] == [f"sagas.{code}"]
    assert messages[0].hint
    assert expected_text in str(messages[0])
    assert messages[0].is_serious() == code.startswith("E")


@pytest.mark.parametrize("members", VALID_CASES.values(), ids=VALID_CASES)
def test_valid_definition_passes(run_workflow_checks, members):
    assert run_workflow_checks(build_workflow_source(members)) == []


def test_subclass_can_override_states_and_bodies(run_workflow_checks):
    source = build_workflow_source(BASE + "@a.enter\ndef first(self): ...")
    source += "class Child(Flow):\n    b = Success(label='Over')\n    @Flow.a.enter\n    def second(self): ...\n"

    assert run_workflow_checks(source) == []


def test_two_workflows_cannot_share_a_name(run_workflow_checks):
    (message,) = run_workflow_checks(build_workflow_source(BASE + "name = 'commands_app.BillingFlow'"))

    assert message.id == "sagas.E104"
    assert "tests.apps.commands_app.workflows.BillingFlow" in message.msg


@pytest.mark.parametrize(("second_field", "expected"), [("status", ["sagas.E207"]), ("note", [])])
def test_only_one_workflow_autostarts_on_a_field(run_workflow_checks, second_field, expected):
    source = build_workflow_source(BASE + "autostart = True") + f"class Second(Flow):\n    tracks = {second_field!r}\n"

    assert [each.id for each in run_workflow_checks(source)] == expected


def test_undeclared_permission_is_allowed_with_custom_backend(run_workflow_checks, settings):
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.AllowAllUsersModelBackend"]

    assert run_workflow_checks(build_workflow_source(build_event_source("a, permission='is_owner'"))) == []


@isolate_apps("tests.apps.commands_app")
def test_foreign_key_status_field_is_rejected(run_workflow_checks):
    class Stage(models.Model):
        class Meta:
            app_label = "commands_app"

    class Keyed(models.Model):
        status = FSMKeyField(Stage, on_delete=models.PROTECT)

        class Meta:
            app_label = "commands_app"

    (message,) = run_workflow_checks(build_workflow_source(BASE, "Keyed"), Keyed=Keyed)

    assert (message.id, "FSMKeyField" in message.msg) == ("sagas.E204", True)


@isolate_apps("tests.apps.commands_app")
def test_composite_primary_key_is_rejected(run_workflow_checks):
    class Pair(models.Model):
        pk = models.CompositePrimaryKey("left", "right")
        left = models.IntegerField()
        right = models.IntegerField()
        status = models.CharField(max_length=10)

        class Meta:
            app_label = "commands_app"

    assert [each.id for each in run_workflow_checks(build_workflow_source(BASE, "Pair"), Pair=Pair)] == ["sagas.E201"]


@pytest.mark.parametrize(
    ("on_delete", "expected"), [(models.DB_CASCADE, ["sagas.E208"]), (models.DB_SET_NULL, []), (models.CASCADE, [])]
)
@isolate_apps("tests.apps.commands_app")
def test_database_cascade_to_tracked_model_is_an_error(run_workflow_checks, on_delete, expected):
    class Line(models.Model):
        parent = models.ForeignKey("self", on_delete, null=True)
        status = models.CharField(max_length=12)

        class Meta:
            app_label = "commands_app"

    assert [each.id for each in run_workflow_checks(build_workflow_source(BASE, "Line"), Line=Line)] == expected
