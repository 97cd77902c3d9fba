"""Each test parks a run under old code, loads new code, and compares the output with the engine's behavior."""

from dataclasses import dataclass
from datetime import timedelta

import pytest
import time_machine
from django.db import ConnectionHandler, connection, connections
from django.utils import timezone

from sagas import activity, retry
from sagas.definition import registry
from sagas.models import Run
from sagas.services import compatibility
from sagas.testing import RunStuck, settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source, build_workflow_source
from tests.apps.commands_app.models import Approval, Document
from tests.apps.commands_app.workflows import SignOffFlow
from tests.management.tables import dump_tables
from tests.support.queries import count_reads

pytestmark = pytest.mark.django_db

A, B = "once('a', write_note, 'a')\n", "once('b', write_note, 'b')\n"
WAIT = "await wait_for(self.ping)\n"
ASK = "await run('approval', once('ask', Approval.objects.create))\n"
SAGA = (
    "async with begin_saga() as saga:\n    await saga.run('post_entry', post_entry('x'), undo=effects.{undo})\n"
    "    await wait_for(self.ping)\n    raise Declined('no')"
)
GROUP = (
    "async with begin_saga() as saga:\n"
    "    await saga.parallel(branch('{}', post_entry('x')), branch('y', post_entry('y')))\n"
    "    saga.complete()\n" + WAIT
)
MAP = "async with begin_saga() as saga:\n    await saga.map('{}', post_entry, ['x'])\n    saga.complete()\n" + WAIT
TASKS = "async def {0}(): await run('approval', once('ask', Approval.objects.create))\nawait when_all({0}(), {0}())\n"


@pytest.fixture
def deploy_body(load_module):
    def load(body, members=""):
        return load_module(build_body_source(body, members=members)).Flow

    return load


def park_run(flow):
    document = Document.objects.create()
    flow.start(document)
    settle(document)
    return document


def resume_run(flow, document):
    """Sends every event that the run may be waiting for, and returns its status."""
    try:
        flow.ping.send(document)
        for _ in range(2):
            for approval in Approval.objects.filter(status="asked"):
                if SignOffFlow.run_for(approval):
                    SignOffFlow.grant.send(approval)
            settle(document)
    except RunStuck:
        pass
    return flow.run_for(document).status


COMPATIBLE_EDITS = {
    "no change": (A + WAIT, A + WAIT, ""),
    "lines that move": (A + WAIT, "pass\n\n" + A + WAIT, ""),
    "a step inserted first": (A + WAIT, B + A + WAIT, ""),
    "a step inserted before the wait": (A + WAIT, A + B + WAIT, ""),
    "a step added after the wait": (A + WAIT, A + WAIT + B, ""),
    "steps reordered": (A + B + WAIT, B + A + WAIT, ""),
    "a function leg inserted": (A + WAIT, "await run('f', partial(write_note, 'f'))\n" + A + WAIT, ""),
    "an activity started earlier": (A + WAIT, "p = run('p', post_entry('p'))\n" + A + WAIT + "await p", ""),
    "a step renamed in renamed": (A + WAIT, B + WAIT, "renamed = {'a': 'b'}"),
    "a step removed in renamed": (A + WAIT, WAIT, "renamed = {'a': None}"),
    "a step replaced behind patched": (A + WAIT, f"if patched('b'):\n    {B}else:\n    {A}" + WAIT, ""),
    "a wait inserted behind patched": (A + WAIT, "if patched('p'):\n    await post_entry('p')\n" + A + WAIT, ""),
    "a leg renamed in renamed": (ASK, ASK.replace("'approval'", "'sign'"), "renamed = {'approval': 'sign'}"),
    "a task renamed in renamed": (TASKS.format("old"), TASKS.format("new"), "renamed = {'old': 'new'}"),
    "a map renamed in renamed": (MAP.format("old"), MAP.format("new"), "renamed = {'old': 'new'}"),
    "a branch renamed in renamed": (GROUP.format("old"), GROUP.format("new"), "renamed = {'old': 'new'}"),
}
INCOMPATIBLE_EDITS = {
    "a step removed": (A + B + WAIT, B + WAIT, '"a"'),
    "a step renamed": (A + WAIT, B + WAIT, '"a"'),
    "a step renamed whose result is used": (ASK, ASK.replace("'ask'", "'request'"), 'no longer uses "ask"'),
    "a leg renamed": (ASK, ASK.replace("'approval'", "'sign'"), '"approval"'),
    "a task renamed": (TASKS.format("old"), TASKS.format("new"), '"old"'),
    "a task that now ends early": (
        f"async def part():\n    {A}    {WAIT}await start_task(part())\n",
        "async def part(): ...\nawait start_task(part())\n",
        '"a"',
    ),
    "a map renamed": (MAP.format("old"), MAP.format("new"), '"old"'),
    "a wait inserted": (A + WAIT, "await post_entry('p')\n" + A + WAIT, '"a"'),
    "a step moved past two waits": (A + WAIT, WAIT + WAIT + A, '"a"'),
    "an unrecorded write before the wait": (A + WAIT, A + "Entry.objects.create()\n" + WAIT, "outside once()"),
    "a bug before the wait": (A + WAIT, A + "1 / 0\n" + WAIT, "ZeroDivisionError"),
}


