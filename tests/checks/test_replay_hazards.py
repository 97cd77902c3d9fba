"""Bodies as Django developers first write them. In each invalid one, `# !` marks the line that the error must name."""

import re

import pytest
from django.utils.functional import SimpleLazyObject

from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source
from tests.apps.commands_app.models import Document

HELPERS = """
import datetime as dt, os, random, secrets, time, uuid, httpx, requests, urllib3
from datetime import date
from random import choice, randint
from time import time as get_time
from urllib.request import urlopen
from celery import Celery, shared_task
from django.core import mail
from django.core.cache import cache, caches
from django.core.mail import EmailMultiAlternatives, send_mail
from django.db import transaction
from django.tasks import task
from django.utils import timezone
from django.utils.crypto import get_random_string
lazy from uuid import uuid4 as lazy_uuid4
lazy import smtplib
celery_app = Celery(set_as_current=False)
SESSION = requests.Session()
@task
def resize(): ...
@shared_task
def export(): ...
@celery_app.task
def index(): ...
def build_code(): return secrets.token_hex(4)
async def wait_a_day(): await sleep(timedelta(1))
async def compute(): return 1
"""
WAIT = "\nawait wait_for(self.ping)"

VALUES = [
    "deadline = datetime.now() + timedelta(days=3)",
    "deadline = dt.datetime.now(dt.UTC)",
    "today = date.today()",
    "today = datetime.today()",
    "started = time.time()",
    "started = get_time()",
    "started = time.monotonic()",
    "year = time.localtime().tm_year",
    "group = random.random() < 0.5",
    "code = randint(1000, 9999)",
    "reviewer = choice(['a', 'b'])",
    "random.shuffle(self.reviewers)",
    "code = random.SystemRandom().randint(1, 9)",
    "generator = random.Random(); code = generator.random()",
    "token = secrets.token_urlsafe()",
    "token = secrets.choice('ab')",
    "token = os.urandom(8)",
    "reference = uuid.uuid4().hex",
    "reference = f'INV-{lazy_uuid4()}'",
    "code = get_random_string(6)",
    "rate = cache.get('rate', 1)",
    "rate = caches['default'].get_or_set('rate', 1)",
    "is_cached = 'rate' in cache",
    "get_now = datetime.now; now = get_now()",
    "from uuid import uuid4 as new_id; reference = new_id()",
    "import secrets as tokens; token = tokens.token_hex()",
    "build = lambda: random.random(); value = build()",
    "rows = sorted([1], key=lambda row: random.random())",
    "self.code = randint(1, 9)",
    "self.item.not_a_field = randint(1, 9)",
    "self.item.note = code = get_random_string(6)",
    "await post_entry(code := get_random_string(6))",
    "once(f'step-{uuid.uuid4()}', write_note, 'x')",
    "await sleep(timedelta(seconds=randint(1, 9)))",
    "[once('a', write_note, uuid.uuid4()) for _ in 'ab']",
]
EFFECTS = [
    "send_mail('Hi', 'Text', None, ['a@example.com'])",
    "mail.mail_admins('Hi', 'Text')",
    "EmailMultiAlternatives('Hi', 'Text').send()",
    "message = mail.EmailMessage('Hi'); message.attach('a', 'b'); message.send()",
    "self.actor.email_user('Hi', 'Text')",
    "smtplib.SMTP().sendmail('a', 'b', 'c')",
    "resize.enqueue()",
    "resize.using(priority=1).enqueue()",
    "export.delay()",
    "export.delay_on_commit()",
    "index.apply_async(countdown=3)",
    "index.s().delay()",
    "celery_app.send_task('index')",
    "transaction.on_commit(lambda: export.delay())",
    "transaction.on_commit(partial(export.delay, 1))",
    "rate = requests.get(self.url).json()",
    "SESSION.post(self.url)",
    "with requests.Session() as session: session.post(self.url)",
    "httpx.post(self.url)",
    "with httpx.Client() as client: client.get(self.url)",
    "urlopen(self.url)",
    "urllib3.request('GET', self.url)",
    "self.item.note = requests.get(self.url).text",
    "once('a', write_note, requests.get(self.url).text)",
]
DRAW = "value = random.random()  # !"
INVALID_FLOWS = {
    "a later iteration": (f"for _ in 'ab':\n    await wait_a_day()\n    {DRAW}", ""),
    "a loop condition": ("while datetime.now() < self.item.due:  # !\n    await wait_a_day()", ""),
    "continue": (
        f"while True:\n    await wait_a_day()\n    if self.item.note:\n        {DRAW}\n        continue\n    break",
        "",
    ),
    "step arguments in a loop": ("for _ in 'ab':\n    await post_entry(uuid.uuid4())  # !", ""),
    "step arguments in a helper in a loop": (
        "for _ in 'ab':\n    await notify()",
        "async def notify():\n    await post_entry(uuid.uuid4())  # !",
    ),
    "one branch waits": (f"{DRAW}\nif value:\n    await wait_a_day()", ""),
    "a wait in an except block": (f"try:\n    {DRAW}\nexcept Declined:\n    await wait_a_day()", ""),
    "a wait in a finally block": (f"try:\n    {DRAW}\n    return\nfinally:\n    await wait_a_day()", ""),
    "a finally block before a wait": (f"try:\n    pass\nfinally:\n    {DRAW}{WAIT}", ""),
    "a match statement": (f"match self.item.note:\n    case 'a':\n        {DRAW}{WAIT}", ""),
    "a scope that unwinds": (
        f"async with begin_saga() as saga:\n    await saga.run('a', post_entry('a'), undo=post_entry)\n    {DRAW}\n"
        "    if value:\n        raise Declined()\n    saga.complete()",
        "",
    ),
    "a map function": (
        "async with begin_saga() as saga:\n    await saga.map('m', lambda n: post_entry(uuid.uuid4()), [1])  # !\n"
        "    saga.complete()",
        "",
    ),
    "a helper": ("draw()" + WAIT, f"def draw():\n    {DRAW}"),
    "a helper's helper": ("outer()" + WAIT, f"def outer(): draw()\ndef draw():\n    {DRAW}"),
    "an atomic helper": ("draw()" + WAIT, f"@transaction.atomic\ndef draw():\n    {DRAW}"),
    "a nested function": (f"def draw():\n    {DRAW}\ndraw(){WAIT}", ""),
    "the end of an awaited helper": ("await draw()" + WAIT, f"async def draw():\n    await wait_a_day()\n    {DRAW}"),
    "a task": ("await when_all(draw())", f"async def draw():\n    {DRAW}\n    await wait_a_day()"),
    "a recursive helper": ("await poll()", f"async def poll():\n    await wait_a_day()\n    {DRAW}\n    await poll()"),
    "a wait in a helper whose result is recorded": (
        "self.item.note = await draw()",
        f"async def draw():\n    {DRAW}\n    await wait_a_day()",
    ),
    "a service class": ("Dice().draw()" + WAIT, f"class Dice:\n    def draw(self):\n        {DRAW}"),
    "a service object": ("dice.draw()" + WAIT, f"class Dice:\n    def draw(self):\n        {DRAW}\ndice = Dice()"),
    "a class method": ("Dice.draw()" + WAIT, f"class Dice:\n    @classmethod\n    def draw(cls):\n        {DRAW}"),
}
VALID_BODIES = {
    "the recorded clock": "deadline = timezone.now(); today = timezone.localdate()" + WAIT,
    "database reads": "count = Entry.objects.filter(text='a').count()\nself.item.save()" + WAIT,
    "a step's function": "once('a', datetime.now)\nonce('b', build_code)\nonce('c', send_mail, 'Hi')" + WAIT,
    "a step's lambda": "once('a', lambda: send_mail(random.random()))" + WAIT,
    "a step's nested function": "def draw(): return random.random()\nonce('a', draw)" + WAIT,
    "a step's arguments": "once('a', write_note, f'{uuid.uuid4()}', at=datetime.now() + timedelta(1))" + WAIT,
    "an activity's arguments": "await post_entry(text=str(uuid.uuid4()))\nawait run('a', post_entry(time.time()))",
    "a comprehension in arguments": "await post_entry([uuid.uuid4() for _ in 'ab'])",
    "a helper in arguments": "await post_entry(build_code())",
    "a function leg": "await run('a', partial(write_note, uuid.uuid4()))\nawait run('b', partial(build_code))" + WAIT,
    "a field of the item": "self.item.note = get_random_string(6)\nself.item.due = date.today() + timedelta(1)" + WAIT,
    "a field of the item in a loop": "for _ in 'ab':\n    self.item.note = build_code()\n    await wait_a_day()",
    "a field through an alias": "document = self.item\ndocument.note = build_code()" + WAIT,
    "a field in a helper": "def assign(document): document.note = build_code()\nassign(self.item)" + WAIT,
    "no wait": "send_mail(datetime.now())",
    "after the last wait": "await wait_a_day()\nsend_mail(datetime.now())\nfor _ in 'ab':\n    export.delay()",
    "an early return": "if self.item.note:\n    send_mail('Hi')\n    return self.done" + WAIT,
    "an early raise": "if self.item.note:\n    send_mail('Hi')\n    raise Declined()" + WAIT,
    "a helper that raises": "def fail():\n    send_mail('Hi')\n    raise Declined()\nif self.item.note:\n    fail()"
    + WAIT,
    "the other branch waits": "if self.item.note:\n    send_mail('Hi')\nelse:\n    await wait_a_day()",
    "before break": (
        "while True:\n    await wait_a_day()\n    if self.item.note:\n        send_mail('Hi')\n        break"
    ),
    "an except block": "try:\n    await wait_a_day()\nexcept Declined:\n    send_mail('Hi')",
    "a finally block": "try:\n    await wait_a_day()\nfinally:\n    send_mail('Hi')",
    "the end of a scope": (
        "async with begin_saga() as saga:\n    await wait_a_day()\n    send_mail('Hi')\n    saga.complete()"
    ),
    "the end of a task": "async def draw():\n    await wait_a_day()\n    return random.random()\nawait when_all(draw())"
    + WAIT,
    "a helper that does not wait": "value = random.random()\nawait compute()",
    "a function that is never called": "def draw(): return random.random()" + WAIT,
    "a seeded generator": "generator = random.Random(self.item.pk)\ngenerator.random()" + WAIT,
    "deterministic functions": "uuid.uuid5(uuid.NAMESPACE_DNS, 'a'); secrets.compare_digest('a', 'b'); time.gmtime(0)"
    + WAIT,
    "other objects with these names": "random = self.item\nrandom.choice()\n{}.get('a')\nself.client.send()" + WAIT,
    "a prepared message": "message = mail.EmailMessage('Hi')\nawait wait_a_day()\nmessage.send()",
    "an enqueued activity": "post_entry('a').enqueue()" + WAIT,
    "a task's own list": (
        "async def collect():\n    rows = []\n    rows.append(1)\n    return rows\nawait when_all(collect())"
    ),
    "a task that reads a list": "rows = [1]\nasync def read(): return rows[0], rows[:].pop()\nawait when_all(read())",
    "a task that copies its argument": (
        "rows = [1]\nasync def take(rows):\n    rows = list(rows)\n    rows.pop()\nawait when_all(take(rows))"
    ),
    "a task with a closure of its own": (
        "async def collect():\n    rows = []\n    def add(): rows.append(1)\n    add()\nawait when_all(collect())"
    ),
    "an awaited helper that changes a list": "rows = []\nasync def collect(): rows.append(1)\nawait collect()" + WAIT,
    "an undo with no leg": (
        "async with begin_saga() as saga:\n    saga.add_undo('a', release_hold)\n    saga.complete()"
    ),
}
MUTATIONS = {
    "a dict item": "results = {}\nasync def collect(name):\n    results[name] = 1  # !\nawait when_all(collect('a'))",
    "append": (
        "results = []\nasync def collect():\n    results.append(await post_entry('a'))  # !\nstart_task(collect())"
    ),
    "a set": "seen = set()\nasync def collect():\n    seen.add(1)  # !\nawait when_any([collect() for _ in 'ab'])",
    "a nested list": "groups = {'a': []}\nasync def collect():\n    groups['a'].append(1)  # !\nstart_task(collect())",
    "a parameter": "async def collect(rows):\n    rows += [1]  # !\nresults = []\nawait when_all(collect(results))",
    "a helper of the task": (
        "def add(rows):\n    rows.append(1)  # !\nresults = []\nasync def collect(): add(results)\n"
        "start_task(collect())"
    ),
    "a step in the task": "rows = []\nasync def collect():\n    once('a', rows.append, 1)  # !\nstart_task(collect())",
    "an attribute": "self.rows = []\nasync def collect():\n    self.rows.append(1)  # !\nstart_task(collect())",
    "a nonlocal": "total = 0\nasync def collect():\n    nonlocal total\n    total += 1  # !\nstart_task(collect())",
}


