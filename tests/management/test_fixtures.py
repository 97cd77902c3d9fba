"""`dumpdata` followed by `loaddata` into an empty database."""

import json

import pytest
from django.apps import apps
from django.contrib.auth.models import User
from django.core.management import call_command

from sagas.models import Run
from sagas.testing import RunStuck, settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source
from tests.apps.commands_app.models import Document
from tests.management.tables import dump_tables

pytestmark = pytest.mark.django_db

BODY = """
reviewer = once("reviewer", lambda: User.objects.get(username="reviewer"))
await wait_for(self.ping)
effects.calls.append((self.actor.username, reviewer.username))
"""


@pytest.fixture
def workflow(load_module):
    return load_module(build_body_source(BODY), User=User).Flow


@pytest.fixture
def users():
    return {name: User.objects.create(username=name) for name in ("former", "author", "reviewer")}


def start_run(workflow, actor):
    workflow.start(document := Document.objects.create(), actor=actor)
    settle()
    return document


def reload_database(path, *options, labels=("auth.User", "commands_app", "sagas"), reused_keys=()):
    """The users get new keys, and other users take `reused_keys`."""
    call_command("dumpdata", *labels, *options, "--format", path.suffix[1:], "--output", path, verbosity=0)
    for model in (*apps.get_app_config("sagas").get_models(), Document, User):
        model._base_manager.all().delete()
    for key in reused_keys:
        User.objects.create(pk=key, username=f"stranger {key}")
    call_command("loaddata", path, verbosity=0)


@pytest.mark.parametrize("labels", [("auth.User", "commands_app", "sagas"), ("sagas", "commands_app", "auth.User")])
@pytest.mark.parametrize("extension", ["json", "xml"])
def test_natural_primary_keys_keep_the_actor_and_recorded_users(workflow, users, tmp_path, labels, extension):
    document = start_run(workflow, users["author"])

    keys = [user.pk for user in users.values()]
    reload_database(tmp_path / f"dump.{extension}", "--natural-primary", labels=labels, reused_keys=keys)

    assert workflow.run_for(document).history.first().actor.username == "author"
    workflow.ping.send(document)
    settle()
    assert effects.calls == [("author", "reviewer")]


def test_key_of_deleted_actor_does_not_resolve_to_another_user(workflow, users, tmp_path):
    start_run(workflow, users["former"])
    key = users["former"].pk
    users["former"].delete()

    reload_database(tmp_path / "dump.json", "--natural-primary", reused_keys=[key])

    assert Run.objects.get().actor is None


def test_dump_with_primary_keys_restores_the_same_values(workflow, users, tmp_path):
    start_run(workflow, users["author"])
    start_run(workflow, users["former"])
    users["former"].delete()

    def get_text_values():
        # A JSON fixture truncates datetimes to milliseconds.
        return json.dumps(dump_tables("sagas"), default=lambda value: None)

    before = get_text_values()
    reload_database(tmp_path / "dump.json", labels=("sagas", "commands_app", "auth.User"))

    assert get_text_values() == before


def test_call_that_received_a_renumbered_row_is_reported(load_module, users, tmp_path, run_command):
    body = "once('greet', lambda user: write_note(user.username), self.actor)\nawait wait_for(self.ping)"
    workflow = load_module(build_body_source(body)).Flow
    document = start_run(workflow, users["author"])

    reload_database(tmp_path / "dump.json", "--natural-primary")

    assert run_command("check").exit_code == 1
    workflow.ping.send(document)
    with pytest.raises(RunStuck):
        settle()
    assert effects.calls == ["author"]
