import os
import sys
from datetime import timedelta
from pathlib import Path
from types import ModuleType

import pytest
import time_machine
from django.utils import timezone

from sagas.definition import source_digests
from sagas.models import Run
from sagas.runners.worker import Worker
from sagas.store import code_versions
from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source, load_module  # noqa: F401
from tests.apps.commands_app.models import Document

pytestmark = pytest.mark.django_db(transaction=True)

OLD_BODY = "await wait_for(self.ping)\nawait wait_for(self.ping)"
NEW_BODY = "await wait_for(self.ping)\nonce('added', write_note, 'added')\nawait wait_for(self.ping)"


@pytest.fixture
def deploy_body(load_module):  # noqa: F811
    """Each call writes a new file, so the code that is loaded last always has the latest modification time."""
    effects.calls.clear()
    code_versions.first_seen_cache.clear()
    with time_machine.travel(timezone.now(), tick=False) as clock:

        def load_body(body):
            clock.shift(timedelta(seconds=1))
            return load_module(build_body_source(body)).Flow

        yield load_body
    code_versions.first_seen_cache.clear()


def park_run(workflow):
    workflow.start(document := Document.objects.create())
    settle()
    return document


def send_ping(workflow, document):
    workflow.ping.send(document)
    Worker().run(until_idle=True)
    return workflow.run_for(document).status


def test_version_depends_only_on_content(deploy_body):
    old, new, old_again = (
        deploy_body(body).workflow_definition.code_version for body in (OLD_BODY, NEW_BODY, OLD_BODY)
    )

    assert old == old_again != new


def test_version_covers_imported_module(load_module, tmp_path, monkeypatch):  # noqa: F811
    def get_version(helper_source):
        helpers = ModuleType("project_helpers")
        helpers.__file__ = str(tmp_path / "project_helpers.py")
        Path(helpers.__file__).write_text(helper_source)
        monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
        return load_module(build_body_source(OLD_BODY, "import project_helpers")).Flow.workflow_definition.code_version

    assert get_version("x = 1") == get_version("x = 1") != get_version("x = 2")


def test_package_digest_covers_subpackages_and_ignores_file_times(tmp_path):
    def digest_package(name, helper_source, modified_at):
        (package := tmp_path / name / "services").mkdir(parents=True)
        for path, source in ((package / "__init__.py", ""), (package / "helpers.py", helper_source)):
            path.write_text(source)
            os.utime(path, (modified_at, modified_at))
        return source_digests._digest_package(package.parent)

    assert digest_package("a", "x = 1", 0) == digest_package("b", "x = 1", 10**9) != digest_package("c", "x = 2", 0)


@pytest.mark.parametrize("stored_version", [None, 1_790_000_000], ids=["digest", "file time of format 1"])
def test_old_code_that_is_loaded_again_defers_run_of_newer_code(deploy_body, stored_version):
    document = park_run(deploy_body(OLD_BODY))
    Worker().run(until_idle=True)
    if stored_version:
        Run.objects.update(code_version=stored_version)
    assert send_ping(deploy_body(NEW_BODY), document) == "waiting"

    assert send_ping(deploy_body(OLD_BODY), document) == "running"

    assert send_ping(deploy_body(NEW_BODY), document) == "succeeded"


def test_idle_old_worker_defers_run_that_newer_code_started(deploy_body):
    deploy_body(OLD_BODY)
    Worker().run(until_idle=True)
    document = park_run(workflow := deploy_body(NEW_BODY))
    workflow.ping.send(document)
    settle()

    assert send_ping(deploy_body(OLD_BODY), document) == "running"


@pytest.mark.parametrize("stored_version", [None, 1_790_000_000], ids=["digest", "file time of format 1"])
def test_newest_code_does_not_defer(deploy_body, stored_version):
    document = park_run(workflow := deploy_body(NEW_BODY))
    send_ping(workflow, document)
    if stored_version:
        Run.objects.update(code_version=stored_version)

    assert send_ping(deploy_body(OLD_BODY), document) == "stuck"
