"""In each invalid body, `# !` marks the line that the error must name."""

import ast
import re
import textwrap

import pytest

from tests.apps.commands_app.dynamic_modules import build_body_source, build_workflow_source

HELPERS = """
from asgiref.sync import async_to_sync, sync_to_async
row = Approval(pk=1)
CAP = 0
async def collect(handle=None): return await run("ask", row)
async def fetch(): await asyncio.sleep(1)
def start(saga): return saga.run("started", row)
def finish(*, scope): scope.complete()
def relay(scope): finish(scope=scope)
async def countdown(saga, n): return n and await countdown(saga, n - 1)
"""


def wrap_in_scope(lines):
    return f"async with begin_saga() as saga:\n{textwrap.indent(lines, '    ')}\n    saga.complete()"


INVALID_CASES = {
    "a dropped leg": (wrap_in_scope("saga.run('hotel', row)  # !"), "E501", '"hotel"'),
    "a leg left out of the join": ("a = run('a', row)\nb = run('b', row)  # !\nawait when_all(a)", "E501", "`b`"),
    "a leg left out of a pair": ("a, b = (run('a', row),\n  run('b', row))  # !\nawait a", "E501", '"b"'),
    "a leg that is only read": ("a = sagas.run('a', row)  # !\nprint(a.label, a.result)", "E501", '"a"'),
    "a list never joined": (
        "legs = []\nfor n in [1]:\n    legs.append(run('n', row))  # !\nlen(legs)",
        "E501",
        "`legs`",
    ),
    "a comprehension never joined": ("legs = [run('n', row) for n in [1]]  # !", "E501", "`legs`"),
    "a dict never joined": ("legs = {}\nlegs['a'] = run('a', row)  # !", "E501", "`legs`"),
    "a leg that the body returns": ("return run('a', row)  # !", "E501", '"a"'),
    "a leg in a nested function": ("def go():\n    run('a', row)  # !\ngo()", "E501", '"a"'),
    "a leg under a local import": ("from sagas import run as leg\nleg('a', row)  # !", "E501", '"a"'),
    "a join without await": ("when_all(run('a', row))  # !", "E502", "when_all()"),
    "a join that is unpacked": ("self.a, self.b = when_all(collect(), collect())  # !", "E502", "when_all()"),
    "a race that is only read": ("first = when_any(collect(), collect())  # !\nfirst.result", "E502", "when_any()"),
    "a sleep without await": ("sleep(timedelta(1))  # !", "E502", "sleep()"),
    "a wait_for without await": ("data = wait_for(self.ping)  # !", "E502", "wait_for()"),
    "a map without await": (wrap_in_scope("saga.map('m', post_entry, [1])  # !"), "E502", "saga.map()"),
    "an activity without await": ("effects.post_entry('x')  # !", "E502", "effects.post_entry"),
    "a coroutine without await": ("collect()  # !", "E502", "collect()"),
    "a quorum above its legs": ("await when(3, collect(), collect())  # !", "E503", "3 of 2"),
    "a quorum above a literal list": ("await when(2, [collect()])  # !", "E503", "2 of 1"),
    "a quorum above one leg": ("a = run('a', row)\nawait when(2, a)  # !", "E503", "2 of 1"),
    "losers on when_all": ("await when_all(collect(), losers=Losers.CONTINUE)  # !", "E504", "losers"),
    "a lambda undo": (wrap_in_scope("await saga.run('a', row, undo=lambda r: 1)  # !"), "E505", "lambda"),
    "a positional lambda undo": (
        wrap_in_scope("await saga.map('a', post_entry, [], lambda r: 1)  # !"),
        "E505",
        "lambda",
    ),
    "a named lambda undo": (wrap_in_scope("f = lambda r: 1\nawait saga.run('a', row, f)  # !"), "E505", "lambda"),
    "a partial of a lambda": (wrap_in_scope("await saga.run('a', row, partial(lambda r: 1))  # !"), "E505", "lambda"),
    "a nested undo": ("def back(r): ...\nbranch('a', row, undo=back)  # !", "E505", "nested function"),
    "a method as an undo": ("branch('a', row, undo=self.work)  # !", "E505", "bound method"),
    "a lambda task": ("start_task(lambda: 1)  # !", "E506", "lambda"),
    "a lambda in a join": ("await when_all(collect(), lambda: 1)  # !", "E506", "lambda"),
    "an uncalled task": ("start_task(collect)  # !", "E506", "not called"),
    "a lambda leg": ("await run('a', lambda: 1)  # !", "E506", "functools.partial"),
    "a group of one": (wrap_in_scope("await saga.parallel(branch('a', row))  # !"), "E507", "two branches"),
    "no concurrency": (wrap_in_scope("await saga.map('m', post_entry, [], concurrency=0)  # !"), "E508", "be 0"),
    "negative concurrency": (wrap_in_scope("await saga.parallel(*[], concurrency=-1)  # !"), "E508", "be -1"),
    "concurrency as text": (wrap_in_scope("await saga.map('m', post_entry, [], None, '3')  # !"), "E508", "be '3'"),
    "no complete": ("async with begin_saga() as saga:  # !\n    await saga.run('a', row)", "E509", "complete()"),
    "a scope with no name": ("async with begin_saga():  # !\n    pass", "E509", "complete()"),
    "complete after the block": ("async with begin_saga() as s:  # !\n    pass\ns.complete()", "E509", "inside"),
    "no complete in a helper": ("async with begin_saga() as s:  # !\n    await start(s)", "E509", "complete()"),
    "no complete in a recursion": ("async with begin_saga() as s:  # !\n    await countdown(s, 2)", "E509", "never"),
    "only the outer completes": (
        wrap_in_scope("async with begin_saga() as inner:  # !\n    pass"),
        "E509",
        "complete()",
    ),
    "a scope without async": ("with begin_saga() as saga:  # !\n    saga.complete()", "E509", "async with"),
    "asyncio.sleep": ("await asyncio.sleep(1)  # !", "E510", "asyncio.sleep()"),
    "asyncio.gather": ("from asyncio import gather\nawait gather(collect())  # !", "E510", "asyncio.gather()"),
    "a task group": ("async with asyncio.TaskGroup():  # !\n    pass", "E510", "TaskGroup"),
    "the async ORM": ("await Entry.objects.filter(pk=1).afirst()  # !", "E510", ".first()"),
    "the async ORM on the row": ("await self.item.asave()  # !", "E510", ".save()"),
    "the async ORM by a variable": ("rows = Entry.objects.all()\nawait rows.acount()  # !", "E510", ".count()"),
    "async iteration of rows": ("async for e in Entry.objects.all():  # !\n    pass", "E510", "`for`"),
    "sync_to_async": ("await sync_to_async(note)('x')  # !", "E510", "sync_to_async"),
    "an awaited step": ("await once('a', write_note, 'x')  # !", "E511", '"a"'),
}

