from datetime import date
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse

import pydantic
import pytest
from django.tasks import task
from django.utils import translation
from django.utils.functional import lazy

from sagas import UsageError, register_codec
from sagas.errors import CodeMismatch, Unrecordable
from sagas.serialization import codec, objects
from sagas.testing import settle
from tests.apps.commands_app import effects
from tests.apps.commands_app.dynamic_modules import build_body_source, load_module  # noqa: F401
from tests.apps.commands_app.models import Document


class Price(NamedTuple):
    amount: Decimal
    currency: str = "EUR"

    def is_free(self):
        return not self.amount


class Page[T](pydantic.BaseModel):
    items: list[T]


class Quote(pydantic.BaseModel, extra="allow"):
    total_cents: int = pydantic.Field(alias="total")
    details: Any = None
    cost: int = pydantic.Field(default=0, exclude=True)
    url: pydantic.HttpUrl | None = None
    path: Path | None = None
    token: pydantic.SecretStr | None = None
    _request_id: str = ""

    @pydantic.field_validator("total_cents")
    @classmethod
    def convert_to_cents(cls, value):
        return value * 100


@task
def divide(dividend, divisor):
    return dividend / divisor


@pytest.fixture(autouse=True)
def reset_custom_codecs(monkeypatch):
    monkeypatch.setattr(objects, "custom_codecs", {})


def reload_value(value):
    text = codec.encode(value)
    assert codec.format_value(text)
    return codec.decode(text, None)


@pytest.mark.parametrize(
    "value",
    [
        Price(Decimal("1.50")),
        urlparse("https://example.com/a?b"),
        Quote(total=3, details={"due": date(2030, 1, 1), "price": Price(1)}, cost=7, coupon=Decimal(1)),
        Quote(total=3, url="https://example.com/", path="/invoices"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_object_round_trips_with_its_class(value):
    decoded = reload_value(value)

    assert (type(decoded), decoded, repr(decoded)) == (type(value), value, repr(value))


def test_pydantic_model_keeps_private_attributes_and_unset_fields():
    quote = Quote(total=3)
    quote._request_id = "req_1"

    decoded = reload_value(Page[Quote](items=[quote]))

    assert decoded == Page[Quote](items=[quote])
    assert (decoded.items[0]._request_id, decoded.items[0].model_fields_set) == ("req_1", {"total_cents"})


def test_pydantic_field_that_would_change_is_rejected():
    with pytest.raises(Unrecordable, match="field token"):
        codec.encode(Quote(total=3, token="secret"))


@pytest.mark.django_db
def test_named_tuple_without_import_path_keeps_its_fields():
    Document.objects.create(note="a")

    (row,) = reload_value(Document.objects.values_list("note", "level", named=True))

    assert (row.note, row.level, row) == ("a", 0, ("a", 0))


def test_added_field_gets_its_default_and_removed_field_is_dropped():
    price = codec.decode(f'["namedtuple","{__name__}:Price","removed",1,"amount",5]', None)
    quote = codec.decode(f'["pydantic","{__name__}:Quote","total_cents",5,"__pydantic_fields_set__",["list"]]', None)

    assert (price, quote.total_cents, quote.cost) == (Price(5, "EUR"), 5, 0)


@pytest.mark.parametrize(
    "text",
    [
        f'["namedtuple","{__name__}:Price"]',
        '["namedtuple","subprocess:Popen"]',
        '["namedtuple","this:Row"]',
        f'["pydantic","{__name__}:Price"]',
        '["custom","fractions:Fraction","value","1/2"]',
        '["task_result","django.tasks.base:TaskResult","task",["dict","path","os.getcwd"]]',
    ],
)
def test_stale_class_name_raises_code_mismatch(text, capsys):
    with pytest.raises(CodeMismatch):
        codec.decode(text, None)

    assert capsys.readouterr().out == ""  # importing `this` would print


@pytest.mark.parametrize("divisor", [2, 0])
def test_task_result_round_trips(divisor):
    result = divide.enqueue(1, divisor=divisor)

    assert reload_value(result) == result


def test_lazy_string_is_recorded_in_the_active_language():
    with translation.override("de"):
        assert codec.encode([translation.gettext_lazy("Yes")]) == '["list","Ja"]'
    with pytest.raises(Unrecordable):
        codec.encode(lazy(lambda: 1, int)())


def test_registered_type_round_trips():
    register_codec(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))
    register_codec(HTTPStatus, int, HTTPStatus)

    assert repr(reload_value({Fraction(1, 3): [HTTPStatus.OK]})) == repr({Fraction(1, 3): [HTTPStatus.OK]})


@pytest.mark.parametrize("encode", [lambda value: value, lambda value: 1 / 0, lambda value: object()])
def test_invalid_encode_function_raises_unrecordable(encode):
    register_codec(Fraction, encode, Fraction)

    with pytest.raises(Unrecordable):
        codec.encode(Fraction(1, 3))


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [((Fraction(1), str, str), "cls"), ((Fraction, "str", str), "encode"), ((Document, str, str), "cls")],
)
def test_invalid_registration_names_the_parameter(arguments, parameter):
    with pytest.raises(UsageError, match=f"{parameter}="):
        register_codec(*arguments)


@pytest.mark.django_db
@pytest.mark.parametrize("source", ["Fraction(n, 3)", "Price(n)", "Quote(total=n)", "frozendict(n=n)"])
def test_calls_that_differ_only_in_an_object_match_their_own_records(load_module, source):  # noqa: F811
    register_codec(Fraction, str, Fraction)
    body = (
        f"for n in ORDER:\n    effects.calls.append(once('copy', lambda value: value, {source}) == {source})\n"
        "await wait_for(self.ping)"
    )
    names = {"Fraction": Fraction, "Price": Price, "Quote": Quote}
    load_module(build_body_source(body, "ORDER = [1, 2]"), **names).Flow.start(document := Document.objects.create())
    settle()
    effects.calls.clear()

    load_module(build_body_source(body, "ORDER = [2, 1]"), **names).Flow.ping.send(document)
    settle(document)

    assert (document.status, effects.calls) == ("done", [True, True])