@pytest.mark.parametrize(("old", "new", "members"), COMPATIBLE_EDITS.values(), ids=COMPATIBLE_EDITS)
def test_compatible_edit_passes_and_run_continues(run_command, deploy_body, old, new, members):
    document = park_run(deploy_body(old))
    flow = deploy_body(new, members)
    before = dump_tables("sagas", "commands_app"), list(effects.calls)

    result = run_command("check", "--strict")

    assert result.exit_code == 0, result.stdout
    assert (dump_tables("sagas", "commands_app"), effects.calls) == before
    assert resume_run(flow, document) == "succeeded"


@pytest.mark.parametrize(("old", "new", "expected_text"), INCOMPATIBLE_EDITS.values(), ids=INCOMPATIBLE_EDITS)
def test_incompatible_edit_is_reported_and_run_is_stuck_until_rollback(
    run_command, deploy_body, old, new, expected_text
):
    document = park_run(deploy_body(old))
    flow = deploy_body(new)
    before = dump_tables("sagas", "commands_app"), list(effects.calls)

    result = run_command("check")

    assert result.exit_code == 1
    assert expected_text in result.stdout
    assert f"run {flow.run_for(document).id}, row {document.pk}" in result.stdout
    assert (dump_tables("sagas", "commands_app"), effects.calls) == before
    assert resume_run(flow, document) == "stuck"
    flow = deploy_body(old)
    assert run_command("check").exit_code == 0
    retry(flow.run_for(document))
    assert resume_run(flow, document) == "succeeded"


def test_code_after_last_record_is_not_executed(run_command, deploy_body):
    flow = deploy_body(A + WAIT + "effects.calls.append('past the wait')\n" + B)
    flow.ping.send(park_run(flow))
    flow.start(Document.objects.create())

    assert run_command("check") == (0, "Checked 2 runs: 0 incompatible.\n", "")
    assert effects.calls == ["a"]


@pytest.mark.parametrize(
    "inserted",
    [
        "once('b', write_note, 'b').upper()\n",
        "if once('b', write_note, 'b'): pass\n",
        B + "Entry.objects.get(text='b')\n",
    ],
)
def test_result_is_inconclusive_if_it_depends_on_new_step(run_command, deploy_body, inserted):
    park_run(deploy_body(A + WAIT))
    deploy_body(inserted + A + WAIT)

    result = run_command("check")

    assert (result.exit_code, run_command("check", "--strict").exit_code) == (0, 1)
    assert "Inconclusive: 1 run of commands_app.Flow\n  A new step comes before recorded ones" in result.stdout
    assert effects.calls == ["a"]


def test_new_loop_iteration_is_not_reported_as_renamed_step(run_command, load_module):
    before = """
        def each_note():
            for name in names:
                once("note", write_note, name).upper()
        plans = {"usual": each_note}
    """
    names = ["a"]
    park_run(load_module(build_body_source("plans['usual']()\n" + WAIT, before), names=names).Flow)
    names.insert(0, "b")

    assert run_command("check").stdout.startswith("Inconclusive: 1 run")


