"""Times `sagas adopt`, `prune` and `check` on a temporary PostgreSQL server: python -m benchmarks.commands [ROWS]

Each command runs in a separate process, at the full size and at a tenth of it, to show whether its memory use grows.
"""

import os
import subprocess
import sys
import time

import psycopg

from benchmarks.cluster import start_postgresql

# Finishing the runs with events would take far longer than pruning them, and produces equivalent rows.
FINISH_EVERY_RUN = """
    UPDATE sagas_run SET status = 'succeeded', outcome = 'succeeded', finished_at = now() - interval '100 days';
    INSERT INTO sagas_historyentry (
        run_id, at, kind, name, source, target, is_undo, actor_key, actor_name, on_behalf_of_key, on_behalf_of_name,
        reason, data
    ) SELECT id, finished_at, 'event', 'confirm', state, 'confirmed', false, '', '', '', '', '', '' FROM sagas_run;
"""


class BenchmarkProject:
    def __init__(self, server, name):
        self.url = f"{server}/{name}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        self.run_command("migrate", "--run-syncdb")

    def execute_sql(self, statements):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statements)
            connection.execute("ANALYZE")

    def run_command(self, *arguments):
        """Return the command's output, elapsed seconds, CPU seconds and peak memory in MiB."""
        environment = {**os.environ, "DJANGO_SETTINGS_MODULE": "benchmarks.site.settings", "BENCH_DATABASE": self.url}
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "django", *arguments]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{output}")
        mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        return output, time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, mebibytes

    def time_command(self, workload, expected, *arguments):
        output, seconds, cpu_seconds, mebibytes = self.run_command("sagas", *arguments)
        if expected not in output:
            sys.exit(f"Expected {expected!r} in the output of {arguments[0]}:\n{output}")
        print(f"| `{arguments[0]}` | {workload} | {seconds:.1f} | {cpu_seconds:.1f} | {mebibytes:.0f} |", flush=True)


def measure_commands(server, row_count):
    project = BenchmarkProject(server, f"commands_{row_count}")
    prune = ("prune", "--older-than", "90d")

    project.execute_sql(
        f"INSERT INTO site_booking (id, is_flight, reference, status) SELECT gen_random_uuid(), false, '', 'pending' "
        f"FROM generate_series(1, {row_count})"
    )
    project.time_command(f"{row_count:,} rows", f"Started {row_count:,} run", "adopt", "BookingFlow", "--yes")
    project.execute_sql(FINISH_EVERY_RUN)
    project.time_command(f"{row_count:,} runs", f"Removed {row_count:,} run", *prune)

    trip_count = row_count // 10
    project.execute_sql(
        f"INSERT INTO site_trip (id, status) SELECT gen_random_uuid(), 'planning' FROM generate_series(1, {trip_count})"
    )
    project.run_command("sagas", "adopt", "TripFlow", "--yes")
    project.run_command("sagas", "worker", "--until-idle")
    project.execute_sql("SELECT 1")
    project.time_command(
        f"{trip_count:,} parked trips and their {2 * trip_count:,} legs",
        f"Checked {3 * trip_count:,} runs: 0 incompatible",
        "check",
    )
    project.execute_sql(FINISH_EVERY_RUN)
    project.time_command(
        f"{trip_count:,} trips with their legs and journals", f"Removed {3 * trip_count:,} runs", *prune
    )


def main(row_count="100000"):
    print("| Command | Work | Seconds | CPU seconds | Peak MiB |\n| --- | --- | --- | --- | --- |")
    with start_postgresql() as server:
        for size in (int(row_count) // 10, int(row_count)):
            measure_commands(server, size)


if __name__ == "__main__":
    main(*sys.argv[1:])
