"""The comparison detects bugs that are patched into the engine, and reports a short program."""

import pytest
from django.db import connection

from tests.integration.differential.comparison import Disagreement, compare_program, shrink_disagreement
from tests.integration.differential.generator import generate_program

pytestmark = [
    pytest.mark.django_db,
    pytest.mark.skipif(connection.vendor != "sqlite", reason="tests the comparison, which is equal on all databases"),
]

MAX_SEED = 300
# Each is the mode in which the bug has an effect, the attribute to patch, and its replacement.
BUGS = {
    "reads_are_not_replayed": ("replay", "reads.ReadRecorder._find", lambda *args: None),
    "raw_sql_is_not_recorded": ("replay", "reads.ReadRecorder.read_raw", lambda *args: args[-1]()),
    "clock_is_not_recorded": ("replay", "session.ReplaySession.read_clock", lambda self, get_now: get_now()),
    "assignments_are_saved_again": ("replay", "item.AssignmentLog.record", lambda self, task, changes: changes),
    "cleanup_is_skipped": ("replay", "driver.has_cleanup_code", lambda task: False),
    "returned_rows_are_not_refreshed": ("cached", "returned_rows.ReturnedRows.expire_all", lambda self: None),
    "journal_tail_is_ignored": ("restarted", "driver.Replay.load_tail", lambda *args: None),
}


def find_disagreement(monkeypatch, bug):
    mode, target, replacement = BUGS[bug]
    monkeypatch.setattr(f"sagas.replay.{target}", replacement)
    with pytest.raises(Disagreement) as exc_info:
        for seed in range(MAX_SEED):
            compare_program(generate_program(seed), [mode])
    return exc_info.value


@pytest.mark.parametrize("bug", BUGS)
def test_planted_bug_is_detected(monkeypatch, bug):
    with monkeypatch.context() as patch:
        disagreement = find_disagreement(patch, bug)

    assert compare_program(disagreement.program, [disagreement.mode])  # it agrees without the bug


def test_disagreement_is_shrunk_and_printed_as_source(monkeypatch):
    original = find_disagreement(monkeypatch, "cleanup_is_skipped")

    shrunk = shrink_disagreement(original)

    source = shrunk.program.render_source()
    assert len(source) < len(original.program.render_source())
    assert "finally:" in source
    assert f"Seed {original.program.seed} " in str(shrunk)
    assert source in str(shrunk)