VALID_CASES = {
    "a task that is never awaited": "start_task(collect())\nleft = start_task(collect())",
    "a leg joined on one path": "a = run('a', row)\nif self.item.note:\n    await a",
    "a join awaited later": "wait = when_all(run('a', row))\nawait wait",
    "a list that is unpacked": "legs = []\nlegs += [run('a', row)]\nawait when(5, *legs)",
    "a list of unknown length": "legs = [run('a', row) for _ in 'ab']\nawait when(5, legs)",
    "a list awaited one by one": "legs = [run('a', row)]\nfor leg in legs:\n    await leg",
    "a list awaited in a comprehension": "legs = [run('a', row)]\n[await leg for leg in legs]",
    "a list with another name": "every = []\nsome = every\nsome.append(run('a', row))\nawait when_all(every)",
    "a list with two names at once": "every = some = []\nsome.append(run('a', row))\nawait when_all(every)",
    "a list named by a walrus": "some = (every := [])\nsome.append(run('a', row))\nawait when_all(every)",
    "a list inside a list": "inner = []\nouter = [inner]\ninner.append(run('a', row))\nawait when_all(outer[0])",
    "a dict's values": "legs = {'a': run('a', row)}\nawait when_all(legs.values())",
    "handles as keys": "names = {}\nnames[sleep(timedelta(1))] = 'a'\nawait when_all(names)",
    "an append saved for later": "legs = []\nlegs.append(run('a', row))\nawait legs.pop()",
    "a leg passed to a task": "start_task(collect(run('a', row)))",
    "a leg kept on self": "self.leg = run('a', row)",
    "a leg awaited by a closure": "a = run('a', row)\nasync def later(): await a\nawait later()",
    "a leg stored by a closure": "a = None\ndef go():\n    nonlocal a\n    a = run('a', row)\ngo()\nawait a",
    "legs added by a closure": "legs = []\ndef go(): legs.append(run('a', row))\ngo()\nawait when_all(legs)",
    "a helper's leg that is awaited": wrap_in_scope("await start(saga)"),
    "another function called run": "run = print\nrun('a')",
    "a parameter called sleep": "def nap(sleep): sleep(1)\nnap(print)",
    "complete in a helper's helper": "async with begin_saga() as saga:\n    relay(saga)",
    "complete on one path": "async with begin_saga() as saga:\n    if self.item.note:\n        saga.complete()",
    "complete in an earlier closure": "def end(): saga.complete()\nasync with begin_saga() as saga:\n    end()",
    "a scope that escapes": "async with begin_saga() as saga:\n    self.hooks.get('x')(saga)",
    "two scopes of one name": wrap_in_scope("pass") + "\n" + wrap_in_scope("pass"),
    "a unpacked group": wrap_in_scope("await saga.parallel(*self.branches, concurrency=None)"),
    "a conditional limit": wrap_in_scope("if CAP:\n    await saga.map('m', post_entry, [], concurrency=CAP)"),
    "a lambda for a map's work": wrap_in_scope(
        "await saga.map('m', lambda x: post_entry(x), [], undo=partial(release_hold))"
    ),
    "an enqueued activity": "post_entry('x').enqueue()\ncall = post_entry('y')\ncall.enqueue()",
    "an activity as a branch": wrap_in_scope(
        "await saga.parallel(branch('a', post_entry('a')), branch('b', post_entry('b'), post_entry))"
    ),
    "asyncio with a loop of its own": "once('a', lambda: asyncio.run(fetch()))\nc = fetch()\nonce('b', asyncio.run, c)",
    "an asyncio coroutine for a step": "once('a', asyncio.run, asyncio.sleep(0))\nasync_to_sync(fetch)()",
    "a method that looks like the ORM": "await self.client.aget('x')",
}


