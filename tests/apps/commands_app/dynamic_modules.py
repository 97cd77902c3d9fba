"""Workflows that a test writes to a file and loads. They are unregistered after the test."""

import importlib.util
import sys
import textwrap
from itertools import count

import pytest

from sagas.definition import registry

PRELUDE = (
    "import asyncio, functools, sagas; from datetime import datetime, timedelta; from django import forms; "
    "from functools import partial; from sagas import *; "
    "from tests.apps.commands_app import effects; from tests.apps.commands_app.effects import *; "
    "from tests.apps.commands_app.models import *\n"
)
MODULE = "tests.apps.commands_app.generated"
_numbers = count()


@pytest.fixture
def load_module(tmp_path, monkeypatch):
    """Executes `source` as the newest version of one module of commands_app. It begins on line 2 of its file."""
    definitions, duplicates = dict(registry.definitions), list(registry.duplicates)

    def load_source(source, **names):
        path = tmp_path / f"generated_{next(_numbers)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source).strip("\n") + "\n")
        spec = importlib.util.spec_from_file_location(MODULE, path)
        module = importlib.util.module_from_spec(spec)
        vars(module).update(names)
        monkeypatch.setitem(sys.modules, MODULE, module)
        spec.loader.exec_module(module)
        return module

    yield load_source
    registry.definitions.clear()
    registry.definitions.update(definitions)
    registry.duplicates[:] = duplicates


def build_workflow_source(members, model="Document", before=""):
    """A workflow class named Flow with these members."""
    members = textwrap.indent(textwrap.dedent(members).strip("\n"), "    ")
    return f"{textwrap.dedent(before).strip()}\nclass Flow(Workflow[{model}]):\n{members}\n"


def build_body_source(body, before="", members=""):
    """A workflow whose initial state, `open`, has this body."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return build_workflow_source(
        "open = State(initial=True)\ndone = Success()\nping = Event(source=open)\n"
        f"{textwrap.dedent(members)}\n@open.enter\nasync def work(self):\n{body}\n    return self.done",
        before=before,
    )
