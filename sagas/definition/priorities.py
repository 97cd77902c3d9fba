"""The valid priorities of runs and activities."""

from sagas.errors import UsageError

_MAX_PRIORITY = 2**31 - 1
PRIORITY_DESCRIPTION = f"an integer from {-_MAX_PRIORITY} to {_MAX_PRIORITY}"


def is_valid_priority(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) <= _MAX_PRIORITY


def validate_priority(value: object) -> None:
    if not is_valid_priority(value):
        raise UsageError(f"priority must be {PRIORITY_DESCRIPTION}; got {value!r}.", code="invalid_priority")