@pytest.fixture
def assert_error(run_workflow_checks):
    def check_body(code, body, helpers="", members=""):
        source = build_body_source(body, HELPERS + helpers, members)
        line_number = next(index for index, line in enumerate(source.split("\n"), 2) if line.endswith("# !"))
        messages = run_workflow_checks(source)
        assert [message.id for message in messages] == [f"sagas.{code}"]
        assert re.match(rf"\S*\.py:{line_number}: ", messages[0].msg)
        assert messages[0].is_serious()
        return messages[0]

    return check_body


@pytest.mark.parametrize("statement", VALUES)
def test_nondeterministic_value_before_wait_is_reported(assert_error, statement):
    assert 'once("' in assert_error("E512", f"{statement}  # !{WAIT}").hint


@pytest.mark.parametrize("statement", EFFECTS)
def test_side_effect_before_wait_is_reported(assert_error, statement):
    assert "@activity" in assert_error("E513", f"{statement}  # !{WAIT}").hint


@pytest.mark.parametrize(("body", "helpers"), INVALID_FLOWS.values(), ids=INVALID_FLOWS)
def test_wait_is_found_through_control_flow_and_calls(assert_error, body, helpers):
    assert_error("E512", body, helpers)


@pytest.mark.parametrize("body", MUTATIONS.values(), ids=MUTATIONS)
def test_task_that_changes_shared_object_is_reported(assert_error, body):
    assert "Return the value" in assert_error("E514", body).hint


