"""The structure of Django's queries and instances, on which the replay's hooks in sagas/compat.py depend."""

import copy
from itertools import combinations

import pytest
from django.db.models import Count, Exists, F, OuterRef, Q, Value
from django.db.models.functions import Length, Lower, Upper
from django.db.models.sql.constants import MULTI

from sagas import compat
from sagas.replay.identity import describe_value
from tests.apps.replay_app.models import Case, Line, Note

pytestmark = pytest.mark.django_db


def get_read(queryset):
    return compat.OrmRead(queryset.query.get_compiler("default"), MULTI, describe_value)


def test_queries_that_select_different_rows_have_different_keys():
    lines = Line.objects.all()
    querysets = [
        lines,
        Note.objects.all(),
        lines.filter(name="a"),
        lines.filter(name="b"),
        lines.exclude(name="a"),
        lines.filter(name__iexact="a"),
        lines.filter(name__in=["a", "b"]),
        lines.filter(case__text="a"),
        lines.filter(case__favourite__text="a"),
        lines.filter(case__data__a=1),
        lines.filter(case__data__b=1),
        lines.filter(Q(name="a") | Q(pk=1)),
        lines.filter(Q(name="a") & Q(pk=1)),
        lines.filter(pk=F("case") + 1),
        lines.filter(pk=F("case") - 1),
        lines.filter(name=Lower(Value("a"))),
        lines.filter(name=Upper(Value("a"))),
        lines.filter(Exists(Note.objects.filter(text=OuterRef("name")))),
        lines.filter(case__in=Case.objects.values("count")),
        lines.filter(case__in=Case.objects.values("pk")),
        lines.order_by("name"),
        lines.order_by("-name"),
        lines.order_by(Length("name")),
        lines.order_by("name").reverse(),
        lines.distinct(),
        lines[:1],
        lines[1:2],
        lines.values("name").annotate(row_count=Count("pk")),
        lines.values("case").annotate(row_count=Count("pk")),
        lines.union(lines),
        lines.intersection(lines),
    ]

    keys = [get_read(queryset).get_key() for queryset in querysets]

    assert [pair for pair in combinations(range(len(keys)), 2) if keys[pair[0]] == keys[pair[1]]] == []


def test_key_ignores_selected_columns_and_order_of_in_list():
    lines = Line.objects.filter(name__in=["a", "b"])
    querysets = [lines, lines.only("name"), lines.select_related("case"), Line.objects.filter(name__in=["b", "a"])]

    assert len({get_read(queryset).get_key() for queryset in querysets}) == 1


def test_deferred_column_is_removed_from_query():
    read = get_read(Line.objects.all())
    columns = read.get_columns()

    assert read.defer_columns([2])
    assert read.get_columns() == columns[:2]
    assert not read.defer_columns([0])


def test_queryset_can_be_evaluated_again_after_reset():
    notes = Note.objects.all()
    assert (list(notes), compat.is_evaluated(notes)) == ([], True)
    note = Note.objects.create()

    compat.reset_queryset(notes)

    assert (compat.is_evaluated(notes), list(notes)) == (False, [note])


def test_related_caches_are_restored(django_assert_num_queries):
    Case.objects.create(favourite=Note.objects.create(text="note"))
    case = Case.objects.select_related("favourite").prefetch_related("lines").get()
    restore = compat.save_related_caches(case)
    compat.clear_related_caches(case)

    restore()

    with django_assert_num_queries(0):
        assert (case.favourite.text, list(case.lines.all())) == ("note", [])


@pytest.mark.parametrize("use", [vars, copy.copy, lambda row: row.text, lambda row: row.save()])
def test_lazy_instance_is_loaded_by_any_use_except_of_its_key(use):
    loaded_rows, note = [], Note.objects.create()

    def load(row):
        compat.set_class(row, Note)
        loaded_rows.append(row)

    compat.set_class(note, compat.get_lazy_class(Note, load))
    assert note == Note.objects.get(pk=note.pk)
    assert loaded_rows == []

    use(note)

    assert (loaded_rows, type(note)) == ([note], Note)
