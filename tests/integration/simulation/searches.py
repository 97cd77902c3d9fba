"""SAGAS_SIMULATIONS is the number of histories of each search test, and SAGAS_SIMULATION_SEED selects other ones."""

import os

from django.db import connection
from hypothesis import HealthCheck, Phase, seed, settings

# A history takes several times as long on a database server.
HISTORY_COUNT = int(os.environ.get("SAGAS_SIMULATIONS", 250 if connection.vendor == "sqlite" else 50))
SEED = int(os.environ.get("SAGAS_SIMULATION_SEED", "0"))
# Hypothesis retains every example of a search, so a long run is many short searches.
HISTORIES_PER_SEARCH = 250


def configure_search(first_index, count):
    """A decorator that makes a Hypothesis test generate ``count`` examples, seeded by ``first_index``."""
    apply_settings = settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=(Phase.generate, Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(f"{SEED} {first_index}")(apply_settings(test))
