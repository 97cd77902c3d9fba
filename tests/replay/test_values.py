"""Serialization of recorded values and errors, and the configurable limits."""

from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest

from sagas import WorkflowError, once, retry, run, start_task
from sagas.models import Run, Step
from sagas.testing import replace_activity, settle
from tests.apps.replay_app import effects
from tests.apps.replay_app.effects import (
    Colour,
    Declined,
    Money,
    call_service,
    injected_errors,
    stub_activity,
    write_and_decline,
    write_note,
)
from tests.apps.replay_app.models import Case, Note
from tests.support.body_utils import (
    create_case,
    force_replay,
    get_body_error,
    get_body_result,
    get_notes,
    get_run,
    run_body,
    send_and_settle,
    send_results,
    settle_until_stuck,
    start_body,
    start_leg,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")

NUL_AND_SURROGATE = "nul \0 and lone \ud800"
VALUE = [
    Decimal("1.10"),
    datetime(2020, 1, 2, 3, 4, 5, 6, tzinfo=UTC),
    UUID(int=7),
    (Colour.GREEN, Money(1e16)),
    {3: "c", 1: "a", (2, None): b"\0"},
    {"z": float("nan"), "a": NUL_AND_SURROGATE},
]


def test_recorded_value_is_equal_on_first_pass_and_replay():
    results = []

    async def task():
        return VALUE

    async def body(self):
        results.append(once("step", lambda: VALUE))
        results.append(await run("function", partial(list, VALUE)))
        results.append(await start_task(task()))
        results.append((await stub_activity(VALUE))[0])
        await start_leg("gate")

    send_and_settle(run_body(body), "gate")
    assert len(results) >= 8
    assert {repr(each) for each in results} == {repr(VALUE)}


def test_mutating_result_does_not_change_record():
    async def body(self):
        result = once("list", list)
        result.append("once")
        await call_service("wait")
        await start_leg("gate")
        write_note(str(result))

    send_and_settle(run_body(body), "gate")
    assert get_notes() == ["['once']"]


def test_recorded_rows_are_reloaded_and_queryset_becomes_list():
    async def body(self):
        rows = once("rows", Note.objects.all)
        await start_leg("gate")
        write_note(f"{type(rows).__name__} {[row.text for row in rows]}")

    write_note("before")
    case = run_body(body)
    Note.objects.update(text="after")
    write_note("late")
    send_and_settle(case, "gate")
    assert get_notes()[-1] == "list ['after']"


@pytest.mark.parametrize(
    ("make_value", "expected"),
    [
        (object, "type object cannot be recorded"),
        (Note, "unsaved"),
        (lambda: "x" * (2**21 + 1), "MAX_VALUE_BYTES"),
        (lambda: (each for each in "ab"), "type generator"),
    ],
)
def test_unserializable_step_result_is_rejected_on_first_pass(make_value, expected):
    error = get_body_error(lambda self: once("unserializable", lambda: write_note("written") and make_value()))
    assert '"unserializable"' in error
    assert expected in error
    assert get_notes() == []


async def catch_declined(self):
    try:
        once("pay", write_and_decline, NUL_AND_SURROGATE[:3])
    except Declined as error:
        await start_leg("gate")
        write_note(f"{error.code} {error.message}")


def test_error_with_required_arguments_is_restored_on_replay():
    send_and_settle(run_body(catch_declined), "gate")
    assert get_notes() == ["51 declined with 51: nul"]


def test_renamed_error_class_marks_run_stuck_until_alias_exists(monkeypatch):
    run_body(catch_declined)
    step = Step.objects.get(failed=True)
    Step.objects.filter(pk=step.pk).update(value=step.value.replace("Declined", "OldName"))
    send_results("gate")
    assert "keep the old name as an alias" in settle_until_stuck()
    monkeypatch.setattr(effects, "OldName", Declined, raising=False)
    retry(Run.objects.get(status="stuck"))
    settle()
    assert get_notes() == ["51 declined with 51: nul"]


def test_nul_and_surrogate_in_workflow_error_are_preserved():
    injected_errors["a"] = [WorkflowError(NUL_AND_SURROGATE)]

    async def body(self):
        try:
            await call_service("a")
        except WorkflowError as error:
            return error.message

    assert get_body_result(body) == NUL_AND_SURROGATE


@pytest.mark.parametrize(("error_class", "status"), [(WorkflowError, "failed"), (ValueError, "stuck")])
def test_nul_and_surrogate_in_uncaught_error_are_escaped(error_class, status):
    def body(self):
        raise error_class(NUL_AND_SURROGATE)

    case = start_body(body)
    settle_until_stuck() if status == "stuck" else settle()
    assert get_run(case).status == status
    assert r"nul \x00 and lone \ud800" in get_run(case).error


def test_nul_and_surrogate_in_activity_exception_are_escaped():
    def raise_os_error():
        raise OSError(NUL_AND_SURROGATE)

    async def body(self):
        await stub_activity()

    with replace_activity(stub_activity, raise_os_error):
        assert r"nul \x00" in get_body_error(body)


@pytest.mark.parametrize("label", ["", None, "x" * 201])
def test_label_must_be_string_of_valid_length(label):
    assert "must be a string of 1 to 200 characters" in get_body_error(lambda self: once(label, str))


def test_label_with_nul_and_surrogate_matches_its_record():
    async def body(self):
        once(NUL_AND_SURROGATE, write_note, "once")
        await start_leg("gate")

    force_replay(run_body(body))
    assert get_notes() == ["once"]


def test_exceeding_max_records_marks_run_stuck(settings):
    settings.SAGAS = {"MAX_RECORDS": 20}

    def body(self):
        while True:
            once("again", write_note, "again")

    assert "MAX_RECORDS (20 records)" in get_body_error(body)
    assert get_notes() == []


def test_exceeding_max_child_depth_marks_deepest_run_stuck(settings):
    settings.SAGAS = {"MAX_CHILD_DEPTH": 3}

    async def body(self):
        await run("child", once("make", create_case, body))

    assert "MAX_CHILD_DEPTH (3 levels" in get_body_error(body)
    assert Run.objects.count() == 4


def test_exceeding_max_value_depth_marks_run_stuck(settings):
    settings.SAGAS = {"MAX_VALUE_DEPTH": 3}
    assert run_body(lambda self: once("deep", lambda: [[[1]]]) and self.done).status == "done"
    assert "MAX_VALUE_DEPTH (3 levels)" in get_body_error(lambda self: once("deep", lambda: [[[[1]]]]))


def test_exceeding_max_state_changes_marks_run_stuck(settings):
    settings.SAGAS = {"MAX_STATE_CHANGES": 5}

    async def wait_and_reenter(self):
        await call_service("wait")
        self.item.count += 1
        return self.working if self.item.count < 8 else self.done

    assert run_body(wait_and_reenter).status == "done"
    assert "MAX_STATE_CHANGES (5 consecutive state changes" in get_body_error(lambda self: self.working)
    assert Case.objects.filter(status="working").count() == 1
