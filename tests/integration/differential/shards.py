"""The part of a long comparison that one process executes, on a test database of its own."""

import logging
import os
from collections import Counter

import django
from django.test.utils import setup_databases, teardown_databases

lazy import tests.integration.differential.comparison as comparison  # requires django.setup()


def check_shard(options, seeds):
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.integration.differential.settings"
    django.setup()
    logging.disable(logging.ERROR)
    counts = Counter()
    databases = setup_databases(verbosity=0, interactive=False, serialized_aliases=())
    try:
        for seed in seeds:
            try:
                counts.update(comparison.check_seed(seed, options.without), agreed=1)
            except comparison.Disagreement as disagreement:
                print(disagreement, end="\n\n", flush=True)
                counts["disagreed"] += 1
                if counts["disagreed"] >= options.max_failures:
                    break
    finally:
        teardown_databases(databases, verbosity=0)
    return counts
