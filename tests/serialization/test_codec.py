import json
from collections import OrderedDict
from datetime import datetime, time, timedelta, timezone
from decimal import Decimal
from http import HTTPStatus
from zoneinfo import ZoneInfo

import pytest
from django.utils.safestring import SafeString
from hypothesis import given, settings
from hypothesis import strategies as st

from sagas import JoinError, WorkflowError
from sagas.errors import CodeMismatch, Unrecordable
from sagas.serialization import codec
from sagas.serialization.exceptions import decode_error, encode_error
from sagas.store.row_cache import RowCache
from tests.apps.replay_app.effects import Colour, Declined, Doubled, Money, Rights, Size
from tests.apps.replay_app.models import Note

EFFECTS = "tests.apps.replay_app.effects"
PARIS = ZoneInfo("Europe/Paris")

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.times(),
    st.datetimes(timezones=st.sampled_from([None, PARIS, timezone(timedelta(hours=-3))])),
    st.timedeltas(),
    st.sampled_from([*Colour, Size.SMALL, Rights.READ | Rights.WRITE]),
)
values = st.recursive(
    scalars,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(scalars, inner), inner.map(Money)
    ),
    max_leaves=8,
)


def reload_value(value):
    return codec.decode(codec.encode(value), RowCache().fetch)


def reload_error(error):
    return decode_error(encode_error(error), RowCache().fetch)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(values)
def test_round_trip_preserves_type_and_order_and_encodes_as_ascii(value):
    text = codec.encode(value)
    assert text.isascii()
    assert "\0" not in text
    assert repr(reload_value(value)) == repr(value)
    assert codec.format_value(text)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozendict(b=1, a=frozendict({(1, 2): [3]})),
        frozenset({("a", 1)}),
        ["row", "auth.user", "1"],
        "\ud83d\ude00",
        -0.0,
        Decimal("NaN"),
        SafeString("<b>"),
        Doubled(2, ["tag"]),
        datetime(2021, 10, 31, 2, 30, tzinfo=PARIS, fold=1),
        time(1, tzinfo=PARIS),
    ],
    ids=ascii,
)
def test_edge_cases_round_trip(value):
    decoded = reload_value(value)
    assert (type(decoded), repr(decoded)) == (type(value), repr(value))


def build_recursive_list():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    "make",
    [
        object,
        OrderedDict,
        bytearray,
        build_recursive_list,
        lambda: 1j,
        lambda: 10**5000,
        lambda: HTTPStatus.OK,
        lambda: Money,
        lambda: [b"x" * 2**21],
        lambda: [None] * 2**21,
    ],
)
def test_unsupported_values_are_rejected(make):
    with pytest.raises(Unrecordable):
        codec.encode(make())


@pytest.mark.django_db
def test_rows_are_references_read_in_one_query_and_key_only_once_deleted(django_assert_num_queries):
    kept, gone = Note.objects.create(text="old"), Note.objects.create(text="gone")
    text = codec.encode({kept: [gone], "text": '["row","replay_app.note","0"]'})
    assert codec.find_row_references(text) == [("replay_app.note", str(kept.pk)), ("replay_app.note", str(gone.pk))]
    Note.objects.filter(pk=gone.pk).delete()
    Note.objects.update(text="new")
    with django_assert_num_queries(1):
        (row, [deleted]), _ = RowCache().decode(text).items()
        assert (row.text, deleted.pk) == ("new", gone.pk)


@pytest.mark.parametrize(
    "node",
    [
        ["dataclass", "subprocess:Popen"],
        ["dataclass", f"{EFFECTS}:asyncio.Event"],
        ["dataclass", f"{EFFECTS}:note"],
        ["dataclass", f"{EFFECTS}:Money"],
        ["enum", f"{EFFECTS}:Colour", 99],
        ["enum", f"{EFFECTS}:Gone", 1],
        ["row", "replay_app.gone", "1"],
    ],
    ids=lambda node: node[1].removeprefix(EFFECTS),
)
def test_stale_import_path_raises_code_mismatch_but_can_be_formatted(node):
    text = json.dumps(node)
    with pytest.raises(CodeMismatch):
        codec.decode(text, RowCache().fetch)
    assert node[1].rpartition(":")[2] in codec.format_value(text)


def test_a_field_added_to_a_dataclass_takes_its_default():
    assert codec.decode(f'["dataclass","{EFFECTS}:Money","amount",5]', None) == Money(5, "EUR")


def test_errors_round_trip_with_class_and_attributes():
    error = reload_error(JoinError("two failed", [Declined(51, reason="no"), JoinError("inner", [WorkflowError()])]))
    declined, inner = error.errors
    assert (error.message, type(declined), declined.code) == ("two failed", Declined, 51)
    assert (declined.message, len(inner.errors)) == ("declined with 51: no", 1)


class GatewayDown(WorkflowError, OSError):
    def __init__(self, response):
        super().__init__()
        self.response = response

    def __str__(self):
        return f"answered {self.response.real}"


def test_an_error_keeps_its_message_when_its_attributes_cannot_be_recorded():
    error = reload_error(GatewayDown(503 + 0j))
    assert (type(error), error.message) == (GatewayDown, "answered 503.0")
    assert reload_error(WorkflowError(1j)).message == "1j"
