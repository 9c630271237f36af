"""Starts servers on loopback, and measures them."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import httpx
import psutil

from loadtest.harness import host

#: The command that runs this checkout's kvgate.
KVGATE = [sys.executable, "-m", "kvgate"]
_START_TIMEOUT_SECONDS = 90
_LOG_TAIL_BYTES = 3000
#: Below the ephemeral range, so that no outgoing connection takes a port between its choice and its use.
_PORTS = range(20_000, 29_000)
#: Processes with neighbouring ids start their searches this many ports apart.
_PORT_STRIDE = 97
_port_indexes = itertools.count(os.getpid() * _PORT_STRIDE)


def free_port() -> int:
    for index in itertools.islice(_port_indexes, len(_PORTS)):
        port = _PORTS[index % len(_PORTS)]
        with contextlib.suppress(OSError), socket.socket() as candidate:
            candidate.bind(("127.0.0.1", port))
            return port
    raise RuntimeError(f"no port from {_PORTS.start} to {_PORTS.stop} is free")


@dataclass
class Server:
    """A running server. Its CPU and memory include those of its child processes."""

    url: str
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return host.family_cpu_seconds(self.process)

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in host.family(self.process))


@contextlib.contextmanager
def started(
    command: Callable[[int], Sequence[str]],
    ready_path: str = "/health",
    cores: Sequence[int] = (),
    port: int | None = None,
) -> Iterator[Server]:
    """Starts a server, waits until `ready_path` answers 200, and kills the server when the block ends.

    `command` gives the command line for a port. With `cores`, the server runs only on those.
    """
    port = port or free_port()
    argv = [*pinned(cores), *command(port)]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("KVGATE_")}
    # With no bytecode cache, each start would compile its Python anew, and keep the memory that it took.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    environment |= {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(argv, stdout=log, stderr=log, env=environment) as child,
    ):
        server = Server(f"http://127.0.0.1:{port}", psutil.Process(child.pid))
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not _answers(server.url + ready_path):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    tail = log.read()[-_LOG_TAIL_BYTES:].decode(errors="replace")
                    raise RuntimeError(f"{' '.join(argv)} did not start:\n{tail}")
                time.sleep(0.1)
            yield server
        finally:
            # Killed, since some gateways drain for minutes.
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in host.family(server.process):
                    process.kill()


def pinned(cores: Sequence[int]) -> list[str]:
    """The prefix that restricts a command to these cores."""
    return ["taskset", "-c", ",".join(map(str, cores))] if cores else []


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=2, trust_env=False, verify=False).is_success
    except httpx.HTTPError:
        return False