def test_write_to_another_database_is_blocked(run_command, deploy_body, load_module, monkeypatch):
    park_run(deploy_body(WAIT))
    other = ConnectionHandler({"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})["default"]
    other.alias = "archive"
    load_module(build_body_source("other.cursor().execute('CREATE TABLE kept (id int)')\n" + WAIT), other=other)

    with monkeypatch.context() as patch:
        patch.setattr(connections, "all", lambda initialized_only=False: [connections["default"], other])
        assert "The body writes to the database 'archive'" in run_command("check").stdout
    assert other.introspection.table_names() == []
    other.connection.close()


def test_reports_when_patched_call_can_be_removed(run_command, deploy_body):
    old_document = park_run(deploy_body(A + WAIT))
    flow = deploy_body(f"if patched('b'):\n    {B}else:\n    {A}{WAIT}patched('later')")
    new_document = park_run(flow)

    output = run_command("check").stdout
    assert 'patched("b") in commands_app.Flow: returns False in 1 live run. Keep it.' in output
    assert 'patched("later") in commands_app.Flow: returns False in no live run' in output
    resume_run(flow, old_document)
    assert 'patched("b") in commands_app.Flow: returns False in no live run' in run_command("check").stdout
    assert resume_run(deploy_body(B + WAIT), new_document) == "succeeded"


def test_patched_call_is_kept_if_replay_fails_before_it(run_command, deploy_body):
    park_run(deploy_body(A + WAIT))
    deploy_body("1 / 0\npatched('b')\n" + A + WAIT)

    assert 'patched("b") in commands_app.Flow: may return False in the runs above' in run_command("check").stdout


def test_a_renamed_state_needs_renamed_only_if_its_value_changed(run_command, load_module):
    def deploy_states(first, more=""):
        members = f"{first}\ndone = Success()\nping = Event(source={first.split()[0]}, target=done)\n{more}"
        return load_module(build_workflow_source(members)).Flow

    flow = deploy_states("open = State(initial=True)")
    first, second = park_run(flow), park_run(flow)

    flow = deploy_states("begun = State(initial=True, value='open')")
    assert (run_command("check").exit_code, resume_run(flow, first)) == (0, "succeeded")
    deploy_states("begun = State(initial=True)")
    assert 'renamed = {"open": "new_name"}' in run_command("check").stdout
    flow = deploy_states("begun = State(initial=True)", "renamed = {'open': 'begun'}")
    assert (run_command("check").exit_code, resume_run(flow, second)) == (0, "succeeded")


@pytest.mark.parametrize(
    ("members", "expected_text"),
    [
        ("open = State(initial=True)", "no longer has the body"),
        ("first = State(initial=True)\nopen = Success()", "now a terminal"),
        ("tracks = 'note'\nopen = State(initial=True)", '.update(subject="commands_app.document.note")'),
    ],
)
def test_changed_state_or_field_is_reported(run_command, deploy_body, load_module, members, expected_text):
    park_run(deploy_body(WAIT))
    load_module(build_workflow_source(members))

    result = run_command("check")

    assert (result.exit_code, expected_text in result.stdout) == (1, True)


def test_run_continues_after_subject_is_updated_for_renamed_field(run_command, deploy_body):
    document = park_run(deploy_body(WAIT))
    flow = deploy_body(WAIT, "tracks = 'note'")
    Document.objects.update(note="open")

    Run.objects.filter(subject="commands_app.document.status").update(subject="commands_app.document.note")

    assert (run_command("check").exit_code, resume_run(flow, document)) == (0, "succeeded")


def test_a_renamed_workflow_keeps_its_name(run_command, deploy_body, load_module):
    document = park_run(deploy_body(WAIT))
    del registry.definitions["commands_app.Flow"]

    assert 'name = "commands_app.Flow"' in run_command("check", " COMMANDS_APP.flow").stdout
    flow = load_module(
        build_body_source(WAIT, members="name = 'commands_app.Flow'").replace("class Flow", "class Better")
    ).Better
    assert (run_command("check").exit_code, resume_run(flow, document)) == (0, "succeeded")


def test_renamed_awaited_event_requires_renamed_entry(run_command, deploy_body):
    document = park_run(deploy_body("await wait_for(self.poke)", "poke = Event(source=open)"))

    deploy_body(WAIT)
    assert '"poke"' in run_command("check").stdout
    flow = deploy_body(WAIT, "renamed = {'poke': 'ping'}")
    assert (run_command("check").exit_code, resume_run(flow, document)) == (0, "succeeded")


@pytest.mark.parametrize(("new_name", "fired"), [("'chase'", ["chase"]), ("None", [])])
def test_renamed_or_removed_timer_requires_renamed_entry(run_command, deploy_body, new_name, fired):
    timer = "@open.after(timedelta(days=1))\ndef {0}(self): write_note('{0}') and None\n"
    park_run(deploy_body(WAIT, timer.format("remind")))

    deploy_body(WAIT, timer.format("chase"))
    assert "has a timer remind" in run_command("check").stdout
    deploy_body(WAIT, timer.format("chase") + f"renamed = {{'remind': {new_name}}}")
    assert run_command("check").exit_code == 0
    with time_machine.travel(timezone.now() + timedelta(days=2)):
        settle()
    assert effects.calls == fired


def rename_effect(monkeypatch, old, new):
    """Renames a function or class of the effects module. Returns a function that adds the alias."""
    target = getattr(effects, old)
    monkeypatch.delattr(effects, old)
    monkeypatch.setattr(effects, new, target, raising=False)
    if not isinstance(target, type):
        monkeypatch.setattr(target, "__name__", new)
        monkeypatch.setattr(target, "__qualname__", new)
    return lambda: monkeypatch.setattr(effects, old, target, raising=False)


def test_a_renamed_undo_keeps_an_alias(run_command, deploy_body, monkeypatch):
    document = park_run(deploy_body(SAGA.format(undo="release_hold")))
    add_alias = rename_effect(monkeypatch, "release_hold", "let_go")
    flow = deploy_body(SAGA.format(undo="let_go"))

    assert "`release_hold = new_name` in tests.apps.commands_app.effects" in run_command("check").stdout
    add_alias()
    assert (run_command("check").exit_code, effects.calls) == (0, ["x"])
    assert (resume_run(flow, document), effects.calls) == ("failed", ["x", "released"])


def test_the_undo_of_a_leg_that_is_still_running_is_checked(run_command, create_invoice_run, load_module, monkeypatch):
    run = create_invoice_run()
    run.compensations.all().delete()
    monkeypatch.setattr(effects, "release_hold", load_module("def release_hold(): ...").release_hold)

    assert (
        "effects:release_hold that no longer matches its signature: too many positional arguments"
        in run_command("check").stdout
    )


def test_renamed_activity_requires_alias_and_renamed_entry(run_command, deploy_body, monkeypatch):
    flow = deploy_body("await effects.call_unreachable_bank()")
    with pytest.raises(RunStuck):
        park_run(flow)
    add_alias = rename_effect(monkeypatch, "call_unreachable_bank", "bank")
    monkeypatch.setattr(effects.bank, "func", lambda: None)

    deploy_body("await effects.bank()")
    output = run_command("check").stdout
    assert "`call_unreachable_bank = new_name`" in output
    assert 'did not reach the activity "call_unreachable_bank"' in output
    add_alias()
    flow = deploy_body("await effects.bank()", "renamed = {'call_unreachable_bank': 'bank'}")
    assert run_command("check").exit_code == 0
    retry(Run.objects.get())
    assert resume_run(flow, Document.objects.get()) == "succeeded"


@pytest.mark.parametrize(
    ("decorator", "expected_text"), [(activity, "no longer matches"), (lambda f: f, "no longer an @activity")]
)
def test_an_activity_that_a_finished_run_enqueued_is_checked(
    run_command, load_module, monkeypatch, decorator, expected_text
):
    members = (
        "a = State(initial=True)\nb = Success()\ngo = Event(a, b)\n"
        "@go.handler\ndef f(self, data): post_entry('x').enqueue()"
    )
    flow = load_module(build_workflow_source(members)).Flow
    assert flow.go.send(park_run(flow)).status == "succeeded"
    assert run_command("check").stdout == "Checked 1 run: 0 incompatible.\n"

    monkeypatch.setattr(effects, "post_entry", decorator(load_module("def post_entry(text, channel): ...").post_entry))

    assert expected_text in run_command("check").stdout


@pytest.mark.parametrize(
    ("definition", "body"),
    [
        ("class {0}(WorkflowError): ...\ndef make(): raise {0}()", "try: once('a', make)\nexcept {0}: pass\n"),
        ("@dataclass\nclass {0}:\n    total: int", "once('a', {0}, 3)\n"),
    ],
    ids=["error class", "dataclass"],
)
def test_a_renamed_class_keeps_an_alias(run_command, load_module, definition, body):
    def deploy_body(name, alias=""):
        source = build_body_source(body.format(name) + WAIT, f"{definition.format(name)}\n{alias}")
        return load_module(source, dataclass=dataclass)

    first = deploy_body("Old")
    document, old = park_run(first.Flow), first.Old

    deploy_body("New")
    old.__qualname__ = "Gone"  # as it is in a new process
    assert "keep the old name as an alias: `Old = " in run_command("check").stdout
    flow = deploy_body("New", "Old = New").Flow
    assert (run_command("check").exit_code, resume_run(flow, document)) == (0, "succeeded")


def test_run_with_deleted_row_is_reported(run_command, deploy_body):
    park_run(deploy_body(WAIT))
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM commands_app_document")

    result = run_command("check")

    assert (result.exit_code, "row has been deleted from commands_app.Document" in result.stdout) == (1, True)


def test_runs_are_grouped_by_cause_across_batches(run_command, deploy_body, monkeypatch):
    monkeypatch.setattr("sagas.queries.pagination._RUNS_PER_BATCH", 5)
    flow = deploy_body(f"if self.item.note:\n    {B}else:\n    {A}" + WAIT)
    for note in ["b"] + [""] * 12:
        flow.start(Document.objects.create(note=note))
    settle()
    deploy_body(WAIT)

    result = run_command("check")

    headings = [line for line in result.stdout.splitlines() if line.startswith("Incompatible")]
    assert headings == ["Incompatible: 12 runs of commands_app.Flow", "Incompatible: 1 run of commands_app.Flow"]
    assert "and 2 more" in result.stdout
    assert result.stderr == "This code is incompatible with 13 runs."
    assert run_command("check", "--all").stdout.count("    run ") == 13
    assert run_command("check", "BillingFlow").exit_code == 0


def test_concurrently_modified_run_is_checked_again(run_command, load_module, monkeypatch):
    members = (
        "a = State(initial=True)\nb = State()\nping = Event(a, b)\npoke = Event([a, b])\n"
        "@a.enter\nasync def first(self): await wait_for(self.poke)\n"
        "@b.enter\nasync def second(self): once('b', write_note, 'b'); await wait_for(self.poke)"
    )
    flow = load_module(build_workflow_source(members)).Flow
    document = park_run(flow)
    load = compatibility.load_journals

    def move_the_run_first(locked_runs):
        monkeypatch.setattr(compatibility, "load_journals", load)
        resume_run(flow, document)
        load(locked_runs)

    monkeypatch.setattr(compatibility, "load_journals", move_the_run_first)

    assert run_command("check", "--strict").stdout == "Checked 1 run: 0 incompatible.\n"
    assert document.status == "b"


def test_query_count_is_independent_of_run_count(run_command, create_invoice_run, django_assert_max_num_queries):
    def count_selects():
        with django_assert_max_num_queries(100) as captured:
            assert run_command("check").exit_code == 0
        return count_reads(captured)

    for _ in range(6):
        create_invoice_run()
    initial_count = count_selects()
    for _ in range(10):
        create_invoice_run()

    assert count_selects() == initial_count