def assert_error_at_marked_line(messages, source, code):
    marked = next(number for number, line in enumerate(source.strip("\n").split("\n"), 2) if line.endswith("# !"))
    assert [each.id for each in messages] == [f"sagas.{code}"]
    assert re.match(rf".*generated_\d+\.py:{marked}: ", messages[0].msg)
    assert messages[0].is_serious()
    assert messages[0].hint


@pytest.mark.parametrize(("body", "code", "expected_text"), INVALID_CASES.values(), ids=INVALID_CASES)
def test_invalid_body_is_reported_with_file_and_line(run_workflow_checks, body, code, expected_text):
    source = build_body_source(body, HELPERS)

    messages = run_workflow_checks(source)

    assert_error_at_marked_line(messages, source, code)
    assert expected_text in str(messages[0])


@pytest.mark.parametrize("body", VALID_CASES.values(), ids=VALID_CASES)
def test_valid_body_passes(run_workflow_checks, body):
    assert run_workflow_checks(build_body_source(body, HELPERS)) == []


@pytest.mark.parametrize(
    ("body", "before", "members", "code"),
    [
        (wrap_in_scope("book(saga)"), "def book(scope):\n    scope.run('a', 1)  # !", "", "E501"),
        (wrap_in_scope("legs = book(saga)"), "def book(s):\n    return [s.run('a', 1)]  # !", "", "E501"),
        ("await a()", "async def a(): return await b()\nasync def b():\n    return run('a', 1)  # !", "", "E501"),
        ("await when_all([f() for _ in 'a'])", "async def f():\n    await asyncio.sleep(1)  # !", "", "E510"),
        ("start_task(self.nap())", "", "async def nap(self):\n    sleep(timedelta(1))  # !", "E502"),
        ("pass", "", "@ping.handler\ndef pinged(self, data):\n    post_entry('x')  # !", "E502"),
    ],
)
def test_helpers_tasks_and_handlers_are_analyzed(run_workflow_checks, body, before, members, code):
    source = build_body_source(body, before, members)

    assert_error_at_marked_line(run_workflow_checks(source), source, code)


def test_synchronous_body_can_return_coroutine(run_workflow_checks):
    members = "a = State(initial=True)\nasync def rest(self): ...\n@a.enter\ndef work(self): return self.rest()"

    assert run_workflow_checks(build_workflow_source(members)) == []


def test_error_in_inherited_body_is_reported_once(run_workflow_checks):
    assert len(run_workflow_checks(build_body_source("run('a', 1)") + "class Child(Flow): ...")) == 1


def test_body_without_source_is_skipped(run_workflow_checks):
    assert run_workflow_checks("exec(text)", text=build_body_source("run('a', 1)")) == []


def test_each_file_is_parsed_once_and_library_code_is_not_parsed(run_workflow_checks, monkeypatch):
    parse, parsed = ast.parse, []
    monkeypatch.setattr(ast, "parse", lambda text, *args, **kwargs: parsed.append(text) or parse(text, *args, **kwargs))

    run_workflow_checks(
        build_body_source("dedent('')\nawait collect()\nawait collect()", HELPERS), dedent=textwrap.dedent
    )

    assert len(parsed) == 2  # this workflow's file, and the app's workflows.py
