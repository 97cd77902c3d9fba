"""Generated bodies have the same effects on the engine as in the reference. ``make simulate`` compares 10,000."""

from collections import Counter

import pytest
from django.db import connection

from tests.integration.differential.comparison import check_seed
from tests.integration.differential.generator import generate_program
from tests.integration.differential.reference_execution import TARGETS

# A program takes several times as long on a database server.
PROGRAM_COUNT = 150 if connection.vendor == "sqlite" else 50


@pytest.mark.django_db
def test_generated_programs_match_reference():
    counts = sum(map(check_seed, range(PROGRAM_COUNT)), Counter())

    expected = {"execute_activity", "advance_clock", "notify", "run succeeded", "run failed"}
    assert not expected - counts.keys()
    assert sum(counts[kind] for kind in TARGETS) >= PROGRAM_COUNT / 10


def test_generator_is_deterministic_and_covers_language():
    sources = [generate_program(seed).render_source() for seed in range(150)]
    fragments = (
        *(".aggregate(", ".exists(", ".raw(", "fetch_scalar(", ".refresh_from_db(", ".product.price", "timezone.now("),
        *("self.item.save(", "start_task(", "when_all(", "when_any(", "when(2", "first_finished(", "timeout="),
        *("begin_saga(", ".map(", ".add_undo(", "keep=True", "sleep(", "wait_for(", "finally:", "while "),
    )

    assert sources == [generate_program(seed).render_source() for seed in range(150)]
    assert [fragment for fragment in fragments if fragment not in "".join(sources)] == []
