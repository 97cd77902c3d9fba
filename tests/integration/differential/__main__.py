"""Compares generated programs with the reference, in several processes. SAGAS_TEST_DB selects the database."""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.integration.differential.shards import check_shard


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the number of programs")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=os.process_cpu_count())
    parser.add_argument("--max-failures", type=int, default=1, help="stop a process after this many disagreements")
    parser.add_argument("--without", nargs="*", default=(), metavar="KIND", help="statement or action kinds to omit")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    shards = [seeds[index :: options.processes] for index in range(options.processes)]
    with ProcessPoolExecutor(options.processes, max_tasks_per_child=1) as executor:
        counts = sum(executor.map(partial(check_shard, options), shards), Counter())
    print(f"{counts.pop('agreed', 0):,} of {options.count:,} programs agreed with the reference.")
    print(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))
    return 1 if counts["disagreed"] else 0


if __name__ == "__main__":
    sys.exit(main())
