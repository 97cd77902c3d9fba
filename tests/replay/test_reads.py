"""Recorded database reads and the recorded clock."""

from datetime import timedelta

import pytest
from django.contrib.contenttypes.models import ContentType
from django.db import DatabaseError, connection, transaction
from django.db.models import Count, F, Max, Prefetch
from django.db.models.signals import post_save
from django.utils import timezone, translation

from sagas import CannotRepair, once, retry, sleep, start_task, wait_for
from sagas.enums import StepKind
from sagas.models import Step
from sagas.testing import settle
from tests.apps.replay_app.effects import call_service, external_calls, set_text, write_note
from tests.apps.replay_app.models import Case, Line, Note
from tests.apps.replay_app.workflows import CaseFlow
from tests.support.body_utils import (
    DAY,
    force_replay,
    get_notes,
    get_run,
    replace_body,
    run_body,
    settle_until_stuck,
    start_body,
)

pytestmark = pytest.mark.usefixtures("transaction_mode")


def run_with_lines(body):
    case = start_body(body)
    Line.objects.bulk_create(Line(case=case, name=name) for name in "ab")
    settle(case)
    return case


def poke_and_settle(case):
    CaseFlow.poke.send(case)
    settle(case)


def read_with_cursor(case):
    with connection.cursor() as cursor:
        cursor.execute("SELECT name FROM replay_app_line WHERE case_id = %s ORDER BY id", [case.pk])
        return cursor.description[0][0], cursor.fetchone(), list(cursor.fetchall())


def read_with_refresh(case):
    line = Line(pk=Line.objects.earliest("pk").pk)
    line.refresh_from_db()
    return line.name


def read_with_prefetch(case):
    lines = Prefetch("lines", Line.objects.order_by("pk"))
    return [line.name for line in Case.objects.prefetch_related(lines).get(pk=case.pk).lines.all()]


READS = {
    "rows": lambda case: [line.name for line in case.lines.order_by("pk")],
    "values": lambda case: list(case.lines.order_by("pk").values("name")),
    "iterator": lambda case: [line.name for line in case.lines.order_by("pk").iterator(chunk_size=1)],
    "count": lambda case: case.lines.count(),
    "exists": lambda case: case.lines.filter(name="a").exists(),
    "empty": lambda case: list(case.lines.filter(name="z").values_list("name")),
    "aggregate": lambda case: case.lines.aggregate(Max("name")),
    "annotation": lambda case: Case.objects.annotate(line_count=Count("lines")).get(pk=case.pk).line_count,
    "subquery": lambda case: Case.objects.filter(pk__in=Line.objects.filter(name="a").values("case")).count(),
    "union": lambda case: sorted(case.lines.values_list("name").union(Note.objects.values_list("text"))),
    "in_bulk": lambda case: sorted(line.name for line in Line.objects.in_bulk().values()),
    "deferred": lambda case: case.lines.only("pk").earliest("pk").name,
    "select_related": lambda case: [(line.name, line.case.text) for line in case.lines.select_related("case")],
    "raw": lambda case: [line.name for line in Line.objects.raw("SELECT * FROM replay_app_line ORDER BY id")],
    "cursor": read_with_cursor,
    "refresh": read_with_refresh,
    "prefetch": read_with_prefetch,
}


