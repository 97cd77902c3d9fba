"""The fingerprint by which stuck runs are grouped."""

import pytest

from sagas import UsageError
from sagas.serialization.failures import describe_exception


def describe_raised_error(error):
    try:
        raise error
    except Exception as raised:
        return describe_exception(raised)


@pytest.mark.parametrize(
    ("original", "reworded", "other_cause"),
    [
        (ValueError("No price."), ValueError("The price is missing. Set it."), KeyError("No price.")),
        (
            UsageError("No price.", "Set it.", code="no_price", subject="quote"),
            UsageError("The price is missing.", "Give it one.", code="no_price", subject="quote"),
            UsageError("No price.", "Set it.", code="no_currency", subject="quote"),
        ),
    ],
    ids=["exception", "usage_error"],
)
def test_rewording_message_keeps_fingerprint(original, reworded, other_cause):
    original, reworded, other_cause = map(describe_raised_error, (original, reworded, other_cause))

    assert original.text != reworded.text
    assert original.fingerprint == reworded.fingerprint != other_cause.fingerprint
