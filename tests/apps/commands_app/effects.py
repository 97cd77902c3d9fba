from sagas import WorkflowError, activity
from tests.apps.commands_app.models import Entry

# Every call, even one whose transaction is rolled back.
calls = []


class Declined(WorkflowError):
    pass


def write_note(text):
    calls.append(text)
    Entry.objects.create(text=text)
    return text


def release_hold(result):
    write_note("released")


@activity
def post_entry(text):
    return write_note(text)


@activity(retries=0)
def call_unreachable_bank():
    raise ConnectionError("no answer")