@pytest.mark.parametrize("in_task", [False, True], ids=["body", "task"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_replay_gets_recorded_result_and_new_read_gets_current_data(read, in_task):
    results = []

    async def read_twice(self):
        before = read(self.item)
        await wait_for(self.poke)
        results.append((before, read(self.item)))

    case = start_body((lambda self: await_task(read_twice(self))) if in_task else read_twice)
    Line.objects.bulk_create(Line(case=case, name=name) for name in "ab")
    expected_before = read(case)
    settle(case)
    Line.objects.update(name="y")
    Line.objects.create(case=case, name="z")
    poke_and_settle(case)

    assert results == [(expected_before, read(case))]
    assert expected_before != read(case)


async def await_task(coroutine):
    await start_task(coroutine)


def test_polling_loop_ends_when_data_changes(clock):
    async def body(self):
        while not self.item.lines.exists():
            self.item.count += 1
            await sleep(DAY)
        return self.done

    case = run_body(body)
    for _ in range(2):
        clock.shift(DAY)
        settle()
    Line.objects.create(case=case, name="a")
    clock.shift(DAY)
    settle(case)

    assert (case.status, case.count) == ("done", 3)


def test_deadline_computed_from_clock_is_constant(clock):
    async def body(self):
        deadline = timezone.now() + timedelta(hours=60)
        while timezone.localtime() < deadline:
            self.item.count += 1
            await sleep(DAY)
        return self.done

    case = run_body(body)
    for _ in range(3):
        clock.shift(DAY)
        settle(case)

    assert (case.status, case.count) == ("done", 3)


def test_failed_read_raises_same_error_in_replay():
    errors = []

    async def body(self):
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SELECT absent FROM replay_app_line")
        except DatabaseError as error:
            errors.append((type(error), str(error)))
        await wait_for(self.poke)

    poke_and_settle(run_body(body))

    assert len(errors) == 2
    assert errors[0] == errors[1]


def test_reads_are_deleted_when_visit_ends():
    async def body(self):
        list(self.item.lines.all())
        await wait_for(self.poke)

    case = run_with_lines(body)
    assert Step.objects.filter(kind=StepKind.READS).exists()
    CaseFlow.move_on.send(case)
    settle(case)

    assert not Step.objects.filter(kind=StepKind.READS).exists()


def test_reads_of_steps_receivers_and_content_types_are_not_recorded():
    def count_lines(**kwargs):
        Line.objects.count()

    async def body(self):
        ContentType.objects.clear_cache()
        ContentType.objects.get_for_model(Line)
        once("count", Line.objects.count)
        post_save.send(Note, instance=None)
        await wait_for(self.poke)

    post_save.connect(count_lines, Note)
    try:
        run_with_lines(body)
    finally:
        post_save.disconnect(count_lines, Note)

    assert not Step.objects.filter(kind=StepKind.READS, value__contains="read\t").exists()


def test_reads_of_failed_pass_are_discarded():
    async def body(self):
        await wait_for(self.poke)
        share = 6 // self.item.lines.count()
        await call_service(f"share {share}")
        return self.done

    case = run_body(body)
    CaseFlow.poke.send(case)
    assert "ZeroDivisionError" in settle_until_stuck()
    Line.objects.create(case=case, name="a")
    retry(get_run(case))
    settle(case)

    assert (case.status, external_calls) == ("done", ["share 6"])


def test_reread_frees_run_whose_recorded_read_was_wrong():
    async def body(self):
        line_count = self.item.lines.count()
        await wait_for(self.poke)
        write_note(str(6 // line_count))
        return self.done

    case = run_body(body)
    Line.objects.create(case=case, name="a")
    CaseFlow.poke.send(case)
    settle_until_stuck()
    retry(get_run(case))
    settle_until_stuck()
    retry(get_run(case), reread=True)
    settle(case)

    assert (case.status, get_notes()) == ("done", ["6"])


def test_reread_is_rejected_if_recorded_call_would_change():
    async def body(self):
        line_count = self.item.lines.count()
        await call_service(f"charge {line_count}")
        write_note(str(6 // line_count))

    case = start_body(body)
    settle_until_stuck()
    Line.objects.create(case=case, name="a")
    reads = list(Step.objects.filter(kind=StepKind.READS).values_list("value", flat=True))
    with pytest.raises(CannotRepair, match="call_service"):
        retry(get_run(case), reread=True)

    assert list(Step.objects.filter(kind=StepKind.READS).values_list("value", flat=True)) == reads
    assert external_calls == ["charge 0"]


def test_changed_read_marks_run_stuck_before_new_step():
    async def body(self):
        self.item.lines.filter(name="a").count()
        await wait_for(self.poke)

    async def changed_body(self):
        self.item.lines.filter(name="b").count()
        await wait_for(self.poke)
        await call_service("new")

    case = run_with_lines(body)
    replace_body(case, changed_body)
    CaseFlow.poke.send(case)

    assert "The read of replay_app_line at tests/replay/test_reads.py:" in settle_until_stuck()
    assert external_calls == []


@pytest.mark.parametrize("waits", [True, False])
def test_max_read_bytes_applies_only_to_reads_before_wait(settings, waits):
    settings.SAGAS = {**settings.SAGAS, "MAX_READ_BYTES": 2000}

    async def body(self):
        self.item.count = sum(1 for _ in self.item.lines.iterator(chunk_size=10))
        if waits:
            await wait_for(self.poke)
        return self.done

    case = start_body(body)
    Line.objects.bulk_create(Line(case=case, name="n" * 40) for _ in range(100))
    if waits:
        assert "MAX_READ_BYTES (2,000 bytes)" in settle_until_stuck()
    else:
        settle(case)
        assert (case.status, case.count) == ("done", 100)


def test_queried_row_writes_only_assigned_fields_after_wait():
    other = Case.objects.create(script="other", text="old")

    async def body(self):
        row = Case.objects.get(pk=other.pk)
        await wait_for(self.poke)
        row.count = 5
        row.save()

    case = run_body(body)
    Case.objects.filter(pk=other.pk).update(text="new")
    poke_and_settle(case)
    other.refresh_from_db()

    assert (other.text, other.count) == ("new", 5)


@pytest.mark.parametrize("uses_expression", [False, True])
def test_queried_row_does_not_overwrite_change_made_during_wait(uses_expression):
    other = Case.objects.create(script="other", count=10)

    async def body(self):
        row = Case.objects.get(pk=other.pk)
        await wait_for(self.poke)
        row.count = (F("count") if uses_expression else row.count) - 1
        row.save()

    case = run_body(body)
    Case.objects.filter(pk=other.pk).update(count=7)
    CaseFlow.poke.send(case)
    if uses_expression:
        settle()
    else:
        assert "F(" in settle_until_stuck()
    other.refresh_from_db()

    assert other.count == (6 if uses_expression else 7)


def test_returned_rows_show_values_of_each_point():
    texts = []

    async def body(self):
        notes = once("make", lambda: [Note.objects.create(text="first") for _ in range(70)])
        before = {note.text for note in notes}
        await set_text(notes[35], "second")
        between = {note.text for note in notes}
        await wait_for(self.poke)
        texts.append((before, between, {note.text for note in notes}))

    case = run_body(body)
    Note.objects.update(text="third")
    poke_and_settle(case)

    assert texts == [({"first"}, {"first", "second"}, {"third"})]


def test_unsaved_assignment_to_returned_row_survives_wait():
    values = []

    async def body(self):
        row = once("make", Case.objects.create, script="other")
        row.count = 3
        await set_text(row, "new")
        values.append((row.count, row.text))

    run_body(body)

    assert values == [(3, "new")]


def test_related_object_of_item_is_refreshed_after_wait():
    texts = []

    async def body(self):
        note = self.item.favourite
        before = note.text
        await wait_for(self.poke)
        texts.append((before, note.text, self.item.favourite.text))

    case = run_body(body, favourite=Note.objects.create(text="old"))
    Note.objects.update(text="new")
    poke_and_settle(case)

    assert texts == [("old", "new", "new")]


def test_item_save_before_wait_takes_effect_once():
    async def body(self):
        self.item.count += 1
        self.item.save()
        await wait_for(self.poke)
        self.item.text = "after"

    case = run_body(body)
    Case.objects.filter(pk=case.pk).update(count=10)
    force_replay(case)
    poke_and_settle(case)

    assert (case.count, case.text) == (10, "after")


def test_pass_starts_in_default_language_and_time_zone_and_leaves_neither(settings):
    observed = []

    async def body(self):
        observed.append((translation.get_language(), timezone.get_current_timezone_name()))
        translation.activate("de")
        timezone.activate("Asia/Tokyo")

    with translation.override("fr"), timezone.override("Europe/Paris"):
        run_body(body)
        assert (translation.get_language(), timezone.get_current_timezone_name()) == ("fr", "Europe/Paris")

    assert observed == [(settings.LANGUAGE_CODE, settings.TIME_ZONE)]


def test_recorded_read_stores_value_before_field_converts_it(monkeypatch):
    def decrypt(value, expression, connection):
        return value[::-1]

    monkeypatch.setattr(Line._meta.get_field("name"), "from_db_value", decrypt, raising=False)
    names = []

    async def body(self):
        name = self.item.lines.get().name
        await wait_for(self.poke)
        names.append(name)

    case = start_body(body)
    Line.objects.create(case=case, name="terces")
    settle()
    stored = "".join(Step.objects.values_list("value", flat=True))
    poke_and_settle(case)

    assert (names, "terces" in stored, "secret" in stored) == (["secret"], True, False)
