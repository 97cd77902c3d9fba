from django.tasks import task

from tests.apps.functions_app.workflows import calls


@task
def add(first, second=1):
    calls.append(first)
    return (first + second,)


@task
async def echo_later(value):
    return value


@task
def fail(kind):
    calls.append(kind)
    if kind == "unserializable":
        return object()
    raise SystemExit if kind == "exit" else ValueError("secret")


@task(takes_context=True)
def describe_context(context):
    stored = describe_context.get_result(context.task_result.id)
    return [context.attempt, context.task_result.status.value, stored.status.value]


def undecorated():
    return "called"
