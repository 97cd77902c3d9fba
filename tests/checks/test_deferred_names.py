"""Workflows modules that use `lazy import`, and annotations that name TYPE_CHECKING imports."""

import sys

import pytest
from django.apps import apps

from sagas.definition.graph import get_edges
from sagas.rows import fsm
from sagas.testing import settle
from tests.apps import commands_app
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source
from tests.apps.commands_app.models import Document

HELPERS = "tests.apps.commands_app.lazy_helpers"
HELPERS_SOURCE = """
lazy from sagas import run
def choose_state(workflow): return workflow.review
def start_leg(): run("dropped", 1)
"""
WORKFLOW_SOURCE = f"""
from typing import TYPE_CHECKING
lazy from {HELPERS} import choose_state
lazy from tests.apps.commands_app.effects import post_entry as post_lazily
lazy from missing_optional_package import export
if TYPE_CHECKING:
    from annotations_only import Data, Row, User

def has_note(row: Row) -> bool: return True
def can_send(row: Row, user: User) -> bool: return True
def get_due_date(row: Row) -> Data: return row.due

class Flow(Workflow[Document]):
    open = State(initial=True)
    review = State()
    done = Success()
    approve = Event(review, done, conditions=[has_note], permission=can_send)

    @open.enter
    async def work(self) -> Data:
        await post_lazily("posted")
        if self.item.level:
            export()
        return choose_state(self)

    @approve.handler
    def record_approval(self, data: Data) -> None: ...

    @review.after(get_due_date)
    def remind(self) -> Data: ...
"""


@pytest.fixture(autouse=True)
def create_helpers_module(tmp_path, monkeypatch):
    (tmp_path / "lazy_helpers.py").write_text(HELPERS_SOURCE)
    monkeypatch.setattr(commands_app, "__path__", [*commands_app.__path__, str(tmp_path)])
    yield
    sys.modules.pop(HELPERS, None)
    vars(commands_app).pop("lazy_helpers", None)


def test_checks_pass(run_workflow_checks):
    assert run_workflow_checks(WORKFLOW_SOURCE) == []


def test_graph_includes_state_returned_by_lazily_imported_helper(load_module):
    edges = get_edges(load_module(WORKFLOW_SOURCE).Flow.workflow_definition)

    assert {(edge.source, edge.target) for edge in edges} == {("open", "review"), ("review", "done")}


@pytest.mark.django_db
def test_workflow_runs_and_imports_helpers_on_first_use(load_module):
    workflow = load_module(WORKFLOW_SOURCE).Flow
    workflow.start(document := Document.objects.create())
    assert HELPERS not in sys.modules

    settle()

    assert workflow.approve.send(document).status == "succeeded"
    assert effects.calls[-1] == "posted"


@pytest.mark.parametrize(
    ("statement", "body"),
    [
        (f"lazy from {HELPERS} import start_leg", "start_leg()"),
        (f"lazy import {HELPERS} as helpers", "helpers.start_leg()"),
        (f"lazy import {HELPERS}", f"{HELPERS}.start_leg()"),
    ],
)
def test_source_checks_follow_lazy_imports(run_workflow_checks, statement, body):
    (message,) = run_workflow_checks(build_body_source(body, statement))

    assert message.id == "sagas.E501"
    assert "lazy_helpers.py:4" in message.msg


def test_fsm_transitions_are_declared_after_the_workflows_module_has_loaded(load_module, monkeypatch):
    source = WORKFLOW_SOURCE.replace("Workflow[Document]", "Workflow[Expense]")
    declared = []
    monkeypatch.setattr(fsm, "declare_transitions", declared.append)
    with monkeypatch.context() as patch:
        patch.setattr(apps, "ready", False)
        definition = load_module(source).Flow.workflow_definition
        assert declared == []

        apps.get_app_config("sagas").ready()

    assert definition in declared
