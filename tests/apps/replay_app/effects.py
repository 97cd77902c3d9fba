"""Steps, undos, activities and recordable types for the tests of bodies."""

import asyncio
import enum
from dataclasses import dataclass, field

from django.db import models

from sagas import WorkflowError, activity, current_activity
from tests.apps.replay_app.models import Note

# The names passed to the fake external service, and for each name the exceptions that its next calls raise.
external_calls = []
injected_errors = {}


class Declined(WorkflowError):
    def __init__(self, code, *, reason):
        super().__init__(f"declined with {code}: {reason}")
        self.code = code


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, "two")


class Size(models.TextChoices):
    SMALL = "s"


class Rights(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Money:
    amount: object
    currency: str = "EUR"


@dataclass
class Doubled:
    number: int
    tags: list = field(default_factory=list)

    def __post_init__(self):
        self.number *= 2


def raise_injected_error(name):
    if injected_errors.get(name):
        raise injected_errors[name].pop(0)


def write_note(text):
    Note.objects.create(text=text)
    return text


def append_marker(row):
    row.text += "x"
    row.save()


def write_and_decline(text):
    write_note(text)
    raise Declined(51, reason=text)


def record_undo(result):
    name = f"undo {getattr(result, 'name', result)}"
    write_note(name)
    raise_injected_error(name)


def delete_row(row):
    row.delete()


def decrement_count(case):
    case.count -= 1
    case.save()


def record_undo_with_prefix(prefix, result, suffix=""):
    write_note(f"{prefix} {result}{suffix}")


def _record_external_call(name):
    external_calls.append(name)
    raise_injected_error(name)
    return name


@activity(backoff=0.001)
def call_service(name):
    return _record_external_call(name)


@activity(retries=1, backoff=0.001, fails_on=(ValueError,))
def call_fallible_service(name):
    return _record_external_call(name)


@activity(retries=1, backoff=0.001)
def revert_call(result):
    _record_external_call(f"recall {getattr(result, 'name', result)}")


@activity(backoff=0.001)
async def call_async_service(name):
    await asyncio.sleep(0)
    return _record_external_call(name), current_activity().attempt


@activity(timeout=0.01)
def exceed_timeout(should_abort):
    signal = current_activity().signal
    was_set = signal.wait(30)
    if should_abort:
        signal.raise_if_set()
    return was_set


@activity
def set_text(row, text):
    type(row).objects.filter(pk=row.pk).update(text=text)


@activity
def stub_activity(*args):
    """Returns ``args``. Tests override it with ``replace_activity()``."""
    return args


@activity(retries=0)
def stub_undo(*args):
    """Returns ``args``. Tests override it with ``replace_activity()``."""
    return args
