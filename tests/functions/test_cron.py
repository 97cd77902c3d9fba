from datetime import datetime
from itertools import islice

import pytest

from sagas import Cron

BERLIN = "Europe/Berlin"


@pytest.mark.parametrize(
    ("expression", "zone", "after", "expected"),
    [
        ("0 3 * * *", BERLIN, "03-26 12:00+01", ["03-27 03:00+01", "03-28 03:00+02", "03-29 03:00+02"]),
        # Local times that do not exist.
        ("30 2 * * *", BERLIN, "03-27 12:00+01", ["03-28 03:00+02", "03-29 02:30+02"]),
        ("*/30 2 * * *", BERLIN, "03-27 12:00+01", ["03-28 03:00+02", "03-29 02:00+02"]),
        ("0 */2 * * *", BERLIN, "03-28 00:00+01", ["03-28 03:00+02", "03-28 04:00+02"]),
        ("0 0 * * *", "America/Santiago", "09-04 12:00-04", ["09-05 01:00-03", "09-06 00:00-03"]),
        # Local times that repeat.
        ("30 2 * * *", BERLIN, "10-30 12:00+02", ["10-31 02:30+02", "11-01 02:30+01"]),
        ("30 2 * * *", BERLIN, "10-31 02:10+01", ["11-01 02:30+01"]),
        ("*/30 2 * * *", BERLIN, "10-30 12:00+02", ["10-31 02:00+02", "10-31 02:30+02", "11-01 02:00+01"]),
        # An expression that matches every hour has no gap.
        ("0 * * * *", BERLIN, "10-31 01:00+02", ["10-31 02:00+02", "10-31 02:00+01", "10-31 03:00+01"]),
        ("0 0-23 * * *", BERLIN, "03-28 00:00+01", ["03-28 01:00+01", "03-28 03:00+02", "03-28 04:00+02"]),
        ("0 9 L * *", None, "02-01 00:00+00", ["02-28 09:00+00", "03-31 09:00+00"]),
    ],
)
def test_each_local_time_fires_once(expression, zone, after, expected):
    cron, (after, *expected) = Cron(expression, zone), [datetime.fromisoformat(f"2027-{x}") for x in (after, *expected)]

    assert list(islice(cron.iter_occurrences(after), len(expected))) == expected
    # A worker resumes from each occurrence.
    assert [cron.get_next_occurrence(time) for time in [after, *expected[:-1]]] == expected
