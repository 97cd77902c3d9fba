"""A temporary PostgreSQL server on the loopback interface, with default durability and pg_stat_statements."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread


def get_free_port():
    with socket.socket() as test_socket:
        test_socket.bind(("127.0.0.1", 0))
        return test_socket.getsockname()[1]


@contextmanager
def start_postgresql():
    """Yield the server's URL, without a database name."""
    bin_directory = Path(subprocess.check_output(["pg_config", "--bindir"], text=True).strip())
    owner = {"user": "postgres"} if os.geteuid() == 0 else {}  # the server refuses to run as root
    port = get_free_port()
    with tempfile.TemporaryDirectory() as directory:
        if owner:
            shutil.chown(directory, "postgres")

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL, **owner)

        run_program("initdb", "--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C")
        settings = f"-p {port} -h 127.0.0.1 -k '' -c shared_preload_libraries=pg_stat_statements"
        run_program("pg_ctl", "--log=server.log", "--options", settings, "start")
        try:
            yield f"postgresql://bench@127.0.0.1:{port}"
        finally:
            run_program("pg_ctl", "--mode=immediate", "stop")


@contextmanager
def start_latency_proxy(url, seconds):
    """Yield the URL of a TCP proxy for `url` that adds `seconds` to each round trip."""
    if not seconds:
        yield url
        return
    address, _, port = url.rpartition(":")

    def forward_data(source, sink, delay):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), source:
            while data := source.recv(1 << 20):
                time.sleep(delay)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept_connections(listener):
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", int(port)))
                for arguments in ((client, server, seconds), (server, client, 0)):
                    Thread(target=forward_data, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=accept_connections, args=(listener,), daemon=True).start()
        yield f"{address}:{listener.getsockname()[1]}"
