"""Temporary servers on loopback, which tests may stop, suspend and flush."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import redis

from tests.support.processes import Process, wait_until

HOST = "127.0.0.1"
# Neither PostgreSQL nor PgBouncer runs as root.
UNPRIVILEGED = {"user": "postgres", "group": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}


def find_program(name, *directories):
    found = shutil.which(name, path=os.pathsep.join([*directories, os.environ["PATH"], "/usr/sbin"]))
    if found is None:
        raise RuntimeError(f"{name} is not installed. .ci/services lists the Debian packages that the tests need.")
    return found


class Server:
    def __init__(self):
        with socket.create_server((HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.directory = Path(tempfile.mkdtemp(prefix="sagas-server-"))
        if UNPRIVILEGED:
            shutil.chown(self.directory, UNPRIVILEGED["user"])
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.directory)

    def stop(self):
        if self.process is not None:
            self.process.kill()

    def _start_process(self, command, ready, **options):
        self.process = Process(command, self.directory / "log", cwd=self.directory, **options)
        self.process.wait_for_output(ready)


class Postgres(Server):
    def __init__(self):
        super().__init__()
        self.bin = subprocess.check_output([find_program("pg_config"), "--bindir"], text=True).strip()

    def start(self):
        data = self.directory / "data"
        if not data.exists():
            create = [
                find_program("initdb", self.bin),
                "--auth=trust",
                "--username=sagas",
                "--no-sync",
                "-E",
                "UTF8",
                data,
            ]
            subprocess.run(create, check=True, capture_output=True, cwd=self.directory, **UNPRIVILEGED)
        # Without fsync a commit survives a crash of the server, though not one of the machine.
        options = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": "", "fsync": "off"}
        options |= {"max_connections": 200, "lc_messages": "C"}
        command = [
            find_program("postgres", self.bin),
            "-D",
            data,
            *(f"--{name}={value}" for name, value in options.items()),
        ]
        self._start_process(command, "ready to accept connections", **UNPRIVILEGED)

    def stop(self):
        """Stop without a checkpoint, as in a crash."""
        if self.process is not None and self.process.is_alive:
            self.process.send_signal(signal.SIGQUIT)
            self.process.wait()

    def execute(self, sql):
        with psycopg.connect(host=HOST, port=self.port, user="sagas", dbname="postgres", autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    @property
    def database(self):
        """The entry for DATABASES."""
        return {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": HOST,
            "PORT": self.port,
            "USER": "sagas",
            "NAME": "postgres",
        }


class PgBouncer(Server):
    """In transaction mode, with few server connections, so that clients share them."""

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres

    def start(self):
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self.postgres.port} user=sagas\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\nmax_client_conn = 200\n"
        )
        self._start_process([find_program("pgbouncer"), "pgbouncer.ini"], "process up", **UNPRIVILEGED)


class Redis(Server):
    @property
    def url(self):
        return f"redis://{HOST}:{self.port}/0"

    def start(self):
        command = [find_program("redis-server"), "--bind", HOST, "--port", self.port, "--save", ""]
        self._start_process(command, "Ready to accept connections")
        self.client = redis.Redis(HOST, self.port)
        wait_until(self.client.ping)

    def flush_keys(self):
        self.client.flushall()
