import random
from datetime import timedelta

import pytest
from django.core.checks import run_checks

from sagas import Cron, UsageError, durable, sleep
from sagas.checks import check_workflows
from sagas.definition import registry
from sagas.models import FunctionCall, Run
from sagas.services.schedules import pause_schedule
from sagas.testing import settle
from tests.apps.functions_app.workflows import multiply, return_later, withdraw


async def reconcile(scheduled_at):
    pass


async def take_no_argument():
    pass


def return_synchronously():
    pass


async def forget_await():
    multiply(1)


async def use_random_value(item):
    delay = random.random()
    await sleep(timedelta(seconds=delay))
    return delay


async def pass_random_value():
    await multiply(random.random())


async def wait_one_hour(value, hours=1):
    await sleep(timedelta(hours=hours))
    return value


def get_messages(function):
    registry.definitions.clear()
    registry.register_definition(function.workflow_definition)
    return [(message.id, message.msg) for message in check_workflows()]


def test_valid_functions_pass_system_checks():
    assert get_messages(withdraw) == get_messages(durable(pass_random_value)) == []
    assert get_messages(durable(schedule=Cron("0 3 * * MON-FRI", "Europe/Berlin"))(reconcile)) == []
    assert run_checks(tags=["sagas"]) == []


@pytest.mark.parametrize(
    ("function", "schedule", "check_id", "text"),
    [
        (return_synchronously, None, "E801", "not an async def"),
        (reconcile, "0 3 * * *", "E803", "schedule cannot be '0 3 * * *'"),
        (reconcile, Cron("0 3 * *"), "E803", "5 fields, not 4"),
        (reconcile, Cron("0 24 * * *"), "E803", "bad hour"),
        (reconcile, Cron("0 0 30 2 *"), "E803", "bad day-of-month"),
        (reconcile, Cron(None), "E803", "must be a string"),
        (reconcile, Cron("0 3 * * *", "Berlin"), "E803", "time_zone cannot be 'Berlin'"),
        (reconcile, Cron("0 3 * * *", overlap="wait"), "E803", "overlap cannot be 'wait'"),
        (reconcile, Cron("0 3 * * *", catch_up=5), "E803", "catch_up cannot be 5"),
        (take_no_argument, Cron("0 3 * * *"), "E804", "the time of the occurrence"),
        (forget_await, None, "E502", "multiply() is never awaited"),
        (use_random_value, None, "E5", "random"),
    ],
)
def test_invalid_declaration_is_reported(function, schedule, check_id, text):
    [(actual_id, message)] = get_messages(durable(schedule=schedule)(function))

    assert actual_id.startswith(f"sagas.{check_id}")
    assert text in message


def test_nested_function_is_reported():
    @durable
    async def nested():
        pass

    assert [check_id for check_id, _ in get_messages(nested)] == ["sagas.E802"]


def test_check_reports_renamed_function_until_it_keeps_its_name(run_command, advance_clock):
    started = return_later.start("value")
    settle()
    del registry.definitions[return_later.name]

    result = run_command("check")
    assert result.exit_code == 1
    assert '@durable(name="functions_app.return_later")' in result.stdout

    durable(name="functions_app.return_later")(wait_one_hour)
    assert run_command("check").exit_code == 0
    advance_clock(hours=1)
    settle()
    assert started.result == "value"


@pytest.mark.parametrize("run_after", [None, timedelta(days=1)])
def test_check_reports_changed_signature(run_command, run_after):
    return_later.using(run_after=run_after).start("value")
    settle()
    del registry.definitions[return_later.name]
    durable(name=return_later.name)(take_no_argument)

    result = run_command("check")

    assert result.exit_code == 1
    assert "no longer matches its signature" in result.stdout


def test_check_warns_of_paused_schedule_that_was_renamed(run_command, define_schedule):
    pause_schedule(define_schedule())
    assert run_command("check").stderr == ""

    del registry.definitions["tests.reconcile"]

    assert "tests.reconcile, which is paused" in run_command("check").stderr


def test_prune_erases_values_and_keeps_key_until_it_deletes_run(run_command, advance_clock):
    started = withdraw.using(key="secret").start(17)
    settle()
    advance_clock(days=2)

    run_command("prune", "--older-than", "1d", "--erase-values")
    assert set(FunctionCall.objects.values_list("key", "arguments", "result")) == {("", "", "")}
    assert withdraw.using(key="secret").start(1) == started
    with pytest.raises(UsageError, match="has been erased"):
        _ = started.result

    run_command("prune", "--older-than", "1d")
    assert (Run.objects.count(), FunctionCall.objects.count()) == (0, 0)