@pytest.mark.parametrize("body", VALID_BODIES.values(), ids=VALID_BODIES)
def test_valid_body_passes(run_workflow_checks, body):
    assert run_workflow_checks(build_body_source(body, HELPERS)) == []


def test_handlers_timers_and_activities_are_not_replayed(run_workflow_checks):
    members = (
        "@ping.handler\ndef handle(self, data): send_mail(random.random())\n"
        "@open.after(timedelta(1))\ndef remind(self): export.delay(datetime.now())"
    )
    helpers = HELPERS + "@activity\nasync def fetch(): requests.get(uuid.uuid4()); await asyncio.sleep(1)"

    assert run_workflow_checks(build_body_source("await fetch()" + WAIT, helpers, members)) == []


def test_hint_for_property_wraps_the_expression_in_the_body(assert_error):
    members = "@property\ndef is_late(self):\n    return date.today() > self.item.due  # !"

    message = assert_error("E512", "if self.is_late:\n    await wait_a_day()", members=members)

    assert re.search(r"`date.today\(\)`, called from \S+\.py:\d+, comes before a wait", message.msg)
    assert message.hint == 'Record the value: once("is_late", lambda: self.is_late).'


def test_model_methods_are_analyzed(run_workflow_checks, load_module, monkeypatch):
    monkeypatch.setattr(Document, "build_code", load_module(HELPERS + "def f(self): return uuid.uuid4()").f, False)

    (message,) = run_workflow_checks(build_body_source("code = self.item.build_code()" + WAIT))

    assert message.hint == 'Record the value: once("code", self.item.build_code).'


