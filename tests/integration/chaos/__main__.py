"""The chaos test: mixed sagas on workers that are killed and suspended, with temporary servers on loopback."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import Deployment, build_primary_settings
from tests.support.servers import Postgres, Redis

RUNNERS = ("database", "celery")
LEASE = 2
SIZES = {
    "sagas": (5000, "orders to place"),
    "disruptive": (100, "runs with a bug, a slow step or a hung activity"),
    "kills": (240, "workers to kill"),
    "freezes": (20, "workers to suspend until their leases expire; under Celery, also the number of broker flushes"),
    "restarts": (6, "crashes of PostgreSQL"),
}


def parse_count(text):
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.integration.chaos", description=__doc__)
    for name, (default, description) in SIZES.items():
        parser.add_argument(f"--{name}", type=parse_count, default=default, help=f"{description} ({default} in all)")
    parser.add_argument(
        "--runner", choices=RUNNERS, help="by default, the counts above are divided between both runners"
    )
    parser.add_argument(
        "--no-fast-path", dest="fast_path", action="store_false", help="turn POSTGRES_FAST_PATH and LISTEN off"
    )
    parser.add_argument("--seed", type=int, default=0, help="determines the order of the faults")
    parser.add_argument("--seconds", type=parse_count, default=900, help="timeout for each runner (900)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser.parse_args(arguments)


def run_chaos_test(runner, directory, sizes, use_fast_path):
    """Start the fault injector, inject the server faults that it requests, and return its report."""
    with Postgres() as postgres, Redis() as redis:
        deployment = Deployment(
            directory,
            **build_primary_settings(postgres.database),
            SAGAS={"RUNNER": runner, "LEASE": LEASE, "POSTGRES_FAST_PATH": use_fast_path, "LISTEN": use_fast_path},
            CELERY_BROKER_URL=redis.url,
        )
        request_path, response_path, injector = (
            directory / "fault-requests.jsonl",
            directory / "fault-responses.jsonl",
            None,
        )
        request_path.touch()
        try:
            deployment.migrate()
            if runner == "celery":
                deployment.start_beat()
            injector = deployment.start_python("-m", "tests.integration.chaos.fault_injection", json.dumps(sizes))
            with request_path.open() as requests, response_path.open("w", buffering=1) as responses:
                while injector.is_alive:
                    for request in requests.readlines():
                        inject_server_fault(json.loads(request)["fault"], postgres, redis)
                        responses.write(request)
                    time.sleep(0.05)
        finally:
            if injector is not None and injector.is_alive:
                injector.send_signal(signal.SIGTERM)  # it kills its workers
                injector.wait()
            deployment.close()
        if injector.wait() != 0:
            return {"metrics": {}, "violations": [f"The fault injector failed.\n{injector.output}"]}
        return json.loads((directory / "report.json").read_text())


def inject_server_fault(fault, postgres, redis):
    if fault == "flush broker":
        redis.flush_keys()
    else:
        postgres.stop()
        postgres.start()


def print_reports(reports):
    print(f"{'':44}{''.join(f'{runner:>10}' for runner in reports)}")
    columns = [{**report["metrics"], "violations": len(report["violations"])} for report in reports.values()]
    for name in dict.fromkeys(name for column in reversed(columns) for name in column):
        print(f"{name:44}{''.join(f'{column.get(name, 0):>10,}' for column in columns)}")
    for runner, report in reports.items():
        for violation in report["violations"][:20]:
            print(f"{runner}: {violation}")


def main(arguments=None):
    options = parse_arguments(arguments)
    runners = [options.runner] if options.runner else RUNNERS
    sizes = {name: -(-getattr(options, name) // len(runners)) for name in SIZES}
    directory, reports = Path(tempfile.mkdtemp(prefix="sagas-chaos-")), {}
    for runner in runners:
        print(f"{sizes['sagas']:,} sagas on the {runner} runner...", file=sys.stderr)
        (directory / runner).mkdir()
        reports[runner] = run_chaos_test(
            runner, directory / runner, {**sizes, "seed": options.seed, "seconds": options.seconds}, options.fast_path
        )
    if options.json:
        print(json.dumps(reports))
    else:
        print_reports(reports)
    if any(report["violations"] for report in reports.values()):
        print(f"The logs and the gateway's records are in {directory}.", file=sys.stderr)
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