def test_add_undo_is_checked_like_other_undos(assert_error):
    assert_error("E505", "async with begin_saga() as s:\n    s.add_undo('a', lambda: 1)  # !\n    s.complete()")
    assert_error("E509", "async with begin_saga() as s:  # !\n    s.add_undo('a', release_hold)")


@pytest.mark.django_db
@pytest.mark.parametrize("expression", ["uuid.uuid4()", "secrets.token_hex(8)", "build_code()"])
def test_applying_the_hint_gives_one_value_in_every_replay(run_workflow_checks, load_module, expression):
    body = "code = {}\nawait post_entry(str(code))\nawait wait_for(self.ping)\nawait post_entry(str(code))"
    (message,) = run_workflow_checks(build_body_source(body.format(expression), HELPERS))
    source = build_body_source(body.format(re.search(r"once\(.*\)", message.hint)[0]), HELPERS)
    assert run_workflow_checks(source) == []
    workflow = load_module(source).Flow

    workflow.start(document := Document.objects.create())
    settle()
    workflow.ping.send(document)
    settle()

    assert effects.calls[-2] == effects.calls[-1]
    assert workflow.run_for(document).status == "succeeded"


def test_lazy_objects_are_not_evaluated(run_workflow_checks):
    evaluations = []
    client = SimpleLazyObject(lambda: evaluations.append("evaluated"))

    assert run_workflow_checks(build_body_source("client.session.charge(client)" + WAIT), client=client) == []
    assert evaluations == []
